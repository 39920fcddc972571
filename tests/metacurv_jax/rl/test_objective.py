"""The RL losses, against a problem whose trajectories can be enumerated."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import rl
from metacurv_jax.rl.objective import compute_ppo_loss
from metacurv_jax.rl.rollouts import RolloutData
from tests.helpers import assert_close, compute_meta_gradient, perturb_leaves, stack_trees
from tests.metacurv_jax.rl.initialization import init_state

# There are two states and two actions. The next state is the action.
REWARDS = np.array([[1.0, -2.0], [0.5, 3.0]])  # Indexed by [state, action].
INNER_RATE = 0.7
TABULAR_POLICY = mc.Network(
    lambda *_: {"kernel": jnp.zeros((2, 2))}, lambda params, x, _: x @ params["kernel"]
)


def enumerate_trajectories(logits, horizon):
    """Returns states, actions and rewards of shape (time, trajectories), and the probabilities."""
    actions = np.array(list(itertools.product((0, 1), repeat=horizon))).T
    states = np.vstack([0 * actions[:1], actions[:-1]])
    probabilities = jax.nn.softmax(logits)[states, actions].prod(axis=0)
    return states, actions, REWARDS[states, actions], probabilities


def compute_exact_return(logits, horizon):
    *_, rewards, probabilities = enumerate_trajectories(logits, horizon)
    return probabilities @ rewards.sum(axis=0)


def compute_exact_iterates(meta, horizon, steps):
    """Returns the logits before the first MC2 step on the exact return, and after each step."""
    factors, iterates = meta.rule["kernel"].by_role, [meta.params["kernel"]]
    for _ in range(steps):
        gradient = jax.grad(compute_exact_return)(iterates[-1], horizon)
        iterates.append(iterates[-1] + INNER_RATE * factors["i"] @ gradient @ factors["o"].T)
    return iterates


def make_exhaustive_batch(logits, horizon):
    """Returns all rollouts, weighted by probability, with an arbitrary baseline for each state."""
    states, actions, rewards, probabilities = enumerate_trajectories(logits, horizon)
    advantages = np.cumsum(rewards[::-1], axis=0)[::-1] - np.array([0.3, -1.1])[states]
    weights = jnp.broadcast_to(probabilities[None], states.shape)
    rollouts = RolloutData(actions.ravel(), logits[states.ravel()], rewards, advantages, weights)
    return mc.Batch(np.eye(2)[states.ravel()], rollouts)


def compute_estimated_and_exact_gradients(credit, horizon, steps, shot=None):
    method = mc.method("mc2", rate=INNER_RATE, steps=steps, shot=shot)
    learner = rl.build(TABULAR_POLICY, rl.navigation(), method, settings=rl.Settings(credit=credit))
    meta = perturb_leaves(init_state(learner).meta, 0.3)
    *support, query = [
        make_exhaustive_batch(logits, horizon)
        for logits in compute_exact_iterates(meta, horizon, steps)
    ]

    def compute_exact_loss(meta):
        iterates = compute_exact_iterates(meta, horizon, steps)
        loss = -compute_exact_return(iterates[-1], horizon)
        if shot:
            target = jax.nn.log_softmax(iterates[0] + steps * (iterates[1] - iterates[0]))
            reference = jax.lax.stop_gradient(jax.nn.log_softmax(iterates[-1]))
            state_weights = query.targets.weights.ravel() @ query.inputs
            kl_divergences = (jnp.exp(reference) * (reference - target)).sum(axis=1)
            loss += shot.weight * state_weights @ kl_divergences
        return loss

    estimated = compute_meta_gradient(learner, meta, mc.Task(stack_trees(support), query))
    return estimated, jax.grad(compute_exact_loss)(meta)


@pytest.mark.parametrize(("steps", "shot"), [(1, None), (2, mc.Shot(5.0))])
def test_dice_matches_exact_meta_gradient(float64, steps, shot):
    assert_close(*compute_estimated_and_exact_gradients(1.0, horizon=3, steps=steps, shot=shot))


def test_low_variance_estimator_omits_only_terms_between_time_steps(float64):
    assert_close(*compute_estimated_and_exact_gradients(0.0, horizon=1, steps=1))
    estimated, exact = compute_estimated_and_exact_gradients(0.0, horizon=3, steps=1)
    assert_close(estimated.rule, exact.rule)
    assert not np.allclose(estimated.params["kernel"], exact.params["kernel"], rtol=0.01)


def test_large_ratio_is_clipped_only_for_positive_advantage():
    ones, advantages = np.ones((1, 2)), np.array([[1.0, -1.0]])
    rollouts = RolloutData(np.zeros(2, int), np.zeros((2, 2)), ones, advantages, ones)
    gradient = jax.grad(compute_ppo_loss)(jnp.array([[3.0, 0.0]] * 2), rollouts, 0.3)
    assert np.any(gradient != 0, axis=1).tolist() == [False, True]
