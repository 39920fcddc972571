"""The reader for a directory or zip archive with one subdirectory of images for each class."""

import itertools
import logging
from pathlib import Path

import numpy as np

from metacurv_jax.data.cache import Cache, Example, decode_examples
from metacurv_jax.data.classes import Classes, from_arrays
from metacurv_jax.data.copies import drop_copies
from metacurv_jax.data.files import File, list_files
from metacurv_jax.data.images import SUFFIXES, ImageFormat, check_supported, is_image
from metacurv_jax.data.splits import SPLIT_ALIASES

logger = logging.getLogger(__name__)


def read_folder(
    path: str | Path, image_format: ImageFormat, *, pool: bool = False, cache: Cache | None = None
) -> tuple[Classes, dict[str, str]]:
    """Reads images from class directories.

    Args:
        path: A directory or zip archive with the layout `CLASS/IMAGE` or `SPLIT/CLASS/IMAGE`.
        image_format: The image format to decode to.
        pool: Whether to merge the split directories, and assign no splits.
        cache: The cache of decoded examples, or None for the default cache.

    Returns:
        The classes, and a mapping from class name to split, which is empty with `pool` or without
        split directories.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If there is no image, an image is unreadable or outside a class directory, the
            class directories are ambiguous, or a class is in more than one split.
    """
    files = list_images(path, image_format.revision)
    examples = label_by_subdirectory(files, image_format.revision)
    if pool:
        examples = [example._replace(split=None) for example in examples]
    source_key = "folder", str(Path(path).expanduser().resolve()), pool
    return (cache or Cache()).load(source_key, files, lambda: examples, image_format)


def read_labeled_images(
    path: str | Path, image_format: ImageFormat
) -> tuple[np.ndarray, list[str]]:
    """Reads a support set into memory, without a cache.

    Args:
        path: As for `read_folder`. Split directories are merged.
        image_format: The image format to decode to. Copies are dropped unless its revision is 1.

    Returns:
        The images in order of their paths, `(count, size, size, channels)`, and their labels.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: As for `read_folder`.
    """
    examples = label_by_subdirectory(list_images(path))
    images = np.array([image for _, image in decode_examples(examples, image_format)])
    labels = [example.label for example in examples]
    if image_format.revision == 1:
        return images, labels
    rows = np.sort(drop_copies(from_arrays(images, labels)).get_all_rows())
    return images[rows], [labels[row] for row in rows]


def list_images(path: str | Path, revision: int = 2) -> list[File]:
    """Lists image files recursively.

    Args:
        path: A directory, a zip archive or a single image.
        revision: As for `ImageFormat`. The images that revision 1 skips are logged.

    Returns:
        The image files, sorted by path.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If there is no image, or one has an unsupported format, such as HEIC.
    """
    files = [file for file in list_files(path) if is_image(file)]
    if skipped_files := [file for file in files if revision == 1 and not is_image(file, revision)]:
        logger.warning(
            "Skipped %d images that revision 1 does not read, such as %s.",
            *(len(skipped_files), skipped_files[0].location),
        )
        files = [file for file in files if is_image(file, revision)]
    if not files:
        raise ValueError(f"{path} contains no images. Supported suffixes: {' '.join(SUFFIXES)}.")
    for file in files:
        check_supported(file)
    return files


def to_class_key(name: str) -> str:
    """Returns what the spellings of a class name share, in any case and with outer whitespace."""
    return name.strip().casefold()


def label_by_subdirectory(files: list[File], revision: int = 2) -> list[Example]:
    """Labels each image by its outermost directory, after any common prefix and split directory.

    Args:
        files: The image files.
        revision: As for `ImageFormat`. Revision 1 merges nested directories and distinguishes
            spellings, so ambiguous directories are only logged.

    Returns:
        One example for each file, with a split if the layout has split directories. A class that
        is spelled differently in several split directories gets its first spelling.

    Raises:
        ValueError: If a file is not in a class directory, a class has images in several nested
            directories, or the names of two directories in one split differ only in case.
    """
    names_by_depth = zip(*(file.parts[:-2] for file in files), strict=False)
    common_prefix = list(itertools.takewhile(lambda names: len(set(names)) == 1, names_by_depth))
    relative_paths = [file.parts[len(common_prefix) :] for file in files]
    # A class can be named "train", so a split directory must also contain class directories.
    has_splits = any(len(path) > 2 and path[0].lower() in SPLIT_ALIASES for path in relative_paths)
    class_depth = 1 if has_splits else 0
    examples = []
    for file, path in zip(files, relative_paths, strict=True):
        split = SPLIT_ALIASES.get(path[0].lower()) if has_splits else None
        if len(path) < class_depth + 2 or (has_splits and not split):
            parent_hint = " inside train, val or test" if has_splits else ""
            raise ValueError(
                f"{file.location} has no class. "
                f"Move it into a class directory{parent_hint}, or remove it."
            )
        examples.append(Example(path[class_depth], split, file))
    directories = list(dict.fromkeys(path[:-1] for path in relative_paths))
    ambiguity = _describe_ambiguity(directories, class_depth)
    name_by_key = {to_class_key(path[class_depth]): path[class_depth] for path in directories[::-1]}
    if revision == 1:
        if ambiguity or len(name_by_key) < len({example.label for example in examples}):
            logger.warning(
                "Revision 1 merges nested class directories and treats Oak and oak as different "
                "classes, and this data has such directories. Its scores may be wrong."
            )
        return examples
    if ambiguity:
        raise ValueError(f"In {_get_root(files[0], relative_paths[0])}, {ambiguity}")
    return [each._replace(label=name_by_key[to_class_key(each.label)]) for each in examples]


def _describe_ambiguity(directories: list[tuple[str, ...]], class_depth: int) -> str | None:
    """Describes two directories that could be one class or two. Neither guess would be safe."""
    first_by_class: dict[str, tuple[str, ...]] = {}
    first_by_split_and_class: dict[tuple[str, ...], tuple[str, ...]] = {}

    def get_nested_names(directory: tuple[str, ...]) -> list[str]:
        # CLASS/train and CLASS/test hold examples of one class.
        names = map(to_class_key, directory[class_depth + 1 :])
        return [name for name in names if name not in SPLIT_ALIASES]

    for directory in directories:
        key = to_class_key(directory[class_depth])
        sibling = first_by_split_and_class.setdefault((*directory[:class_depth], key), directory)
        if sibling[class_depth] != directory[class_depth]:
            return (
                f"the names of the directories {'/'.join(sibling)!r} and {'/'.join(directory)!r} "
                "differ only in case or whitespace. Merge them if they are one class, and "
                "otherwise rename one."
            )
        first = first_by_class.setdefault(key, directory)
        if get_nested_names(first) != get_nested_names(directory):
            return (
                f"the class {directory[class_depth]!r} has images in both {'/'.join(first)!r} and "
                f"{'/'.join(directory)!r}. If these are different classes, move the nested "
                "directories up to the level of the other classes. Otherwise merge them."
            )
    return None


def _get_root(file: File, relative_path: tuple[str, ...]) -> Path:
    return Path(file.location).parents[len(relative_path) - 1]
