"""The registry of few-shot benchmarks, and a loader that detects their file layout."""

import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from metacurv_jax.data.cache import Cache, Example
from metacurv_jax.data.files import File, list_files
from metacurv_jax.data.images import ImageFormat
from metacurv_jax.data.readers import benchmark_formats as formats
from metacurv_jax.data.readers import omniglot
from metacurv_jax.data.readers.benchmark_formats import FormatReader, MatchedFile
from metacurv_jax.data.splits import (
    SPLIT_ALIASES,
    SPLITS,
    Splits,
    get_published_split,
    split_by_assignment,
)

logger = logging.getLogger(__name__)


class Benchmark(NamedTuple):
    """The specification of a few-shot benchmark.

    Attributes:
        image_format: The standard preprocessing, or None if the examples are feature vectors.
        class_counts: The published number of training, validation and test classes, or None if
            only the files define the split.
        readers: A mapping from file name pattern to reader, in priority order. A pattern's first
            group captures the split. If no pattern matches, the layout is class directories.
        rotate: Whether episodes rotate each class by a random multiple of 90 degrees.
    """

    image_format: ImageFormat | None
    class_counts: tuple[int, int, int] | None
    readers: dict[str, FormatReader]
    rotate: bool = False


_PARSE_ERRORS = (
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    zipfile.BadZipFile,
    json.JSONDecodeError,
)
_LAYOUT_HINT = "See docs/data.md for the supported layouts."
_SPLIT_PATTERN = "(train|val|validation|test)"
_HDF5_READERS = {rf"{_SPLIT_PATTERN}_data\.hdf5": formats.read_torchmeta_hdf5}
_JSON_READERS = {r"(base|val|novel)\.json": formats.read_json_manifest}
_CIFAR_READERS = {
    "train|test": formats.read_cifar_pickle,
    r"data\.hdf5": formats.read_torchmeta_hdf5,
}

BENCHMARKS = {
    "omniglot": Benchmark(
        ImageFormat(28, grey=True, invert=True),
        (1028, 172, 423),
        {r"data\.hdf5": formats.read_torchmeta_hdf5},
        rotate=True,
    ),
    "miniimagenet": Benchmark(
        ImageFormat(84),
        (64, 16, 20),
        {
            rf"mini-imagenet-cache-{_SPLIT_PATTERN}\.pkl": formats.read_ren_pickle,
            # Excludes train_phase_val and train_phase_test: extra images of the training classes.
            r"miniImageNet_category_split_(train(?=_phase_train)|val|test)(?:_phase_train)?"
            r"\.pickle": formats.read_labeled_pickle,
            **_HDF5_READERS,
            rf"{_SPLIT_PATTERN}\.csv": formats.read_csv_manifest,
            **_JSON_READERS,
        },
    ),
    "tieredimagenet": Benchmark(
        ImageFormat(84),
        (351, 97, 160),
        {
            rf"{_SPLIT_PATTERN}_images_png\.pkl": formats.read_tiered_images,
            rf"{_SPLIT_PATTERN}_images\.npz": formats.read_tiered_images,
            **_HDF5_READERS,
        },
    ),
    "cifar_fs": Benchmark(
        ImageFormat(32),
        (64, 16, 20),
        {rf"CIFAR_FS_{_SPLIT_PATTERN}\.pickle": formats.read_labeled_pickle, **_CIFAR_READERS},
    ),
    "fc100": Benchmark(
        ImageFormat(32),
        (60, 20, 20),
        {
            rf"FC100_{_SPLIT_PATTERN}\.pickle": formats.read_labeled_pickle,
            rf"few-shot-{_SPLIT_PATTERN}\.npz": formats.read_tadam_npz,
            **_CIFAR_READERS,
        },
    ),
    "cub": Benchmark(ImageFormat(84, zoom=1.5), (100, 50, 50), {**_HDF5_READERS, **_JSON_READERS}),
    "cars": Benchmark(
        ImageFormat(84),
        (98, 49, 49),
        {**_HDF5_READERS, r"cars_train_annos\.mat": formats.read_cars_devkit, **_JSON_READERS},
    ),
    "leo_embeddings": Benchmark(
        None, None, {rf"{_SPLIT_PATTERN}_embeddings\.pkl": formats.read_leo_embeddings}
    ),
}
"""The preprocessing, class counts and file formats of each benchmark of `load_benchmark`."""


def load_benchmark(
    name: str,
    path: str | Path | None = None,
    *,
    size: int | None = None,
    crop: bool = False,
    crop_cars: bool = False,
    revision: int = 2,
    cache: Cache | None = None,
) -> Splits:
    """Loads a benchmark with its published class split.

    Logs a warning if the class counts differ from the published ones.

    Args:
        name: A key of `BENCHMARKS`.
        path: A directory or zip archive that contains the files, at any depth. It is optional
            only for Omniglot, which is then downloaded into the cache.
        size: The image height and width, or None for the benchmark's standard size.
        crop: Whether to use the central square of each image, where the standard preprocessing
            resizes the whole image.
        crop_cars: Whether to crop each image of Cars to its bounding box, if the files include the
            devkit. The log says whether they do. Other benchmarks ignore it.
        revision: As for `ImageFormat`. With 1, copied examples are kept.
        cache: The cache of decoded examples, or None for the default cache.

    Returns:
        The training, validation and test classes.

    Raises:
        ValueError: If `name` is unknown, a required `path` is not given, the layout is
            unsupported, a file is corrupt, or a split is empty.
        OSError: If `path` or a file that the layout requires is missing, or the download fails.
    """
    if name not in BENCHMARKS:
        raise ValueError(f"Unknown benchmark {name!r}. Use one of: {', '.join(BENCHMARKS)}.")
    if not path and name != "omniglot":
        raise ValueError(f"path is required for {name}, which is never downloaded, got {path!r}.")
    cache = cache or Cache()
    root = Path(path or omniglot.download_archives(cache.path / "omniglot")).expanduser()
    files = omniglot.list_files_with_archives(root) if name == "omniglot" else list_files(root)
    uses_boxes = crop_cars and name == "cars" and _check_cars_boxes(root, files)

    def read_examples() -> Iterable[Example]:
        examples = _read_examples(name, root, files, revision)
        return examples if uses_boxes else (example._replace(box=None) for example in examples)

    classes, split_by_class = cache.load(
        source_key=(name, str(root.resolve()), *(["boxes"] if uses_boxes else [])),
        files=files,
        read_fn=read_examples,
        image_format=get_image_format(name, size, crop=crop, revision=revision),
    )
    splits = split_by_assignment(classes, split_by_class, keep_copies=revision == 1)
    _check_class_counts(name, splits, root)
    return splits


def get_image_format(
    name: str, size: int | None, *, crop: bool = False, revision: int = 2
) -> ImageFormat | None:
    """Returns the preprocessing of a benchmark.

    Args:
        name: A key of `BENCHMARKS`.
        size: The image height and width, or None for the benchmark's standard size.
        crop: As for `load_benchmark`.
        revision: As for `ImageFormat`.

    Returns:
        The image format, or None if the examples are feature vectors.
    """
    image_format = BENCHMARKS[name].image_format
    if image_format is None:
        return None
    zoom = image_format.zoom or (1 if crop else None)
    return image_format._replace(size=size or image_format.size, zoom=zoom, revision=revision)


def _check_cars_boxes(root: Path, files: list[File]) -> bool:
    """Logs and returns whether the layout that `_read_examples` selects has bounding boxes."""
    reader, _ = next(_find_formats("cars", files), (None, None))
    if reader is formats.read_cars_devkit:
        logger.info("The images of %s are cropped to the devkit's bounding boxes.", root)
    elif reader is formats.read_torchmeta_hdf5:
        logger.info("The images of %s are used as stored. SHOT's HDF5 files are cropped.", root)
    else:
        logger.warning(
            "%s has no bounding boxes (cars_train_annos.mat), so its whole images are used, and "
            "scores are not comparable with SHOT's.",
            root,
        )
    return reader is formats.read_cars_devkit


def _check_class_counts(name: str, splits: Splits, root: Path) -> None:
    class_counts = tuple(len(classes.rows) for classes in splits)
    expected_counts = BENCHMARKS[name].class_counts
    if not all(class_counts):
        hint = omniglot.ARCHIVES_HINT if name == "omniglot" else "Add the files of that split."
        raise ValueError(f"{root} has no {SPLITS[class_counts.index(0)]} class of {name}. {hint}")
    if expected_counts and class_counts != expected_counts:
        logger.warning(
            "%s has %s classes, but %s has %s, so scores are not comparable with published ones.",
            *(root, class_counts, name, expected_counts),
        )


def _read_examples(name: str, root: Path, files: list[File], revision: int) -> Iterable[Example]:
    """Reads the first format whose pattern matches a file, or else the class directories."""
    depth = 2 if name == "omniglot" else 1
    labeled_images = formats.label_by_parent_directories(files, depth, revision)
    directory_examples = _assign_splits(name, labeled_images)
    for reader, sources in _find_formats(name, files):
        # MAML's script moves the images into class directories, and leaves stale CSV files.
        if reader is formats.read_csv_manifest and directory_examples:
            continue
        directories = sorted({"/".join(source.file.parts[:-1]) for source in sources})
        if len(directories) > 1:
            raise ValueError(
                f"{root} contains several copies of {name}, in {directories}. "
                "Set the path to one copy."
            )
        return (example for source in sources for example in _read_file(name, reader, source))
    if not directory_examples:
        hint = omniglot.ARCHIVES_HINT if name == "omniglot" else _LAYOUT_HINT
        raise ValueError(f"{root} does not contain {name} in a supported layout. {hint}")
    return directory_examples


def _find_formats(name: str, files: list[File]) -> Iterator[tuple[FormatReader, list[MatchedFile]]]:
    """Yields each reader of the benchmark `name` with its matching files, in order of priority."""
    for pattern, reader in BENCHMARKS[name].readers.items():
        if sources := _match_files(pattern, files):
            yield reader, sources


def _match_files(pattern: str, files: list[File]) -> list[MatchedFile]:
    return [
        MatchedFile(file, SPLIT_ALIASES[match[1]] if match.lastindex else None, files)
        for file in files
        if (match := re.fullmatch(pattern, file.name))
    ]


def _read_file(name: str, reader: FormatReader, source: MatchedFile) -> list[Example]:
    try:
        examples = list(reader(source))
    except _PARSE_ERRORS as error:
        raise ValueError(
            f"{source.file.location} does not have the format that its name implies ({error!r}). "
            f"Use the original file. {_LAYOUT_HINT}"
        ) from error
    return _assign_splits(name, examples)


def _assign_splits(name: str, examples: list[Example]) -> list[Example]:
    """Prefers the published split to the file's split, and drops examples that have neither."""
    if BENCHMARKS[name].class_counts is not None:
        labels = {example.label for example in examples}
        published_splits = {label: get_published_split(name, label) for label in labels}
        examples = [
            example._replace(split=published_splits[example.label] or example.split)
            for example in examples
        ]
    return [example for example in examples if example.split]
