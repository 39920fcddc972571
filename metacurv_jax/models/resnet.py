"""The residual networks."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax

from metacurv_jax.models.layers import (
    Initializer,
    Norm,
    apply_convolution,
    apply_head,
    apply_normalization,
)

_NEGATIVE_SLOPE = 0.1


class ResNet12(nn.Module):
    """Residual blocks of three 3×3 convolutions, a 1×1 shortcut and 2×2 max-pooling.

    Attributes:
        outputs: The number of outputs, or None to return the features.
        width: The base number of channels.
        multiples: The number of channels of each block, as a multiple of `width`.
        norm: The normalization layer; see `Norm`.
        dropout: The dropout rate after each block.
        head_stddev: The standard deviation of the head's initial kernel. None uses `initializer`.
        initializer: The distribution of the initial weights; see `layers.apply_convolution`.
    """

    outputs: int | None
    width: int = 64
    multiples: Sequence[int] = (1, 2, 4, 8)
    norm: Norm = "batch"
    dropout: float = 0.0
    head_stddev: float | None = None
    initializer: Initializer = "glorot"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Applies the network.

        Args:
            x: Images, of shape `(examples, rows, columns, channels)`.
            train: Whether to run in training mode.

        Returns:
            An array of shape `(examples, outputs)`, or `(examples, features)` if `outputs` is None.
        """

        def apply_layer(x: jax.Array, width: int, kernel_size: int = 3) -> jax.Array:
            x = apply_convolution(x, width, self.norm, self.initializer, kernel_size=kernel_size)
            return apply_normalization(x, self.norm, train)

        for multiple in self.multiples:
            width = self.width * multiple
            residual = nn.leaky_relu(apply_layer(x, width), _NEGATIVE_SLOPE)
            residual = nn.leaky_relu(apply_layer(residual, width), _NEGATIVE_SLOPE)
            residual = apply_layer(residual, width)
            shortcut = apply_layer(x, width, kernel_size=1)
            x = nn.max_pool(nn.leaky_relu(residual + shortcut, _NEGATIVE_SLOPE), (2, 2), (2, 2))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return apply_head(x.mean(axis=(1, 2)), self.outputs, self.head_stddev, self.initializer)


class WideResNet(nn.Module):
    """The wide residual network WRN-`depth`-k (Zagoruyko and Komodakis, 2016).

    The defaults are those of WRN-28-10.

    Attributes:
        outputs: The number of outputs, or None to return the features.
        width: 16k. The three groups of pre-activation blocks have 1, 2 and 4 times `width`
            channels.
        depth: 6n + 4, for n >= 1 blocks per group.
        norm: The normalization layer; see `Norm`.
        dropout: The dropout rate between the two convolutions of each block.
        head_stddev: The standard deviation of the head's initial kernel. None uses `initializer`.
        initializer: The distribution of the initial weights; see `layers.apply_convolution`.
    """

    outputs: int | None
    width: int = 160
    depth: int = 28
    norm: Norm = "batch"
    dropout: float = 0.0
    head_stddev: float | None = None
    initializer: Initializer = "glorot"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Applies the network.

        Args:
            x: Images, of shape `(examples, rows, columns, channels)`.
            train: Whether to run in training mode.

        Returns:
            An array of shape `(examples, outputs)`, or `(examples, features)` if `outputs` is None.

        Raises:
            ValueError: If `depth` is not 6n + 4 for an integer n >= 1.
        """
        blocks_per_group, remainder = divmod(self.depth - 4, 6)
        if blocks_per_group < 1 or remainder:
            raise ValueError(
                f"The depth of a WideResNet must be 6n + 4 with n >= 1, got {self.depth}. "
                "Use 10, 16, 22, 28, …"
            )

        convolve = functools.partial(
            apply_convolution, norm=self.norm, initializer=self.initializer
        )

        def apply_activation(x: jax.Array) -> jax.Array:
            return nn.relu(apply_normalization(x, self.norm, train))

        def apply_block(x: jax.Array, width: int, stride: int) -> jax.Array:
            shortcut, activated = x, apply_activation(x)
            if stride > 1 or x.shape[-1] != width:
                shortcut = convolve(activated, width, kernel_size=1, stride=stride)
            residual = convolve(activated, width, stride=stride)
            residual = nn.Dropout(self.dropout, deterministic=not train)(apply_activation(residual))
            return shortcut + convolve(residual, width)

        x = convolve(x, 16)
        for group_index in range(3):
            for block_index in range(blocks_per_group):
                stride = 2 if group_index > 0 and block_index == 0 else 1
                x = apply_block(x, self.width * 2**group_index, stride)
        return apply_head(
            apply_activation(x).mean(axis=(1, 2)), self.outputs, self.head_stddev, self.initializer
        )
