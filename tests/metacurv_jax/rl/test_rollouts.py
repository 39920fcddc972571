"""The baseline, and the masking of terminated rollouts."""

import jax.numpy as jnp
import numpy as np

import metacurv_jax as mc
from metacurv_jax import rl
from metacurv_jax.rl.rollouts import compute_advantages, sample_rollouts
from tests.helpers import KEY, assert_close, sample_normal
from tests.metacurv_jax.rl.initialization import init_state


def test_baseline_removes_dependence_on_observation_and_time(float64):
    observations, noise = sample_normal(50, 40), sample_normal(50, 40, seed=1)
    time = np.arange(50)[:, None] / 10
    returns = 3 * observations - observations**2 + time**2 + noise
    weights = np.full((50, 40), 1 / 2000)
    assert_close(compute_advantages(observations.reshape(-1, 1), returns, weights), noise, 0.1)


class NanAfterEndEnvironment:
    """Gives reward 1, terminates at action 1, and returns NaN once `length` steps have passed."""

    def reset(self, key, length):
        return jnp.zeros(1), 0

    def step(self, key, time, action, length):
        observation = jnp.where(time + 1 >= length, jnp.nan, jnp.ones(1))
        reward = jnp.where(time >= length, jnp.nan, 1)
        return observation, time + 1, reward, action == 1, time + 1 == length, {}


def test_steps_after_termination_are_masked():
    family = rl.Family(NanAfterEndEnvironment(), lambda key: 4, horizon=7)
    batch = sample_rollouts(family, family(KEY), lambda x: 0 * x @ jnp.ones((1, 2)), 50, 1.0)
    rollouts = batch.targets
    lengths = [min([*np.flatnonzero(x) + 1, 4]) for x in rollouts.actions.reshape(7, 50).T]
    assert rollouts.rewards.sum(axis=0).tolist() == lengths and set(lengths) == {1, 2, 3, 4}
    assert (rollouts.weights > 0).sum(axis=0).tolist() == lengths
    learner = rl.build(rl.Policy(2, ()), family, "meta_sgd")
    state, _ = mc.trainer(learner, family, 2)(init_state(learner), KEY, 2)
    assert (state.step, state.skipped) == (2, 0)
