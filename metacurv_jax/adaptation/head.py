"""Finds the output layer of a model, from the data flow of its traced forward pass."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from metacurv_jax.core.interpreter import iterate_equations
from metacurv_jax.core.tree_utils import get_layer_path, get_leaf_paths, is_frozen_state
from metacurv_jax.core.types import Path, PyTree

_PRODUCT_PRIMITIVES = ("dot_general", "conv_general_dilated")
_CALL_PRIMITIVES = ("jit", "remat2", "scan", "closed_call", "custom_jvp_call", "custom_vjp_call")


class AmbiguousHeadError(ValueError):
    """Raised if no single layer is the output layer of a model."""


def find_head_paths(params: PyTree, forward: Callable[[PyTree], PyTree]) -> set[Path]:
    """Finds the leaves of the head.

    The head is the top-level module named `head`. Without one, it is the last layer that multiplies
    the activations by a kernel, with any later layers, such as a temperature.

    Args:
        params: A pytree of arrays.
        forward: The forward pass, as a function of `params`.

    Returns:
        The paths of the head's leaves.

    Raises:
        AmbiguousHeadError: If the last kernel is stacked with others, or spans several layers.
    """
    paths = get_leaf_paths(params)
    if named_paths := {path for path in paths if path[:1] == ("head",)}:
        return named_paths
    jaxpr = jax.make_jaxpr(forward)(params).jaxpr
    arguments = [
        _Flow(weights=frozenset(() if is_frozen_state(path) else [get_layer_path(path)]))
        for path in paths
    ]
    output = _merge_flows(_trace_flows(jaxpr, arguments, itertools.count(1)))
    if len(output.kernel_layers) > 1 or output.is_stacked:
        names = sorted("/".join(path) for path in output.kernel_layers)
        raise AmbiguousHeadError(
            f"Cannot identify the head: the model's last product uses several layers, in {names}. "
            "Name the output layer 'head', or select parameters with named(...)."
        )
    layers = output.kernel_layers | output.later_layers | output.weights
    return {path for path in paths if get_layer_path(path) in layers}


class _Flow(NamedTuple):
    """The dependence of a traced value on the inputs and on the layers.

    Attributes:
        is_activation: Whether the value depends on the model's inputs.
        weights: For any other value, such as a normalized kernel, the layers that it derives from.
        is_stacked: Whether `weights`, or for an activation `kernel_layers`, is sliced by a `scan`.
        position: The rank in program order of the last product that an activation depends on.
        kernel_layers: The layers of the kernel of that product.
        later_layers: The layers that were applied after that product.
    """

    is_activation: bool = False
    weights: frozenset[Path] = frozenset()
    is_stacked: bool = False
    position: int = 0
    kernel_layers: frozenset[Path] = frozenset()
    later_layers: frozenset[Path] = frozenset()


def _trace_flows(jaxpr: core.Jaxpr, arguments: Sequence[_Flow], positions: Any) -> list[_Flow]:
    """Returns the flow of each output of `jaxpr`. `positions` counts the products."""
    # The forward pass closes over its inputs, so every constant array counts as an activation.
    flows = {variable: _Flow(is_activation=True) for variable in jaxpr.constvars}
    flows |= zip(jaxpr.invars, arguments, strict=True)

    def get_flow(atom: Any) -> _Flow:
        return flows[atom] if isinstance(atom, core.Var) else _Flow(atom.aval.ndim > 0)

    for eqn in jaxpr.eqns:
        operands = list(map(get_flow, eqn.invars))
        bodies = list(core.jaxprs_in_params(eqn.params))
        if eqn.primitive.name in _CALL_PRIMITIVES:
            for index, (outer, inner) in enumerate(zip(eqn.invars, bodies[0].invars, strict=True)):
                if operands[index].weights and outer.aval.ndim > inner.aval.ndim:
                    operands[index] = operands[index]._replace(is_stacked=True)
            results = _trace_flows(bodies[0], operands, positions)
        else:
            equations = itertools.chain([eqn], *map(iterate_equations, bodies))
            is_product = any(each.primitive.name in _PRODUCT_PRIMITIVES for each in equations)
            result = _merge_flows(operands, next(positions) if is_product else None)
            results = [result] * len(eqn.outvars)
        flows |= zip(eqn.outvars, results, strict=True)
    return list(map(get_flow, jaxpr.outvars))


def _merge_flows(operands: Sequence[_Flow], product_position: int | None = None) -> _Flow:
    """Returns the flow of an operation's result. `product_position` is None for a non-product."""
    weights = frozenset[Path]().union(*(flow.weights for flow in operands))
    is_stacked = any(flow.is_stacked for flow in operands if flow.weights)
    activations = [flow for flow in operands if flow.is_activation]
    if not activations:
        return _Flow(weights=weights, is_stacked=is_stacked)
    if weights and product_position is not None:
        return _Flow(True, is_stacked=is_stacked, position=product_position, kernel_layers=weights)
    latest = max(activations, key=lambda flow: flow.position)
    later_layers = (flow.later_layers for flow in activations if flow.position == latest.position)
    return latest._replace(later_layers=weights.union(*later_layers))
