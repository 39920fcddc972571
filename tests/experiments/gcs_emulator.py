"""A Cloud Storage emulator on loopback. Import the fixture `bucket_url` to use it.

No test may touch a gs:// path without that fixture. The emulator and its settings last until the
process exits, because the clients read them only once. Subprocesses inherit them.
"""

import functools
import logging
import os
import socket
import socketserver
import uuid
from unittest import mock

import fsspec
import pytest
from etils import epath
from fsspec.asyn import AsyncFileSystem
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

BUCKET = "test-bucket"


@pytest.fixture
def bucket_url():
    """A new, empty directory in the emulator, as `gs://BUCKET/NAME`."""
    start_emulator()
    return f"gs://{BUCKET}/{uuid.uuid4().hex}"


@functools.cache
def start_emulator():
    """Directs gcsfs, TensorStore and Orbax to a new emulator, with no search for credentials."""
    assert epath.Path(f"gs://{BUCKET}")._backend is epath.backend.fsspec_backend
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{host}:{port}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{host}:{port}",
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="anonymous",  # TensorStore's first source of credentials.
        FSSPEC_GCS_TOKEN="anon",
        # With a missing file, google-auth fails before it would ask the metadata server.
        GOOGLE_APPLICATION_CREDENTIALS=f"{os.devnull}/missing.json",
        GCSFS_NO_TELEMETRY="true",  # Its probe would ask the metadata server.
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # It needs the gRPC service.
        no_proxy=host,
    )
    fsspec.config.conf.setdefault("gcs", {})["token"] = "anon"  # It has read its variables.
    # The emulator rejects a move, which gcsfs would retry for 30 s before this fallback.
    fsspec.get_filesystem_class("gcs")._mv_file = AsyncFileSystem._mv_file
    objects.download = functools.partial(download_with_generation, objects.download)
    server = create_server(host, port, in_memory=True, default_bucket=BUCKET)
    for name in ("server", "storage"):  # They log each request for a missing object as an error.
        logging.getLogger(f"gcp_storage_emulator.{name}").disabled = True
    server._api.daemon = True
    # The emulator serves one request at a time, and TensorStore sends many at once.
    with mock.patch.object(socketserver.TCPServer, "request_queue_size", 256):
        server.start()


def download_with_generation(download, request, response, storage):
    """Adds a header of Cloud Storage that TensorStore needs and the emulator omits."""
    download(request, response, storage)
    if response.status < 300:
        metadata = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = str(metadata["generation"])
