"""Factored kernels and gradients, and the dense and convolutional layers that accept them.

Kernels are transposed so that their output axis is last. `fan_in` is then the product of all axes
but the last, and `fan_out` is the last axis.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from metacurv_jax.adaptation.curvature import Factors, precondition
from metacurv_jax.core.interpreter import Replacements, bind_equation
from metacurv_jax.core.types import PyTree, Shape
from metacurv_jax.execution.low_rank.layers import Layer


class LowRankFactors(NamedTuple):
    """The matrix `inputs.T @ outputs`: a gradient, an update, or a sum of updates.

    Attributes:
        inputs: X or U, of shape `(row_count, fan_in)`.
        outputs: Δ or V, of shape `(row_count, fan_out)`.
    """

    inputs: jax.Array
    outputs: jax.Array


@dataclasses.dataclass(frozen=True)
class LowRankKernel:
    """The adapted kernel W + UᵀV. It is not a pytree, so it replaces the array as a single leaf.

    Attributes:
        base: W, as the transposed kernel. All tasks share it.
        axes: The permutation that transposed the kernel.
        correction: U and V, which have no rows before the first step.
        probe: Zeros whose cotangent is the factored gradient (X, Δ), or None if no inner gradient
            is needed.
        cached_products: XW and XUᵀ if they are precomputed for the layer's input, else None.
    """

    base: jax.Array
    axes: Shape
    correction: LowRankFactors
    probe: LowRankFactors | None = None
    cached_products: tuple[jax.Array, jax.Array] | None = None

    @property
    def dtype(self) -> Any:
        """The dtype of `base`."""
        return self.base.dtype

    def astype(self, dtype: Any) -> "LowRankKernel":
        """Returns a copy with every array cast to `dtype`."""
        fields = (self.base, self.correction, self.probe, self.cached_products)
        base, *other_fields = jax.tree.map(lambda x: x.astype(dtype), fields)
        return LowRankKernel(base, self.axes, *other_fields)

    def to_dense(self) -> jax.Array:
        """Returns W + UᵀV as an array in the kernel's original layout."""
        correction = self.correction.inputs.T @ self.correction.outputs
        return (self.base + correction.reshape(self.base.shape)).transpose(np.argsort(self.axes))


@dataclasses.dataclass(frozen=True)
class LowRankGradient:
    """The gradient XᵀΔ as a single leaf, which a rule can scale and precondition.

    Attributes:
        factors: X and Δ.
        shape: The shape of the transposed kernel.
        axes: The permutation that transposed the kernel.
    """

    factors: LowRankFactors
    shape: Shape
    axes: Shape

    def __mul__(self, scalar: Any) -> "LowRankGradient":
        inputs, outputs = self.factors
        scaled_outputs = (outputs * scalar).astype(outputs.dtype)
        return dataclasses.replace(self, factors=LowRankFactors(inputs, scaled_outputs))

    __rmul__ = __mul__


@precondition.register(LowRankGradient)
def _precondition_factors(gradient: LowRankGradient, curvature: Factors) -> LowRankGradient:
    """Applies M_i and M_f to X, and M_o to Δ."""
    inputs, outputs = gradient.factors
    *input_roles, output_role = (curvature.roles[axis] for axis in gradient.axes)
    input_matrices = dict(curvature.by_role)
    output_matrices = (
        {"o": input_matrices.pop(output_role)} if output_role in input_matrices else {}
    )
    # In each factor, the row axis is given a role that has no curvature matrix there.
    input_curvature = Factors("".join([output_role, *input_roles]), input_matrices)
    input_tensor = inputs.reshape(len(inputs), *gradient.shape[:-1])
    inputs = precondition(input_tensor, input_curvature).reshape(inputs.shape)
    outputs = precondition(outputs, Factors("io", output_matrices))
    return dataclasses.replace(gradient, factors=LowRankFactors(inputs, outputs))


def densify_kernels(params: PyTree) -> PyTree:
    """Materializes the factored kernels of a parameter tree.

    Args:
        params: A pytree whose leaves are arrays or `LowRankKernel`s.

    Returns:
        `params` with each `LowRankKernel` replaced by the array W + UᵀV.
    """
    return jax.tree.map(lambda x: x.to_dense() if isinstance(x, LowRankKernel) else x, params)


def extend_replacements(replacements: Replacements) -> Replacements:
    """Adds support for `LowRankKernel` operands to matrix products and convolutions.

    Args:
        replacements: The interpreter's replacements by primitive name.

    Returns:
        New replacements. For a kernel that is an array, they delegate to `replacements`.
    """

    def apply_layer(fallback_fn: Callable[..., Any], eqn: JaxprEqn, *operands: Any) -> Any:
        for index, operand in enumerate(operands):
            if isinstance(operand, LowRankKernel):
                return _apply_low_rank_layer(Layer(eqn, index), operands[1 - index], operand)
        return fallback_fn(eqn, *operands)

    layer_replacements = {
        name: functools.partial(apply_layer, replacements.get(name, bind_equation))
        for name in ("dot_general", "conv_general_dilated")
    }
    return {**replacements, **layer_replacements}


def _apply_low_rank_layer(layer: Layer, x: jax.Array, kernel: LowRankKernel) -> jax.Array:
    """Computes xW + (xUᵀ)V."""
    x = layer.build_input_matrix(x)
    y, coefficients = kernel.cached_products or (layer.multiply_matrices(x, kernel.base), None)
    if len(kernel.correction.outputs):
        if coefficients is None:
            coefficients = layer.multiply_matrices(x, kernel.correction.inputs.T)
        y += layer.multiply_matrices(coefficients, kernel.correction.outputs)
    if kernel.probe is not None:
        y = _capture_gradient_factors(y, x.astype(kernel.dtype), kernel.probe)
    return layer.restore_output(y)


@jax.custom_vjp
def _capture_gradient_factors(y: jax.Array, x: jax.Array, probe: LowRankFactors) -> jax.Array:
    """Returns `y`. The backward pass returns X and Δ as the cotangent of `probe`."""
    return y


_capture_gradient_factors.defvjp(
    fwd=lambda y, x, _: (y, x),
    bwd=lambda x, delta: (delta, None, LowRankFactors(x, delta.astype(x.dtype))),
)
