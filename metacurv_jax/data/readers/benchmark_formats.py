"""Readers for the file formats in which the few-shot benchmarks are distributed.

Each `read_*` function is a `FormatReader`. `benchmarks.BENCHMARKS` selects one by file name.
"""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metacurv_jax.data.cache import Example
from metacurv_jax.data.classes import to_text
from metacurv_jax.data.files import File
from metacurv_jax.data.images import is_image
from metacurv_jax.data.readers.pickles import load_pickle
from metacurv_jax.data.readers.tables import parse_csv
from metacurv_jax.data.splits import SPLIT_ALIASES, get_split_by_index


class MatchedFile(NamedTuple):
    """A file whose name matches the pattern of a format.

    Attributes:
        file: The file to read.
        split: The split in the file's name, or None if the name has none.
        all_files: All files of the dataset, for formats that refer to other files.
    """

    file: File
    split: str | None
    all_files: list[File]


FormatReader: TypeAlias = Callable[[MatchedFile], Iterator[Example]]


def read_ren_pickle(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, one of Ren's miniImageNet pickles."""
    content = load_pickle(source.file)
    for class_name, rows in content["class_dict"].items():
        for row in rows:
            yield Example(to_text(class_name), source.split, content["image_data"][row])


def read_labeled_pickle(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, one of Gidaris's or MetaOptNet's pickles."""
    content = load_pickle(source.file)
    class_names = {label: to_text(name) for name, label in content.get("catname2label", {}).items()}
    return _make_examples(content["data"], content["labels"], source.split, class_names)


def read_tiered_images(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, a tieredImageNet image file next to its label pickle.

    The file is one of Ren's pickles of PNG images, or the BGR array that Ren's and MetaOptNet's
    code decompress it to.
    """
    file = source.file
    metadata = load_pickle(_find_sibling_file(source, f"{file.name.partition('_')[0]}_labels.pkl"))
    if file.name.endswith(".npz"):
        images: Iterable[Any] = _load_npz(file)["images"][..., ::-1]
    else:
        images = (np.asarray(png).tobytes() for png in load_pickle(file))
    labels = metadata.get("label_specific", metadata.get("labels"))
    return _make_examples(images, labels, source.split, {})


def read_tadam_npz(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, one of TADAM's FC100 archives."""
    arrays = _load_npz(source.file)
    return _make_examples(arrays["features"], arrays["targets"], source.split, {})


def read_cifar_pickle(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, the `train` or `test` file of `cifar-100-python`."""
    fine_label_names = load_pickle(_find_sibling_file(source, "meta"))["fine_label_names"]
    class_names = dict(enumerate(map(to_text, fine_label_names)))
    content = load_pickle(source.file)
    images = content["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _make_examples(images, content["fine_labels"], None, class_names)


def read_leo_embeddings(source: MatchedFile) -> Iterator[Example]:
    """Yields the embeddings of `source`, one of LEO's pickles, scaled to unit L2 norm."""
    content = load_pickle(source.file)
    embeddings = content["embeddings"].astype(np.float32)
    for key, embedding in zip(content["keys"], embeddings, strict=True):
        class_name = to_text(key).split("-")[1]
        yield Example(class_name, source.split, embedding / np.linalg.norm(embedding))


def read_torchmeta_hdf5(source: MatchedFile) -> Iterator[Example]:
    """Yields the examples of `source`, a Torchmeta HDF5 file of encoded or decoded images."""
    import h5py  # Slow to import, and only this format needs it.

    with source.file.open() as stream, h5py.File(stream) as hdf5_file:
        paths: list[str] = []
        hdf5_file.visit(paths.append)
        for path in (path for path in paths if isinstance(hdf5_file[path], h5py.Dataset)):
            # The top-level group is "datasets", a CIFAR superclass, or an Omniglot archive name.
            group_name, _, class_name = path.partition("/")
            is_inverted = group_name.startswith("images_")
            for image in hdf5_file[path][()]:
                if image.ndim == 1:
                    yield Example(class_name, source.split, image.tobytes())
                else:
                    pixels = image.round().astype(np.uint8)
                    yield Example(class_name, source.split, 255 - pixels if is_inverted else pixels)


def read_csv_manifest(source: MatchedFile) -> Iterator[Example]:
    """Yields the images listed in `source`, one of Ravi and Larochelle's CSV files."""
    table = parse_csv(source.file.read_bytes(), Path(source.file.location), ("filename", "label"))
    rows = zip(table.get_text_column("filename"), table.get_text_column("label"), strict=True)
    return _resolve_manifest(source, ((path, label, source.split) for path, label in rows))


def read_json_manifest(source: MatchedFile) -> Iterator[Example]:
    """Yields the images listed in `source`, one of Chen's or Tseng's JSON files.

    The listed paths are absolute paths on the machine that wrote the file.
    """
    manifest = json.loads(source.file.read_bytes())
    labels = (manifest["label_names"][index] for index in manifest["image_labels"])
    rows = zip(manifest["image_names"], labels, strict=True)
    return _resolve_manifest(source, ((path, label, source.split) for path, label in rows))


def read_cars_devkit(source: MatchedFile) -> Iterator[Example]:
    """Yields the images listed in `source`, the training annotations of Cars, with boxes."""
    from scipy.io import loadmat  # Slow to import, and only this format needs it.

    def load_mat(file: File) -> dict[str, Any]:
        return loadmat(io.BytesIO(file.read_bytes()), squeeze_me=True)

    class_names = load_mat(_find_sibling_file(source, "cars_meta.mat"))["class_names"]
    annotations = load_mat(source.file)["annotations"].tolist()
    entries = (
        (f"cars_train/{name}", str(class_names[class_id - 1]), get_split_by_index(class_id - 1))
        for *_, class_id, name in annotations
    )
    for example, annotation in zip(_resolve_manifest(source, entries), annotations, strict=True):
        left, top, right, bottom = map(int, annotation[:4])
        yield example._replace(box=(left, top, right, bottom))


def label_by_parent_directories(files: list[File], depth: int, revision: int) -> list[Example]:
    """Labels each image by its parent directories, and ignores exact copies of the tree.

    Args:
        files: All files of the dataset.
        depth: The number of innermost directories that make up a class name.
        revision: As for `ImageFormat`.

    Returns:
        One example for each image, without a split.

    Raises:
        ValueError: If `files` contains copies of the dataset whose images differ.
    """
    files_by_name = defaultdict(list)
    for file in files:
        # CUB's segmentation masks are also images in class directories.
        if (
            len(file.parts) > depth
            and "segmentations" not in file.parts
            and is_image(file, revision)
        ):
            label = "/".join(file.parts[-depth - 1 : -1])
            files_by_name[label, file.name.rpartition(".")[0]].append(file)
    return [
        Example(label, None, file)
        for (label, _), candidates in files_by_name.items()
        for file in (candidates if len(candidates) == 1 else _deduplicate_files(candidates))
    ]


def _deduplicate_files(files: list[File]) -> list[File]:
    """Allows same-named files to differ between split directories, but not between copies."""
    copies: dict[tuple[str, ...], dict[bytes, File]] = defaultdict(dict)
    for file in files:
        copy_key = tuple(part for part in file.parts[:-1] if part.lower() not in SPLIT_ALIASES)
        copies[copy_key][file.read_bytes()] = file
    largest_copy = max(copies.values(), key=len)
    if any(not copy.keys() <= largest_copy.keys() for copy in copies.values()):
        locations = " and ".join(file.location for file in files)
        raise ValueError(
            f"{locations} belong to different copies of the dataset. Set the path to one copy."
        )
    return list(largest_copy.values())


def _make_examples(
    images: Iterable[Any], labels: Iterable[int], split: str | None, class_names: dict[int, str]
) -> Iterator[Example]:
    for image, label in zip(images, labels, strict=True):
        # The default name includes the split, because some formats restart at 0 in each split.
        yield Example(class_names.get(label, f"{split} {label}"), split, image)


def _resolve_manifest(
    source: MatchedFile, entries: Iterable[tuple[str, str, str | None]]
) -> Iterator[Example]:
    """Resolves each `(path, label, split)` by file name, and by parent directory if it has one."""
    file_by_path = {file.parts[-depth:]: file for depth in (1, 2) for file in source.all_files}
    for path, label, split in entries:
        parts = PureWindowsPath(path).parts  # It accepts both path separators.
        if (file := file_by_path.get(parts[-2:])) is None:
            raise FileNotFoundError(
                f"{source.file.location} lists {path}, which is missing. "
                "Set the path to a directory that contains both that file and the images."
            )
        yield Example(label, split, file)


def _find_sibling_file(source: MatchedFile, name: str) -> File:
    for candidate in source.all_files:
        if candidate.parts == (*source.file.parts[:-1], name):
            return candidate
    raise FileNotFoundError(
        f"{source.file.location} requires {name}. Add it to the same directory."
    )


def _load_npz(file: File) -> dict[str, np.ndarray]:
    with file.open() as stream:
        return dict(np.load(stream))
