"""Avoids storing the full-resolution output of a convolution with few input channels.

For n patches with mean μ and scatter matrix S, an output channel with weights w and bias b has the
sum n(μ·w + b) and the sum of squares wᵀSw + n(μ·w + b)². μ and S are small and do not depend on the
parameters, so neither the batch statistics nor their derivatives read the full-resolution
activation. Its only consumer is then max pooling, which computes it for blocks of images.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from metacurv_jax.core.array_utils import find_largest_divisor
from metacurv_jax.core.backends import get_policy
from metacurv_jax.core.interpreter import (
    ProducerLookup,
    bind_equation,
    is_partitioned,
    requires_producers,
)
from metacurv_jax.execution.chunking import map_in_chunks
from metacurv_jax.execution.ops import convolution, patches
from metacurv_jax.execution.ops.patterns import View, arrange_axes

# Computing S costs one pass over the patches, so they must be smaller than the activation.
_MAX_PATCH_SIZE = 32
_MIN_BLOCK_COUNT = 4  # A loop over fewer blocks does not justify its compile time.


class FirstLayer(NamedTuple):
    """A traced convolution with few input channels, and its optional bias.

    Attributes:
        eqn: The `conv_general_dilated` equation, in any layout.
        inputs: Images of shape `(batch, *input_shape, in_channels)`.
        kernel: An array of shape `(*window_shape, in_channels, out_channels)`.
        bias: An array of shape `(1, ..., 1, out_channels)` that is added to the output, or None.
        axes: For each axis of the array that was matched, the axis of the channels-last output, as
            in `View.axes`.
    """

    eqn: JaxprEqn
    inputs: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    axes: tuple[int | None, ...]

    def apply(self, images: jax.Array) -> jax.Array:
        """Applies the convolution and the bias.

        Args:
            images: A subset of `inputs`, of shape `(count, *input_shape, in_channels)`.

        Returns:
            The outputs for `images`, in the layout of the array that was matched.
        """
        y = convolution.convolve_channels_last(self.eqn, images, self.kernel)
        return arrange_axes(y if self.bias is None else y + self.bias, self.axes)

    def get_block_size(self) -> int:
        """Computes the number of images to process at a time.

        Returns:
            The largest divisor of the batch size whose outputs fit the policy's `block_bytes`, or
            the batch size if `block_bytes` is None or the output is too small to split.
        """
        output_type, block_bytes = self.eqn.outvars[0].aval, get_policy().block_bytes
        batch_size = len(self.inputs)
        image_bytes = output_type.size // batch_size * output_type.dtype.itemsize
        if block_bytes is None or batch_size * image_bytes <= _MIN_BLOCK_COUNT * block_bytes:
            return batch_size
        return find_largest_divisor(batch_size, block_bytes // image_bytes)


def find_first_layer(get_producer: ProducerLookup, view: View) -> FirstLayer | None:
    """Matches the producers of a value against a convolution with few input channels.

    Args:
        get_producer: Returns the equation that produced a variable, and its operands.
        view: A value of the jaxpr that is being evaluated.

    Returns:
        The layer if the value is its output in any layout, with or without a bias, else None.
    """
    view, bias = view.skip_layout_changes(get_producer), None
    eqn, operands = get_producer(view.variable)
    if eqn is not None and eqn.primitive.name == "add":
        if eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape:
            return None
        bias = arrange_axes(operands[1], view.axes)
        view = view.select_operand(eqn, operands, 0).skip_layout_changes(get_producer)
        eqn, operands = get_producer(view.variable)
    if eqn is None or not _is_narrow_convolution(eqn, *operands):
        return None
    x_axes, kernel_axes, y_axes = patches.get_channels_last_axes(eqn)
    x, kernel = operands[0].transpose(x_axes), operands[1].transpose(kernel_axes)
    axes = tuple(None if axis is None else y_axes.index(axis) for axis in view.axes)
    if bias is not None:
        channel_count = kernel.shape[-1]
        if jnp.shape(bias) != tuple(channel_count if axis == x.ndim - 1 else 1 for axis in axes):
            return None
        bias = bias.reshape(*[1] * (x.ndim - 1), channel_count)
    return FirstLayer(eqn, x, kernel, bias, axes)


def _is_narrow_convolution(eqn: JaxprEqn, *operands: jax.Array) -> bool:
    """Checks whether `eqn` is a convolution whose patches are much smaller than its output."""
    # The low-rank path passes a `LowRankKernel`.
    if eqn.primitive.name != "conv_general_dilated" or not isinstance(operands[1], jax.Array):
        return False
    x, kernel = operands
    output_type = eqn.outvars[0].aval
    channel_count = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    return (
        eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1
        and x.dtype == kernel.dtype == output_type.dtype
        and x.dtype in (jnp.float32, jnp.float64)
        and all(isinstance(size, int) for size in x.shape)  # An export has a symbolic batch size.
        and x.size * output_type.size > 0
        and not is_partitioned(eqn)
        and kernel.size // channel_count <= min(_MAX_PATCH_SIZE, channel_count // 2)
    )


@requires_producers
def replace_sum(get_producer: ProducerLookup, eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """Evaluates a per-channel sum of a first layer's outputs, or of their squares, from μ and S.

    Every other sum is evaluated unchanged.

    Args:
        get_producer: Returns the equation that produced a variable, and its operands.
        eqn: A `reduce_sum` equation, or a `psum`, which `vmap` turns into a sum over an axis.
        x: The equation's operand.

    Returns:
        The equation's result. For a first layer it has one entry for each channel.
    """
    if not _is_array_sum(eqn):
        return bind_equation(eqn, x)
    view, kept_axes, divisors = _merge_sums(get_producer, eqn, x)
    producer, operands = get_producer(view.variable)
    if is_squared := _is_square(producer):
        view = view.select_operand(producer, operands, 0)
    layer = find_first_layer(get_producer, view)
    if layer is None or layer.kernel.dtype != eqn.outvars[0].aval.dtype:
        return bind_equation(eqn, x)
    if [layer.axes[axis] for axis in kept_axes] != [layer.inputs.ndim - 1]:
        return bind_equation(eqn, x)
    sums = functools.reduce(operator.truediv, divisors, _compute_channel_sums(layer, is_squared))
    return sums.reshape(eqn.outvars[0].aval.shape)


def _merge_sums(
    get_producer: ProducerLookup, eqn: JaxprEqn, x: jax.Array
) -> tuple[View, list[int], list[Any]]:
    """Expresses a sum of sums or of means, as `pmean` under `vmap` produces it, as a single sum.

    Returns:
        The value that is summed, the axes of its view's target that remain (except those of size
        1), and the scalars by which the sum is divided.
    """
    view, divisors = View.from_operand(eqn, x).skip_layout_changes(get_producer), []
    kept_axes = [axis for axis in _get_kept_axes(eqn) if jnp.shape(x)[axis] != 1]
    while True:
        producer, operands = get_producer(view.variable)
        if producer and producer.primitive.name == "div" and not jnp.ndim(operands[1]):
            divisors.append(operands[1])
            view = view.select_operand(producer, operands, 0)
        elif producer and _is_array_sum(producer):
            source_axes: dict[int | None, int] = dict(enumerate(_get_kept_axes(producer)))
            kept_axes = [source_axes[view.axes[axis]] for axis in kept_axes]
            view = View.from_operand(producer, operands[0])
        else:
            return view, kept_axes, divisors
        view = view.skip_layout_changes(get_producer)


def _is_array_sum(eqn: JaxprEqn) -> bool:
    """Checks whether `eqn` sums over axes of its operand, and not over devices."""
    is_sum = eqn.primitive.name in ("reduce_sum", "psum")
    return is_sum and all(isinstance(axis, int | np.integer) for axis in eqn.params["axes"])


def _get_kept_axes(eqn: JaxprEqn) -> list[int]:
    return [axis for axis in range(eqn.invars[0].aval.ndim) if axis not in eqn.params["axes"]]


def _compute_channel_sums(layer: FirstLayer, is_squared: bool) -> jax.Array:
    """Returns the sum of each channel's outputs, or of their squares."""
    weights = layer.kernel.reshape(-1, layer.kernel.shape[-1])
    patch_count = layer.eqn.outvars[0].aval.size // weights.shape[-1]
    patch_mean, scatter_matrix = _compute_patch_moments(layer, patch_count)
    mean = jnp.sum(patch_mean[:, None] * weights, axis=0)
    mean = mean if layer.bias is None else mean + layer.bias.reshape(-1)
    if not is_squared:
        return patch_count * mean
    # Elementwise, not a matrix product: the variance of an edge filter is a small difference of
    # large terms, which TF32 would lose. The rounding errors of the patches in S average out.
    terms = weights[:, None] * scatter_matrix[:, :, None] * weights[None]
    return jnp.sum(terms, axis=(0, 1)) + patch_count * mean**2


def _compute_patch_moments(layer: FirstLayer, patch_count: int) -> tuple[jax.Array, jax.Array]:
    """Returns μ of shape `(patch_size,)` and S of shape `(patch_size, patch_size)`."""
    x, geometry = layer.inputs, patches.get_geometry(layer.eqn)
    # Centering the padded images avoids catastrophic cancellation in S.
    channel_mean = jax.lax.stop_gradient(x.mean(tuple(range(x.ndim - 1)), keepdims=True))
    x, rank = patches.pad_input(geometry, x) - channel_mean, len(geometry.input_shape)
    geometry = geometry._replace(
        input_shape=x.shape[1:-1], padding=((0, 0),) * rank, input_dilation=(1,) * rank
    )

    def compute_gram_matrix(image: jax.Array) -> jax.Array:
        patch_matrix = patches.extract_patches(geometry, image[None])
        return jnp.matmul(patch_matrix.T, patch_matrix, precision=layer.eqn.params["precision"])

    gram_matrix = map_in_chunks(compute_gram_matrix, x, layer.get_block_size()).sum(axis=0)
    # The mean over images commutes with patch extraction, so only the mean image needs patches.
    centered_mean = patches.extract_patches(geometry, x.mean(axis=0, keepdims=True)).mean(axis=0)
    scatter_matrix = gram_matrix - patch_count * jnp.outer(centered_mean, centered_mean)
    return centered_mean + jnp.tile(channel_mean.ravel(), geometry.window_size), scatter_matrix


def _is_square(eqn: JaxprEqn | None) -> bool:
    if eqn is None:
        return False
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1]
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
