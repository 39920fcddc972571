"""Converts the tasks of a host-side data pipeline to NumPy, and pads them to a fixed size."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from metacurv_jax.core.padding import get_mask
from metacurv_jax.core.types import AnyBatch, Batch, MaskedBatch, Task


def to_host_task(item: Any) -> Task:
    """Copies a task into NumPy arrays, because a data pipeline may reuse its buffers.

    Args:
        item: `(support, query)`, each of which is `(inputs, targets)` or `(inputs, targets, mask)`.
            Each level is a tuple, a list, or a dictionary with those keys. The leaves are arrays
            or PyTorch tensors.

    Returns:
        The task.

    Raises:
        ValueError: If `item` has another structure, or contains anything but numeric arrays.
    """
    task = _to_named_tuple(item, Task)
    task = Task(*(_to_named_tuple(batch, Batch, MaskedBatch) for batch in task))
    return jax.tree.map_with_path(_copy_to_numpy, task)


def pad_task(task: Any, support_size: int, query_size: int) -> Task:
    """Pads a task on the host, so that tasks of different sizes share one compiled program.

    Args:
        task: A `Task`, or nested tuples, lists or dictionaries with its fields.
        support_size: The number of support examples after padding.
        query_size: The number of queries after padding.

    Returns:
        A task of two `MaskedBatch`es of NumPy arrays, whose padding is zero.

    Raises:
        ValueError: If a set is empty or larger than its size, or its arrays differ in length.

    Example:
        >>> batch = np.ones((2, 4)), np.array([0, 1])
        >>> pad_task((batch, batch), support_size=3, query_size=2).support.mask.tolist()
        [True, True, False]
    """
    support, query = to_host_task(task)
    return Task(
        _pad_batch(support, support_size, "support"), _pad_batch(query, query_size, "query")
    )


def count_examples(batch: AnyBatch, name: str) -> int:
    """Returns the length of the arrays of `batch`.

    Raises:
        ValueError: If the arrays are empty or differ in length. The message calls the set `name`.
    """
    lengths = [len(leaf) for leaf in jax.tree.leaves(batch)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(
            f"The arrays of the {name} set must have one row for each example, and at least one "
            f"example, got the lengths {lengths}."
        )
    return lengths[0]


def _pad_batch(batch: AnyBatch, size: int, name: str) -> MaskedBatch:
    count, mask = count_examples(batch, name), get_mask(batch)
    if count > size:
        raise ValueError(
            f"The {name} set has {count} examples, but {name}_size is {size}. Increase {name}_size."
        )
    return jax.tree.map(
        lambda x: np.pad(x, [(0, size - count)] + [(0, 0)] * (x.ndim - 1)),
        MaskedBatch(batch.inputs, batch.targets, np.ones(count, bool) if mask is None else mask),  # type: ignore[arg-type]
    )


def _to_named_tuple(node: Any, *classes: Any) -> Any:
    """Converts `node` to the one of `classes` whose fields it has."""
    for cls in classes:
        if isinstance(node, Mapping) and set(node) == set(cls._fields):
            return cls(**node)
        if isinstance(node, tuple | list) and len(node) == len(cls._fields):
            return cls(*node)
    description = type(node).__name__
    if isinstance(node, Mapping):
        description += f" with the keys {list(node)}"
    elif isinstance(node, tuple | list):
        description += f" of length {len(node)}"
    expected = " or ".join(f"({', '.join(cls._fields)})" for cls in classes)
    raise ValueError(
        f"Expected {expected} as a tuple, a list or a dictionary, got {description}. "
        "A task is Task(Batch(inputs, targets), Batch(inputs, targets))."
    )


def _copy_to_numpy(path: Any, leaf: Any) -> np.ndarray:
    array = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
    if not array.ndim or array.dtype.kind in "OSUMm":
        raise ValueError(
            f"task{jax.tree_util.keystr(path)} must be a numeric array of shape (examples, ...), "
            f"got {type(leaf).__name__} of dtype {array.dtype} and shape {array.shape}."
        )
    return array.copy()
