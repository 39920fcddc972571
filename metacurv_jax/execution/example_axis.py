"""Determines from a traced function whether the output for an example depends on other examples.

The function is traced for a prime number of examples, so that the example axis is recognizable by
its size in every intermediate value, also after it is merged with another axis.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from metacurv_jax.core.dead_code import trace_live_code
from metacurv_jax.core.interpreter import iterate_equations
from metacurv_jax.core.tree_utils import is_float
from metacurv_jax.core.types import PyTree
from metacurv_jax.networks.base import MASKED_SUM_SCOPE, Network

# A finding must hold for both counts, because another axis may be a multiple of one of them.
_EXAMPLE_COUNTS = (1009, 1013)


def resize_examples(examples: PyTree, count: int) -> PyTree:
    """Returns the types of `examples`, whose leaves have shape `(examples, ...)`, for `count`."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), jnp.result_type(x)), examples
    )


def is_per_example(function: Callable[[PyTree], PyTree], inputs: PyTree) -> bool:
    """Checks that a function gives an example the same output in any batch and at any index.

    Args:
        function: A function of a batch.
        inputs: An example batch, with leaves of shape `(examples, ...)`.

    Returns:
        False if any operation combines examples, or may depend on their order.
    """

    def has_dependence(count: int) -> bool:
        jaxpr, _ = trace_live_code(function, resize_examples(inputs, count))
        return any(_find_example_axes(variable, count) for variable in jaxpr.constvars) or any(
            _combines_examples(eqn, count) or _depends_on_order(eqn, count)
            for eqn in iterate_equations(jaxpr)
        )

    return not all(map(has_dependence, _EXAMPLE_COUNTS))


def check_supports_masks(network: Network, params: PyTree, inputs: PyTree) -> None:
    """Checks that padding cannot change the outputs of a network for the valid examples.

    Args:
        network: The network.
        params: Its parameters.
        inputs: An example batch, with leaves of shape `(examples, ...)`.

    Raises:
        ValueError: If the network combines examples without excluding the padding.
    """
    for count in _EXAMPLE_COUNTS:
        jaxpr, (_, is_mask_used) = trace_live_code(
            lambda inputs, mask: network.with_masks(mask, mask).apply(params, inputs, None),
            resize_examples(inputs, count),
            jax.ShapeDtypeStruct((count,), bool),
        )
        # A vectorized loop reduces its boolean condition, which changes no example's result.
        primitives = [
            eqn.primitive
            for eqn in _iterate_unmasked_equations(jaxpr)
            if _combines_examples(eqn, count) and is_float(eqn.outvars[0].aval.dtype)
        ]
        # A user's own `make_masked` is trusted. An adapter masks only batch normalization.
        if not primitives or (is_mask_used and not network.with_normalization):
            return
    raise ValueError(
        f"The model combines the examples of a batch (in the operation {primitives[0]}), so the "
        "padding of a MaskedBatch would change its outputs. Use the BatchNorm layer of its "
        "library, or pass a Network whose make_masked excludes the padding."
    )


def _iterate_unmasked_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields the innermost equations of `jaxpr` that are outside `MASKED_SUM_SCOPE`."""
    for eqn in jaxpr.eqns:
        if MASKED_SUM_SCOPE not in str(eqn.source_info.name_stack):
            if not (bodies := list(core.jaxprs_in_params(eqn.params))):
                yield eqn
            for body in bodies:
                yield from _iterate_unmasked_equations(body)


def _find_example_axes(variable: Any, count: int) -> list[int]:
    shape = getattr(variable.aval, "shape", ())
    return [axis for axis, size in enumerate(shape) if size and size % count == 0]


def _combines_examples(eqn: core.JaxprEqn, count: int) -> bool:
    """Returns whether `eqn` removes, resizes or duplicates the example axis of an operand."""
    axis_counts = [len(_find_example_axes(variable, count)) for variable in eqn.outvars]
    has_example_axis = any(_find_example_axes(variable, count) for variable in eqn.invars)
    return has_example_axis and max(axis_counts, default=1) != 1


def _depends_on_order(eqn: core.JaxprEqn, count: int) -> bool:
    """Returns whether a result of `eqn` may depend on an example's index or on its neighbors."""
    name, params = eqn.primitive.name, eqn.params
    axes = {axis for variable in eqn.outvars for axis in _find_example_axes(variable, count)}
    if name == "scan":
        return params["length"] % count == 0
    if name.startswith(("conv_", "reduce_window", "fft")):
        return bool(axes - {0})
    if name.startswith("cum"):
        return params["axis"] in axes
    if name in ("iota", "sort"):
        return params["dimension"] in axes
    if name == "rev":
        return not axes.isdisjoint(params["dimensions"])
    return bool(axes) and name.startswith(("random_", "rng_", "threefry"))
