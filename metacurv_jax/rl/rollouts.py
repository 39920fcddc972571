"""Rollouts of a policy inside the compiled step, and their advantages over a fitted baseline."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metacurv_jax.core.types import Batch, PyTree
from metacurv_jax.rl import policies
from metacurv_jax.rl.environments import Family, Task
from metacurv_jax.rl.policies import Distribution

_RIDGE_PENALTY = 1e-3


class RolloutData(NamedTuple):
    """The targets of a `Batch` of observations, which has time * rollouts rows.

    `rewards`, `advantages` and `weights` are zero after a rollout has terminated.

    Attributes:
        actions: The actions, of shape (time * rollouts, ...).
        policy: The distributions from which `actions` were sampled.
        rewards: The rewards, of shape (time, rollouts).
        advantages: The standardized advantages, of shape (time, rollouts).
        weights: The weights of the time steps, of shape (time, rollouts). They sum to 1.
    """

    actions: jax.Array
    policy: Distribution
    rewards: jax.Array
    advantages: jax.Array
    weights: jax.Array

    def compute_mean_return(self) -> jax.Array:
        """Returns the mean undiscounted return of the rollouts, keeping any leading axes."""
        return self.rewards.sum(axis=-2).mean(axis=-1)


def sample_rollouts(
    family: Family,
    task: Task,
    policy_fn: Callable[[PyTree], Distribution],
    rollout_count: int,
    discount: float,
) -> Batch:
    """Runs a policy from a reset until termination or `family.horizon`, in parallel rollouts.

    Args:
        family: The environment and its horizon.
        task: The environment's parameters, and the random key.
        policy_fn: Maps observations of shape (rollouts, ...) to action distributions.
        rollout_count: The number of rollouts.
        discount: The discount factor of the advantages.

    Returns:
        A batch of observations of shape (time * rollouts, ...), with `RolloutData` as targets.
    """
    environment, shape = family.environment, (family.horizon, rollout_count)
    reset_key, step_key, noise_key = jax.random.split(task.key, 3)
    reset_keys = jax.random.split(reset_key, rollout_count)
    observations, states = jax.vmap(environment.reset, (0, None))(reset_keys, task.params)
    noise = policies.sample_noise(noise_key, jax.eval_shape(policy_fn, observations), shape)

    def step_environments(carry: PyTree, random_inputs: PyTree) -> PyTree:
        (observations, states, was_active), (keys, noise) = carry, random_inputs
        distribution = policy_fn(observations)
        actions = policies.compute_actions(distribution, noise)
        # gymnax returns `done` before version 1.1, and `terminated, truncated` from then on.
        next_observations, states, rewards, *done_flags, _ = jax.vmap(
            environment.step, (0, 0, 0, None)
        )(keys, states, actions, task.params)
        is_active = was_active & ~jnp.any(jnp.array(done_flags), axis=0)
        # A terminated rollout keeps its observation, because the environment may return NaN.
        next_observations = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where)(is_active, new, old),
            next_observations,
            observations,
        )
        rewards = jnp.where(was_active, rewards, 0).astype(noise.dtype)
        decisions = observations, actions, distribution
        return (next_observations, states, is_active), (decisions, rewards, was_active)

    random_inputs = jax.random.split(step_key, shape), noise
    initial_carry = observations, states, jnp.ones(rollout_count, bool)
    decisions, rewards, is_active = jax.lax.scan(step_environments, initial_carry, random_inputs)[1]
    observations, actions, policy = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), decisions)
    weights = (is_active / is_active.sum()).astype(rewards.dtype)
    returns = compute_discounted_sums(rewards[::-1], discount)[::-1]
    advantages = compute_advantages(observations, returns, weights)
    return Batch(observations, RolloutData(actions, policy, rewards, advantages, weights))


def compute_discounted_sums(terms: jax.Array, discount: float) -> jax.Array:
    """Computes discounted cumulative sums along axis 0.

    Args:
        terms: An array of shape (time, ...).
        discount: The factor for each time step.

    Returns:
        An array of the same shape, whose entry t is Σ discountᵗ⁻ˢ · terms[s] over s ≤ t.
    """
    return jax.lax.scan(lambda s, x: (discount * s + x,) * 2, jnp.zeros_like(terms[0]), terms)[1]


def compute_advantages(observations: PyTree, returns: jax.Array, weights: jax.Array) -> jax.Array:
    """Subtracts a baseline from the returns, and scales the residuals to unit variance.

    The baseline is a weighted ridge regression on the observation, its square and the first three
    powers of time (Duan et al., 2016).

    Args:
        observations: The observations, with leaves of shape (time * rollouts, ...).
        returns: The discounted return from each time step, of shape (time, rollouts).
        weights: The weights of the time steps, of shape (time, rollouts). They sum to 1.

    Returns:
        The advantages, of shape (time, rollouts). They are zero where `weights` is zero.
    """
    targets, row_weights = returns.reshape(-1, 1), weights.reshape(-1, 1)

    def standardize(x: jax.Array) -> jax.Array:
        x -= jnp.sum(row_weights * x, axis=0, keepdims=True)
        return x * jax.lax.rsqrt(jnp.sum(row_weights * x**2, axis=0, keepdims=True) + 1e-8)

    columns = [x.reshape(len(targets), -1) for x in jax.tree.leaves(observations)]
    inputs = standardize(jnp.hstack(columns, dtype=targets.dtype))
    time = standardize(jnp.indices(returns.shape, targets.dtype)[0].reshape(-1, 1))
    features = standardize(jnp.hstack([inputs, inputs**2, time, time**2, time**3]))
    targets = standardize(targets)
    gram = (row_weights * features).T @ features
    gram += _RIDGE_PENALTY * jnp.eye(features.shape[1], dtype=features.dtype)
    moments = (row_weights * features).T @ targets
    residuals = targets - features @ jax.scipy.linalg.solve(gram, moments, assume_a="pos")
    return jnp.where(weights > 0, standardize(residuals).reshape(returns.shape), 0)
