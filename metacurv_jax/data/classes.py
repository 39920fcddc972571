"""Examples grouped by class: the in-memory representation of every dataset."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_SAMPLE_DIGESTS_PER_CLASS = 4


@dataclasses.dataclass(frozen=True)
class Classes:
    """A subset of a dataset's classes, with the examples of each.

    Classes and their rows are ordered by content digest, not by name, so the same examples give
    the same episodes in any file layout.

    Attributes:
        examples: All examples of the dataset, `(example_count, ...)`, possibly memory-mapped.
            Images are uint8, `(example_count, height, width, channels)`.
        digests: A uint64 hash of each example, `(example_count,)`.
        rows: A mapping from class name to the indices of that class's examples.
    """

    examples: np.ndarray
    digests: np.ndarray
    rows: dict[str, np.ndarray]

    def select(self, names: Iterable[str]) -> "Classes":
        """Selects classes by name, without copying examples.

        Args:
            names: The class names to keep. Unknown names are ignored.

        Returns:
            The selected classes, in their original order.
        """
        selected_names = set(names)
        selected_rows = {name: rows for name, rows in self.rows.items() if name in selected_names}
        return dataclasses.replace(self, rows=selected_rows)

    def filter_by_min_size(self, count: int) -> "Classes":
        """Drops the classes that have too few examples.

        Args:
            count: The minimum number of examples in a class.

        Returns:
            The classes with at least `count` examples.
        """
        return self.select(name for name, rows in self.rows.items() if len(rows) >= count)

    def get_all_rows(self) -> np.ndarray:
        """Returns the example indices of all classes, concatenated in class order."""
        return np.concatenate([np.zeros(0, int), *self.rows.values()])

    def get_sample_digests(self) -> list[int]:
        """Returns the first 4 digests of each class, which identify a copy of the class."""
        sample_rows = (rows[:_SAMPLE_DIGESTS_PER_CLASS] for rows in self.rows.values())
        return [digest for rows in sample_rows for digest in self.digests[rows].tolist()]

    def compute_fingerprint(self) -> str:
        """Returns a 16-digit hexadecimal hash that changes exactly when the episodes would."""
        class_sizes = np.array([len(rows) for rows in self.rows.values()], np.uint64)
        content = np.concatenate([class_sizes, self.digests[self.get_all_rows()]])
        return f"{compute_digest(content):016x}"


def from_arrays(x: ArrayLike, y: ArrayLike) -> Classes:
    """Groups in-memory examples by label.

    Args:
        x: The examples, `(example_count, ...)`. A uint8 array of rank 3 or more contains images,
            which episodes scale to [0, 1]. Any other array is converted to float32.
        y: The integer or string labels, `(example_count,)` or `(example_count, 1)`.

    Returns:
        The classes, named by their labels as strings.

    Raises:
        ValueError: If `x` is not a finite numeric array of rank 2 or more, or `y` does not have
            one integer or string for each example.

    Example:
        >>> sorted(from_arrays([[0.0], [1.0], [2.0]], ["cat", "dog", "cat"]).rows["cat"].tolist())
        [0, 2]
    """
    examples = to_examples(x)
    labels = to_label_names(y, len(examples))
    digests = np.array([compute_digest(example) for example in examples], np.uint64)
    return group_by_label(examples, digests, labels)


def to_examples(x: ArrayLike) -> np.ndarray:
    """Validates an array of examples and converts it to its storage dtype.

    Args:
        x: The examples, `(example_count, ...)`.

    Returns:
        uint8 images, with a channel axis added if `x` has rank 3, or else `x` as float32.

    Raises:
        ValueError: If `x` is empty, is not numeric, has rank < 2, or is not finite in float32.
    """
    x = np.asarray(x)
    if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
        raise ValueError(
            "x must be a non-empty numeric array with one row for each example, "
            f"got dtype {x.dtype} and shape {x.shape}."
        )
    if x.dtype == np.uint8 and x.ndim > 2:
        return x[..., None] if x.ndim == 3 else x
    with np.errstate(over="ignore"):  # Overflow gives infinity, which the next check reports.
        x = x.astype(np.float32, copy=False)
    is_finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not is_finite.all():
        raise ValueError(
            f"x[{is_finite.argmin()}] contains NaN or infinity. Remove or impute that row."
        )
    return x


def to_label_names(y: ArrayLike, example_count: int) -> list[str]:
    """Validates labels and converts them to class names.

    Args:
        y: The integer or string labels, `(example_count,)` or `(example_count, 1)`.
        example_count: The expected number of labels.

    Returns:
        One string for each label. The labels `1`, `1.0` and `b"1"` all become `"1"`.

    Raises:
        ValueError: If `y` has another shape, or contains a float that is not an integer.
    """
    y = np.asarray(y)
    if y.shape not in ((example_count,), (example_count, 1)):
        raise ValueError(
            f"y must have one label for each of {example_count} examples, got shape {y.shape}."
        )
    if y.dtype.kind == "f":
        is_integer = np.isfinite(y) & (y == y.round())
        if not is_integer.all():
            index = is_integer.argmin()
            raise ValueError(f"y[{index}] must be an integer or a string, got {y.flat[index]}.")
        y = y.astype(np.int64)
    return [to_text(label) for label in y.flat]


def to_text(value: object) -> str:
    """Returns `value` decoded as UTF-8 if it is `bytes`, or else `str(value)`."""
    return value.decode() if isinstance(value, bytes) else str(value)


def group_by_label(examples: np.ndarray, digests: np.ndarray, labels: Sequence[str]) -> Classes:
    """Groups examples into classes.

    Args:
        examples: The examples, `(example_count, ...)`.
        digests: The digest of each example, `(example_count,)`.
        labels: The class name of each example.

    Returns:
        The classes, sorted by their smallest digest, each with its rows sorted by digest.
    """
    rows_by_class = defaultdict(list)
    for row in np.argsort(digests, kind="stable").tolist():
        rows_by_class[labels[row]].append(row)
    return Classes(
        examples, digests, {name: np.array(rows) for name, rows in rows_by_class.items()}
    )


def compute_digest(array: np.ndarray) -> int:
    """Returns the first 64 bits of the SHA-256 hash of `array`'s bytes, in C order."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(array).data).digest()[:8])
