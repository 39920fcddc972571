"""Ridge regression toward a prior, which is the posterior mean of Bayesian linear regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metacurv_jax.core.losses import zero_padding

_MAX_UNROLLED_SIZE = 16


class LinearPrior(NamedTuple):
    """The model y = [x, 1]·w + ε, with w ~ N(m, PPᵀ) and ε ~ N(0, σ²).

    Attributes:
        mean: m, of shape (features + 1, outputs). The last row is the intercept.
        factor: P, of shape (features + 1, rank). All outputs share it.
        noise_variance: σ², a positive scalar.
    """

    mean: Any
    factor: Any
    noise_variance: Any


class RidgeFit(NamedTuple):
    """The result of `fit_ridge`.

    Attributes:
        weights: The posterior mean, of shape (features + 1, outputs).
        held_out_predictions: For each example, the prediction of the fit to all other examples.
    """

    weights: jax.Array
    held_out_predictions: jax.Array


def fit_ridge(
    prior: LinearPrior, features: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> RidgeFit:
    """Computes w = m + PPᵀΦᵀ(ΦPPᵀΦᵀ + σ²I)⁻¹(y − Φm), where Φ = [features, 1].

    Args:
        prior: m, P and σ².
        features: The inputs, of shape (examples, features).
        targets: y, of shape (examples, outputs).
        mask: Booleans of shape (examples,) that are False for padding, or None.

    Returns:
        The weights, and the leave-one-out predictions.
    """
    # The system is ill-conditioned when σ² is small, so TF32 products would ruin its solution.
    with jax.default_matmul_precision("highest"):
        targets = zero_padding(targets, mask)
        residuals = zero_padding(targets - apply_linear(prior.mean, features), mask)
        design = zero_padding(apply_linear(prior.factor, features), mask)
        example_count, rank = design.shape
        noise = prior.noise_variance * jnp.eye(min(example_count, rank), dtype=design.dtype)
        if example_count <= rank:  # Both forms are exact, so solve the smaller system.
            inverse = _invert(design @ design.T + noise)
            dual_weights = inverse @ residuals
            update, errors = design.T @ dual_weights, dual_weights / jnp.diag(inverse)[:, None]
        else:
            projection = _invert(design.T @ design + noise) @ design.T
            update = projection @ residuals
            leverages = jnp.sum(design * projection.T, axis=1, keepdims=True)
            errors = (residuals - design @ update) / (1 - leverages)
        return RidgeFit(prior.mean + prior.factor @ update, targets - errors)


def apply_linear(weights: jax.Array, features: jax.Array) -> jax.Array:
    """Returns [features, 1]·weights, for `weights` of shape (features + 1, outputs)."""
    return jnp.matmul(features, weights[:-1], precision="highest") + weights[-1:]


@jax.custom_jvp
def _invert(matrix: jax.Array) -> jax.Array:
    """Inverts a positive definite matrix. Cholesky would fail if rounding made it indefinite."""
    if len(matrix) > _MAX_UNROLLED_SIZE:
        return jnp.linalg.inv(matrix)
    # Gauss-Jordan elimination fuses over a batch of small matrices, whereas LAPACK loops over it.
    for index in range(len(matrix)):
        is_pivot = jnp.arange(len(matrix)) == index
        row = (jnp.where(is_pivot, 1, matrix[index]) / matrix[index, index])[None]
        eliminated = jnp.where(is_pivot[None], 0, matrix) - matrix[:, index, None] * row
        matrix = jnp.where(is_pivot[:, None], row, eliminated)
    return matrix


@_invert.defjvp
def _invert_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _invert(*primals)
    return inverse, -jnp.linalg.multi_dot([inverse, *tangents, inverse], precision="highest")
