"""Layers that the architectures share.

Each function creates a submodule of the calling module, so call it from an `nn.compact` method.
"""

from typing import Any, Literal, get_args

import flax.linen as nn
import jax

from metacurv_jax.core.array_utils import find_largest_divisor

Norm = Literal["batch", "batch_offset", "layer", "group", "none"]
"""A normalization layer. `"batch_offset"` is batch normalization with a bias and no scale."""
NORMS = get_args(Norm)
Initializer = Literal["glorot", "pytorch", "kaiming"]
INITIALIZERS = get_args(Initializer)

_MAX_GROUP_COUNT = 8
_FEATURE_SCALE = 4.0  # Tuned on the validation classes of CIFAR-FS.


def apply_normalization(x: jax.Array, norm: Norm, train: bool) -> jax.Array:
    """Applies a normalization layer.

    Args:
        x: The inputs, of shape `(examples, ..., channels)`.
        norm: One of `NORMS`. `"batch_offset"` is batch normalization with a bias and no scale.
        train: Whether batch normalization uses batch statistics instead of running averages.

    Returns:
        The normalized inputs, with the shape of `x`.

    Raises:
        ValueError: If `norm` is unknown.
    """
    if norm in ("batch", "batch_offset"):
        layer = nn.BatchNorm(use_scale=norm == "batch")
        # A learner makes the statistics mutable, so it gets those of the episode even if an
        # enclosing module does not pass `train`.
        return layer(x, not train and not layer.is_mutable_collection("batch_stats"))
    if norm == "layer":
        return nn.LayerNorm(reduction_axes=tuple(range(1, x.ndim)))(x)
    if norm == "group":
        return nn.GroupNorm(find_largest_divisor(x.shape[-1], _MAX_GROUP_COUNT))(x)
    if norm == "none":
        return x
    raise ValueError(f"Unknown norm {norm!r}. Use one of: {', '.join(NORMS)}.")


def apply_convolution(
    x: jax.Array,
    width: int,
    norm: Norm,
    initializer: Initializer,
    *,
    kernel_size: int = 3,
    stride: int = 1,
) -> jax.Array:
    """Applies a zero-padded 2-D convolution.

    Args:
        x: The inputs, of shape `(examples, rows, columns, channels)`.
        width: The number of output channels.
        norm: The model's normalization. Batch normalization would cancel a bias, so the
            convolution has none in that case.
        initializer: `"glorot"` for a Glorot-uniform kernel and a zero bias. `"pytorch"` draws both
            from U(±1 / √fan-in). `"kaiming"` draws the kernel from N(0, 2 / fan-out) instead.
        kernel_size: The side length of the kernel, an odd number.
        stride: The stride on both spatial axes.

    Returns:
        An array of shape `(examples, ceil(rows / stride), ceil(columns / stride), width)`.
    """
    fan_in = x.shape[-1] * kernel_size**2
    initializers = _get_initializers(initializer, fan_in, nn.initializers.glorot_uniform())
    if initializer == "kaiming":
        initializers["kernel_init"] = nn.initializers.variance_scaling(2, "fan_out", "normal")
    return nn.Conv(
        width,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,
        use_bias=not norm.startswith("batch"),
        **initializers,
    )(x)


def apply_head(
    x: jax.Array, outputs: int | None, stddev: float | None, initializer: Initializer
) -> jax.Array:
    """Applies the output layer of a convolutional network, a dense layer named `head`.

    Args:
        x: The features, of shape `(examples, features)`.
        outputs: The number of outputs, or None for no layer.
        stddev: The standard deviation of the kernel's normal initializer, or None to use
            `initializer`.
        initializer: `"glorot"` for a normal kernel with a standard deviation of 1 / √features and
            a zero bias. The others draw both from U(±1 / √features).

    Returns:
        An array of shape `(examples, outputs)`. If `outputs` is None, `x` scaled in proportion to
        1 / √features, so that distances, which a prototype head uses as logits, do not grow with
        the number of features.
    """
    feature_count = x.shape[-1]
    if outputs is None:
        return x * _FEATURE_SCALE / feature_count**0.5
    kernel_init = nn.initializers.normal(feature_count**-0.5 if stddev is None else stddev)
    initializers = _get_initializers(initializer, feature_count, kernel_init)
    if stddev is not None:
        initializers["kernel_init"] = kernel_init
    return nn.Dense(outputs, name="head", **initializers)(x)


def _get_initializers(
    initializer: Initializer, fan_in: int, default_kernel_init: nn.initializers.Initializer
) -> dict[str, Any]:
    """Returns a layer's keyword arguments. PyTorch draws both parameters from U(±1 / √fan_in)."""
    if initializer not in INITIALIZERS:
        raise ValueError(
            f"Unknown initializer {initializer!r}. Use one of: {', '.join(INITIALIZERS)}."
        )
    if initializer == "glorot":
        return {"kernel_init": default_kernel_init}

    def sample_uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return {"kernel_init": sample_uniform, "bias_init": sample_uniform}
