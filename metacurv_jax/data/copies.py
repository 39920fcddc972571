"""Detection of copied examples, which would let a model be scored on what it has already seen.

Equal images are always copies. Equal vectors are copies only if their values are too improbable
to coincide, because discrete tables and short binary vectors repeat by nature.
"""

import dataclasses
import logging
import math

import numpy as np

from metacurv_jax.data.classes import Classes

logger = logging.getLogger(__name__)

_MAX_REFERENCE_ROW_COUNT = 4096
# Flags, ratings, months and days have no more values than this.
_MAX_DISCRETE_VALUE_COUNT = 32
# The fraction of distinct values from which a column is treated as real-valued.
_MIN_CONTINUOUS_FRACTION = 0.99
# Discrete columns identify a row only if there are many, and rows seldom repeat. Their information
# is discounted, because they may be correlated.
_MIN_IDENTIFYING_COLUMN_COUNT = 128
_MIN_IDENTIFYING_DISTINCT_FRACTION = 0.3
_DISCRETE_INFORMATION_WEIGHT = 0.25


def drop_copies(classes: Classes) -> Classes:
    """Keeps one of each set of copies within a class, and logs the number that it drops.

    Args:
        classes: The classes. Examples are compared by decoded content, not by file name.

    Returns:
        The classes without the copies, in their original order.

    Example:
        >>> images = np.array([0, 0, 9], np.uint8).reshape(3, 1, 1)
        >>> from metacurv_jax.data import from_arrays
        >>> len(drop_copies(from_arrays(images, ["oak"] * 3)).rows["oak"])
        2
    """
    copied_rows = find_copies(classes)
    if len(copied_rows):
        logger.warning(
            "Dropped %d of %d examples, which are exact copies of others in the same class or "
            "task, such as %r.",
            len(copied_rows),
            len(classes.get_all_rows()),
            next(name for name, rows in classes.rows.items() if copied_rows[0] in rows),
        )
    return remove_rows(classes, copied_rows)


def find_copies(classes: Classes) -> np.ndarray:
    """Returns the indices of the examples that copy an earlier example of their class."""
    rows = classes.get_all_rows()
    class_sizes = [len(class_rows) for class_rows in classes.rows.values()]
    class_indices, digests = np.arange(len(class_sizes)).repeat(class_sizes), classes.digests[rows]
    order = np.lexsort((digests, class_indices))
    is_repeated = (np.diff(class_indices[order]) == 0) & (np.diff(digests[order]) == 0)
    return select_identifiable_rows(classes, rows[order[1:][is_repeated]])


def remove_rows(classes: Classes, rows: np.ndarray) -> Classes:
    """Returns `classes` without the examples at the indices `rows`, and without emptied classes."""
    if not len(rows):
        return classes
    is_kept = np.ones(len(classes.digests), bool)
    is_kept[rows] = False
    kept_rows = {name: indices[is_kept[indices]] for name, indices in classes.rows.items()}
    return dataclasses.replace(classes, rows=kept_rows).filter_by_min_size(1)


def select_identifiable_rows(classes: Classes, rows: np.ndarray) -> np.ndarray:
    """Selects the examples that no independent example would equal by chance.

    A vector qualifies if its probability is at most 1 / N², for N distinct examples, so that less
    than one pair is expected to coincide. The probability is the product of its values'
    frequencies in the columns that are not discrete.

    Args:
        classes: The dataset. All of its examples, in any class, estimate the frequencies.
        rows: The indices of the examples to test.

    Returns:
        The elements of `rows` that qualify, which for images are all of them.
    """
    if classes.examples.dtype == np.uint8 or not len(rows):
        return rows
    _, distinct_rows = np.unique(classes.digests, return_index=True)
    # The order of the digests is random, so the first rows are a uniform sample.
    reference_rows = distinct_rows[:_MAX_REFERENCE_ROW_COUNT]
    vectors = classes.examples.reshape(len(classes.examples), -1)
    reference = vectors[reference_rows]
    varying_columns = np.flatnonzero((reference != reference[:1]).any(axis=0))
    if len(varying_columns) < 2:  # Distinct rows then have distinct values, even if discrete.
        return rows[:0]
    missing_bits = np.full(len(rows), 2 * math.log2(len(distinct_rows)) - 1e-9)
    is_wide = len(varying_columns) >= _MIN_IDENTIFYING_COLUMN_COUNT
    is_diverse = len(distinct_rows) >= _MIN_IDENTIFYING_DISTINCT_FRACTION * len(vectors)
    discrete_weight = _DISCRETE_INFORMATION_WEIGHT if is_wide and is_diverse else 0.0
    for column in varying_columns:
        if not (is_pending := missing_bits > 0).any():
            break
        sorted_values = np.sort(reference[:, column])
        missing_bits[is_pending] -= _compute_surprisal(
            vectors[:, column], rows[is_pending], sorted_values, discrete_weight
        )
    return rows[missing_bits <= 0]


def _compute_surprisal(
    column: np.ndarray, rows: np.ndarray, sorted_values: np.ndarray, discrete_weight: float
) -> np.ndarray:
    """Returns -log2 of each `column[rows]`'s frequency in `sorted_values`, weighted if discrete."""
    distinct_count = len(np.unique(sorted_values))
    values = column[rows]
    counts = sorted_values.searchsorted(values, "right") - sorted_values.searchsorted(values)
    bits = np.log2(len(sorted_values) / np.maximum(counts, 1))
    if distinct_count <= _MAX_DISCRETE_VALUE_COUNT:
        return discrete_weight * bits
    # Where n values do not collide, two of them coincide with probability 1 / n², not 1 / n.
    is_continuous = distinct_count >= _MIN_CONTINUOUS_FRACTION * len(sorted_values)
    return np.where(is_continuous & (values % 1 != 0), 2 * bits, bits)
