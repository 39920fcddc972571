"""Makes the padding of a `MaskedBatch` harmless, and excludes the classes that it lacks.

Each function is the identity for a `Batch`, so a task without masks compiles to the same program.
"""

import jax
import jax.numpy as jnp

from metacurv_jax.core.losses import expand_mask, is_classification
from metacurv_jax.core.types import AnyBatch, MaskedBatch, PyTree, Task

ABSENT_LOGIT = -1e9
"""The logit of a class that has no valid example in a masked support set.

Its softmax is exactly 0. It is finite, because losses multiply logits by one-hot labels.
"""


def get_mask(batch: AnyBatch) -> jax.Array | None:
    """Returns the mask of a `MaskedBatch`, or None for a `Batch`."""
    return batch.mask if isinstance(batch, MaskedBatch) else None


def get_query_mask(task: Task) -> jax.Array | None:
    """Returns the mask with which to reduce the queries of `task`, or None if it has no masks.

    A masked support set can have absent classes, so its queries always get a mask.
    """
    if get_mask(task.support) is None or get_mask(task.query) is not None:
        return get_mask(task.query)
    return jnp.ones(len(jax.tree.leaves(task.query)[0]), bool)


def fill_padding(examples: PyTree, mask: jax.Array | None) -> PyTree:
    """Overwrites padding with the first valid example.

    A zero weight cancels only finite values and derivatives. A valid example has those wherever
    the unpadded task does, whereas zeros do not, as in `x / norm(x)`.

    Args:
        examples: A pytree of arrays of shape `(examples, ...)`.
        mask: Booleans of shape `(examples,)` that are False for padding, or None.

    Returns:
        A pytree of the same shapes that does not depend on the values of the padding.

    Raises:
        ValueError: If `mask` does not have one boolean for each example.
    """
    if mask is None:
        return examples
    if mask.ndim != 1:
        raise ValueError(f"mask must have shape (examples,), got {mask.shape}.")

    def fill_leaf(leaf: jax.Array) -> jax.Array:
        is_valid, leaf = expand_mask(mask, leaf.shape), jnp.asarray(leaf)
        example = jnp.where(mask.any(), leaf[jnp.argmax(mask)], jnp.zeros((), leaf.dtype))
        return jnp.where(is_valid, leaf, example[None])

    return jax.tree.map(fill_leaf, examples)


def get_class_mask(support: AnyBatch, class_count: int) -> jax.Array | None:
    """Finds the classes that have a valid example.

    Args:
        support: A support set with integer labels of shape `(examples,)`.
        class_count: The number of classes, including the absent ones.

    Returns:
        Booleans of shape `(class_count,)`, or None if `support` has no mask.
    """
    if (mask := get_mask(support)) is None:
        return None
    is_member = support.targets[:, None] == jnp.arange(class_count)[None]
    return jnp.any(is_member & mask[:, None], axis=0)


def has_class_logits(outputs: PyTree, targets: PyTree) -> bool:
    """Checks for one row of at least two logits, and one integer label, for each example.

    The numbers of examples may differ, so that `targets` can be those of the support set.
    """
    if getattr(outputs, "ndim", 0) != 2 or getattr(targets, "ndim", 0) != 1:
        return False
    logits = jax.ShapeDtypeStruct((*targets.shape, outputs.shape[1]), outputs.dtype)
    return outputs.shape[1] > 1 and is_classification(logits, targets)


def get_logit_mask(outputs: PyTree, support: AnyBatch) -> jax.Array | None:
    """Returns `get_class_mask` for the columns of `outputs`, or None if they are not logits."""
    if not has_class_logits(outputs, support.targets):
        return None
    return get_class_mask(support, outputs.shape[1])


def exclude_absent_classes(outputs: PyTree, support: AnyBatch) -> PyTree:
    """Sets the logit of each class without a valid support example to `ABSENT_LOGIT`.

    Args:
        outputs: The outputs for the support set or for the queries, in at least float32.
        support: The support set.

    Returns:
        The new logits, or `outputs` if they are not logits or `support` has no mask.
    """
    class_mask = get_logit_mask(outputs, support)
    return outputs if class_mask is None else jnp.where(class_mask[None], outputs, ABSENT_LOGIT)
