"""Local and `gs://` paths, atomic writes, the protection of users' files, and strict JSON.

`write_output` records each file that it writes as an empty marker in a hidden directory beside the
file. The marker's name is a digest of the file's name and content, so a file that the user has
since edited, replaced or copied to another name has no marker. A marker is created before its file
and is never deleted, so neither a kill nor a concurrent writer leaves an output unrecorded.
"""

import contextlib
import hashlib
import importlib.util
import io
import json
import math
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from etils import epath

PathLike: TypeAlias = str | os.PathLike[str]
AnyPath: TypeAlias = Path | epath.Path

MARKER_DIRECTORY = ".metacurv"
_REMOTE_PREFIX = "gs://"

# Otherwise an installed TensorFlow serves gs:// paths. `epath` reads this at its first use for any
# path, even a local one.
os.environ.setdefault("EPATH_USE_TF", "false")


def to_path(path: PathLike) -> AnyPath:
    """Converts a flag or an argument to a path.

    A local path stays a `pathlib.Path`, because `epath` would read `/s3/runs` as `s3://runs`.

    Args:
        path: A local path, in which `~` is expanded, or `gs://BUCKET/PATH`.

    Returns:
        An `epath.Path` for `gs://`, and otherwise a `pathlib.Path`.

    Raises:
        ValueError: If `path` is another kind of URL, or the packages for `gs://` are missing.
    """
    text = os.fspath(path)
    if re.match(f"{_REMOTE_PREFIX}[^/]", text):
        _configure_gcsfs(text)
        return epath.Path(text)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):  # pathlib turns gs://b into gs:/b.
        raise ValueError(
            f"{text} is neither a local path nor gs://BUCKET/PATH. Use one of these, and in Python "
            "pass a gs:// path as a string."
        )
    return Path(text).expanduser()


def is_remote(path: PathLike) -> bool:
    """Returns whether `path` is in an object store, which has no directories, links or appends."""
    return os.fspath(path).startswith(_REMOTE_PREFIX)


def resolve_path(path: PathLike) -> AnyPath:
    """Returns `to_path(path)` as an absolute path without symbolic links.

    `epath.Path.resolve` would turn a remote path into a local one.
    """
    return to_path(path) if is_remote(path) else Path(os.path.realpath(to_path(path)))


def make_directory(path: AnyPath) -> None:
    """Creates a local directory and its parents, unless it exists. A remote one needs nothing."""
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)


def list_directory(path: AnyPath) -> list[AnyPath]:
    """Returns the entries of a directory in sorted order, or none if it does not exist."""
    try:
        return sorted(path.iterdir())
    except FileNotFoundError:
        return []


def check_output(
    path: PathLike, *, overwrite: bool = False, inputs: Iterable[PathLike] = (), owner: str = ""
) -> None:
    """Checks that `write_output` may write a file. Call it before long work.

    Args:
        path: The file to create or replace.
        overwrite: Whether to permit replacing a file that `write_output` did not write.
        inputs: The files and directories that the command reads. Links to them count as well. A
            directory covers every file below it, except earlier outputs of the same `owner`.
        owner: Separates groups of outputs: a file of another owner counts as the user's.

    Raises:
        ValueError: If `path` is an input, is not a regular file, or is a file of the user's and
            `overwrite` is false.
    """
    path, input_paths = to_path(path), list(map(to_path, inputs))
    _reject_inputs(path, input_paths)
    if not (path.exists() or (not is_remote(path) and path.is_symlink())):
        return
    if path.exists():
        if not path.is_file():
            raise ValueError(f"The output {path} is not a regular file. Choose another path.")
        if _get_marker_path(path, path.read_bytes(), owner).exists():
            return
    for input_path in input_paths:
        if not is_remote(path) and not is_remote(input_path):
            _reject_inputs(path, _iterate_files(input_path))
        elif str(path).startswith(f"{input_path}/"):
            _reject_inputs(path, [path])
    if not overwrite:
        raise ValueError(
            f"{path} exists, and is not an unmodified output of this command. Move it, choose "
            "another path, or pass --overwrite to replace it."
        )


def write_output(
    path: PathLike,
    content: bytes,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    owner: str = "",
) -> None:
    """Writes an output of a command atomically, and records that it may be replaced later.

    Args:
        path: The file to create or replace. Its directory is created if missing.
        content: The new content.
        overwrite: As for `check_output`.
        inputs: As for `check_output`.
        owner: As for `check_output`.

    Raises:
        ValueError: If `check_output` fails.
        OSError: If the write fails. The previous content then remains.
    """
    path = to_path(path)
    check_output(path, overwrite=overwrite, inputs=inputs, owner=owner)
    record_output(path, content, owner=owner)
    write_file(path, content)


def record_output(path: AnyPath, content: bytes, *, owner: str = "") -> None:
    """Records that `write_output` may replace `path` whenever it holds `content`.

    Args:
        path: An output file, such as one that an earlier release wrote without a record.
        content: The content of that file.
        owner: As for `check_output`.
    """
    marker_path = _get_marker_path(path, content, owner)
    with report_write_errors(path):
        make_directory(marker_path.parent)
        marker_path.touch()


def write_file(path: AnyPath, content: bytes) -> None:
    """Replaces a file atomically and unconditionally. Commands' outputs use `write_output`.

    Args:
        path: The file to create or replace. Its directory must exist.
        content: The new content.

    Raises:
        OSError: If the write fails. The previous content then remains.
    """
    with report_write_errors(path):
        if is_remote(path):  # An object becomes visible only when its upload is complete.
            path.write_bytes(content)
            return
        # The host name and the process ID separate concurrent writers on a shared file system.
        temporary_path = path.with_name(f".{path.name}.{platform.node()}.{os.getpid()}")
        try:
            with temporary_path.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def report_write_errors(path: AnyPath) -> Iterator[None]:
    """Adds `path` to the message of an `OSError`, which names no file after a failed `write`."""
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error


def read_json(path: AnyPath) -> Any:
    """Reads a JSON file.

    Args:
        path: The file.

    Returns:
        The parsed value.

    Raises:
        ValueError: If the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Restore it from a backup.") from error


def write_json(path: AnyPath, value: Any) -> None:
    """Writes `encode_json(value)` with `write_file`."""
    write_file(path, encode_json(value))


def encode_json(value: Any) -> bytes:
    """Returns the content of an indented JSON file, for a value that `to_json` accepts."""
    # The bytes of a path that is not UTF-8 become JSON escapes, which decode to the same path.
    return (to_json(value, indent=2) + "\n").encode(errors="backslashreplace")


def encode_arrays(arrays: dict[str, Any]) -> bytes:
    """Returns the content of an uncompressed `.npz` archive of arrays by name."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def to_json(value: Any, indent: int | None = None) -> str:
    """Serializes a value as strict JSON.

    Args:
        value: Nested dictionaries, lists, tuples and scalars.
        indent: The indentation width, or None for a single line.

    Returns:
        The JSON text, with null for each NaN or infinity.
    """
    return json.dumps(_replace_non_finite(value), indent=indent, ensure_ascii=False)


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _configure_gcsfs(path: str) -> None:
    if not importlib.util.find_spec("gcsfs"):
        raise ValueError(f"{path} needs the package gcsfs. Install metacurv-jax[gcs].")
    import fsspec  # Deferred, because local paths do not need it.

    # A cached listing would hide the objects that TensorStore and other jobs have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def _get_marker_path(path: AnyPath, content: bytes, owner: str) -> AnyPath:
    digest = hashlib.sha256(os.fsencode(f"{owner}/{path.name}/"))
    digest.update(content)
    return path.parent / MARKER_DIRECTORY / digest.hexdigest()


def _reject_inputs(path: AnyPath, input_paths: Iterable[AnyPath]) -> None:
    identity = _get_file_identity(path)
    for input_path in input_paths:
        if _get_file_identity(input_path) == identity:
            raise ValueError(
                f"The output {path} would replace the input {input_path}. Choose another path."
            )


def _get_file_identity(path: AnyPath) -> object:
    """Returns a value that is equal for all paths and links of one file, existing or not."""
    if is_remote(path) or not path.exists():
        return str(resolve_path(path))
    status = path.stat()
    return status.st_dev, status.st_ino


def _iterate_files(directory: AnyPath) -> Iterator[AnyPath]:
    """Yields the files below a local directory, through symbolic links. A file yields nothing."""
    visited_directories = set()
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        if (identity := _get_file_identity(Path(root))) in visited_directories:
            subdirectories.clear()
        else:
            visited_directories.add(identity)
            yield from (Path(root) / name for name in names)
