"""The prototype head, against `reference`."""

import jax
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY, assert_close, init_perturbed_params, make_classification_task
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import INNER_RATE, assert_outer_gradient_matches

pytestmark = pytest.mark.usefixtures("float64")


def make_learner(method, ways=3, hidden=(8,)):
    return mc.build(models.MLP(None, hidden), mc.cross_entropy, method, ways=ways)


def compute_prototypes(params, task):
    return reference.compute_class_means(reference.compute_features(params, task.support.inputs), 3)


def test_protonet_matches_nearest_class_mean():
    def compute_outer_loss(meta, task):
        features = reference.compute_features(meta.params, task.query.inputs)
        differences = features[:, None] - compute_prototypes(meta.params, task)[None]
        return reference.compute_cross_entropy(-(differences**2).sum(-1), task.query.targets)

    task = make_classification_task(shots=2)
    assert_outer_gradient_matches(make_learner("protonet"), task, compute_outer_loss)


def test_cosine_protonet_matches_scaled_cosine_to_class_means():
    def compute_outer_loss(meta, task):
        prototypes = compute_prototypes(meta.params, task)
        directions = prototypes / (prototypes**2).sum(1, keepdims=True) ** 0.5
        support, queries = (reference.compute_features(meta.params, batch.inputs) for batch in task)
        logits = 2 * (support**2).sum(1).mean() ** 0.5 * queries @ directions.T
        return reference.compute_cross_entropy(logits, task.query.targets)

    task = make_classification_task(shots=2)
    assert_outer_gradient_matches(make_learner("cosine_protonet"), task, compute_outer_loss)


def test_cosine_head_has_a_finite_gradient_for_zero_features():
    task = jax.tree.map(lambda x: x * (x.dtype.kind == "i"), make_classification_task())
    learner = mc.build(models.Projection(), mc.cross_entropy, "cosine_protonet", ways=3)
    meta = learner.init(KEY, task).meta
    gradient = jax.jit(jax.grad(lambda meta: learner.objective.loss(meta, task, KEY)[0]))(meta)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_inner_step_adapts_head_from_class_means():
    def compute_outer_loss(meta, task):
        prototypes = compute_prototypes(meta.params, task)
        head = {"kernel": 2 * prototypes.T, "bias": -(prototypes**2).sum(1)}
        meta = mc.MetaParams(meta.params | {"head": head})
        params = reference.adapt_params("maml", meta, task, 1, INNER_RATE)
        return reference.compute_loss(params, task.query)

    learner = make_learner(mc.method("maml", head="prototypes", rate=INNER_RATE))
    assert_outer_gradient_matches(learner, make_classification_task(shots=2), compute_outer_loss)


def test_predictions_for_other_ways_are_equivariant_to_label_permutation():
    method = mc.method("mc2", head="prototypes", steps=2, rate=INNER_RATE)
    meta = init_perturbed_params(make_learner(method, ways=3), make_classification_task())
    support, query = make_classification_task(ways=5, shots=2)
    support = jax.tree.map(lambda x: x[:8], support)  # The classes then differ in size.
    permutation = np.array([3, 0, 4, 1, 2])
    predict = jax.jit(make_learner(method, ways=5).predict)
    permuted = predict(meta, support._replace(targets=permutation[support.targets]), query.inputs)
    assert_close(permuted[:, permutation], predict(meta, support, query.inputs))


@pytest.mark.parametrize(("frozen", "is_learnable"), [("head", True), ("body", False)])
def test_head_mask_selects_prototype_head(frozen, is_learnable):
    learner = make_learner(mc.method("mc2", head="prototypes", frozen=frozen), hidden=(8, 8))
    task = make_classification_task()
    mask = learner.objective.get_learnable_mask(learner.init(KEY, task).meta.params, task)
    assert jax.tree.leaves(mask) == [is_learnable] * 4


def test_model_with_its_own_head_is_refused():
    learner = mc.build(models.MLP(3), mc.cross_entropy, "protonet", ways=3)
    with pytest.raises(ValueError, match=r"no module named 'head', got outputs of shape \(3, 3\)"):
        jax.eval_shape(learner.init, KEY, make_classification_task())
