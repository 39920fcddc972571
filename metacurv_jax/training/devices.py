"""Compiles a function for all devices, and lays out its arguments. This is the only `pmap`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.core.backends import get_policy
from metacurv_jax.core.types import PyTree

AXIS_NAME = "devices"


def compile_for_devices(
    function: Callable[..., PyTree], donate_first: bool = False
) -> Callable[..., PyTree]:
    """Compiles `function(data, *args)`, which must return the same result on every device.

    Args:
        function: The function of one device. The compiled function's `data` is a result of
            `replicate_tree` or `shard_tree`, and every device receives the same `args`.
        donate_first: Whether a single device reuses the buffers of `args[0]`.

    Returns:
        The compiled function, whose results are on the first device.
    """
    if jax.device_count() == 1:  # Unlike pmap, jit takes compiler options and dispatches in C++.
        options = dict(get_policy(jax.default_backend()).compiler_options)
        return jax.jit(
            function, donate_argnums=(1,) if donate_first else (), compiler_options=options
        )
    mapped_function = jax.pmap(
        lambda data, args: function(data[1], *args), AXIS_NAME, in_axes=(0, None), out_axes=None
    )

    def run_on_devices(data: PyTree, *args: PyTree) -> PyTree:
        results = mapped_function(data, jax.device_put(args, _make_local_sharding()))
        # One device's replica is a view, and combines with the caller's single-device arrays.
        return jax.tree.map(lambda x: x.addressable_data(0), results)

    return run_on_devices


def commit_to_device(tree: PyTree) -> PyTree:
    """Commits `tree` to the only device, if there is one, since `jit` may commit its results.

    `jit` compiles once for committed arguments and again for uncommitted ones.
    """
    return jax.device_put(tree, jax.devices()[0]) if jax.device_count() == 1 else tree


def replicate_tree(tree: PyTree) -> PyTree:
    """Copies all of `tree` to each device, as the `data` of `compile_for_devices`."""
    return _distribute_tree(
        tree, lambda x: np.broadcast_to(x, (jax.local_device_count(), *np.shape(x)))
    )


def shard_tree(tree: PyTree, count: int) -> PyTree:
    """Copies to each device its rows of `tree`, as the `data` of `compile_for_devices`.

    Args:
        tree: NumPy arrays of shape `(count, ...)`.
        count: The number of rows over all devices of all processes.

    Returns:
        For each device, the rows at `get_shard_indices(count)`. Padding repeats the last row.
    """
    shape = (jax.process_count(), jax.local_device_count(), _get_shard_size(count))
    indices = np.arange(math.prod(shape)).reshape(shape)[jax.process_index()]
    return _distribute_tree(tree, lambda x: x.take(indices, axis=0, mode="clip"))


def get_shard_indices(count: int) -> jax.Array:
    """Returns this device's `ceil(count / device_count)` indices. Those >= `count` are padding."""
    shard_size = _get_shard_size(count)
    return jax.lax.axis_index(AXIS_NAME) * shard_size + jnp.arange(shard_size)


def _get_shard_size(count: int) -> int:
    return math.ceil(count / jax.device_count())


def _distribute_tree(tree: PyTree, add_device_axis: Callable[[np.ndarray], np.ndarray]) -> PyTree:
    if jax.device_count() == 1:
        return jax.device_put(tree)
    sharding = _make_local_sharding(AXIS_NAME)
    tree = jax.tree.map(lambda x: jax.device_put(add_device_axis(x), sharding), tree)
    # The device indices give pmap an axis to map, even if the tree contains no array.
    return np.arange(jax.local_device_count()), tree


def _make_local_sharding(*axes: str) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), (AXIS_NAME,)), jax.P(*axes))
