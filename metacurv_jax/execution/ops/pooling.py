"""Max pooling as a selection by argmax index, whose derivatives are masks, not XLA scatters.

Normalization and ReLU are monotonic within a channel. If they directly precede the pooling, the
selection is applied first, so that they and their derivatives run on the smaller, pooled image.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from metacurv_jax.core.interpreter import (
    ProducerLookup,
    bind_equation,
    is_partitioned,
    requires_producers,
)
from metacurv_jax.core.types import Shape
from metacurv_jax.execution.chunking import map_in_chunks
from metacurv_jax.execution.ops import patterns
from metacurv_jax.execution.ops.first_layer import FirstLayer, find_first_layer
from metacurv_jax.execution.ops.primitives import broadcast_unmapped, define_linear_primitive

_MAX_WINDOW_SIZE = 27  # Compile time grows with the number of entries in a window.

# Selects the entry at `indices` from each non-overlapping window. Its transpose, `scatter=True`,
# writes each value to that entry of a zero array whose trailing axes are `input_shape`.
_window_select_p = Primitive("window_choice")


@requires_producers
def replace_max_pool(get_producer: ProducerLookup, eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """Evaluates max pooling as a selection, ahead of a preceding normalization and ReLU.

    Dilation, windows of more than `_MAX_WINDOW_SIZE` entries, empty outputs, dtypes other than
    floating point and explicit shardings use XLA's pooling.

    Args:
        get_producer: Returns the equation that produced a variable, and its operands.
        eqn: A `reduce_window_max` equation.
        x: The equation's operand, of any rank.

    Returns:
        The maximum of each window, in the shape of the equation's result.
    """
    window_shape = eqn.params["window_dimensions"]
    dilations = {*eqn.params["base_dilation"], *eqn.params["window_dilation"]}
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    is_supported = dilations == {1} and np.prod(window_shape) <= _MAX_WINDOW_SIZE and is_float
    if not (is_supported and eqn.outvars[0].aval.size) or is_partitioned(eqn):
        return bind_equation(eqn, x)
    if window_shape != eqn.params["window_strides"] or np.any(eqn.params["padding"]):
        return _pool_by_slices(eqn, x)
    return _pool_before_activation(get_producer, patterns.View.from_operand(eqn, x), window_shape)


def _pool_before_activation(
    get_producer: ProducerLookup,
    view: patterns.View,
    window_shape: Shape,
    gains: tuple[jax.Array, ...] = (),
) -> jax.Array:
    """Pools the value of `view` ahead of the ReLUs and the affine maps that produced it.

    Args:
        get_producer: Returns the equation that produced a variable, and its operands.
        view: The value to pool. Its target is the operand of the pooling.
        window_shape: The window, in the target's layout.
        gains: The multipliers between the value and the pooling. Where their product is negative,
            the minimum is selected.
    """
    view = view.skip_layout_changes(get_producer)
    arrange = functools.partial(patterns.arrange_axes, axes=view.axes)
    pairs = zip(view.axes, window_shape, strict=True)
    pooled_axes = [axis for axis, size in pairs if size > 1 and axis is not None]

    def is_constant_in_windows(array: jax.Array) -> bool:
        shape = jnp.shape(array)
        return not shape or all(shape[axis] == 1 for axis in pooled_axes)

    layer = find_first_layer(get_producer, view)
    eqn, operands = get_producer(view.variable)
    if eqn is not None and layer is None:
        if patterns.is_relu(eqn, operands):
            source = view.select_operand(eqn, operands, 0)
            return jax.nn.relu(_pool_before_activation(get_producer, source, window_shape, gains))
        if affine := patterns.match_affine_map(eqn, operands, is_constant_in_windows):
            source = view.select_operand(eqn, operands, affine.operand_index)
            coefficients = list(map(arrange, affine.coefficients))
            steps = zip(affine.operations, coefficients, strict=True)
            gains += tuple(value for name, value in steps if name in ("mul", "div"))
            pooled = _pool_before_activation(get_producer, source, window_shape, gains)
            return patterns.apply_affine_map(affine.operations, pooled, *coefficients)
    sign = functools.reduce(operator.mul, map(jnp.sign, gains)) if gains else 1
    return _pool_by_sign(arrange(view.value), layer, sign, window_shape)


def _pool_by_sign(
    x: jax.Array, layer: FirstLayer | None, sign: jax.Array | int, window_shape: Shape
) -> jax.Array:
    """Selects `x` where `sign * x` is maximal. A large `x` is recomputed from `layer` in blocks."""
    is_per_image = window_shape[0] == 1 and jnp.shape(sign)[:1] in ((), (1,))
    if not (layer and is_per_image and layer.axes[0] == 0) or layer.get_block_size() == x.shape[0]:
        return _select_window_max(x, x * sign, window_shape)

    def pool_image(image: jax.Array) -> jax.Array:
        y = layer.apply(image[None])
        return _select_window_max(y, y * sign, window_shape)[0]

    return map_in_chunks(pool_image, layer.inputs, layer.get_block_size())


def _pool_by_slices(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """Pools with any strides and padding. A slice's transpose is a pad, which is deterministic."""
    window_shape, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    padding = [(low, high, 0) for low, high in eqn.params["padding"]]
    x = jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), padding)
    entries = []
    for offset in itertools.product(*map(range, window_shape)):
        limits = [
            size - window_size + start + 1
            for size, window_size, start in zip(x.shape, window_shape, offset, strict=True)
        ]
        entries.append(jax.lax.slice(x, offset, limits, strides))
    return _select_entries(_find_argmax(jax.lax.stop_gradient(entries)), entries)


def _select_window_max(x: jax.Array, scores: jax.Array, window_shape: Shape) -> jax.Array:
    """Selects the entry of `x` at the maximum of `scores` in each non-overlapping window."""
    indices = _find_argmax(_split_windows(jax.lax.stop_gradient(scores), window_shape))
    return _window_select_p.bind(
        x, indices, window_shape=window_shape, input_shape=x.shape, scatter=False
    )


def _find_argmax(entries: list[jax.Array]) -> jax.Array:
    """Returns the elementwise argmax over `entries`. Ties select the first index, as in XLA."""
    maximum, *other_entries = entries
    indices = jax.lax.full(maximum.shape, 0, jnp.int8)
    for index, entry in enumerate(other_entries, start=1):
        # `lax` traces several times faster than `jax.numpy`. The second test propagates NaN.
        is_new_max = jax.lax.bitwise_or(jax.lax.gt(entry, maximum), jax.lax.ne(entry, entry))
        maximum = jax.lax.select(is_new_max, entry, maximum)
        indices = jax.lax.select(is_new_max, jax.lax.full_like(indices, index), indices)
    return indices


def _select_entries(indices: jax.Array, entries: list[jax.Array]) -> jax.Array:
    """Returns `entries[indices]`, elementwise."""
    result = entries[0]
    for index, entry in enumerate(entries[1:], start=1):
        result = jax.lax.select(jax.lax.eq(indices, np.int8(index)), entry, result)
    return result


def _split_windows(x: jax.Array, window_shape: Shape) -> list[jax.Array]:
    """Returns one array for each window offset, with that entry of every non-overlapping window."""
    for axis, window_size in enumerate(window_shape):
        if window_size > 1:
            x = jax.lax.slice_in_dim(x, 0, x.shape[axis] // window_size * window_size, axis=axis)
    sizes = zip(x.shape, window_shape, strict=True)
    windows = x.reshape(
        [n for size, window_size in sizes for n in (size // window_size, window_size)]
    )
    window_offsets = itertools.product(*map(range, window_shape))
    return [
        windows[tuple(key for index in offset for key in (slice(None), index))]
        for offset in window_offsets
    ]


def _scatter_to_windows(
    x: jax.Array, indices: jax.Array, window_shape: Shape, result_shape: Shape
) -> jax.Array:
    """Writes each value of `x` to the entry `indices` of its window, and zero elsewhere."""
    offset_axes = tuple(range(1, 2 * x.ndim, 2))
    flat_offsets = np.arange(np.prod(window_shape), dtype=np.int8)
    flat_offsets = flat_offsets.reshape([n for size in window_shape for n in (1, size)])
    is_selected = jnp.expand_dims(indices, offset_axes) == flat_offsets
    windows = jnp.where(is_selected, jnp.expand_dims(x, offset_axes), 0)
    result = windows.reshape([n * size for n, size in zip(x.shape, window_shape, strict=True)])
    padding = [(0, total - size) for total, size in zip(result_shape, result.shape, strict=True)]
    return jnp.pad(result, padding)


def _compute_result(
    x: jax.Array,
    indices: jax.Array,
    window_shape: Shape,
    input_shape: Shape,
    scatter: bool,
    platform: str | None,
) -> jax.Array:
    if scatter:
        result_shape = _get_result_shape(x, indices, input_shape, scatter)
        return _scatter_to_windows(x, indices, window_shape, result_shape)
    # Without the barrier, each consumer would read the full-resolution image again.
    return jax.lax.optimization_barrier(_select_entries(indices, _split_windows(x, window_shape)))


def _get_result_shape(
    x: jax.Array, indices: jax.Array, input_shape: Shape, scatter: bool, **_: Any
) -> Shape:
    return (*x.shape[: x.ndim - len(input_shape)], *input_shape) if scatter else indices.shape


def _transpose_rule(
    cotangent: jax.Array, indices: jax.Array, scatter: bool, **params: Any
) -> jax.Array:
    return _window_select_p.bind(cotangent, indices, scatter=not scatter, **params)


def _batch_rule(
    x: jax.Array, indices: jax.Array, is_mapped: list[bool], window_shape: Shape, **params: Any
) -> jax.Array:
    operands = broadcast_unmapped([x, indices], is_mapped)
    return _window_select_p.bind(*operands, window_shape=(1, *window_shape), **params)


define_linear_primitive(
    _window_select_p,
    compute_fn=_compute_result,
    shape_fn=_get_result_shape,
    transpose_fns=(_transpose_rule,),
    batch_fn=_batch_rule,
    integer_operand_count=1,
)
