"""A frozen vision transformer with its weights, and low-rank adapters for its last blocks."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from metacurv_jax.models import vit


class Backbone(struct.PyTreeNode):
    """A pretrained image encoder for one image size. `load_backbone` constructs it.

    It is a pytree whose leaves are the weights, so a jitted function can take it as an argument.

    Attributes:
        params: The parameters of `embedding`, `blocks` (stacked on axis 0) and the final `norm`,
            and the `pixel_mean` and `pixel_stddev` of each channel.
        embedding: The patch embedding.
        block: The architecture of every block.
        size: The height and width of an image, in pixels.
    """

    params: dict[str, Any]
    embedding: vit.PatchEmbedding = struct.field(pytree_node=False)
    block: vit.Block = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.params["blocks"]["key"]["bias"])

    def __call__(self, images: jax.Array) -> jax.Array:
        """Computes the features of images.

        Args:
            images: Pixels in [0, 1], (count, size, size, 3).

        Returns:
            The class token after the final normalization, (count, width).
        """
        return self.apply_last_blocks(self.apply_prefix(images, 1), 1)

    def apply_prefix(self, images: jax.Array, block_count: int) -> jax.Array:
        """Computes the inputs of the last blocks.

        Args:
            images: Pixels in [0, 1], (count, size, size, 3).
            block_count: The number of last blocks to leave out.

        Returns:
            The tokens, (count, 1 + patches, width).

        Raises:
            ValueError: If the images have another shape, or `block_count` is out of range.
        """
        if images.shape[1:] != (self.size, self.size, 3):
            raise ValueError(
                f"images must have shape (count, {self.size}, {self.size}, 3), got {images.shape}."
            )
        if not 1 <= block_count <= self.depth:
            raise ValueError(f"block_count must be from 1 to {self.depth}, got {block_count}.")
        mean, stddev = (
            self.params[name][None, None, None] for name in ("pixel_mean", "pixel_stddev")
        )
        tokens: Any = self.embedding.apply(
            {"params": self.params["embedding"]}, (images - mean) / stddev
        )

        # A `scan` over a slice of the stacked weights would copy them in every call.
        apply_block = jax.tree.map(jnp.asarray, self)._apply_block
        return jax.lax.fori_loop(0, self.depth - block_count, apply_block, tokens)

    def apply_last_blocks(
        self, tokens: Any, block_count: int, adapter_fn: vit.AdapterFn | None = None
    ) -> jax.Array:
        """Computes the features from the result of `apply_prefix`.

        Args:
            tokens: The result of `apply_prefix`, (count, 1 + patches, width).
            block_count: The argument of `apply_prefix`.
            adapter_fn: The adapters, if any. It receives names such as `block11_query`, and must
                be linear in each token.

        Returns:
            The class token after the final normalization, (count, width).
        """

        def apply_adapter(index: int, name: str, inputs: jax.Array) -> jax.Array:
            assert adapter_fn
            return adapter_fn(f"block{index}_{name}", inputs)

        for index in range(self.depth - block_count, self.depth):
            tokens = self._apply_block(
                index,
                tokens,
                is_last=index == self.depth - 1,
                adapter_fn=adapter_fn and functools.partial(apply_adapter, index),
            )
        norm = vit.make_layer_norm(self.block.epsilon).clone(parent=None)
        return jnp.asarray(norm.apply({"params": self.params["norm"]}, tokens[:, 0]))

    def _apply_block(self, index: int | jax.Array, tokens: jax.Array, **options: Any) -> Any:
        params = jax.tree.map(lambda leaf: leaf[index], self.params["blocks"])
        return self.block.apply({"params": params}, tokens, **options)


class AdaptedBlocks(nn.Module):
    """The last blocks of a backbone, with LoRA (Hu et al., 2022) on the queries and the values.

    Its parameters are the adapters alone, and it initially computes the backbone's features.

    Attributes:
        backbone: The frozen encoder.
        block_count: The number of last blocks.
        rank: The rank of each adapter.
    """

    backbone: Backbone
    block_count: int
    rank: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps `tokens`, from `Backbone.apply_prefix`, to features of shape (count, width)."""

        def apply_adapter(name: str, inputs: jax.Array) -> jax.Array:
            dense = functools.partial(nn.Dense, use_bias=False, parent=self)
            codes = dense(self.rank, name=f"{name}_down")(inputs)
            zeros = nn.initializers.zeros
            return dense(inputs.shape[-1], kernel_init=zeros, name=f"{name}_up")(codes)

        return self.backbone.apply_last_blocks(tokens, self.block_count, apply_adapter)
