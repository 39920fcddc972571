"""The four-layer convolutional network."""

import flax.linen as nn
import jax

from metacurv_jax.models.layers import (
    Initializer,
    Norm,
    apply_convolution,
    apply_head,
    apply_normalization,
)


class Conv4(nn.Module):
    """Four blocks of 3×3 convolution, normalization and ReLU, each halving the resolution.

    Attributes:
        outputs: The number of outputs, or None to return the features.
        width: The number of channels of each convolution.
        pooled: If True, downsamples by max-pooling and flattens the last feature map
            (miniImageNet). If False, downsamples by strides and averages over positions (Omniglot).
        norm: The normalization layer; see `Norm`.
        dropout: The dropout rate after each block.
        head_stddev: The standard deviation of the head's initial kernel. None uses `initializer`.
        initializer: The distribution of the initial weights; see `layers.apply_convolution`.
    """

    outputs: int | None
    width: int = 64
    pooled: bool = True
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
        for _ in range(4):
            x = apply_convolution(
                x, self.width, self.norm, self.initializer, stride=1 if self.pooled else 2
            )
            x = nn.relu(apply_normalization(x, self.norm, train))
            if self.pooled:
                x = nn.max_pool(x, (2, 2), (2, 2))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        features = x.reshape(x.shape[0], -1) if self.pooled else x.mean(axis=(1, 2))
        return apply_head(features, self.outputs, self.head_stddev, self.initializer)
