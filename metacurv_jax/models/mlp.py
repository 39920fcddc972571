"""The multilayer perceptron."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from metacurv_jax.models.layers import Norm, apply_normalization


class MLP(nn.Module):
    """A multilayer perceptron with ReLU activations.

    Attributes:
        outputs: The number of outputs, or None to return the last hidden activations.
        hidden: The width of each hidden layer.
        norm: The normalization layer before each ReLU; see `Norm`.
        dropout: The dropout rate after each ReLU.
        stddev: The standard deviation of the truncated normal initializer of all kernels. The
            sinusoid papers use 0.01. Defaults to 1 / √fan_in.
    """

    outputs: int | None
    hidden: Sequence[int] = (40, 40)
    norm: Norm = "none"
    dropout: float = 0.0
    stddev: float | None = None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Applies the network.

        Args:
            x: The inputs, of shape `(examples, ...)`. Each example is flattened.
            train: Whether to run in training mode.

        Returns:
            An array of shape `(examples, outputs)`, or `(examples, features)` if `outputs` is None.
        """
        kernel_init = nn.initializers.lecun_normal()
        if self.stddev is not None:
            kernel_init = nn.initializers.truncated_normal(self.stddev)
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = nn.Dense(width, kernel_init=kernel_init)(x)
            x = nn.relu(apply_normalization(x, self.norm, train))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, kernel_init=kernel_init, name="head")(x)
