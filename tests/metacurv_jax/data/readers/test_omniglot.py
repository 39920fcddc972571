"""Tests of downloading and reading Omniglot, with a local HTTP server."""

import functools
import hashlib
import http.server
import threading
import zipfile

import numpy as np
import pytest

from metacurv_jax import data
from metacurv_jax.data.readers import omniglot
from tests.helpers import encode_png

CHARACTERS_BY_ARCHIVE = {
    "images_background": ("Greek/character01", "Gurmukhi/character41", "Hebrew/character02"),
    "images_evaluation": ("Gurmukhi/character42", "Old_Church_Slavonic_(Cyrillic)/character01"),
}


@pytest.fixture
def archive_directory(tmp_path):
    rng = np.random.default_rng(0)
    directory = tmp_path / "archives"
    directory.mkdir()
    for archive_name, characters in CHARACTERS_BY_ARCHIVE.items():
        with zipfile.ZipFile(directory / f"{archive_name}.zip", "w") as archive:
            for character in characters:
                pixels = np.ones((105, 105), bool)
                row, column = rng.integers(10, 60, 2)
                pixels[row : row + 35, column : column + 35] = False  # 1/9 of the image is black.
                archive.writestr(f"{archive_name}/{character}/1.png", encode_png(pixels))
    return directory


@pytest.fixture(autouse=True)
def archive_server(archive_directory, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(omniglot, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        yield
        server.shutdown()


def test_omniglot_downloads_once_and_uses_the_vinyals_split(
    tmp_path, archive_directory, monkeypatch
):
    archive_paths = list(archive_directory.iterdir())
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in archive_paths}
    monkeypatch.setattr(omniglot, "ARCHIVE_CHECKSUMS", checksums)
    cache = data.Cache(tmp_path / "cache")
    splits = data.load_benchmark("omniglot", cache=cache)
    assert set(splits.val.rows) == {"Hebrew/character02"}
    assert set(splits.test.rows) == set(CHARACTERS_BY_ARCHIVE["images_evaluation"])
    assert splits.train.examples.shape[1:] == (28, 28, 1)
    assert splits.train.examples.mean() == pytest.approx(255 / 9, abs=1)  # The image is inverted.

    for path in archive_paths:
        zipfile.ZipFile(path).extractall(tmp_path / "extracted")
        path.unlink()  # A second download would now fail.
    for path in (None, tmp_path / "extracted"):
        reloaded_splits = data.load_benchmark("omniglot", path, cache=cache)
        assert reloaded_splits.test.compute_fingerprint() == splits.test.compute_fingerprint()


def test_download_error_reports_the_archives_and_their_destination(tmp_path, archive_directory):
    cache = data.Cache(tmp_path / "cache")
    with pytest.raises(OSError, match="checksum mismatch"):
        data.load_benchmark("omniglot", cache=cache)
    assert not list((tmp_path / "cache").rglob("*.zip"))
    (archive_directory / "images_background.zip").unlink()
    with pytest.raises(OSError, match=r"Copy images_background\.zip and .* into .*cache.omniglot"):
        data.load_benchmark("omniglot", cache=cache)
