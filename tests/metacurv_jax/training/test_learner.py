"""`Learner.adapt` equals `predict`, and both reject images that were not scaled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import data, models
from metacurv_jax.core.dead_code import trace_live_code
from metacurv_jax.execution.example_axis import is_per_example
from tests.helpers import (
    KEY,
    assert_close,
    init_perturbed_params,
    make_classification_task,
    make_images,
    record_compilations,
    sample_normal,
)


def make_network(embed_fn):
    """Returns a linear classifier of the 4 features that `embed_fn(inputs)` returns."""
    return mc.Network(
        lambda key, x: {"kernel": jnp.ones((4, 3))},
        lambda params, x, key: embed_fn(x) @ params["kernel"],
    )


@pytest.mark.parametrize(
    ("model", "support_shape", "query_shape"),
    [
        (make_network(lambda x: jnp.tanh(x).mean(axis=1)), (5, 4), (10, 4)),
        (models.MLP(3, (3,), norm="batch"), (4,), (4,)),
    ],
    ids=["longer_sequences", "transductive"],
)
def test_adapt_matches_predict_and_compiles_once(float64, model, support_shape, query_shape):
    learner = mc.build(model, mc.cross_entropy, "maml", normalization="transductive")
    task, queries = make_classification_task(support_shape), sample_normal(4, *query_shape)
    meta = init_perturbed_params(learner, task)
    learner.adapt(meta, task.support)(queries)
    other_support = make_classification_task(support_shape, seed=1).support
    with record_compilations() as compilations:
        outputs = learner.adapt(meta, other_support)(queries)
    assert not compilations
    assert_close(outputs, jax.jit(learner.predict)(meta, other_support, queries))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jax.nn.softmax(x.reshape(-1, 2)).reshape(len(x), 4).cumsum(axis=1), True),
        (lambda x: (x.mean(axis=0), jnp.sort(x, axis=1))[1], True),
        (lambda x: jnp.tile(x, (1, 1009)), True),
        (lambda x: x - x.mean(axis=0, keepdims=True), False),
        (lambda x: x @ x.T @ x, False),
        (lambda x: x + jnp.arange(len(x))[:, None], False),
        (lambda x: x + np.arange(len(x))[:, None], False),
        (lambda x: x + jax.random.normal(KEY, x.shape), False),
        (lambda x: jnp.roll(x, 1, axis=0), False),
        (lambda x: x.cumsum(axis=0), False),
        (lambda x: x[::-1], False),
        (lambda x: jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(4), x)[1], False),
    ],
)
def test_dependence_between_examples_is_detected(function, expected):
    assert is_per_example(function, np.zeros((1, 4), np.float32)) == expected


@pytest.mark.parametrize(
    "model", [models.Conv4(3, width=2), models.MLP(3, norm="batch", dropout=0.5)]
)
def test_predictor_of_built_in_model_does_not_repeat_the_adaptation(model):
    learner, task = mc.build(model, mc.cross_entropy), make_classification_task((16, 16, 1))
    meta = jax.eval_shape(learner.init, KEY, task).meta
    predictor = jax.eval_shape(learner.adapt, meta, task.support)
    _, is_used = trace_live_code(lambda f, x: f(x), predictor, task.query.inputs)
    constants, *adaptation_inputs = is_used[0].args
    assert any(constants) and not any(jax.tree.leaves(adaptation_inputs))


def test_uint8_images_are_rejected_after_initialization_on_scaled_episodes():
    images = make_images(3, 2, size=4).reshape(6, 4, 4, 3)
    task = jax.jit(data.episodes(data.from_arrays(images, np.arange(6) // 2), 3, 1, 1))(KEY)
    learner = mc.build(models.MLP(3, ()), mc.cross_entropy, "maml")
    meta = jax.jit(learner.init)(KEY, task).meta
    raw_support = mc.Batch(images[::2], np.arange(3))
    for support in (task.support, raw_support):
        with pytest.raises(ValueError, match=r"uint8 images.*images / 255"):
            learner.predict(meta, support, images)
        with pytest.raises(ValueError, match=r"uint8 images.*images / 255"):
            learner.adapt(meta, support)(images)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 2), np.uint8), ((4, 2), int), ((4,), np.uint8)])
def test_integer_inputs_of_a_model_that_takes_them_are_accepted(shape, dtype):
    inputs = np.random.default_rng(0).integers(256, size=(3, *shape)).astype(dtype)
    batch = mc.Batch(inputs, np.arange(3))
    network = make_network(lambda x: x.reshape(len(x), -1)[:, :4] / 255)
    learner = mc.build(network, mc.cross_entropy, mc.method("maml", steps=0))
    meta = jax.jit(learner.init)(KEY, mc.Task(batch, batch)).meta
    expected = inputs.reshape(3, -1)[:, :4] / 255 @ np.ones((4, 3))
    assert_close(learner.adapt(meta, batch)(inputs), expected, 1e-6)
