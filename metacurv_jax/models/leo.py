"""The encoder, relation network and decoder of LEO (Rusu et al., 2019)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from metacurv_jax.core.array_utils import compute_class_means
from metacurv_jax.core.losses import masked_mean
from metacurv_jax.core.padding import get_class_mask
from metacurv_jax.core.types import MaskedBatch


class LEO(nn.Module):
    """A generator of linear classifiers on fixed features, for the method `"leo"`.

    With a random key, the methods sample from their Gaussians and apply dropout. With `key=None`,
    they use the means and no dropout.

    Attributes:
        features: The dimension of the input features.
        latents: The dimension of each class's latent code.
        dropout: The dropout rate of the input features.
        tuning_steps: The number of inner steps on the classifier weights, after those on the codes.
        tuning_rate: The initial value of the learned rates of those steps.
        kl_weight: The outer-loss weight of KL(codes ‖ N(0, I)).
        encoder_weight: The outer-loss weight of the distance between the initial and the adapted
            codes.
        l2_weight: The outer-loss weight of the squared norm of the parameters.
        orthogonality_weight: The outer-loss weight of the correlations between the decoder's rows.
        partner_scale: With SHOT, a further factor of the partner's steps on the codes. The SHOT
            authors' code uses 0.1.
    """

    features: int
    latents: int = 64
    dropout: float = 0.5
    tuning_steps: int = 5
    tuning_rate: float = 1e-3
    kl_weight: float = 1e-3
    encoder_weight: float = 1e-9
    l2_weight: float = 1e-8
    orthogonality_weight: float = 1e-3
    partner_scale: float = 1.0

    def setup(self) -> None:
        """Creates the layers, whose attribute names are keys in checkpoints."""
        kernel_init = nn.initializers.glorot_uniform()
        make_linear = functools.partial(nn.Dense, use_bias=False, kernel_init=kernel_init)
        self.encoder = make_linear(self.latents)
        self.relation = [make_linear(2 * self.latents) for _ in range(3)]
        self.decoder = make_linear(2 * self.features)

    def __call__(self, inputs: jax.Array, labels: jax.Array, ways: int) -> jax.Array:
        """Generates the classifier weights before adaptation, without sampling.

        Args:
            inputs: The support features, of shape `(examples, features)`.
            labels: Integer labels in `[0, ways)`, of shape `(examples,)`.
            ways: The number of classes.

        Returns:
            The weights, of shape `(ways, features)`.
        """
        codes, _ = self.encode(inputs, labels, ways, None)
        return self.decode(codes, None)

    def encode(
        self,
        inputs: jax.Array,
        labels: jax.Array,
        ways: int,
        key: jax.Array | None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Encodes a support set as one latent code per class.

        Args:
            inputs: The support features, of shape `(examples, features)`.
            labels: Integer labels in `[0, ways)`, of shape `(examples,)`.
            ways: The number of classes.
            key: A random key for dropout and sampling, or None.
            mask: Booleans of shape `(examples,)` that are False for padding, or None. The features
                of the padding must be finite.

        Returns:
            The codes, of shape `(ways, latents)`, and the scalar mean KL divergence from their
            Gaussians to N(0, I).
        """
        dropout_key, noise_key = (None, None) if key is None else jax.random.split(key)
        encoded = self.encoder(self._apply_dropout(inputs, dropout_key))
        pairs = jnp.concatenate(jnp.broadcast_arrays(encoded[:, None], encoded[None]), axis=-1)
        for layer in self.relation[:-1]:
            pairs = nn.relu(layer(pairs))
        # The last layer is linear, so it commutes with the means.
        relations = pairs.mean(axis=1, where=None if mask is None else mask[None, :, None])
        gaussian_params = self.relation[-1](compute_class_means(relations, labels, ways, mask))
        codes, mean, stddev = _sample_gaussian(gaussian_params, 1.0, noise_key)
        class_mask = (
            None if mask is None else get_class_mask(MaskedBatch(inputs, labels, mask), ways)
        )
        return codes, masked_mean((mean**2 + stddev**2 - 1) / 2 - jnp.log(stddev), class_mask)

    def decode(
        self, codes: jax.Array, key: jax.Array | None, class_mask: jax.Array | None = None
    ) -> jax.Array:
        """Decodes latent codes to classifier weights.

        Args:
            codes: The codes, of shape `(ways, latents)`.
            key: A random key for sampling, or None.
            class_mask: Booleans of shape `(ways,)` that are False for absent classes, or None.

        Returns:
            The weights, of shape `(ways, features)`.
        """
        class_count = len(codes) if class_mask is None else jnp.sum(class_mask, dtype=codes.dtype)
        glorot_stddev = (2 / (self.features + class_count)) ** 0.5
        return _sample_gaussian(self.decoder(codes), glorot_stddev, key)[0]

    def classify(self, weights: jax.Array, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        """Applies a linear classifier.

        Args:
            weights: The classifier weights, of shape `(ways, features)`.
            inputs: The features, of shape `(examples, features)`.
            key: A random key for dropout, or None.

        Returns:
            The logits, of shape `(examples, ways)`.
        """
        return self._apply_dropout(inputs, key) @ weights.T

    def compute_penalty(self) -> jax.Array:
        """Computes the terms of the outer loss that depend only on the parameters.

        Returns:
            The scalar weighted sum of the L2 and orthogonality penalties.
        """
        params = self.variables["params"]
        decoder_rows = params["decoder"]["kernel"]
        decoder_rows /= jnp.linalg.norm(decoder_rows, axis=1, keepdims=True)
        correlations = decoder_rows @ decoder_rows.T
        orthogonality_error = jnp.mean((correlations - jnp.eye(len(decoder_rows))) ** 2)
        squared_norm = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))
        return self.l2_weight * squared_norm + self.orthogonality_weight * orthogonality_error

    def _apply_dropout(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        if key is None or not self.dropout:
            return x
        keep_probability = 1 - self.dropout
        return x * jax.random.bernoulli(key, keep_probability, x.shape) / keep_probability


def _sample_gaussian(
    gaussian_params: jax.Array, base_stddev: float | jax.Array, key: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `(sample, mean, stddev)`, given concatenated `[mean, log(stddev / base_stddev)]`."""
    mean, log_stddev_ratio = jnp.split(gaussian_params, 2, axis=-1)
    stddev = base_stddev * jnp.exp(log_stddev_ratio)
    if key is None:
        return mean, mean, stddev
    return mean + stddev * jax.random.normal(key, mean.shape, mean.dtype), mean, stddev
