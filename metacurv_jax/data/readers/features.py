"""The reader for an .npz file with examples `x` and labels `y`."""

import zipfile
from pathlib import Path

import numpy as np

from metacurv_jax.data.cache import Example, decode_examples
from metacurv_jax.data.classes import Classes, from_arrays, to_examples, to_label_names, to_text
from metacurv_jax.data.files import expand_existing_path
from metacurv_jax.data.images import ImageFormat
from metacurv_jax.data.splits import SPLIT_ALIASES, SPLITS


def read_features(path: str | Path) -> tuple[Classes, dict[str, str]]:
    """Reads labeled examples from an .npz file.

    Args:
        path: A file with the arrays `x`, `(example_count, ...)`, and `y`, `(example_count,)`. An
            optional array `split`, `(example_count,)`, names the split of each example.

    Returns:
        The classes, and a mapping from class name to split, which is empty without `split`.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If an array is missing or invalid, or a class does not have one valid split.
    """
    arrays = load_arrays(path, "x", "y")
    classes = from_arrays(arrays["x"], arrays["y"])
    if "split" not in arrays:
        return classes, {}
    if arrays["split"].size != len(arrays["x"]):
        raise ValueError(
            f"In {path}, split must have one value for each of {len(arrays['x'])} examples, got "
            f"shape {arrays['split'].shape}."
        )
    split_names = [to_text(name).strip().lower() for name in arrays["split"].flat]
    example_splits = np.array([SPLIT_ALIASES.get(name, name) for name in split_names])
    split_by_class = {}
    for name, rows in classes.rows.items():
        class_splits = sorted(set(example_splits[rows].tolist()))
        if len(class_splits) > 1 or class_splits[0] not in SPLITS:
            raise ValueError(
                f"In {path}, class {name!r} has the split values {class_splits}. "
                "All rows of a class must have the same split: train, val or test."
            )
        split_by_class[name] = class_splits[0]
    return classes, split_by_class


def load_arrays(
    path: str | Path, *required_names: str, has_labels: bool = True
) -> dict[str, np.ndarray]:
    """Loads and validates the arrays `x`, `y` and `split` of an .npz file.

    Args:
        path: The file. Its array names are matched ignoring case.
        *required_names: The arrays that must exist. They must include `"x"`.
        has_labels: Whether a required `y` holds class labels, and not regression targets.

    Returns:
        Those of the three arrays that exist. `x` is converted by `to_examples`, and labels by
        `to_label_names`.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is not an .npz file, or an array is missing or invalid.
    """
    path = expand_existing_path(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file. Write it with numpy.savez(file, x=x, y=y).")
    try:
        arrays = _read_npz(path, required_names)
        arrays["x"] = to_examples(arrays["x"])
        if has_labels and "y" in required_names:
            arrays["y"] = np.array(to_label_names(arrays["y"], len(arrays["x"])))
    except (ValueError, zipfile.BadZipFile) as error:
        cause = str(error)
        if "allow_pickle" in cause:
            cause = (
                "It contains pickled Python objects, which could execute code. "
                "Save labels as y.astype(str)."
            )
        raise ValueError(f"Cannot load {path}. {cause}") from error
    return arrays


def convert_images(images: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """Converts an array of images as if each were an image file.

    Args:
        images: uint8 pixels, `(count, height, width, channels)`.
        image_format: The output format.

    Returns:
        uint8 pixels, `(count, size, size, channels)`.

    Raises:
        ValueError: If the images have more than 4 channels.
    """
    # Pillow takes grayscale images without a channel axis.
    images = images[..., 0] if images.shape[-1] == 1 else images
    examples = (Example(f"x[{index}]", None, image) for index, image in enumerate(images))
    return np.array([image for _, image in decode_examples(examples, image_format)])


def _read_npz(path: Path, required_names: tuple[str, ...]) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        key_by_name = {key.lower(): key for key in archive}
        if missing_names := [name for name in required_names if name not in key_by_name]:
            raise ValueError(
                f"It has the arrays {list(archive)} but no {missing_names[0]}. "
                "Save an array with that name."
            )
        names = [name for name in ("x", "y", "split") if name in key_by_name]
        return {name: archive[key_by_name[name]] for name in names}
