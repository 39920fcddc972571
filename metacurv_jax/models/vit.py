"""The layers of a vision transformer (Dosovitskiy et al., 2021), which DINOv2 shares.

`pretrained.load_backbone` supplies their parameters. It folds DINOv2's layer scales into the
kernels that precede them, so both families have one architecture.
"""

from collections.abc import Callable
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from metacurv_jax.core import backends

# `adapter_fn(name, inputs)` returns a term to add to the outputs of the projection `name`. It must
# be linear in each token, because a last block applies it to weighted means of tokens.
AdapterFn: TypeAlias = Callable[[str, jax.Array], jax.Array]


class PatchEmbedding(nn.Module):
    """Converts images to a class token, followed by one token for each patch.

    Attributes:
        width: The size of a token.
        patch_size: The height and width of a patch, in pixels.
    """

    width: int
    patch_size: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Embeds images.

        Args:
            images: Normalized pixels, (count, size, size, channels). `size` is a multiple of
                `patch_size`.

        Returns:
            The tokens, (count, 1 + patches, width).
        """
        count, size, _, channels = images.shape
        grid_size, patch_size = size // self.patch_size, self.patch_size
        patches = images.reshape(count, grid_size, patch_size, grid_size, patch_size, channels)
        patches = patches.swapaxes(2, 3).reshape(count, grid_size**2, -1)
        tokens = nn.Dense(self.width, name="projection")(patches)
        # Row 0 is the class token itself, with its position embedding added.
        positions = self.param("positions", nn.initializers.zeros, (1 + grid_size**2, self.width))
        return jnp.pad(tokens, ((0, 0), (1, 0), (0, 0))) + positions[None]


class Block(nn.Module):
    """A pre-normalization transformer block.

    Attributes:
        head_count: The number of attention heads.
        hidden_width: The width of the MLP's hidden layer.
        epsilon: The constant of layer normalization.
        is_gated: Whether the MLP is SwiGLU, as in DINOv2-giant. Otherwise it uses GELU.
    """

    head_count: int
    hidden_width: int
    epsilon: float
    is_gated: bool = False

    @nn.compact
    def __call__(
        self, tokens: jax.Array, *, is_last: bool = False, adapter_fn: AdapterFn | None = None
    ) -> jax.Array:
        """Applies the block.

        Args:
            tokens: The inputs, (count, tokens, width).
            is_last: Whether to compute only the class token, which is all that a last block needs.
                The parameters must then exist.
            adapter_fn: The adapters of the projections `query` and `value`, if any.

        Returns:
            The outputs, (count, tokens, width), or (count, 1, width) with `is_last`.
        """
        width = tokens.shape[-1]

        def project(name: str, inputs: jax.Array) -> jax.Array:
            outputs = nn.Dense(width, name=name)(inputs)
            if adapter_fn and name != "key":
                outputs += adapter_fn(name, inputs)
            return outputs.reshape(*inputs.shape[:2], self.head_count, -1).swapaxes(1, 2)

        normalized = make_layer_norm(self.epsilon, "attention_norm")(tokens)
        if is_last:
            tokens = tokens[:, :1]
        queries = project("query", normalized[:, : tokens.shape[1]])
        queries *= (width // self.head_count) ** -0.5
        if is_last:
            # One query needs no key or value for each token. The key kernel applies to the query
            # instead, its bias cancels in the softmax, and the value layer commutes with the mean.
            key_kernel = self.variables["params"]["key"]["kernel"]
            key_kernel = key_kernel.reshape(width, self.head_count, -1)
            token_queries = jnp.einsum("chqd,whd->cwh", queries, key_kernel)
            weights = nn.softmax(normalized @ token_queries, axis=1)
            pooled = jnp.einsum("cth,ctw->chw", weights, normalized)
            attended = jnp.einsum("chhd->chd", project("value", pooled))[:, :, None]
        else:
            keys, values = project("key", normalized), project("value", normalized)
            attended = _attend(queries, keys, values)
        tokens += nn.Dense(width, name="output")(attended.swapaxes(1, 2).reshape(tokens.shape))

        normalized = make_layer_norm(self.epsilon, "mlp_norm")(tokens)
        hidden = nn.Dense(self.hidden_width * (1 + self.is_gated), name="mlp_input")(normalized)
        if self.is_gated:
            gates, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= nn.silu(gates)
        else:
            hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)  # The exact GELU.
        return tokens + nn.Dense(width, name="mlp_output")(hidden)


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Computes softmax(QKᵀ)·V, for arrays of shape (count, heads, tokens, head width)."""

    def attend_image(arrays: tuple[jax.Array, ...]) -> jax.Array:
        queries, keys, values = arrays
        scores = queries @ keys.mT
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        return weights @ values / weights.sum(-1, keepdims=True)  # Fewer divisions than softmax.

    if backends.get_policy().chunk_limit == "cache":  # A batch's scores would not fit in it.
        return jax.lax.map(attend_image, (queries, keys, values))
    return jax.vmap(attend_image)((queries, keys, values))


def make_layer_norm(epsilon: float, name: str | None = None) -> nn.LayerNorm:
    """Returns a layer normalization with the constant `epsilon`, named `name`."""
    # A few channels of a pretrained transformer are large enough to ruin E[x²] − E[x]².
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)
