"""Winograd convolution F(4×4, 3×3), which needs a quarter of the multiplications.

A 6×6 input tile d gives the 4×4 output tile A·[(G·kernel) ⊙ (B·d)], where A, G and B each act on
both spatial axes. The sum over input channels turns ⊙ into one matrix product for each of the 36
tile entries. The relative error in float32 is about 1e-6.

Reference:
    Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, CVPR 2016.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.execution.ops.patches import Geometry

# Infinity is the sixth node. Of the commonly used sets, this has the smallest rounding error.
_INTERPOLATION_NODES = (0, 1, -1, 0.5, -2)


def _make_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the six interpolation nodes."""
    finite_rows = np.vander(_INTERPOLATION_NODES, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


_OUTPUT_TRANSFORM = _make_vandermonde_matrix(4).T  # A
_KERNEL_TRANSFORM = _make_vandermonde_matrix(3)  # G
_INPUT_TRANSFORM = np.linalg.inv(_make_vandermonde_matrix(6)).T  # B


def supports_geometry(geometry: Geometry) -> bool:
    """Checks whether this module can compute a convolution.

    Args:
        geometry: The convolution's geometry.

    Returns:
        True for a 3×3 window with stride 1, padding 1 and no dilation.
    """
    return geometry == Geometry(
        input_shape=geometry.input_shape,
        window_shape=(3, 3),
        output_shape=geometry.input_shape,
        strides=(1, 1),
        padding=((1, 1), (1, 1)),
        input_dilation=(1, 1),
        window_dilation=(1, 1),
    )


def transform_kernel(kernel: jax.Array) -> jax.Array:
    """Computes G·kernel.

    Args:
        kernel: An array of shape `(3, 3, in_channels, out_channels)`.

    Returns:
        The transformed kernel, of shape `(36, in_channels, out_channels)`.
    """
    return _apply_transform_2d(_KERNEL_TRANSFORM, kernel).reshape(36, *kernel.shape[2:])


def transform_kernel_gradient(gradient: jax.Array) -> jax.Array:
    """Applies the transpose of `transform_kernel`.

    Args:
        gradient: The transformed kernel's gradient, of shape `(36, in_channels, out_channels)`.

    Returns:
        The kernel's gradient, of shape `(3, 3, in_channels, out_channels)`.
    """
    return _apply_transform_2d(_KERNEL_TRANSFORM.T, gradient.reshape(6, 6, *gradient.shape[1:]))


def convolve_tiles(x: jax.Array, transformed_kernel: jax.Array) -> jax.Array:
    """Convolves images with a transformed kernel.

    Args:
        x: Images of shape `(batch, height, width, in_channels)`.
        transformed_kernel: The result of `transform_kernel`.

    Returns:
        Outputs of shape `(batch, height, width, out_channels)`.
    """
    batch_size, height, width, _ = x.shape
    row_count, column_count = _count_tiles(height), _count_tiles(width)
    y = _transform_tiles(_INPUT_TRANSFORM, x) @ transformed_kernel
    y = y.reshape(6, 6, batch_size, row_count, column_count, -1)
    y = _apply_transform(_OUTPUT_TRANSFORM, list(y))
    y = _apply_transform(_OUTPUT_TRANSFORM, list(y.transpose(1, 2, 3, 0, 4, 5)), axis=4)
    return y.reshape(batch_size, 4 * row_count, 4 * column_count, -1)[:, :height, :width]


def correlate_tiles(x: jax.Array, output_gradient: jax.Array) -> jax.Array:
    """Computes the gradient of `convolve_tiles` with respect to the transformed kernel.

    Args:
        x: Images of shape `(batch, height, width, in_channels)`.
        output_gradient: An array of shape `(batch, height, width, out_channels)`.

    Returns:
        The gradient, of shape `(36, in_channels, out_channels)`.
    """
    output_tiles = _transform_tiles(_OUTPUT_TRANSFORM.T, output_gradient)
    return jnp.einsum("tri,tro->tio", _transform_tiles(_INPUT_TRANSFORM, x), output_tiles)


def _transform_tiles(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Applies `matrix` to the 6×6 or 4×4 tiles at stride 4, giving `(36, tiles, channels)`."""
    tile_size, image_shape = matrix.shape[1], x.shape[1:3]
    margin = (tile_size - 4) // 2
    padding = [(margin, margin + -size % 4) for size in image_shape]
    x = jax.lax.optimization_barrier(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
    for size in image_shape[::-1]:  # Each pass prepends an axis, so the next one is again axis 2.
        span = 4 * _count_tiles(size) - 3
        slices = [jax.lax.slice_in_dim(x, i, i + span, 4, axis=2) for i in range(tile_size)]
        x = _apply_transform(matrix, slices)
    return x.reshape(36, -1, x.shape[-1])


def _count_tiles(length: int) -> int:
    return -(-length // 4)


def _apply_transform_2d(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Applies `matrix` along axes 0 and 1 of `x`."""
    x = _apply_transform(matrix, list(x))
    return _apply_transform(matrix, list(x.swapaxes(0, 1)), axis=1)


def _apply_transform(matrix: np.ndarray, slices: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """Returns `sum(matrix[i, j] * slices[j] for j)`, stacked over `i` along a new `axis`."""
    shape = (*slices[0].shape[:axis], len(matrix), *slices[0].shape[axis:])
    other_axes = [index for index in range(len(shape)) if index != axis]
    # One fused loop is faster than a matrix product with so short a contraction. `lax` traces
    # several times faster than `jax.numpy`.
    terms = (
        jax.lax.mul(
            jax.lax.broadcast_in_dim(column.astype(values.dtype), shape, [axis]),
            jax.lax.broadcast_in_dim(values, shape, other_axes),
        )
        for column, values in zip(matrix.T, slices, strict=True)
    )
    return jax.lax.optimization_barrier(functools.reduce(jax.lax.add, terms))
