"""Views a dense or convolutional layer in any layout as a product of two matrices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from metacurv_jax.core.types import Shape
from metacurv_jax.execution.ops import patches


class Layer(NamedTuple):
    """An equation that applies a kernel.

    Attributes:
        eqn: The equation. All members but `is_supported` require that property.
        kernel_index: The index of the kernel among its operands.
    """

    eqn: JaxprEqn
    kernel_index: int

    @property
    def is_convolution(self) -> bool:
        """Whether the equation is a convolution."""
        return self.eqn.primitive.name == "conv_general_dilated"

    @property
    def is_supported(self) -> bool:
        """Whether the equation is a real dense layer, or a real ungrouped convolution."""
        params, operands = self.eqn.params, self.eqn.invars
        if self.is_convolution:
            is_grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
            is_layer = self.kernel_index == 1 and not is_grouped
        elif self.eqn.primitive.name == "dot_general":
            (contracted_axes, _), (batch_axes, _) = params["dimension_numbers"]
            is_matrix = operands[self.kernel_index].aval.ndim == 2
            is_layer = is_matrix and len(contracted_axes) == 1 and not batch_axes
        else:
            return False
        return is_layer and not any(atom.aval.dtype.kind == "c" for atom in operands)

    @property
    def input_atom(self) -> Any:
        """The operand that is not the kernel."""
        return self.eqn.invars[1 - self.kernel_index]

    @property
    def kernel_axes(self) -> Shape:
        """The permutation that moves the kernel's output axis last, and its input axis before."""
        return self._get_axes()[1]

    @property
    def row_count(self) -> int:
        """The number of output vectors."""
        return math.prod(self._get_output_shape()[:-1])

    def build_input_matrix(self, x: jax.Array) -> jax.Array:
        """Builds X: the flattened inputs of a dense layer, or the patch matrix of a convolution.

        Args:
            x: The value of `input_atom`.

        Returns:
            A matrix of shape `(row_count, fan_in)`.
        """
        x = x.transpose(self._get_axes()[0])
        if self.is_convolution:
            return patches.extract_patches(patches.get_geometry(self.eqn), x)
        return x.reshape(-1, x.shape[-1])

    def multiply_matrices(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """Computes `lhs @ rhs` with the dtypes and the precision of the layer.

        Args:
            lhs: A matrix of shape `(row_count, inner_size)`.
            rhs: An array that is reshaped to `(inner_size, column_count)` and cast to the dtype of
                the kernel.

        Returns:
            A matrix of shape `(row_count, column_count)`, in the layer's output dtype.
        """
        return jnp.matmul(
            lhs,
            rhs.reshape(lhs.shape[-1], -1).astype(self.eqn.invars[self.kernel_index].aval.dtype),
            precision=self.eqn.params["precision"],
            preferred_element_type=self.eqn.outvars[0].aval.dtype,
        )

    def restore_output(self, y: jax.Array) -> jax.Array:
        """Converts a matrix of shape `(row_count, fan_out)` to the equation's result."""
        y = y.reshape(self._get_output_shape()).transpose(np.argsort(self._get_axes()[2]))
        return y.astype(self.eqn.outvars[0].aval.dtype)

    def _get_output_shape(self) -> Shape:
        return tuple(self.eqn.outvars[0].aval.shape[axis] for axis in self._get_axes()[2])

    def _get_axes(self) -> tuple[Shape, Shape, Shape]:
        """Returns the permutations of the input, the kernel and the output to channels-last."""
        if self.is_convolution:
            return patches.get_channels_last_axes(self.eqn)

        def move_last(axis: int) -> Shape:
            return *(other for other in range(rank) if other != axis), axis

        rank, contracted_axes = self.input_atom.aval.ndim, self.eqn.params["dimension_numbers"][0]
        (kernel_axis,) = contracted_axes[self.kernel_index]
        (input_axis,) = contracted_axes[1 - self.kernel_index]
        output_axis = rank - 1 if self.kernel_index else 0
        return move_last(input_axis), (kernel_axis, 1 - kernel_axis), move_last(output_axis)
