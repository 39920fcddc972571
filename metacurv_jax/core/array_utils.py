"""Small numerical utilities for arrays and their sizes."""

from typing import Any

import jax
import jax.numpy as jnp

from metacurv_jax.core.types import PyTree


def find_largest_divisor(count: int, limit: int) -> int:
    """Finds the largest divisor of `count` that is at most `limit`.

    Args:
        count: The integer to divide.
        limit: The inclusive upper bound of the divisor.

    Returns:
        The divisor, or 1 if `limit < 1`.
    """
    return max((divisor for divisor in range(1, limit + 1) if count % divisor == 0), default=1)


def compute_class_means(
    features: jax.Array, labels: jax.Array, ways: int, mask: jax.Array | None = None
) -> jax.Array:
    """Computes the mean feature vector of each class.

    Args:
        features: Feature vectors, of shape `(examples, features)`.
        labels: Integer labels in `[0, ways)`, of shape `(examples,)`.
        ways: The number of classes.
        mask: Booleans of shape `(examples,)` that are False for padding, or None. The features of
            the padding must be finite.

    Returns:
        The means, of shape `(ways, features)`. The row of a class without examples is zero with
        `mask`, and NaN without it.
    """
    membership = jax.nn.one_hot(labels, ways, dtype=features.dtype, axis=0)
    if mask is None:
        return membership @ features / membership.sum(axis=1, keepdims=True)
    membership *= mask[None]
    return membership @ features / jnp.maximum(membership.sum(axis=1, keepdims=True), 1)


def conjugate_leaves(tree: PyTree) -> PyTree:
    """Conjugates the complex leaves of a pytree, and leaves the others unchanged.

    For a real function of complex parameters, the direction of steepest ascent is the conjugate of
    what `jax.grad` returns.
    """
    return jax.tree.map(lambda x: jnp.conj(x) if jnp.iscomplexobj(x) else x, tree)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Computes the element-wise square root, with a derivative of 0 instead of infinity at 0.

    Args:
        x: A non-negative array of any shape.

    Returns:
        √x, with the shape of `x`.
    """
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def normalize_rows(x: Any) -> Any:
    """Scales each row of a NumPy or JAX array to length 1. A row of zeros stays zero."""
    return x / ((x * x).sum(axis=-1, keepdims=True) + 1e-24) ** 0.5
