"""Diagnostics of inner-loop trajectories and of learned curvatures."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metacurv_jax.adaptation.curvature import Factors
from metacurv_jax.adaptation.inner_loop import compute_iterates, make_inner_problem
from metacurv_jax.core.tree_utils import get_leaf_paths
from metacurv_jax.core.types import Metrics, PyTree


def trajectory(
    loss: Callable[[PyTree], jax.Array],
    params: PyTree,
    rule: optax.GradientTransformation,
    steps: int,
) -> PyTree:
    """Computes the iterates θ₀, θ₁, …, θ_steps of `adapt`.

    Args:
        loss: `loss(params)` returns a scalar.
        params: The initial parameters θ₀, a pytree of arrays.
        rule: The transformation from gradients to updates.
        steps: The number of updates.

    Returns:
        A pytree with the structure of `params`, and leaves of shape `(steps + 1, ...)`.

    Raises:
        ValueError: If `steps` is negative.
    """
    return compute_iterates(make_inner_problem(loss, params, rule), steps)


def step_cosines(points: PyTree) -> jax.Array:
    """Computes the cosine similarity between each update and the total displacement.

    Args:
        points: The iterates from `trajectory`, with leaves of shape `(steps + 1, ...)`.

    Returns:
        An array of shape `(steps,)`. All elements are 1 for a straight trajectory.

    Example:
        >>> step_cosines(jnp.array([[0.0, 0.0], [3.0, 0.0], [3.0, 4.0]])).round(3)
        Array([0.6, 0.8], dtype=float32)
    """
    total_direction = _normalize_tree(jax.tree.map(lambda leaf: leaf[-1] - leaf[0], points))

    def compute_cosine(update: PyTree) -> jax.Array:
        return optax.tree.vdot(_normalize_tree(update), total_direction).real

    return jax.vmap(compute_cosine)(_compute_updates(points))


def hessian_norms(gradient: Callable[[PyTree], PyTree], points: PyTree) -> jax.Array:
    """Computes ‖H v‖ for each update, with v its unit direction and H the Hessian before it.

    Args:
        gradient: The gradient function of the loss, such as `jax.grad(loss)`.
        points: The iterates from `trajectory`, with leaves of shape `(steps + 1, ...)`.

    Returns:
        An array of shape `(steps,)`.
    """

    def compute_norm(iterate_and_update: PyTree) -> jax.Array:
        iterate, update = iterate_and_update
        _, hessian_vector_product = jax.jvp(gradient, (iterate,), (_normalize_tree(update),))
        return optax.tree.norm(hessian_vector_product)

    iterates = jax.tree.map(lambda leaf: leaf[:-1], points)
    return jax.lax.map(compute_norm, (iterates, _compute_updates(points)))


def factor_spectra(curvature: PyTree) -> Metrics:
    """Computes the singular values of each curvature factor.

    Args:
        curvature: A pytree with the structure of the result of `init_curvature`.

    Returns:
        The singular values in descending order, of shape `(size,)`, keyed by the names from
        `get_named_factors`.
    """

    def compute_spectrum(factor: jax.Array) -> jax.Array:
        return jnp.linalg.svdvals(factor) if factor.ndim == 2 else -jnp.sort(-abs(factor))

    return {name: compute_spectrum(factor) for name, factor in get_named_factors(curvature).items()}


def factor_distances(curvature: PyTree) -> Metrics:
    """Computes ‖M − I‖ / ‖I‖ in the Frobenius norm for each curvature factor M.

    Args:
        curvature: A pytree with the structure of the result of `init_curvature`.

    Returns:
        The scalar distances, keyed by factor names such as `"head/kernel/o"`.
    """

    def compute_distance(factor: jax.Array) -> jax.Array:
        identity = jnp.eye(len(factor)) if factor.ndim == 2 else 1
        return jnp.sqrt(jnp.sum((factor - identity) ** 2) / len(factor))

    return {name: compute_distance(factor) for name, factor in get_named_factors(curvature).items()}


def get_named_factors(curvature: PyTree) -> Metrics:
    """Flattens a curvature into a dictionary of factors.

    Args:
        curvature: A pytree with the structure of the result of `init_curvature`.

    Returns:
        Each factor, of shape `(size, size)`, or `(size,)` if it is diagonal. A key is the leaf's
        path and the role, such as `"head/kernel/o"`, or only the path for an element-wise
        multiplier. Stacked layers have a factor each, such as `"blocks/kernel/0/o"`.
    """
    nodes, structure = jax.tree.flatten(curvature, is_leaf=lambda node: isinstance(node, Factors))
    # With a placeholder leaf for each node, the paths do not include the fields of `Factors`.
    paths = get_leaf_paths(jax.tree.unflatten(structure, [0] * len(nodes)))
    factors: Metrics = {}
    for path, node in zip(paths, nodes, strict=True):
        if isinstance(node, Factors):
            for role, factor in node.by_role.items():
                for index in np.ndindex(factor.shape[: node.roles.count("l")]):
                    factors["/".join((*path, *map(str, index), role))] = factor[index]
        else:
            factors["/".join(path)] = node.ravel()
    return factors


def _compute_updates(iterates: PyTree) -> PyTree:
    """Returns the differences between consecutive iterates."""
    return jax.tree.map(lambda leaf: leaf[1:] - leaf[:-1], iterates)


def _normalize_tree(tree: PyTree) -> PyTree:
    """Scales `tree` to unit norm, unless it is zero."""
    norm = optax.tree.norm(tree)
    return jax.tree.map(
        lambda leaf: (leaf / jnp.where(norm == 0, 1, norm)).astype(leaf.dtype), tree
    )
