"""Families of environments with gymnax's interface. A task is one set of environment parameters."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metacurv_jax.core.types import PyTree


class Task(NamedTuple):
    """A reinforcement learning task.

    Attributes:
        params: The parameters of the environment.
        key: The random key from which all rollouts of the task are sampled.
    """

    params: PyTree
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class Family:
    """A distribution over the parameters of one environment, which is also a sampler of tasks.

    Attributes:
        environment: An object with gymnax's `reset`, `step` and `action_space`.
        sample_params: `sample_params(key)` samples parameters for `environment`.
        horizon: The maximum number of time steps in a rollout.
    """

    environment: Any
    sample_params: Callable[[jax.Array], PyTree]
    horizon: int

    def __call__(self, key: jax.Array) -> Task:
        """Samples the task that the random key `key` determines."""
        params_key, rollout_key = jax.random.split(key)
        return Task(jax.tree.map(jnp.asarray, self.sample_params(params_key)), rollout_key)

    def observe(self, task: Task) -> PyTree:
        """Resets the environment, to obtain an example input for a policy.

        Args:
            task: A task of this family.

        Returns:
            A batch of one initial observation, with leaves of shape (1, ...).
        """
        observation, _ = self.environment.reset(task.key, task.params)
        return jax.tree.map(lambda x: x[None], observation)


class Navigation:
    """A point in the plane, whose reward is the negative distance to an unobserved goal.

    The observation and the state are both the position. The environment's parameter is the goal.
    """

    def reset(self, key: jax.Array, goal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the observation and the state at the origin, both of shape (2,)."""
        return jnp.zeros(2), jnp.zeros(2)

    def step(
        self, key: jax.Array, position: jax.Array, velocity: jax.Array, goal: jax.Array
    ) -> tuple[PyTree, ...]:
        """Moves the point.

        Args:
            key: Unused, because the dynamics are deterministic.
            position: The state, of shape (2,).
            velocity: The action, of shape (2,). It is clipped to ±0.1 along each axis.
            goal: The goal position, of shape (2,).

        Returns:
            gymnax's `(observation, state, reward, done, info)`. `done` is always False.
        """
        position += jnp.clip(velocity, -0.1, 0.1)
        return position, position, -jnp.linalg.norm(position - goal), False, {}

    def action_space(self, goal: jax.Array) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of a velocity."""
        return jax.ShapeDtypeStruct((2,), jnp.float32)


def navigation() -> Family:
    """Builds MAML's 2-D navigation family (Finn et al., 2017).

    Returns:
        A family with goals uniform in [−0.5, 0.5]², and 100 time steps.
    """
    return Family(Navigation(), lambda key: jax.random.uniform(key, (2,)) - 0.5, horizon=100)


def cartpole() -> Family:
    """Builds a family of gymnax's CartPole, with a pole of 0.5 to 2 m and a force of 5 to 15 N.

    The force is reversed in half of the tasks, so no policy does well without adaptation.

    Returns:
        A family with at most 200 time steps.

    Raises:
        ValueError: If gymnax is not installed.
    """
    try:
        environment, default_params = importlib.import_module("gymnax").make("CartPole-v1")
    except ModuleNotFoundError as error:
        raise ValueError("CartPole needs the gymnax extra: pip install '.[gymnax]'.") from error

    def sample_params(key: jax.Array) -> PyTree:
        length_sample, force_sample, sign_sample = jax.random.uniform(key, (3,))
        half_length = 0.25 + 0.75 * length_sample  # gymnax's `length` is half of the pole's.
        force = (5 + 10 * force_sample) * jnp.where(sign_sample < 0.5, -1, 1)
        return default_params.replace(
            length=half_length,
            polemass_length=default_params.masspole * half_length,
            force_mag=force,
        )

    return Family(environment, sample_params, horizon=200)


FAMILIES: dict[str, Callable[[], Family]] = {"navigation": navigation, "cartpole": cartpole}
"""The functions that build the built-in families, by name."""
