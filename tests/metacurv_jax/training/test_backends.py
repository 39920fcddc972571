"""Backend policies do not change updates or episodes, and training keeps its state on device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import data, models
from metacurv_jax.core import backends
from metacurv_jax.training import outer_loop
from tests.helpers import KEY, assert_close, make_classification_task, make_images, stack_trees


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lamb(0.1)])
def test_packed_update_matches_per_leaf_update(monkeypatch, optimizer):
    monkeypatch.setattr(outer_loop, "_MAX_PACKED_CPU_SIZE", 0)
    model, method = models.MLP(3, (4, 4)), mc.method("mc2", frozen=mc.named("Dense_0"))
    task = make_classification_task()
    nan_task = task._replace(query=task.query._replace(inputs=task.query.inputs * jnp.nan))
    states = []
    for backend in ("cpu", "gpu"):
        execution = mc.Execution(backend=backend)
        learner = mc.build(model, mc.cross_entropy, method, optimizer, execution=execution)
        step_fn = jax.jit(learner.step)
        state, _ = step_fn(jax.jit(learner.init)(KEY, task), stack_trees([task]), KEY)
        skipped_state, _ = step_fn(state, stack_trees([nan_task]), KEY)
        chex.assert_trees_all_equal(
            (skipped_state.meta, skipped_state.optimizer), (state.meta, state.optimizer)
        )
        assert skipped_state.skipped == 1
        states.append(state)
    assert_close(*states, 1e-6)


def test_sampled_episodes_do_not_depend_on_backend():
    classes = data.from_arrays(make_images(6, 50).reshape(-1, 16, 16, 3), np.arange(300) // 50)
    sampler = data.episodes(classes, 3, 5, 35, augment=data.augmentation("autoaugment"))
    tasks = []
    for backend in ("cpu", "gpu"):
        with backends.select_backend(backend), jax.numpy_rank_promotion("allow"):
            tasks.append(jax.jit(lambda key: sampler(key))(KEY))
    assert_close(*tasks, 1e-6)


def test_training_does_not_copy_the_state_to_the_host(monkeypatch):
    sampler, learner = data.Sinusoids(), mc.build(models.MLP(1, (4,)), mc.squared_error)
    train_fn = mc.trainer(learner, sampler, 2)
    device_get, transfer_sizes = jax.device_get, []

    def record_transfer(tree):
        transfer_sizes.extend(map(np.size, jax.tree.leaves(tree)))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", record_transfer)
    state, _ = train_fn(learner.init(KEY, sampler(KEY)), KEY, 2)
    assert set(transfer_sizes) == {1}
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))
