"""Gradients under `jax.shard_map`, where a value's type has the mesh axes over which it varies.

`jax.grad` sums the gradient of a replicated parameter over the axes on which the loss varies. That
suits the outer gradient, but each device's inner gradient belongs to its own task. Outside
`shard_map`, these functions return their argument and trace nothing.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from metacurv_jax.core.tree_utils import is_float
from metacurv_jax.core.types import PyTree


def vary_like_output(loss_fn: Callable[[PyTree], jax.Array], params: PyTree) -> PyTree:
    """Gives each device its own copy of `params`, on the mesh axes over which a loss varies.

    Args:
        loss_fn: `loss_fn(params)` returns a scalar. It is traced, not executed.
        params: A pytree of arrays.

    Returns:
        `params` with the same values. A gradient with respect to them is not summed on those axes.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return params
    loss_axes = jax.make_jaxpr(loss_fn)(params).out_avals[0].manual_axis_type.varying

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        axes = _sort_axes(loss_axes - _get_varying_axes(leaf))
        return jax.lax.pcast(leaf, axes, to="varying") if axes and is_float(leaf) else leaf

    return jax.tree.map(cast_leaf, params)


def average_over_shards(results: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    """Converts the results for each device's tasks to means over the devices.

    Args:
        results: The gradient of each device's mean loss, which `jax.grad` has summed over the mesh
            axes on which the parameters are replicated, and each device's mean metrics.

    Returns:
        The gradient and the metrics of the mean over the tasks on those axes.
    """
    grads, metrics = results
    axes = _sort_axes(_get_varying_axes(metrics) - _get_varying_axes(grads))
    if not axes:
        return grads, metrics
    shard_count = jax.lax.axis_size(axes)
    return jax.tree.map(lambda x: x / shard_count, grads), jax.lax.pmean(metrics, axes)


def _get_varying_axes(tree: PyTree) -> frozenset[Hashable]:
    leaf_axes = (jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree))
    return frozenset().union(*leaf_axes)


def _sort_axes(axes: frozenset[Hashable]) -> tuple[Any, ...]:
    """Returns `axes` in the mesh's order, which unlike a set's is the same in every process."""
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
