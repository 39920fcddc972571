"""A padded task gives the values and the outer gradient of the unpadded task, in every method."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from metacurv_jax.execution import low_rank
from tests.helpers import KEY, assert_close, init_perturbed_params, sample_normal

PRESENT_CLASSES = np.array([0, 2])
SUPPORT_MASK = np.array([False, True, True, False, True])
QUERY_MASK = np.array([False, True, True, True, False, True])


def compute_own_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_own_distance(target, reference):
    return jnp.mean(jnp.sum((jax.nn.softmax(target) - jax.nn.softmax(reference)) ** 2, axis=1))


def make_task(shape=(4,)):
    """Returns a task of two classes with unequal shots."""
    support = mc.Batch(sample_normal(3, *shape), np.array([0, 1, 1]))
    return mc.Task(support, mc.Batch(sample_normal(4, *shape, seed=1), np.array([1, 0, 1, 0])))


def insert_padding(task, masks=(SUPPORT_MASK, QUERY_MASK), classes=PRESENT_CLASSES):
    """Returns a 3-way task. Its padding is NaN, and has the absent label and invalid ones."""

    def pad_batch(batch, mask):
        inputs = np.full((len(mask), *batch.inputs.shape[1:]), np.nan)
        labels = np.empty(len(mask), int)
        inputs[mask], labels[mask] = batch.inputs, classes[batch.targets]
        labels[~mask] = 3 - classes.sum(), -1
        return mc.MaskedBatch(inputs, labels, mask)

    return mc.Task(*map(pad_batch, task, masks))


class PresentLogits(nn.Module):
    """The model `inner`, with the same parameters and without the absent class's logit."""

    inner: nn.Module

    def __call__(self, x):
        return self.inner(x)[:, PRESENT_CLASSES]

    def setup(self):
        nn.share_scope(self, self.inner)


def build_learners(model, method, loss=mc.cross_entropy, **options):
    """Returns the learners of the padded task and of the unpadded one."""
    unpadded_model = model if method.supports_any_ways else PresentLogits(model)
    return (
        mc.build(model, loss, method, ways=3, **options),
        mc.build(unpadded_model, loss, method, ways=2, **options),
    )


def assert_outer_gradients_match(learners, task, padded_task):
    meta = init_perturbed_params(learners[0], padded_task)
    actual, expected = (
        jax.jit(jax.value_and_grad(learner.objective.loss, has_aux=True))(meta, each_task, KEY)
        for learner, each_task in zip(learners, (padded_task, task), strict=True)
    )
    (loss, metrics), gradient = actual
    (expected_loss, expected_metrics), expected_gradient = expected
    assert_close(gradient, expected_gradient)
    assert_close(loss, expected_loss)
    assert_close(metrics, expected_metrics)


def make_pretraining(**options):
    return mc.ShotPretraining(view=lambda key, x: x * jax.random.uniform(key) + 1, **options)


@pytest.mark.parametrize(
    ("name", "changes", "normalization"),
    [
        ("meta_sgd", {"shot": mc.Shot(1.0, "mse"), "loss_each_step": True}, "transductive"),
        ("reptile", {}, "support"),
        ("maml", {"shot": make_pretraining()}, "support"),
        ("mc2", {"shot": mc.Shot(1.0, "parameter_l2"), "head": "prototypes"}, "support"),
    ],
)
def test_outer_gradient_matches_unpadded_task(float64, name, changes, normalization):
    model = models.MLP(None if "head" in changes else 3, (3,), norm="batch")
    method = mc.method(name, steps=2 if "loss_each_step" in changes else 1, rate=0.3, **changes)
    learners = build_learners(model, method, normalization=normalization)
    assert_outer_gradients_match(learners, make_task(), insert_padding(make_task()))


def test_low_rank_path_with_own_loss_and_distance_matches_unpadded_task(float64, monkeypatch):
    selections, select_kernels = [], low_rank.select_low_rank_kernels

    def record_selection(*args, **kwargs):
        selections.append(select_kernels(*args, **kwargs))
        return selections[-1]

    monkeypatch.setattr(low_rank, "select_low_rank_kernels", record_selection)
    method = mc.method("mc2", rate=0.3, shot=mc.Shot(1.0, compute_own_distance))
    learners, task = (
        build_learners(models.MLP(3, (32,)), method, compute_own_loss),
        make_task((32,)),
    )
    assert_outer_gradients_match(learners, task, insert_padding(task))
    assert selections and all(selections)


@pytest.mark.parametrize("shot", [None, mc.Shot(1.0)])
def test_leo_matches_unpadded_task(float64, shot):
    model = models.LEO(4, latents=2, tuning_steps=1, kl_weight=0.5, encoder_weight=0.5)
    learners = build_learners(model, mc.method("leo", steps=1, shot=shot))
    # With the padding at the end, the valid rows receive the same random numbers.
    masks = np.arange(5) < 3, np.arange(6) < 4
    padded_task = insert_padding(make_task(), masks, classes=np.arange(2))
    assert_outer_gradients_match(learners, make_task(), padded_task)


def test_inference_matches_unpadded_task(float64):
    method, task = mc.method("maml", rate=0.3), make_task()
    learner, unpadded_learner = build_learners(models.MLP(3, (3,), norm="batch"), method)
    padded_task = insert_padding(task)
    meta = init_perturbed_params(learner, padded_task)

    def run_inference(learner, task):
        logits = learner.adapt(meta, task.support)(make_task().query.inputs)
        return jax.nn.softmax(logits), learner.evaluate(meta, task), learner.diagnose(meta, task)

    probabilities, *metrics = jax.jit(run_inference, static_argnums=0)(learner, padded_task)
    expected = jax.jit(run_inference, static_argnums=0)(unpadded_learner, task)
    assert_close((probabilities[:, PRESENT_CLASSES], *metrics), expected)
    assert not probabilities[:, 1].any()


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_model_that_combines_examples_without_a_mask_is_rejected(has_batch_norm):
    class CenteredModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm()(x) if has_batch_norm else x
            return nn.Dense(3)(x - x.mean(axis=0, keepdims=True))

    learner = mc.build(CenteredModel(), mc.cross_entropy, "maml")
    with pytest.raises(ValueError, match=r"combines the examples.*reduce_sum.*make_masked"):
        jax.eval_shape(learner.init, KEY, insert_padding(make_task()))
