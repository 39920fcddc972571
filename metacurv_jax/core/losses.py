"""Task losses and per-task metrics."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax

from metacurv_jax.core.tree_utils import is_float
from metacurv_jax.core.types import Metrics, PyTree, Shape

Loss: TypeAlias = Callable[[PyTree, PyTree], jax.Array]
"""A function from `(outputs, targets)` to a scalar, such as `cross_entropy`."""


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedLoss:
    """A `Loss` of the valid examples of one batch, from `mask_loss`.

    Attributes:
        compute: `compute(outputs, targets)` returns the loss.
        mask: Booleans of shape `(examples,)`, which `compute_metrics` applies to the accuracy.
    """

    compute: Loss
    mask: jax.Array

    def __call__(self, outputs: PyTree, targets: PyTree) -> jax.Array:
        """Returns the scalar loss of the valid examples."""
        return self.compute(outputs, targets)


def expand_mask(mask: jax.Array, shape: Shape) -> jax.Array:
    """Broadcasts a mask of the leading axes of `shape` to `shape`.

    Raises:
        ValueError: If `mask` is not boolean, or its shape is not a prefix of `shape`.
    """
    if mask.dtype != bool or mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"mask must have one boolean for each example, got dtype {mask.dtype} and shape "
            f"{mask.shape} for an array of shape {shape}."
        )
    return jax.lax.broadcast_in_dim(mask, shape, range(mask.ndim))


def masked_mean(values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Computes the mean over the valid examples. Every loss and metric reduces with it.

    Args:
        values: An array of shape `(examples, ...)`.
        mask: Booleans for the leading axes of `values`, which are False for padding. None selects
            all elements.

    Returns:
        The scalar mean of all elements of the valid examples, which is NaN if there are none.

    Raises:
        ValueError: If `mask` is not boolean, or does not match the leading axes of `values`.

    Example:
        >>> masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])).item()
        2.0
    """
    return jnp.mean(values, where=None if mask is None else expand_mask(mask, values.shape))


def zero_padding(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Sets padding to zero, so that NaN in it does not reach the gradient of `masked_mean`."""
    return values if mask is None else jnp.where(expand_mask(mask, values.shape), values, 0)


def square_magnitudes(values: jax.Array) -> jax.Array:
    """Computes |x|² of each real or complex element."""
    return values.real**2 + values.imag**2 if jnp.iscomplexobj(values) else values**2


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Computes the mean softmax cross-entropy for integer labels.

    Args:
        logits: Unnormalized log-probabilities, of shape `(..., classes)`.
        labels: Integer labels, of shape `(...)`.
        mask: The valid examples, as in `masked_mean`.

    Returns:
        The scalar mean loss. It is NaN if any valid label is outside `[0, classes)`.

    Raises:
        AssertionError: If `labels.shape != logits.shape[:-1]`.
    """
    chex.assert_shape(labels, logits.shape[:-1])
    class_count = logits.shape[-1]
    one_hot_labels = jax.nn.one_hot(labels, class_count, dtype=logits.dtype)
    losses = optax.softmax_cross_entropy(zero_padding(logits, mask), one_hot_labels)
    return masked_mean(jnp.where((labels >= 0) & (labels < class_count), losses, jnp.nan), mask)


def squared_error(
    predictions: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Computes the mean squared error.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape.
        mask: The valid examples, as in `masked_mean`.

    Returns:
        The scalar mean over all valid elements.

    Raises:
        AssertionError: If the shapes differ. Broadcasting would hide a shape error.
    """
    chex.assert_equal_shape([predictions, targets])
    return masked_mean(square_magnitudes(zero_padding(predictions - targets, mask)), mask)


def is_classification(outputs: PyTree, targets: PyTree) -> bool:
    """Checks whether `outputs` are logits and `targets` are their integer labels.

    Args:
        outputs: The outputs of a network.
        targets: The corresponding targets.

    Returns:
        True if `outputs` is an array of shape `(..., classes)` and `targets` is an integer array
        of shape `(...)`.
    """
    return (
        hasattr(outputs, "dtype")
        and hasattr(targets, "dtype")
        and jnp.issubdtype(targets.dtype, jnp.integer)
        and outputs.shape[:-1] == targets.shape
    )


def promote_to_float32(outputs: PyTree) -> PyTree:
    """Promotes floating-point leaves to at least float32, the precision that losses require.

    Args:
        outputs: A pytree of arrays.

    Returns:
        A pytree of the same structure. Integer and float64 leaves are unchanged.
    """

    def promote_leaf(leaf: jax.Array) -> jax.Array:
        return leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) if is_float(leaf) else leaf

    return jax.tree.map(promote_leaf, outputs)


def compute_metrics(loss: Loss, outputs: PyTree, targets: PyTree) -> Metrics:
    """Computes the metrics of one task.

    Args:
        loss: The task loss. The mask of a `MaskedLoss` applies to every metric.
        outputs: The outputs of a network, with leaves of shape `(examples, ...)`.
        targets: The corresponding targets.

    Returns:
        The scalar `"loss"` and, for classification, the scalar `"accuracy"` in `[0, 1]`. The
        accuracy excludes negative labels, which a loss may treat as padding.
    """
    metrics = {"loss": loss(outputs, targets)}
    if is_classification(outputs, targets):
        # A negative label makes `cross_entropy` NaN, so its programs need no test for one.
        is_labeled = None if loss is cross_entropy else targets >= 0
        if isinstance(loss, MaskedLoss):
            is_labeled = expand_mask(loss.mask, targets.shape) & (targets >= 0)
        metrics["accuracy"] = masked_mean(outputs.argmax(-1) == targets, is_labeled)
    return metrics
