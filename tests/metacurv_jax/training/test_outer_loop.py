"""One outer step: the update of each part, and the handling of a gradient that is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    KEY,
    assert_close,
    init_perturbed_params,
    make_classification_task,
    sample_normal,
    stack_trees,
)
from tests.metacurv_jax.algorithms import reference


def test_step_applies_rate_of_each_part_and_skips_non_finite_gradient(float64):
    optimizer, task = mc.by_part(optax.sgd(0.1), optax.sgd(2.0)), make_classification_task()
    learner = mc.build(models.MLP(3, (4,)), mc.cross_entropy, "mc2", optimizer)
    meta, step = init_perturbed_params(learner, task), jax.jit(learner.step)

    def compute_outer_loss(meta):
        params = reference.adapt_params("mc2", meta, task, 1, 0.01)
        return reference.compute_loss(params, task.query)

    grads = jax.jit(jax.grad(compute_outer_loss))(meta)
    state, _ = step(learner.init(KEY, task, meta), stack_trees([task]), KEY)
    assert_close(state.meta.params, optax.tree.add_scale(meta.params, -0.1, grads.params))
    assert_close(state.meta.rule, optax.tree.add_scale(meta.rule, -2.0, grads.rule))

    nan_task = task._replace(query=task.query._replace(inputs=task.query.inputs * np.nan))
    skipped_state, _ = step(state, stack_trees([nan_task]), KEY)
    jax.tree.map(np.testing.assert_array_equal, skipped_state.meta, state.meta)
    assert (skipped_state.step, skipped_state.skipped, skipped_state.skipped_in_a_row) == (2, 1, 1)
    recovered_state, _ = step(skipped_state, stack_trees([task]), KEY)
    assert (recovered_state.skipped, recovered_state.skipped_in_a_row) == (1, 0)


@pytest.mark.parametrize("name", ["maml", "layer_lr", "meta_sgd", "mc2"])
def test_step_descends_on_complex_parameters(float64, name):
    inputs = sample_normal(4, 8) + 1j * sample_normal(4, 8, seed=1)
    batch = mc.Batch(inputs, inputs * (1 + 2j))
    task = mc.Task(jax.tree.map(lambda x: x[:1], batch), batch)
    params = {
        "kernel": sample_normal(8, 8) + 1j * sample_normal(8, 8, seed=1),
        "gain": jnp.ones(()),
    }
    network = mc.Network(lambda *_: params, lambda p, x, key: x @ p["kernel"] * p["gain"])
    rate = 1e-8
    learner = mc.build(
        network, lambda y, target: jnp.mean(abs(y - target) ** 2), name, optax.sgd(rate)
    )
    state, step_fn = jax.jit(learner.init)(KEY, task), jax.jit(learner.step)
    next_state, metrics = step_fn(state, stack_trees([task]), KEY)
    loss_change = step_fn(next_state, stack_trees([task]), KEY)[1]["loss"] - metrics["loss"]
    # Only a step along the steepest descent direction reduces the loss by |update|² / rate.
    update = optax.tree.sub(next_state.meta, state.meta)
    np.testing.assert_allclose(loss_change, -optax.tree.norm(update, squared=True) / rate, 1e-3)
    assert not any(map(jnp.iscomplexobj, jax.tree.leaves(next_state.meta.rule)))
