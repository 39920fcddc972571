"""Policies, and the action distributions that they return: logits or a `Gaussian`."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from metacurv_jax.rl.environments import Family


class Gaussian(NamedTuple):
    """A distribution of continuous actions with independent normal entries.

    Attributes:
        mean: The means, of shape (batch, *action_shape).
        log_std: The logarithms of the standard deviations, of the same shape.
    """

    mean: jax.Array
    log_std: jax.Array


# An array holds the logits of discrete actions, of shape (batch, actions).
Distribution: TypeAlias = Gaussian | jax.Array


class Policy(nn.Module):
    """An MLP policy with ReLU activations.

    Attributes:
        actions: The number of discrete actions, or the shape of a continuous action.
        hidden: The width of each hidden layer.
        stddev: The initial value of the learned standard deviation of continuous actions.
    """

    actions: int | tuple[int, ...]
    hidden: Sequence[int] = (100, 100)
    stddev: float = 1.0

    @nn.compact
    def __call__(self, observations: jax.Array) -> Distribution:
        """Computes the action distributions.

        Args:
            observations: An array of shape (batch, ...), which is flattened to a matrix.

        Returns:
            Logits of shape (batch, actions) if `actions` is an integer, and else a `Gaussian`.
        """
        x = observations.reshape(len(observations), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        # With small output weights, the initial policy prefers no action.
        head_init = nn.initializers.variance_scaling(0.01, "fan_in", "normal")
        if isinstance(self.actions, int):
            return nn.Dense(self.actions, kernel_init=head_init, name="head")(x)
        mean = nn.Dense(math.prod(self.actions), kernel_init=head_init, name="head")(x)
        mean = mean.reshape(len(x), *self.actions)
        log_std = self.param(
            "log_std", nn.initializers.constant(math.log(self.stddev)), self.actions
        )
        return Gaussian(mean, jnp.broadcast_to(log_std, mean.shape))


def policy_for(family: Family, hidden: Sequence[int] = (100, 100), stddev: float = 1.0) -> Policy:
    """Builds a `Policy` for the action space of a family.

    Args:
        family: A family with a discrete or a continuous action space.
        hidden: The width of each hidden layer.
        stddev: The initial standard deviation of continuous actions.

    Returns:
        A categorical policy if the action space has the attribute `n`, and else a Gaussian policy.
    """
    with jax.ensure_compile_time_eval():
        space = family.environment.action_space(family.sample_params(jax.random.key(0)))
    return Policy(int(space.n) if hasattr(space, "n") else tuple(space.shape), hidden, stddev)


def sample_noise(key: jax.Array, template: Distribution, shape: tuple[int, ...]) -> jax.Array:
    """Samples the noise for many calls of `compute_actions`, which is faster in one batch.

    Args:
        key: The random key.
        template: A distribution, or its shapes, which determines the type of noise.
        shape: The leading axes of the result, such as (time, rollouts).

    Returns:
        Normal noise of shape (*shape, *action_shape), or Gumbel noise of shape (*shape, actions).
    """
    if isinstance(template, Gaussian):
        return jax.random.normal(key, shape + template.mean.shape[1:], template.mean.dtype)
    return jax.random.gumbel(key, shape + template.shape[1:], template.dtype)


def compute_actions(distribution: Distribution, noise: jax.Array) -> jax.Array:
    """Transforms noise into samples of a distribution.

    Args:
        distribution: A batch of action distributions.
        noise: The result of `sample_noise`, of shape (batch, ...).

    Returns:
        Continuous actions of shape (batch, *action_shape), or action indices of shape (batch,).
    """
    if isinstance(distribution, Gaussian):
        return distribution.mean + jnp.exp(distribution.log_std) * noise
    return jnp.argmax(distribution + noise, axis=-1)


def compute_log_probability(distribution: Distribution, actions: jax.Array) -> jax.Array:
    """Computes the log-probability of discrete actions, or the log-density of continuous actions.

    Args:
        distribution: A batch of action distributions.
        actions: One action for each distribution, of shape (batch, ...).

    Returns:
        An array of shape (batch,).
    """
    if isinstance(distribution, Gaussian):
        z_scores = (actions - distribution.mean) * jnp.exp(-distribution.log_std)
        return _sum_per_example(-(z_scores**2 + math.log(2 * math.pi)) / 2 - distribution.log_std)
    log_probabilities = jax.nn.log_softmax(distribution)
    return _sum_per_example(log_probabilities * jax.nn.one_hot(actions, distribution.shape[-1]))


def compute_kl_divergence(p: Distribution, q: Distribution) -> jax.Array:
    """Computes KL(p ‖ q) for each observation.

    Args:
        p: A batch of action distributions.
        q: A batch of the same type and shape.

    Returns:
        An array of shape (batch,).
    """
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        z_scores = (p.mean - q.mean) * jnp.exp(-q.log_std)
        log_std_ratio = p.log_std - q.log_std
        return _sum_per_example((z_scores**2 + jnp.expm1(2 * log_std_ratio)) / 2 - log_std_ratio)
    log_p, log_q = jax.tree.map(jax.nn.log_softmax, (p, q))
    return _sum_per_example(jnp.exp(log_p) * (log_p - log_q))


def _sum_per_example(terms: jax.Array) -> jax.Array:
    return terms.reshape(len(terms), -1).sum(axis=1)
