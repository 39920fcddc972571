"""The ridge head, against the textbook formula and explicit refitting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY, assert_close, init_perturbed_params, make_classification_task
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import assert_outer_gradient_matches

pytestmark = pytest.mark.usefixtures("float64")


def make_regression_task(shots):
    x, y = np.split(np.random.default_rng(0).normal(size=(shots + 3, 5)), [3], axis=1)
    return mc.Task(mc.Batch(x[:shots], y[:shots]), mc.Batch(x[shots:], y[shots:]))


def predict_posterior_mean(params, support_inputs, targets, inputs):
    head = params["head"]
    phi, query_phi = (
        jnp.pad(reference.compute_features(params, x), ((0, 0), (0, 1)), constant_values=1)
        for x in (support_inputs, inputs)
    )
    covariance = head["kernel"] @ head["kernel"].T
    gram = phi @ covariance @ phi.T + jnp.exp(head["log_noise"]) * jnp.eye(len(phi))
    residuals = targets - phi @ head["mean"]
    return query_phi @ (head["mean"] + covariance @ phi.T @ jnp.linalg.solve(gram, residuals))


@pytest.mark.parametrize("shots", [3, 6], ids=["dual", "primal"])
def test_inner_step_descends_the_leave_one_out_loss(shots):
    def compute_support_loss(params, support):
        def compute_error(index):
            x, y = (jnp.roll(array, -index, axis=0) for array in support)
            return predict_posterior_mean(params, x[1:], y[1:], x[:1]) - y[:1]

        return jnp.mean(jax.vmap(compute_error)(jnp.arange(shots)) ** 2)

    def compute_outer_loss(meta, task):
        gradient = jax.grad(compute_support_loss)(meta.params, task.support)
        params = jax.tree.map(lambda x, g: x - 0.01 * g, meta.params, gradient)
        predictions = predict_posterior_mean(params, *task.support, task.query.inputs)
        return jnp.mean((predictions - task.query.targets) ** 2)

    learner = mc.build(models.MLP(None, (3,)), mc.squared_error, mc.method("maml", head="ridge"))
    assert_outer_gradient_matches(learner, make_regression_task(shots), compute_outer_loss)


def test_classifier_regresses_one_hot_labels_for_any_number_of_classes():
    def make_learner(ways):
        return mc.build(models.MLP(None, (8,)), mc.cross_entropy, "ridge", ways=ways)

    meta = init_perturbed_params(make_learner(3), make_classification_task())
    support, query = make_classification_task(ways=5, shots=2)
    fitted = predict_posterior_mean(
        meta.params, support.inputs, jax.nn.one_hot(support.targets, 5), query.inputs
    )
    logits = jax.jit(make_learner(5).predict)(meta, support, query.inputs)
    assert_close(logits, jnp.exp(meta.params["head"]["log_scale"]) * fitted)


def test_padded_support_set_gives_the_unpadded_predictions():
    learner = mc.build(models.MLP(None, (3,)), mc.squared_error, mc.method("mc2", head="ridge"))
    task = make_regression_task(3)
    meta = init_perturbed_params(learner, task)
    padded = (np.pad(x, ((0, 4), (0, 0)), constant_values=np.nan) for x in task.support)
    support, predict = mc.MaskedBatch(*padded, np.arange(7) < 3), jax.jit(learner.predict)
    inputs = task.query.inputs
    assert_close(predict(meta, support, inputs), predict(meta, task.support, inputs))


def test_labels_without_ways_are_refused():
    learner = mc.build(models.MLP(None), mc.cross_entropy, "ridge")
    with pytest.raises(ValueError, match="`ways` passed to build"):
        learner.init(KEY, make_classification_task())
