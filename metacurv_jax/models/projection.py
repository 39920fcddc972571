"""Small models for fixed features, which can start exactly at a simple baseline."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from metacurv_jax.core.array_utils import normalize_rows
from metacurv_jax.models.mlp import MLP


class Projection(nn.Module):
    """A square linear map between two normalizations to length 1, for a cosine prototype head.

    With a whitening matrix as its kernel, that head is the whitened nearest-centroid classifier.

    Attributes:
        outputs: The width of a learned head, or None to return the features.
        encoder: A module that computes the input features, such as `AdaptedBlocks`, or None.
        dropout: The dropout rate of the centered features.
    """

    outputs: int | None = None
    encoder: nn.Module | None = None
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Maps inputs of shape (examples, ...) to (examples, features) or (examples, outputs)."""
        x = self.encoder(x) if self.encoder else x.reshape(len(x), -1)
        width = x.shape[1]
        x -= self.param("center", nn.initializers.zeros, (width,))[None]
        x = normalize_rows(nn.Dropout(self.dropout, deterministic=not train)(x))
        projection = nn.Dense(
            width, use_bias=False, kernel_init=lambda *_: jnp.eye(width), name="projection"
        )
        x = normalize_rows(projection(x))
        x *= jnp.exp(self.param("log_scale", nn.initializers.ones, ()))
        return x if self.outputs is None else nn.Dense(self.outputs, name="head")(x)


class WideDeep(nn.Module):
    """The inputs, followed by the hidden features of an MLP (Cheng et al., 2016).

    Attributes:
        outputs: The width of a learned head, or None to return the features.
        hidden: The width of each hidden layer. With none, the features are the inputs.
    """

    outputs: int | None = None
    hidden: Sequence[int] = (64, 64)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps inputs of shape (examples, ...) to (examples, features) or (examples, outputs)."""
        x = x.reshape(len(x), -1)
        if self.hidden:
            x = jnp.concatenate([x, MLP(None, self.hidden, name="deep")(x)], axis=1)
        return x if self.outputs is None else nn.Dense(self.outputs, name="head")(x)
