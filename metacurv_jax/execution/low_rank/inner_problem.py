"""Selects the kernels to factor, and expresses the inner problem in their factors.

Iterates, gradients and updates are lists with one entry for each parameter leaf: `LowRankFactors`
for a selected kernel, and an array for any other leaf.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Var

from metacurv_jax.adaptation.axis_roles import get_leaf_roles
from metacurv_jax.adaptation.inner_loop import InnerProblem, StepIndex, apply_scaled_updates
from metacurv_jax.core.interpreter import StagedFunction
from metacurv_jax.core.types import PyTree
from metacurv_jax.execution.low_rank.kernels import LowRankFactors, LowRankGradient, LowRankKernel
from metacurv_jax.execution.low_rank.layers import Layer

# The factored representation is faster while (size of U + size of V) / size of W is at most this.
_MAX_SIZE_RATIO = 0.75


def select_low_rank_kernels(
    support: StagedFunction, query: StagedFunction, params: PyTree, steps: int
) -> dict[int, int]:
    """Selects the kernels for which the factored representation is exact and faster.

    Args:
        support: The forward pass on the support set, with `params` as its first argument. It must
            use a kernel exactly once for that kernel to be selected.
        query: The forward pass on the query set, with `params` as its first argument.
        params: The parameters that adapt.
        steps: The maximum number of inner steps.

    Returns:
        The number of rows that one step adds to U and V, by the leaf index of each selected kernel.
    """
    get_roles = functools.cache(lambda: get_leaf_roles(params, {}))
    rows_per_step = {}
    for index, leaf in enumerate(jax.tree.leaves(params)):
        if len(support.get_uses(index)) != 1:
            continue
        layers = [*_find_layers(support, index), *_find_layers(query, index)]
        layer = layers[0]
        if not layer or not all(each and each.kernel_axes == layer.kernel_axes for each in layers):
            continue
        output_axis = layer.kernel_axes[-1]
        fan_out = leaf.shape[output_axis]
        fan_in = math.prod(leaf.shape[axis] for axis in layer.kernel_axes[:-1])
        factor_size = steps * layer.row_count * (fan_in + fan_out)
        # With steps == 0 nothing is saved, and the layer would lose its other replacements.
        if not 0 < factor_size <= _MAX_SIZE_RATIO * fan_in * fan_out:
            continue
        # The curvature must have factors, of which none spans the output axis and another axis.
        roles = get_roles()[index]
        if roles and "l" not in roles and roles.count(roles[output_axis]) == 1:
            rows_per_step[index] = layer.row_count
    return rows_per_step


def _find_layers(staged_fn: StagedFunction, index: int) -> list[Layer | None]:
    """Returns the layer for each use of a leaf, or None if that use requires an array."""

    def to_layer(eqn: Any) -> Layer | None:
        if eqn is None:
            return None
        layer = Layer(eqn, [atom is arguments[index] for atom in eqn.invars].index(True))
        if not layer.is_supported:
            return None
        # In a product of two parameters, only the second may be factored.
        is_first_of_two = layer.kernel_index == 0 and any(
            layer.input_atom is argument for argument in arguments
        )
        return None if is_first_of_two else layer

    arguments = staged_fn.jaxpr.invars
    return list(map(to_layer, staged_fn.get_uses(index)))


def build_low_rank_problem(
    loss_fn: Callable[[PyTree, StepIndex], jax.Array],
    params: PyTree,
    rule: optax.GradientTransformation,
    *,
    support: StagedFunction,
    rows_per_step: dict[int, int],
    steps: int,
    first_order: bool,
) -> tuple[InnerProblem, Callable[[PyTree], PyTree]]:
    """Builds the inner problem in which the selected kernels are factored.

    Args:
        loss_fn: `loss_fn(params, step)` returns the scalar support loss. It must accept a
            `LowRankKernel` for each selected kernel.
        params: The initial values of the parameters that adapt.
        rule: The inner update rule. It may only scale and precondition a kernel's gradient.
        support: The staged forward pass that `loss_fn` calls, with `params` as its first argument.
        rows_per_step: The result of `select_low_rank_kernels`.
        steps: The maximum number of inner steps, which determines the row count of U and V.
        first_order: Whether the outer gradient treats inner gradients as constants.

    Returns:
        The problem, and a function that converts one of its iterates to a pytree with the structure
        of `params` and a `LowRankKernel` for each selected kernel.
    """
    leaves, structure = jax.tree.flatten(params)
    layers = {index: cast(Layer, _find_layers(support, index)[0]) for index in rows_per_step}
    for index, layer in layers.items():
        leaves[index] = leaves[index].transpose(layer.kernel_axes)
    layout = _Layout(leaves, structure, layers)
    factored_rule = _make_factored_rule(rule, params, layout)
    probes = layout.make_zero_factors(step_count=1)
    constant_inputs = _precompute_constant_inputs(
        support, layout, probes, factored_rule, first_order
    )
    model = _FactoredModel(layout, loss_fn, probes, constant_inputs, steps)
    initial_iterate = layout.make_zero_factors(step_count=0)
    problem = InnerProblem(
        initial_iterate, model.value_and_grad, factored_rule, first_order, model.apply_updates
    )
    return problem, model.to_params


class _Layout(NamedTuple):
    """The flattened initial parameters, with each selected kernel transposed for its layer."""

    leaves: list[jax.Array]
    structure: Any
    layers: dict[int, Layer]

    def map_selected(self, entry_fn: Callable[[int, Any], Any], entries: list[Any]) -> list[Any]:
        """Replaces the entry of each selected kernel with `entry_fn(index, entry)`."""
        return [
            entry_fn(index, entry) if index in self.layers else entry
            for index, entry in enumerate(entries)
        ]

    def make_zero_factors(self, step_count: int) -> list[Any]:
        """Returns `leaves` with zero factors of `step_count` steps for each selected kernel."""

        def make_factors(index: int, leaf: jax.Array) -> LowRankFactors:
            row_count = step_count * self.layers[index].row_count
            return LowRankFactors(
                *(jnp.zeros_like(leaf, shape=(row_count, size)) for size in _get_matrix_shape(leaf))
            )

        return self.map_selected(make_factors, self.leaves)


class _ConstantInput(NamedTuple):
    """U and (XW, XUᵀ) of a kernel for which they are the same at every step."""

    input_factor: jax.Array
    products: tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class _FactoredModel:
    """The functions of a factored iterate that the inner loop needs."""

    layout: _Layout
    loss_fn: Callable[[PyTree, StepIndex], jax.Array]
    probes: list[Any]
    constant_inputs: dict[int, _ConstantInput]
    max_step_count: int

    def to_params(self, iterate: list[Any]) -> PyTree:
        """Returns the parameter tree, with a `LowRankKernel` for each selected kernel."""
        return self.layout.structure.unflatten(self.layout.map_selected(self._make_kernel, iterate))

    def value_and_grad(self, iterate: list[Any], step: StepIndex) -> tuple[jax.Array, list[Any]]:
        """Returns the loss and its gradient, which is (X, Δ) for each selected kernel."""
        layout = self.layout

        def make_probed_kernel(index: int, probe: LowRankFactors) -> LowRankKernel:
            constant_input = self.constant_inputs.get(index)
            return dataclasses.replace(
                self._make_kernel(index, iterate[index]),
                probe=probe,
                cached_products=constant_input.products if constant_input else None,
            )

        def compute_loss(variables: list[Any]) -> jax.Array:
            leaves = layout.map_selected(make_probed_kernel, variables)
            return self.loss_fn(layout.structure.unflatten(leaves), step)

        variables = layout.map_selected(lambda index, _: self.probes[index], iterate)
        return jax.value_and_grad(compute_loss)(variables)

    def apply_updates(self, iterate: list[Any], updates: list[Any], scale: float) -> list[Any]:
        """Returns the iterate that represents `iterate + scale * updates`."""
        return [
            self._apply_update(index, entry, update, scale)
            for index, (entry, update) in enumerate(zip(iterate, updates, strict=True))
        ]

    def _make_kernel(self, index: int, correction: LowRankFactors) -> LowRankKernel:
        if index in self.constant_inputs and len(correction.outputs):
            correction = correction._replace(inputs=self.constant_inputs[index].input_factor)
        return LowRankKernel(
            self.layout.leaves[index], self.layout.layers[index].kernel_axes, correction
        )

    def _apply_update(self, index: int, entry: Any, update: Any, scale: float) -> Any:
        if index not in self.layout.layers:
            return apply_scaled_updates(entry, update, scale)
        outputs = scale * update.outputs
        if index in self.constant_inputs:
            total = entry.outputs + outputs if len(entry.outputs) else outputs
            return LowRankFactors(entry.inputs, total)
        capacity = self.max_step_count * self.layout.layers[index].row_count
        return LowRankFactors(
            _prepend_rows(entry.inputs, update.inputs, capacity),
            _prepend_rows(entry.outputs, outputs, capacity),
        )


def _make_factored_rule(
    rule: optax.GradientTransformation, params: PyTree, layout: _Layout
) -> optax.GradientTransformation:
    """Converts `rule` from parameter trees to lists with factored entries."""

    def update_fn(grads: list[Any], state: optax.OptState, _: PyTree = None) -> PyTree:
        leaves = layout.map_selected(
            lambda index, factors: LowRankGradient(
                factors, layout.leaves[index].shape, layout.layers[index].kernel_axes
            ),
            grads,
        )
        updates, state = rule.update(layout.structure.unflatten(leaves), state)
        update_leaves = jax.tree.leaves(updates)
        return layout.map_selected(lambda _, update: update.factors, update_leaves), state

    return optax.GradientTransformation(lambda _: rule.init(params), update_fn)


def _precompute_constant_inputs(
    support: StagedFunction,
    layout: _Layout,
    probes: list[Any],
    factored_rule: optax.GradientTransformation,
    first_order: bool,
) -> dict[int, _ConstantInput]:
    """Returns U and its products by leaf index, for the kernels whose U is constant."""
    state = factored_rule.init(probes)
    input_matrices = {
        index: layer.build_input_matrix(support.constants[layer.input_atom])
        for index, layer in layout.layers.items()
        if isinstance(layer.input_atom, Var) and layer.input_atom in support.constants
    }
    if not input_matrices or jax.tree.leaves(state):
        return {}
    grads = list(probes)
    for index, x in input_matrices.items():
        grads[index] = probes[index]._replace(inputs=x.astype(layout.leaves[index].dtype))
    # X may be the output of a learned layer, and here it is a part of the inner gradient.
    updates, _ = factored_rule.update(jax.lax.stop_gradient(grads) if first_order else grads, state)
    constant_inputs = {}
    for index, x in input_matrices.items():
        input_factor = updates[index].inputs
        base_product = layout.layers[index].multiply_matrices(x, layout.leaves[index])
        coefficients = layout.layers[index].multiply_matrices(x, input_factor.T)
        constant_inputs[index] = _ConstantInput(input_factor, (base_product, coefficients))
    return constant_inputs


def _prepend_rows(matrix: jax.Array, new_rows: jax.Array, capacity: int) -> jax.Array:
    """Prepends `new_rows`. The result always has `capacity` rows, as a `scan` carry requires."""
    free_row_count = capacity - len(new_rows)
    if len(matrix):
        old_rows = matrix[:free_row_count]
    else:
        old_rows = jnp.zeros_like(new_rows, shape=(free_row_count, new_rows.shape[1]))
    return jnp.concatenate([new_rows, old_rows])


def _get_matrix_shape(kernel: jax.Array) -> tuple[int, int]:
    """Returns `(fan_in, fan_out)`."""
    return math.prod(kernel.shape[:-1]), kernel.shape[-1]
