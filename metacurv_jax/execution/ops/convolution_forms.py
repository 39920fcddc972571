"""Equivalent implementations of the convolution primitive, listed in `FORMS`.

The primitive relates three arrays:

    x:      (tasks, batch, *input_shape, in_channels)
    y:      (tasks, batch, *output_shape, out_channels)
    kernel: (tasks, *window_shape, in_channels, out_channels)

Each implementation is called as `compute_fn(output_name, geometry, lhs, rhs)`. It returns the array
named `output_name`; `lhs` and `rhs` are the other two, in the order above. "y" is the convolution,
and "x" and "kernel" are its transposes, which give the input gradient and the kernel gradient.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from metacurv_jax.core.array_utils import find_largest_divisor
from metacurv_jax.core.types import Shape
from metacurv_jax.execution.ops import patches, winograd
from metacurv_jax.execution.ops.patches import Geometry

ConvolutionFn: TypeAlias = Callable[[str, Geometry, jax.Array, jax.Array], jax.Array]

# A patch matrix up to this size is extracted at once, so a pass and its derivatives share it.
_MAX_UNBLOCKED_PATCH_BYTES = 3 * 2**20
# A larger one is extracted for blocks of images, in a size that stays in the cache.
_PATCH_BLOCK_BYTES = 2**21
_WINOGRAD_BLOCK_POSITIONS = 2400  # Output positions in one block of images.
# Patch rows in one partial sum of a kernel gradient.
_CPU_BLOCK_ROWS = 512
_GPU_BLOCK_ROWS = 2048
# cuDNN needs this many input channels, and this many bytes of patches in a task for each launch.
_MIN_CUDNN_CHANNELS = 3
_MIN_CUDNN_PATCH_BYTES = 2**20


def get_output_shape(output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array) -> Shape:
    """Computes the shape of the convolution primitive's result.

    Args:
        output_name: `"x"`, `"y"` or `"kernel"`.
        geometry: The convolution's geometry.
        lhs: The first of the other two arrays, in the order `x`, `y`, `kernel`.
        rhs: The second of them.

    Returns:
        The shape of the array named `output_name`, as given in the module docstring.
    """
    if output_name == "y":
        return *lhs.shape[:2], *geometry.output_shape, rhs.shape[-1]
    if output_name == "x":
        return *lhs.shape[:2], *geometry.input_shape, rhs.shape[-2]
    return lhs.shape[0], *geometry.window_shape, lhs.shape[-1], rhs.shape[-1]


def _count_input_channels(output_name: str, lhs: jax.Array, rhs: jax.Array) -> int:
    return rhs.shape[-2] if output_name == "x" else lhs.shape[-1]


def _compute_by_size(
    output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Selects cuDNN for a few large tasks and patches for many small ones. Tuned for a GPU."""
    task_count, batch_size = lhs.shape[:2]
    in_channels = _count_input_channels(output_name, lhs, rhs)
    patch_bytes = geometry.window_size * in_channels * lhs.dtype.itemsize
    task_bytes = batch_size * geometry.position_count * patch_bytes
    # cuDNN costs one launch for each task, so with more tasks each must save more memory traffic.
    is_large = task_count == 1 or task_bytes >= task_count * _MIN_CUDNN_PATCH_BYTES
    use_cudnn = is_large and in_channels >= _MIN_CUDNN_CHANNELS
    compute_fn = _compute_per_task if use_cudnn else _compute_by_patches
    return compute_fn(output_name, geometry, lhs, rhs)


def _compute_by_patches(
    output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Computes one batched matrix product with the patches of all tasks."""
    compute_task = functools.partial(
        _compute_task_by_patches, _sum_outer_products_on_gpu, output_name, geometry
    )
    return jax.vmap(compute_task)(lhs, rhs)


def _compute_per_task(
    output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Computes one ungrouped XLA convolution for each task."""
    tasks = zip(jnp.split(lhs, len(lhs)), jnp.split(rhs, len(rhs)), strict=True)
    return jnp.concatenate([_compute_grouped(output_name, geometry, *task) for task in tasks])


def _compute_grouped(
    output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Computes one XLA convolution with a group for each task, or one of its two transposes."""
    convolve = jax.vmap(functools.partial(_convolve_natively, geometry))
    if output_name == "y":
        return convolve(lhs, rhs)
    result_type = jax.ShapeDtypeStruct(get_output_shape(output_name, geometry, lhs, rhs), lhs.dtype)
    if output_name == "x":
        return jax.linear_transpose(lambda x: convolve(x, rhs), result_type)(lhs)[0]
    return jax.linear_transpose(lambda kernel: convolve(lhs, kernel), result_type)(rhs)[0]


def _compute_cache_blocked(
    output_name: str, geometry: Geometry, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Applies patches or Winograd convolution to cache-sized blocks of images. Tuned for a CPU."""
    compute_by_patches = functools.partial(
        _compute_task_by_patches, _sum_outer_products_on_cpu, output_name, geometry
    )
    batch_size = lhs.shape[1]
    if not isinstance(batch_size, int):  # An export has a symbolic batch size.
        return jax.vmap(compute_by_patches)(lhs, rhs)
    in_channels, out_channels = _count_input_channels(output_name, lhs, rhs), rhs.shape[-1]
    patch_size = geometry.window_size * in_channels
    image_bytes = geometry.position_count * patch_size * lhs.dtype.itemsize
    if _should_use_winograd(geometry, batch_size, min(in_channels, out_channels), lhs.dtype):
        max_block_size = max(1, _WINOGRAD_BLOCK_POSITIONS // geometry.position_count)
        compute_task = functools.partial(_compute_task_by_winograd, output_name, max_block_size)
    elif batch_size * image_bytes > _MAX_UNBLOCKED_PATCH_BYTES and patch_size > out_channels:
        max_block_size = max(1, _PATCH_BLOCK_BYTES // image_bytes)
        compute_task = functools.partial(
            _compute_in_blocks, compute_by_patches, output_name, max_block_size
        )
    else:
        return jax.vmap(compute_by_patches)(lhs, rhs)
    if len(lhs) == 1:
        return compute_task(lhs[0], rhs[0])[None]
    return jax.lax.map(lambda operands: compute_task(*operands), (lhs, rhs))


def _should_use_winograd(
    geometry: Geometry, batch_size: int, channel_count: int, dtype: jnp.dtype
) -> bool:
    # Winograd is faster only with enough channels and tiles to amortize its transforms. Its
    # rounding error is too large for 16-bit dtypes.
    return (
        winograd.supports_geometry(geometry)
        and channel_count >= 32
        and min(geometry.input_shape) >= 8
        and batch_size * geometry.position_count >= 1024
        and dtype.itemsize >= 4
    )


def _compute_in_blocks(
    compute_fn: Callable[[jax.Array, jax.Array], jax.Array],
    output_name: str,
    max_block_size: int,
    lhs: jax.Array,
    rhs: jax.Array,
) -> jax.Array:
    """Evaluates `compute_fn(lhs, rhs)` for one task, on <= `max_block_size` images at a time."""
    block_size = find_largest_divisor(len(lhs), max_block_size)
    if block_size == len(lhs):
        return compute_fn(lhs, rhs)
    lhs = lhs.reshape(-1, block_size, *lhs.shape[1:])
    if output_name != "kernel":
        return jax.lax.collapse(jax.lax.map(lambda block: compute_fn(block, rhs), lhs), 0, 2)
    rhs = rhs.reshape(-1, block_size, *rhs.shape[1:])
    zeros = jnp.zeros_like(jax.eval_shape(compute_fn, lhs[0], rhs[0]))
    total, _ = jax.lax.scan(
        lambda total, blocks: (total + compute_fn(*blocks), None), zeros, (lhs, rhs)
    )
    return total


def _compute_task_by_winograd(
    output_name: str, max_block_size: int, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    # Without the barrier, XLA recomputes the operands for each tile.
    lhs, rhs = jax.lax.optimization_barrier((lhs, rhs))
    if output_name == "kernel":
        total = _compute_in_blocks(winograd.correlate_tiles, output_name, max_block_size, lhs, rhs)
        return winograd.transform_kernel_gradient(total)
    kernel = winograd.transform_kernel(
        rhs if output_name == "y" else rhs[::-1, ::-1].swapaxes(2, 3)
    )
    return _compute_in_blocks(winograd.convolve_tiles, output_name, max_block_size, lhs, kernel)


def _compute_task_by_patches(
    sum_outer_products: Callable[[jax.Array, jax.Array], jax.Array],
    output_name: str,
    geometry: Geometry,
    lhs: jax.Array,
    rhs: jax.Array,
) -> jax.Array:
    """Computes one task's result. `sum_outer_products(x, y)` is xᵀy, for the kernel gradient."""
    if output_name == "x":
        patch_gradient = jnp.inner(lhs.reshape(-1, lhs.shape[-1]), rhs.reshape(-1, rhs.shape[-1]))
        # Without the barrier, XLA repeats the fold for each consumer.
        return jax.lax.optimization_barrier(patches.fold_patches(geometry, patch_gradient))
    patch_matrix = patches.extract_patches(geometry, lhs)
    rhs_matrix = rhs.reshape(-1, rhs.shape[-1])
    if output_name == "y":
        y = patch_matrix @ rhs_matrix
        return y.reshape(lhs.shape[0], *geometry.output_shape, rhs.shape[-1])
    kernel = sum_outer_products(patch_matrix, rhs_matrix)
    return kernel.reshape(*geometry.window_shape, lhs.shape[-1], rhs.shape[-1])


def _sum_outer_products_on_cpu(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns xᵀy. XLA repacks entire operands, so a long sum is split into cache-sized blocks."""
    block_rows = find_largest_divisor(len(x), _CPU_BLOCK_ROWS)
    if len(x) > block_rows >= max(_CPU_BLOCK_ROWS // 4, y.shape[1]):
        x, y = (matrix.reshape(-1, block_rows, matrix.shape[1]) for matrix in (x, y))
        return jax.lax.optimization_barrier(jax.vmap(_sum_outer_products_on_cpu)(x, y)).sum(axis=0)
    # One operand must be transposed. The barrier makes XLA transpose the one with fewer columns.
    return (jax.lax.optimization_barrier(y.T) @ x).T if x.shape[1] > y.shape[1] else x.T @ y


def _sum_outer_products_on_gpu(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns xᵀy. The result has few tiles, so a long sum is split to increase occupancy."""
    row_count = y.shape[0] if isinstance(y.shape[0], int) else 1  # Symbolic in an export.
    block_rows = find_largest_divisor(row_count, _GPU_BLOCK_ROWS)
    if block_rows < _GPU_BLOCK_ROWS // 4 or row_count < 4 * block_rows:
        return x.T @ y
    x, y = (matrix.reshape(-1, block_rows, matrix.shape[1]) for matrix in (x, y))
    return jax.lax.optimization_barrier(jnp.einsum("nri,nro->nio", x, y)).sum(axis=0)


def _convolve_natively(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Applies XLA's convolution to one task's channels-last operands."""
    rank = x.ndim
    image_axes = (0, rank - 1, *range(1, rank - 1))
    kernel_axes = (rank - 1, rank - 2, *range(rank - 2))
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.window_dilation,
        jax.lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes),
    )


# The keys are the values of `backends.Policy.convolution_form`.
FORMS: dict[str, ConvolutionFn] = {
    "cache_blocked": _compute_cache_blocked,
    "by_size": _compute_by_size,
    "patches": _compute_by_patches,
    "per_task": _compute_per_task,
    "grouped": _compute_grouped,
}
