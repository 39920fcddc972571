"""Per-episode batch normalization, which the adapters substitute for their library's layer.

Running averages are not meaningful across tasks, so none are updated. A layer normalizes with the
statistics of its inputs, or with those that `statistics_replay` recorded on the support set.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from metacurv_jax.networks.adapter import ForwardPass
from metacurv_jax.networks.base import MASKED_SUM_SCOPE
from metacurv_jax.networks.statistics_replay import mark_statistics


def apply_flax_batch_norm(
    layer: Any,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    mask: jax.Array | None,
    forward_pass: ForwardPass,
) -> jax.Array:
    """Applies a Linen or an NNX `BatchNorm` with per-episode statistics.

    Args:
        layer: The source of `axis`, `epsilon`, `dtype` and `use_fast_variance`.
        x: The inputs, with features on `layer.axis`.
        scale: The layer's scale, or None.
        bias: The layer's bias, or None.
        mask: The `mask` argument of the layer's call, or None.
        forward_pass: The pass that calls the layer.

    Returns:
        The normalized inputs, with the shape of `x`.

    Raises:
        ValueError: If the batch has padding, and no axis of `x` is that of the examples.
    """
    feature_axes = {axis % x.ndim for axis in jax.tree.leaves(layer.axis)}
    reduction_axes = [axis for axis in range(x.ndim) if axis not in feature_axes]
    if forward_pass.mask is not None:
        example_mask = _align_mask(forward_pass.mask, x, reduction_axes)
        mask = example_mask if mask is None else example_mask & jnp.broadcast_to(mask, x.shape)
    output_dtype = layer.dtype or jnp.result_type(x, *jax.tree.leaves((scale, bias)))
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    statistics = compute_statistics(
        x, reduction_axes, mask, forward_pass, use_fast_variance=layer.use_fast_variance
    )
    return normalize(x, *statistics, scale, bias, layer.epsilon).astype(output_dtype)


def compute_statistics(
    x: jax.Array,
    reduction_axes: list[int],
    mask: jax.Array | None,
    forward_pass: ForwardPass,
    *,
    use_fast_variance: bool,
    axis_names: tuple[Hashable, ...] = (),
) -> tuple[jax.Array, jax.Array]:
    """Computes the mean and the variance of each feature, and marks them for `statistics_replay`.

    Args:
        x: The inputs.
        reduction_axes: The axes of `x` to average over.
        mask: Booleans that broadcast to `x` and select the elements that contribute, or None.
        forward_pass: The pass that calls the layer.
        use_fast_variance: Whether to compute the variance as E[x²] − E[x]².
        axis_names: The names of the enclosing `vmap` axes to average over too.

    Returns:
        The mean and the variance, with the rank of `x`.
    """
    if forward_pass.statistics_mode == "replay":
        # The results will be replaced, so one element for each feature gives them their types.
        limits = [1 if axis in reduction_axes else size for axis, size in enumerate(x.shape)]
        x, mask = jax.lax.stop_gradient(jax.lax.slice(x, [0] * x.ndim, limits)), None

    def compute_sum(values: jax.Array) -> jax.Array:
        with jax.named_scope(MASKED_SUM_SCOPE):
            total = jnp.sum(values, reduction_axes, keepdims=True)
            return jax.lax.psum(total, axis_names) if axis_names else total

    def compute_mean(values: jax.Array) -> jax.Array:
        if mask is not None:
            return compute_sum(jnp.where(mask, values, 0)) / count
        mean = jnp.mean(values, reduction_axes, keepdims=True)
        return jax.lax.pmean(mean, axis_names) if axis_names else mean

    if mask is not None:
        count = jnp.maximum(compute_sum(jnp.broadcast_to(mask, x.shape).astype(x.dtype)), 1)
    mean = compute_mean(x)
    if use_fast_variance:
        variance = jnp.maximum(compute_mean(_square_norm(x)) - _square_norm(mean), 0)
    else:
        variance = compute_mean(_square_norm(x - mean))
    if forward_pass.statistics_mode is None:
        return mean, variance
    return mark_statistics(mean), mark_statistics(variance)


def normalize(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
) -> jax.Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` in one pass over `x`.

    Args:
        x: The inputs.
        mean: An array of the same rank that broadcasts to `x`.
        variance: An array with the shape of `mean`.
        scale: An array with the size of `mean`, or None for 1.
        bias: An array with the size of `mean`, or None for 0.
        epsilon: The constant that is added to the variance.

    Returns:
        The normalized inputs, with the shape of `x`.
    """
    gain = jax.lax.rsqrt(variance + epsilon)
    gain = gain if scale is None else gain * scale.reshape(mean.shape)
    shift = -mean * gain if bias is None else bias.reshape(mean.shape) - mean * gain
    return scale_and_shift(x, gain, shift)


@jax.jit
def scale_and_shift(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    """Applies an element-wise affine transformation.

    Args:
        x: An array of any shape.
        gain: A multiplier of the same rank that broadcasts to `x`.
        shift: An offset of the same rank that broadcasts to `x`.

    Returns:
        `x * gain + shift`, with the shape of `x`.
    """
    return x * gain + shift


def _square_norm(x: jax.Array) -> jax.Array:
    """Returns |x|², element-wise."""
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x * x


def _align_mask(mask: jax.Array, x: jax.Array, reduction_axes: list[int]) -> jax.Array:
    """Reshapes a mask of shape `(examples,)` so that it broadcasts along the examples of `x`."""
    axes = [axis for axis in reduction_axes if x.shape[axis] == len(mask)]
    if not axes or (axes[0] > 0 and len(axes) > 1):
        raise ValueError(
            f"BatchNorm cannot exclude padding from inputs of shape {x.shape}, because no single "
            f"axis holds the {len(mask)} examples. Keep the examples on axis 0 of its inputs."
        )
    return mask.reshape([-1 if axis == axes[0] else 1 for axis in range(x.ndim)])
