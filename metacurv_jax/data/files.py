"""A uniform file listing for a directory, a zip archive or a single file."""

import contextlib
import functools
import os
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

_SYSTEM_DIRECTORY_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_ZIP_UTF8_FLAG = 0x800


class File(NamedTuple):
    """A file on disk or a member of a zip archive.

    Attributes:
        parts: The components of the path relative to the listed root, in Unicode NFC.
        location: The full path, including that of the archive for a zip member.
        size: The size in bytes. It is 0 for a dangling link, which fails only when it is opened.
        change_token: A timestamp or CRC that changes whenever the content changes.
        open: Opens the file as a binary stream.
    """

    parts: tuple[str, ...]
    location: str
    size: int
    change_token: int
    open: Callable[[], IO[bytes]]

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.parts[-1]

    def read_bytes(self) -> bytes:
        """Returns the content of the file."""
        with self.open() as stream:
            return stream.read()


def expand_existing_path(path: str | Path) -> Path:
    """Expands `~` in a path and checks that the path exists.

    Args:
        path: A path from the user.

    Returns:
        The expanded path.

    Raises:
        FileNotFoundError: If the path does not exist.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"Path {path} does not exist. Check its spelling.")
    return path


def list_files(path: str | Path) -> list[File]:
    """Lists files recursively, excluding hidden files and operating system metadata.

    Args:
        path: A directory, a zip archive or a single file.

    Returns:
        The files, sorted by `File.parts`.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If `path` is a corrupt zip archive.
    """
    path = expand_existing_path(path)
    if path.is_dir():
        return sorted(
            _scan_directory(str(path), (), {os.path.realpath(path)}), key=lambda file: file[:2]
        )
    if path.suffix.lower() == ".zip":
        return sorted(_scan_archive(path), key=lambda file: file.parts)
    return [_stat_file((path.name,), str(path))]


def _scan_directory(directory: str, parts: tuple[str, ...], ancestors: set[str]) -> Iterator[File]:
    """Follows symbolic links, except those to `ancestors`, which would form a cycle."""
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not _is_ignored_name(entry.name)]
    for entry in entries:
        entry_parts = (*parts, _normalize_unicode(entry.name))
        if entry.is_symlink() and not Path(entry).exists():
            yield File(entry_parts, entry.path, 0, 0, functools.partial(_open_file, entry.path))
        elif not entry.is_dir():
            yield _stat_file(entry_parts, entry.path)
        elif (real_path := os.path.realpath(entry)) not in ancestors:
            yield from _scan_directory(entry.path, entry_parts, ancestors | {real_path})


def _stat_file(parts: tuple[str, ...], location: str) -> File:
    status = os.stat(location)  # noqa: PTH116 (Path objects would double the time of a listing)
    change_token = max(status.st_mtime_ns, status.st_ctime_ns)
    return File(parts, location, status.st_size, change_token, lambda: _open_file(location))


def _open_file(location: str) -> IO[bytes]:
    return Path(location).open("rb")


def _scan_archive(path: Path) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{path} is truncated or is not a zip archive. Copy or download it again."
        ) from error
    for member in archive.infolist():
        name = member.filename
        if not (name.isascii() or member.flag_bits & _ZIP_UTF8_FLAG):
            with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag.
                name = name.encode("cp437").decode()
        parts = tuple(_normalize_unicode(name).replace("\\", "/").removeprefix("./").split("/"))
        if parts[-1] and not any(map(_is_ignored_name, parts)):
            open_fn = functools.partial(archive.open, member)
            yield File(parts, f"{path}/{'/'.join(parts)}", member.file_size, member.CRC, open_fn)


def _is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORY_NAMES


def _normalize_unicode(name: str) -> str:
    """Converts to NFC, because macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)
