"""`Learner.adapt` compiles once for each shape."""

import gc
import weakref

import jax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    assert_close,
    init_perturbed_params,
    make_classification_task,
    record_compilations,
    stack_trees,
)


def make_learner(name="mc2"):
    if name == "leo":
        return mc.build(models.LEO(4), mc.cross_entropy, "leo", ways=3)
    if name == "conv4":
        model, method = models.Conv4(None, width=2), mc.method("mc2", head="prototypes")
        return mc.build(model, mc.cross_entropy, method, ways=3)
    return mc.build(models.MLP(3, (5,), norm="batch"), mc.cross_entropy, name)


@pytest.mark.parametrize("name", ["mc2", "leo", "conv4"])
def test_second_adapt_reuses_both_programs(float64, name):
    learner, shape = make_learner(name), (16, 16, 1) if name == "conv4" else (4,)
    first_task, second_task = (make_classification_task(shape, seed=seed) for seed in (0, 1))
    meta = init_perturbed_params(learner, first_task)
    other_meta = jax.tree.map(lambda x: 0.9 * x, meta)
    with record_compilations() as events:
        first_predictor = learner.adapt(meta, first_task.support)
        first_predictor(first_task.query.inputs)
    assert events
    with record_compilations() as events:
        second_outputs = learner.adapt(other_meta, second_task.support)(second_task.query.inputs)
        first_outputs = first_predictor(first_task.query.inputs)
    assert events == []
    predict = jax.jit(learner.predict)
    assert_close(second_outputs, predict(other_meta, second_task.support, second_task.query.inputs))
    assert_close(first_outputs, predict(meta, first_task.support, first_task.query.inputs))


def test_adapt_accepts_another_support_size(float64):
    learner, tasks = make_learner(), [make_classification_task(shots=shots) for shots in (1, 2, 1)]
    meta, predict = init_perturbed_params(learner, tasks[0]), jax.jit(learner.predict)
    for support, (inputs, _) in tasks:
        assert_close(learner.adapt(meta, support)(inputs), predict(meta, support, inputs))


def test_adapt_composes_with_jit_vmap_and_grad(float64):
    learner = make_learner()
    tasks = stack_trees([make_classification_task(seed=seed) for seed in range(2)])
    meta = init_perturbed_params(learner, make_classification_task())

    def compute_gradient(predict):
        def sum_squares(meta):
            outputs = jax.vmap(predict, (None, 0, 0))(meta, tasks.support, tasks.query.inputs)
            return (outputs**2).sum()

        return jax.jit(jax.value_and_grad(sum_squares))(meta)

    expected = compute_gradient(learner.predict)
    for _ in range(2):  # The second call would fail if the first had cached a tracer.
        actual = compute_gradient(lambda meta, support, x: learner.adapt(meta, support)(x))
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["mc2", "conv4"])
def test_predictor_does_not_prevent_garbage_collection_of_learner(name):
    task = make_classification_task((16, 16, 1) if name == "conv4" else (4,))
    meta, learner = init_perturbed_params(make_learner(name), task), make_learner(name)
    predictor = learner.adapt(meta, task.support)
    expected = predictor(task.query.inputs)
    references = weakref.ref(learner), weakref.ref(learner.model.apply), weakref.ref(predictor.func)
    del learner
    gc.collect()
    assert_close(predictor(task.query.inputs), expected)
    del predictor
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
