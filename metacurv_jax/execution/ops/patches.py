"""Convolution geometry, and patch extraction (im2col) with its transpose (col2im).

A patch holds the input values in one window. Its size is `prod(window_shape) * channels`, so a
convolution is the product of the patch matrix and the flattened kernel.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from metacurv_jax.core.backends import get_policy, get_selected_backend
from metacurv_jax.core.types import Shape
from metacurv_jax.execution.ops.primitives import define_linear_primitive

_MIN_GATHER_CHANNELS = 16  # A gather copies the channels of one pixel at a time.

# Maps images to (batch, output positions, patch_size). `is_transposed=True` selects the transpose.
_patches_p = Primitive("patches")


class Geometry(NamedTuple):
    """The spatial parameters of a convolution. Each field has one entry for each spatial axis.

    Attributes:
        input_shape: The size of the input, before padding and dilation.
        window_shape: The size of the kernel, before dilation.
        output_shape: The size of the output.
        strides: The distance between consecutive windows.
        padding: The `(low, high)` padding of the input. A negative value crops it.
        input_dilation: The `lhs_dilation` of `lax.conv_general_dilated`.
        window_dilation: The `rhs_dilation` of `lax.conv_general_dilated`.
    """

    input_shape: Shape
    window_shape: Shape
    output_shape: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    window_dilation: Shape

    @property
    def window_size(self) -> int:
        """The number of pixels in one window."""
        return math.prod(self.window_shape)

    @property
    def position_count(self) -> int:
        """The number of output positions in one image."""
        return math.prod(self.output_shape)


def get_geometry(eqn: JaxprEqn) -> Geometry:
    """Reads the spatial parameters of a convolution.

    Args:
        eqn: A `conv_general_dilated` equation in any layout.

    Returns:
        The geometry, with the spatial axes in the order of the equation's dimension numbers.
    """
    variables = *eqn.invars, *eqn.outvars
    x_shape, kernel_shape, y_shape = (
        tuple(variable.aval.shape[axis] for axis in axes)
        for variable, axes in zip(variables, get_channels_last_axes(eqn), strict=True)
    )
    return Geometry(
        input_shape=x_shape[1:-1],
        window_shape=kernel_shape[:-2],
        output_shape=y_shape[1:-1],
        strides=tuple(eqn.params["window_strides"]),
        padding=tuple(eqn.params["padding"]),
        input_dilation=tuple(eqn.params["lhs_dilation"]),
        window_dilation=tuple(eqn.params["rhs_dilation"]),
    )


def get_channels_last_axes(eqn: JaxprEqn) -> tuple[Shape, Shape, Shape]:
    """Computes the axis permutations that convert a convolution to the channels-last layout.

    Args:
        eqn: A `conv_general_dilated` equation in any layout.

    Returns:
        The permutations of the input (to NHWC), the kernel (to HWIO) and the output (to NHWC).
    """
    x, kernel, y = eqn.params["dimension_numbers"]
    return (x[0], *x[2:], x[1]), (*kernel[2:], kernel[1], kernel[0]), (y[0], *y[2:], y[1])


def pad_input(geometry: Geometry, x: jax.Array) -> jax.Array:
    """Applies a convolution's padding and input dilation.

    Args:
        geometry: The convolution's geometry.
        x: Images of shape `(batch, *input_shape, channels)`.

    Returns:
        The zero-padded images, of shape `(batch, *padded_shape, channels)`.
    """
    pairs = zip(geometry.padding, geometry.input_dilation, strict=True)
    spatial_padding = [(low, high, dilation - 1) for (low, high), dilation in pairs]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial_padding, (0, 0, 0)])


def extract_patches(geometry: Geometry, x: jax.Array) -> jax.Array:
    """Extracts the input patch of every output position.

    Args:
        geometry: The convolution's geometry.
        x: Images of shape `(batch, *input_shape, channels)`.

    Returns:
        The patch matrix, of shape `(batch * position_count, window_size * channels)`.
    """
    patches = _patches_p.bind(
        x, geometry=geometry, is_transposed=False, backend=get_selected_backend()
    )
    return jax.lax.collapse(patches, 0, 2)


def fold_patches(geometry: Geometry, patches: jax.Array) -> jax.Array:
    """Applies the transpose of `extract_patches`: sums all patch entries of each input pixel.

    Args:
        geometry: The convolution's geometry.
        patches: A matrix of shape `(batch * position_count, window_size * channels)`.

    Returns:
        Images of shape `(batch, *input_shape, channels)`.
    """
    patches = patches.reshape(-1, geometry.position_count, patches.shape[-1])
    return _patches_p.bind(
        patches, geometry=geometry, is_transposed=True, backend=get_selected_backend()
    )


def _compute_result(
    x: jax.Array, geometry: Geometry, is_transposed: bool, backend: str | None, platform: str | None
) -> jax.Array:
    if is_transposed:
        return _fold_by_gathers(geometry, x)
    # A GPU fuses the slices with their concatenation. A CPU would copy the data twice.
    use_gather = (
        x.shape[-1] >= _MIN_GATHER_CHANNELS and not get_policy(backend or platform).is_launch_bound
    )
    patches = (_extract_by_gather if use_gather else _extract_by_slices)(geometry, x)
    return patches.reshape(_get_result_shape(x, geometry, is_transposed))


def _get_result_shape(x: jax.Array, geometry: Geometry, is_transposed: bool, **_: Any) -> Shape:
    if is_transposed:
        return x.shape[0], *geometry.input_shape, x.shape[-1] // geometry.window_size
    return x.shape[0], geometry.position_count, geometry.window_size * x.shape[-1]


def _transpose_rule(cotangent: jax.Array, is_transposed: bool, **params: Any) -> jax.Array:
    return _patches_p.bind(cotangent, is_transposed=not is_transposed, **params)


def _batch_rule(x: jax.Array, _: list[bool], **params: Any) -> jax.Array:
    result = _patches_p.bind(jax.lax.collapse(x, 0, 2), **params)
    return result.reshape(*x.shape[:2], *result.shape[1:])


def _extract_by_gather(geometry: Geometry, x: jax.Array) -> jax.Array:
    # The padding index -1 reads an appended pixel of zeros.
    pixels = jnp.pad(jax.lax.collapse(x, 1, -1), ((0, 0), (0, 1), (0, 0)))
    # Flat indices into all images, because XLA follows a batched gather with a transpose.
    image_starts = pixels.shape[1] * jnp.arange(x.shape[0])
    indices = image_starts[:, None] + (_compute_pixel_indices(geometry) % pixels.shape[1])[None]
    # Without the barrier, XLA recomputes `x` for each window offset.
    pixels = jax.lax.collapse(jax.lax.optimization_barrier(pixels), 0, 2)
    return pixels.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _extract_by_slices(geometry: Geometry, x: jax.Array) -> jax.Array:
    x, strides = pad_input(geometry, x), geometry.strides

    def slice_at_offset(offset: Shape) -> jax.Array:
        starts = [i * step for i, step in zip(offset, geometry.window_dilation, strict=True)]
        limits = [
            start + (size - 1) * stride + 1
            for start, size, stride in zip(starts, geometry.output_shape, strides, strict=True)
        ]
        return jax.lax.slice(
            x, (0, *starts, 0), (x.shape[0], *limits, x.shape[-1]), (1, *strides, 1)
        )

    window_offsets = itertools.product(*map(range, geometry.window_shape))
    return jnp.concatenate([slice_at_offset(offset) for offset in window_offsets], axis=-1)


def _fold_by_gathers(geometry: Geometry, patches: jax.Array) -> jax.Array:
    """Folds with gathers, which are faster than a scatter and are deterministic on a GPU."""
    pixel_indices = _compute_pixel_indices(geometry)
    # Patch entries sorted by pixel, without padding. A pixel has `counts` entries from `starts` on.
    order = np.argsort(pixel_indices, kind="stable")[np.count_nonzero(pixel_indices < 0) :]
    counts = np.bincount(pixel_indices[order], minlength=math.prod(geometry.input_shape))
    starts = np.cumsum(counts) - counts
    channel_count = patches.shape[-1] // geometry.window_size
    entries = patches.reshape(-1, len(pixel_indices), channel_count)
    total = jnp.zeros_like(entries, shape=(entries.shape[0], len(counts), channel_count))
    for term_index in range(counts.max()):
        entry_indices = order.take(starts + term_index, mode="clip")
        term = entries.at[:, entry_indices].get(mode="promise_in_bounds")
        total += jnp.where((term_index < counts)[None, :, None], term, 0)
    return total.reshape(-1, *geometry.input_shape, channel_count)


def _compute_pixel_indices(geometry: Geometry) -> np.ndarray:
    """Returns the flat input index of each (output position, window offset), or -1 for padding."""
    rank = len(geometry.input_shape)
    grid = np.indices((*geometry.output_shape, *geometry.window_shape)).reshape(2, rank, -1)
    positions, offsets = grid
    flat_indices, is_valid = np.zeros(grid.shape[-1], int), np.ones(grid.shape[-1], bool)
    for axis, size in enumerate(geometry.input_shape):
        window_start = positions[axis] * geometry.strides[axis] - geometry.padding[axis][0]
        dilated_index = window_start + offsets[axis] * geometry.window_dilation[axis]
        index, remainder = np.divmod(dilated_index, geometry.input_dilation[axis])
        flat_indices = flat_indices * size + index
        is_valid &= (remainder == 0) & (index >= 0) & (index < size)
    return np.where(is_valid, flat_indices, -1)


define_linear_primitive(
    _patches_p,
    compute_fn=_compute_result,
    shape_fn=_get_result_shape,
    transpose_fns=(_transpose_rule,),
    batch_fn=_batch_rule,
)
