"""An on-disk cache that decodes a dataset once, in parallel, into a memory-mapped file."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeAlias

import filelock
import numpy as np
import platformdirs

from metacurv_jax.core.hardware import count_usable_cores
from metacurv_jax.data.classes import Classes, compute_digest, group_by_label
from metacurv_jax.data.files import File
from metacurv_jax.data.images import Box, ImageFormat, check_image_format, decode_image

_DECODER_VERSION = 1  # Increment it when the same file would decode to different pixels.
_MAX_BATCH_SIZE = 128
_MAX_BATCH_PIXEL_COUNT = 2**22
_MAX_WORKER_COUNT = 16
_PENDING_BATCHES_PER_WORKER = 4
_VERIFIED_ROW_COUNT = 256
_INVALID_ENTRY_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
_ENTRY_FILE_NAME = re.compile(r"[0-9a-f]{20}\.(bin|npz|partial\.npz)")


class Example(NamedTuple):
    """One example from a reader, before decoding.

    Attributes:
        label: The class name.
        split: `"train"`, `"val"` or `"test"`, or None if the source assigns no split.
        content: An image file, an encoded image, or an array.
        box: The region of the image to keep, or None for all of it.
    """

    label: str
    split: str | None
    content: File | bytes | np.ndarray
    box: Box | None = None


ProgressWrapper: TypeAlias = Callable[[Iterable[Example]], Iterable[Example]]


class Cache(NamedTuple):
    """A cache of decoded datasets and downloads.

    Attributes:
        directory: The root of the cache. None selects the user's cache directory.
        progress: Wraps the iterable of examples during decoding, for example `tqdm`.
    """

    directory: str | Path | None = None
    progress: ProgressWrapper = iter

    @property
    def path(self) -> Path:
        """The root of the cache, with the default applied and `~` expanded."""
        return Path(self.directory or platformdirs.user_cache_path("metacurv-jax")).expanduser()

    def load(
        self,
        source_key: object,
        files: list[File],
        read_fn: Callable[[], Iterable[Example]],
        image_format: ImageFormat | None,
    ) -> tuple[Classes, dict[str, str]]:
        """Loads a dataset from the cache, and decodes it first on a cache miss.

        Args:
            source_key: Identifies the dataset. Its `repr` is hashed, so it must be stable.
            files: The source files. A change to any of them invalidates the entry.
            read_fn: Returns the examples. It is called only on a cache miss.
            image_format: The format to decode to, or None to store arrays unchanged.

        Returns:
            The classes, with memory-mapped examples, and a mapping from class name to split for
            the classes whose examples have a split.

        Raises:
            ValueError: If there is no example, an image cannot be decoded, or a class is in more
                than one split.
            OSError: If the entry is missing and the cache cannot be written.
        """
        if image_format:
            check_image_format(image_format)
        entry_directory = self.path / "decoded" / _hash_source(source_key, image_format)
        file_states = [(file.parts, file.size, file.change_token) for file in files]
        content_key = _hash_text(ascii((_DECODER_VERSION, file_states)))
        array_path = entry_directory / f"{content_key}.bin"
        index_path = entry_directory / f"{content_key}.npz"
        # The index appears atomically, so a hit needs no lock, and works in a read-only cache.
        with contextlib.suppress(*_INVALID_ENTRY_ERRORS):
            return _read_entry(array_path, index_path)
        with self._lock_entry(entry_directory):
            with contextlib.suppress(*_INVALID_ENTRY_ERRORS):  # Another process has written it.
                return _read_entry(array_path, index_path)
            _remove_entry_files(entry_directory)
            try:
                _write_entry(self.progress(read_fn()), image_format, array_path, index_path)
            except BaseException:
                _remove_entry_files(entry_directory)
                raise
            return _read_entry(array_path, index_path)

    @contextlib.contextmanager
    def _lock_entry(self, entry_directory: Path) -> Iterator[None]:
        """Locks an entry for writing, and names the cache in its own I/O errors."""
        is_locked = False
        try:
            entry_directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(entry_directory.with_suffix(".lock")):
                is_locked = True
                yield
        except OSError as error:
            is_entry_file = str(error.filename).startswith(str(entry_directory))
            if is_locked and not is_entry_file and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise  # It concerns a source file.
            raise OSError(
                f"Cannot write to the cache directory {self.path}: {error.strerror or error}. "
                "Set data.cache to a writable directory with free space."
            ) from error


def decode_examples(
    examples: Iterable[Example], image_format: ImageFormat | None
) -> Iterator[tuple[Example, np.ndarray]]:
    """Decodes examples in a thread pool, with a bounded number of them in memory.

    Args:
        examples: The examples to decode.
        image_format: The format to decode to, or None to pass arrays through unchanged.

    Yields:
        Each example and its array, in input order. An image has shape `(size, size, channels)`.

    Raises:
        ValueError: If an image cannot be decoded.
    """

    def decode_batch(batch: list[Example]) -> list[tuple[Example, np.ndarray]]:
        return [(example, _decode_example(example, image_format)) for example in batch]

    worker_count = min(count_usable_cores(), _MAX_WORKER_COUNT)
    max_pending_count = _PENDING_BATCHES_PER_WORKER * worker_count
    pixel_count = max(1, image_format.size) ** 2 if image_format else 1
    batch_size = min(max(1, _MAX_BATCH_PIXEL_COUNT // pixel_count), _MAX_BATCH_SIZE)
    example_iterator = iter(examples)
    batches = iter(lambda: list(itertools.islice(example_iterator, batch_size)), [])
    with ThreadPoolExecutor(worker_count) as executor:
        while pending_batches := list(itertools.islice(batches, max_pending_count)):
            yield from itertools.chain.from_iterable(executor.map(decode_batch, pending_batches))


def _decode_example(example: Example, image_format: ImageFormat | None) -> np.ndarray:
    content = example.content
    if image_format is None:
        return np.asarray(content)
    location = content.location if isinstance(content, File) else f"an image of {example.label!r}"
    return decode_image(content, image_format, location, example.box)


def _read_entry(array_path: Path, index_path: Path) -> tuple[Classes, dict[str, str]]:
    with np.load(index_path) as index:
        class_indices, digests = index["labels"], index["digests"]
        metadata = json.loads(index["about"][()])
    shape = (len(class_indices), *metadata["shape"])
    examples = np.memmap(array_path, metadata["dtype"], "r", shape=shape)
    _verify_examples(examples, digests, array_path, index_path)
    class_names = list(metadata["splits"])
    labels = [class_names[class_index] for class_index in class_indices.tolist()]
    split_by_class = {name: split for name, split in metadata["splits"].items() if split}
    return group_by_label(examples, digests, labels), split_by_class


def _verify_examples(
    examples: np.ndarray, digests: np.ndarray, array_path: Path, index_path: Path
) -> None:
    """Hashes evenly spaced examples, or all of them if the array is newer than its index."""
    is_modified = array_path.stat().st_mtime_ns > index_path.stat().st_mtime_ns
    row_count = len(examples) if is_modified else min(len(examples), _VERIFIED_ROW_COUNT)
    for row in np.linspace(0, len(examples) - 1, row_count).round().astype(int):
        if compute_digest(examples[row]) != int(digests[row]):
            raise ValueError(f"Example {row} of {array_path} does not match its digest.")
    if is_modified:  # The cache was only copied, so later starts can be fast again.
        with contextlib.suppress(OSError):
            os.utime(index_path)


def _remove_entry_files(entry_directory: Path) -> None:
    for path in entry_directory.iterdir():
        if _ENTRY_FILE_NAME.fullmatch(path.name):
            path.unlink()


def _write_entry(
    examples: Iterable[Example],
    image_format: ImageFormat | None,
    array_path: Path,
    index_path: Path,
) -> None:
    """Writes the index last and atomically, so an interrupted write is a cache miss."""
    class_indices, digests = [], []
    index_by_class: dict[str, int] = {}
    split_by_class: dict[str, str | None] = {}
    with array_path.open("wb") as stream:
        for example, array in decode_examples(examples, image_format):
            if split_by_class.setdefault(example.label, example.split) != example.split:
                raise ValueError(
                    f"Class {example.label!r} is in both {split_by_class[example.label]} and "
                    f"{example.split}, but few-shot splits must be disjoint. Keep it in one split, "
                    "or set data.resplit to merge the split directories and split by class."
                )
            stream.write(array.tobytes())
            class_indices.append(index_by_class.setdefault(example.label, len(index_by_class)))
            digests.append(compute_digest(array))
        stream.flush()
        os.fsync(stream.fileno())
    if not class_indices:
        raise ValueError("The files contain no examples of this dataset. Check the path.")
    metadata = {"splits": split_by_class, "shape": array.shape, "dtype": array.dtype.name}
    temporary_path = index_path.with_suffix(".partial.npz")
    # The array names and the metadata keys are the file format of existing caches.
    np.savez(
        temporary_path,
        labels=class_indices,
        digests=np.array(digests, np.uint64),
        about=json.dumps(metadata),
    )
    temporary_path.replace(index_path)


def _hash_source(source_key: object, image_format: ImageFormat | None) -> str:
    # Entries of revision 1 predate that field. They hold the pixels that stored runs trained on.
    return _hash_text(re.sub(r", revision=1\)\)$", "))", ascii((source_key, image_format))))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
