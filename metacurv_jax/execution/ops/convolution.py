"""A convolution primitive with a separate kernel for each task.

JAX's second derivative of `lax.conv` has a window as large as the feature map, and `vmap` makes
XLA's CPU convolution about 100 times slower. This primitive treats the input `x`, the output `y`
and the `kernel` as the arguments of one trilinear function, and computes any of them from the other
two. Its derivatives of every order therefore consist of the same three operations. All three arrays
have a leading task axis. `convolution_forms` gives their shapes and the lowerings.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from metacurv_jax.core import backends
from metacurv_jax.core.interpreter import bind_equation, is_partitioned
from metacurv_jax.core.types import Shape
from metacurv_jax.execution.ops import patches
from metacurv_jax.execution.ops.convolution_forms import FORMS, get_output_shape
from metacurv_jax.execution.ops.patches import Geometry
from metacurv_jax.execution.ops.primitives import broadcast_unmapped, define_linear_primitive

_ARRAY_NAMES = ("x", "y", "kernel")  # The primitive takes two of them as operands, in this order.

_convolution_p = Primitive("task_convolution")


def replace_convolution(eqn: JaxprEqn, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Evaluates a convolution with the task convolution primitive, one task for each group.

    Empty arrays, dtypes other than floating point and explicit shardings use XLA's convolution.

    Args:
        eqn: A `conv_general_dilated` equation in any layout.
        x: The input, in the equation's layout. Its batch size may differ from the equation's.
        kernel: The kernel, in the equation's layout.

    Returns:
        The output, in the equation's layout and dtype.
    """
    output_type = eqn.outvars[0].aval
    is_float = jnp.issubdtype(output_type.dtype, jnp.floating)
    if not (x.size and output_type.size and is_float) or is_partitioned(eqn):
        return bind_equation(eqn, x, kernel)
    x_axes, kernel_axes, y_axes = patches.get_channels_last_axes(eqn)
    x = x.transpose(x_axes).astype(output_type.dtype)
    kernel = kernel.transpose(kernel_axes).astype(output_type.dtype)
    return convolve_channels_last(eqn, x, kernel).transpose(np.argsort(y_axes))


def convolve_channels_last(eqn: JaxprEqn, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Evaluates a convolution on operands that are already transposed.

    Args:
        eqn: A `conv_general_dilated` equation in any layout.
        x: The input, of shape `(batch, *input_shape, in_channels)` with any batch size.
        kernel: The kernel, of shape `(*window_shape, in_channels / groups, out_channels)`.

    Returns:
        The output, of shape `(batch, *output_shape, out_channels)`.
    """
    batch_group_count = eqn.params["batch_group_count"]
    feature_group_count = eqn.params["feature_group_count"]
    if batch_group_count > 1:
        x = x.reshape(batch_group_count, -1, *x.shape[1:])
    else:
        x = _split_channels(x, feature_group_count)
    y = _convolution_p.bind(
        x,
        _split_channels(kernel, batch_group_count * feature_group_count),
        output_name="y",
        geometry=patches.get_geometry(eqn),
        precision=eqn.params["precision"],
        backend=backends.get_selected_backend(),
    )
    return y[0] if len(y) == 1 else jax.lax.collapse(jnp.moveaxis(y, 0, -2), -2)


def _split_channels(x: jax.Array, group_count: int) -> jax.Array:
    """Splits the last axis into `group_count` groups, which become axis 0."""
    if group_count == 1:
        return x[None]
    return jnp.moveaxis(x.reshape(*x.shape[:-1], group_count, -1), -2, 0)


def _get_operand_names(output_name: str) -> list[str]:
    return [name for name in _ARRAY_NAMES if name != output_name]


def _transpose_rule(
    index: int, cotangent: jax.Array, other_operand: jax.Array, output_name: str, **params: Any
) -> jax.Array:
    """Returns the cotangent of the operand at `index`."""
    operand_names = _get_operand_names(output_name)
    arrays = {output_name: cotangent, operand_names[1 - index]: other_operand}
    operands = (arrays[name] for name in _get_operand_names(operand_names[index]))
    return _convolution_p.bind(*operands, output_name=operand_names[index], **params)


def _batch_rule(lhs: jax.Array, rhs: jax.Array, is_mapped: list[bool], **params: Any) -> jax.Array:
    bind_convolution = functools.partial(_convolution_p.bind, **params)
    if params["output_name"] != "kernel" and not is_mapped[1]:
        # The kernel is shared, so the mapped axis merges into the batch axis, not the task axis.
        axis_size, task_count, batch_size = lhs.shape[:3]
        lhs = lhs.swapaxes(0, 1).reshape(task_count, axis_size * batch_size, *lhs.shape[3:])
        result = bind_convolution(lhs, rhs)
        return result.reshape(task_count, axis_size, batch_size, *result.shape[2:]).swapaxes(0, 1)
    lhs, rhs = broadcast_unmapped([lhs, rhs], is_mapped)
    result = bind_convolution(jax.lax.collapse(lhs, 0, 2), jax.lax.collapse(rhs, 0, 2))
    return result.reshape(*lhs.shape[:2], *result.shape[1:])


def _compute_result(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    output_name: str,
    geometry: Geometry,
    precision: Any,
    backend: backends.Backend | None,
    platform: backends.Backend | None,
) -> jax.Array:
    compute_fn = FORMS[backends.get_policy(backend or platform).convolution_form]
    if not all(isinstance(size, int) for size in lhs.shape[:2]):  # Symbolic in an export.
        compute_fn = FORMS["patches"]
    # Lowering runs after the caller's contexts have exited, so they are entered again.
    with (
        jax.default_matmul_precision(_get_precision_name(precision)),
        backends.select_backend(backend or platform),
    ):
        return compute_fn(output_name, geometry, lhs, rhs)


def _get_result_shape(
    lhs: jax.Array, rhs: jax.Array, output_name: str, geometry: Geometry, **_: Any
) -> Shape:
    return get_output_shape(output_name, geometry, lhs, rhs)


def _get_precision_name(precision: tuple[jax.lax.Precision, ...] | None) -> str:
    """Returns the name of the higher of the two operands' precisions."""
    return max(precision, key=lambda level: level.value).name.lower() if precision else "default"


define_linear_primitive(
    _convolution_p,
    compute_fn=_compute_result,
    shape_fn=_get_result_shape,
    transpose_fns=(functools.partial(_transpose_rule, 0), functools.partial(_transpose_rule, 1)),
    batch_fn=_batch_rule,
)
