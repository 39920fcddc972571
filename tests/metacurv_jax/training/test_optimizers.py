"""The moving average of the meta-parameters."""

import jax
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    KEY,
    assert_close,
    init_perturbed_params,
    make_classification_task,
    stack_trees,
)


def test_average_weights_later_steps_more_and_includes_frozen_leaves(float64):
    method, task = mc.method("mc2", frozen="head"), make_classification_task()
    optimizer = mc.with_average(optax.sgd(0.5), decay=0.5)
    learner = mc.build(models.MLP(3, (4,)), mc.cross_entropy, method, optimizer)
    state = learner.init(KEY, task, init_perturbed_params(learner, task))
    step, history = jax.jit(learner.step), []
    for _ in range(3):
        state, _ = step(state, stack_trees([task]), KEY)
        history.append(state.meta)
    assert_close(state.deployed, jax.tree.map(lambda a, b, c: (a + 2 * b + 4 * c) / 7, *history))
    with pytest.raises(ValueError, match="outermost"):
        _ = state._replace(optimizer=optax.chain(optimizer).init(state.meta)).deployed


@pytest.mark.parametrize("decay", [0, 1])
def test_decay_outside_open_unit_interval_is_refused(decay):
    with pytest.raises(ValueError, match=rf"must be in \(0, 1\), got {decay}"):
        mc.with_average(optax.sgd(0.5), decay)
