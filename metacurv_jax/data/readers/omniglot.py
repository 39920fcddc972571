"""Download and file listing for Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015; MIT license)."""

from pathlib import Path

from metacurv_jax.data.files import File, list_files

BASE_URL = "https://github.com/brendenlake/omniglot/raw/master/python/"
ARCHIVE_CHECKSUMS = {
    "images_background.zip": "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
    "images_evaluation.zip": "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
}
_ARCHIVE_NAMES = " and ".join(ARCHIVE_CHECKSUMS)
ARCHIVES_HINT = f"Omniglot requires both {_ARCHIVE_NAMES}, as archives or extracted."


def download_archives(directory: Path) -> Path:
    """Downloads the archives that are missing, and verifies their SHA-256 checksums.

    Args:
        directory: The destination directory.

    Returns:
        `directory`.

    Raises:
        OSError: If a download fails or has the wrong checksum.
    """
    import pooch  # Slow to import, and only a download needs it.

    for name, checksum in ARCHIVE_CHECKSUMS.items():
        try:
            pooch.retrieve(BASE_URL + name, f"sha256:{checksum}", name, directory)
        except (OSError, ValueError) as error:
            cause = "checksum mismatch" if "hash" in str(error) else type(error).__name__
            raise OSError(
                f"Cannot download Omniglot ({cause}). Copy {_ARCHIVE_NAMES} from {BASE_URL} "
                f"into {directory}, or set the path to a directory that contains them."
            ) from error
    return directory


def list_files_with_archives(path: Path) -> list[File]:
    """Lists files recursively, replacing each Omniglot archive with its members.

    Args:
        path: A directory or zip archive.

    Returns:
        The files and the archive members.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If an archive is corrupt.
    """
    return [
        member
        for file in list_files(path)
        for member in (list_files(file.location) if file.name in ARCHIVE_CHECKSUMS else [file])
    ]
