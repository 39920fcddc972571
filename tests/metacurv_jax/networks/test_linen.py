"""Tests of unmodified Linen modules in a learner."""

import flax.linen as nn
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
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
    sample_normal,
    stack_trees,
)
from tests.metacurv_jax.networks.classifier import Classifier, check_second_order_gradient

# Each value is a body for `Classifier` and the shape of one input example.
BODIES = {
    "attention": (lambda _, x: nn.MultiHeadAttention(2)(x), (3, 4)),
    "conv_1d": (lambda _, x: nn.Conv(2, (3,), padding="CAUSAL")(x), (5, 2)),
    "conv_3d": (lambda _, x: nn.Conv(2, (2, 2, 2))(x), (3, 3, 3, 2)),
    "conv_grouped": (lambda _, x: nn.Conv(4, (2, 2), feature_group_count=2)(x), (4, 4, 4)),
    "conv_transposed": (
        lambda _, x: nn.ConvTranspose(3, (3, 3), (2, 2), transpose_kernel=True)(x),
        (3, 3, 2),
    ),
    "lstm": (lambda _, x: nn.RNN(nn.LSTMCell(3, param_dtype=jnp.float64))(x), (4, 2)),
    "scalar": (lambda module, x: x * module.param("gain", nn.initializers.ones, ()), (4,)),
    "layer_norm": (lambda _, x: models.MLP(None, (6,), norm="layer")(x), (4,)),
    "group_norm": (lambda _, x: models.MLP(None, (24,), norm="group", dropout=0.3)(x, True), (4,)),
    "resnet": (lambda _, x: models.ResNet12(None, 2, multiples=(1,))(x), (4, 4, 2)),
}


@pytest.mark.parametrize("name", BODIES)
def test_layer_gradient_matches_finite_differences(float64, name):
    body, input_shape = BODIES[name]
    check_second_order_gradient(Classifier(body), make_classification_task(input_shape))


def test_large_embedding_has_diagonal_input_factor(float64):
    vocabulary_size = 50_000

    def tokenize_batch(batch):
        return batch._replace(inputs=(batch.inputs * 3).astype(int) % vocabulary_size)

    task = mc.Task(*map(tokenize_batch, make_classification_task()))
    model = Classifier(lambda _, x: nn.Embed(vocabulary_size, 2)(x))
    meta = check_second_order_gradient(model, task)
    assert meta.rule["Embed_0"]["embedding"].by_role["i"].shape == (vocabulary_size,)


def test_gradient_with_pytree_batches_and_custom_loss_matches_finite_differences(float64):
    def make_batch(seed):
        inputs = {"a": sample_normal(4, 2, seed=seed), "b": (sample_normal(4, 3, seed=seed + 1),)}
        targets = {"y": sample_normal(4, 3, seed=seed + 2), "weight": jnp.arange(4.0)}
        return mc.Batch(inputs, targets)

    def compute_weighted_loss(outputs, targets):
        return targets["weight"] @ optax.log_cosh(outputs, targets["y"]).sum(1)

    model = Classifier(lambda _, x: nn.Dense(3)(x["a"]) * x["b"][0])
    check_second_order_gradient(model, mc.Task(make_batch(0), make_batch(3)), compute_weighted_loss)


@pytest.fixture(scope="module")
def mixed_precision_step():
    """Returns a learner with a frozen and a bfloat16 layer, and its parameters around one step."""
    model = Classifier(
        lambda _, x: nn.Dense(4, param_dtype=jnp.bfloat16)(nn.Dense(4, name="fixed")(x))
    )
    method = mc.method("mc2", steps=2, rate=0.1, frozen=mc.named("fixed"))
    learner = mc.build(model, mc.cross_entropy, method, optax.adamw(0.1, weight_decay=0.1))
    task = make_classification_task()
    state = jax.jit(learner.init)(KEY, task)
    next_state, _ = jax.jit(learner.step)(state, stack_trees([task]), KEY)
    return learner, state.meta, next_state.meta


def test_step_preserves_bfloat16_dtype(mixed_precision_step):
    _, initial, updated = mixed_precision_step
    updated_kernel = updated.params["Dense_0"]["kernel"]
    assert updated_kernel.dtype == jnp.bfloat16
    assert not np.array_equal(initial.params["Dense_0"]["kernel"], updated_kernel)


def test_step_does_not_update_frozen_params(mixed_precision_step):
    _, initial, updated = mixed_precision_step
    np.testing.assert_array_equal(
        updated.params["fixed"]["kernel"], initial.params["fixed"]["kernel"]
    )
    assert not jax.tree.leaves(updated.rule["fixed"])


def test_bfloat16_gradient_is_close_to_float32_gradient(mixed_precision_step):
    learner, meta, _ = mixed_precision_step
    task = make_classification_task()
    expected = compute_meta_gradient(learner, optax.tree.cast(meta, jnp.float32), task)
    assert_close(compute_meta_gradient(learner, meta, task), expected, 0.02)


def test_prediction_ignores_other_queries_and_dropout_applies_only_in_training(float64):
    learner = mc.build(models.MLP(3, (5,), norm="batch", dropout=0.5), mc.cross_entropy)
    task = make_classification_task()
    meta = init_perturbed_params(learner, task)
    expected = jax.jit(learner.predict)(meta, task.support, task.query.inputs)
    assert_close(learner.adapt(meta, task.support)(task.query.inputs), expected)

    training_loss = jax.jit(learner.objective.loss)
    assert training_loss(meta, task, KEY)[0] != training_loss(meta, task, jax.random.key(1))[0]


def test_unknown_normalization_is_rejected():
    with pytest.raises(ValueError, match="Unknown normalization 'running'"):
        mc.from_flax(models.MLP(3), "running")


def test_spectral_norm_and_constants_are_frozen_state_that_the_step_takes_as_an_argument(float64):
    def body(module, x):
        gain = module.variable("constants", "gain", lambda: sample_normal(1, 4)).value
        return nn.SpectralNorm(nn.Dense(5))(x * gain, update_stats=False)

    model, task = Classifier(body), make_classification_task()
    learner = mc.build(model, mc.cross_entropy, mc.method("maml", steps=0))
    meta = init_perturbed_params(learner, task)
    params = dict(meta.params)
    frozen_state = params.pop("frozen_state")
    assert set(frozen_state) == {"batch_stats", "constants"}
    expected = jax.jit(model.apply)({"params": params, **frozen_state}, task.query.inputs)
    assert_close(jax.jit(learner.predict)(meta, task.support, task.query.inputs), expected)
    state = jax.eval_shape(learner.init, KEY, task)
    assert not jax.tree.leaves(state.optimizer[0].mu.params["frozen_state"])


def test_missing_frozen_state_is_initialized_by_init_and_rejected_by_predict():
    model = Classifier(lambda _, x: nn.BatchNorm(use_running_average=True)(x))
    learner, task = mc.build(model, mc.cross_entropy, "mc2"), make_classification_task()
    variables = jax.jit(model.init)(KEY, task.support.inputs)
    partial_meta = mc.MetaParams(variables["params"])
    with pytest.warns(UserWarning, match=r"\['batch_stats'\] have their initial values"):
        meta = jax.jit(learner.init)(KEY, task, partial_meta).meta
    assert_close(meta.params["frozen_state"]["batch_stats"], variables["batch_stats"])
    with pytest.raises(ValueError, match="'BatchNorm_0' uses running statistics"):
        jax.eval_shape(learner.evaluate, partial_meta._replace(rule=meta.rule), task)


def test_pretrained_variables_may_cover_a_part_of_the_model():
    model, inputs = Classifier(lambda _, x: nn.Dense(2, name="body")(x)), jnp.ones((2, 4))

    def init_with(params):
        return jax.jit(mc.from_flax(model, variables={"params": params}).init)(KEY, inputs)

    body = {"kernel": sample_normal(4, 2), "bias": sample_normal(2)}
    assert_close(init_with({"body": body}), init_with({}) | {"body": body})
    with pytest.raises(ValueError, match="'params/encoder/kernel', which the model lacks"):
        init_with({"encoder": body})
    with pytest.raises(ValueError, match=r"at 'params/Dense_0/kernel'.*requires \[\(2, 3\)\]"):
        init_with({"Dense_0": body})


def test_model_that_draws_random_numbers_is_deterministic_in_evaluation():
    model = Classifier(lambda module, x: x + jax.random.normal(module.make_rng("noise"), x.shape))
    network, inputs = mc.from_flax(model), jnp.ones((2, 4))
    params, apply_fn = jax.jit(network.init)(KEY, inputs), jax.jit(network.apply)
    outputs = apply_fn(params, inputs, None)
    np.testing.assert_array_equal(outputs, network.apply(params, inputs, None))
    assert not np.allclose(outputs, apply_fn(params, inputs, jax.random.key(1)))


def test_attention_dropout_is_disabled_in_evaluation():
    def make_network(rate):
        options = {"dropout_rate": rate, "deterministic": False}
        return mc.from_flax(Classifier(lambda _, x: nn.MultiHeadAttention(1, **options)(x)))

    inputs = sample_normal(2, 3, 4)
    params = jax.jit(make_network(0.5).init)(KEY, inputs)
    assert_close(*(jax.jit(make_network(rate).apply)(params, inputs, None) for rate in (0.5, 0)))


@pytest.mark.parametrize(("transform", "axis"), [("scan", 0), ("scan", 1), ("vmap", 0)])
def test_stacked_layers_have_factors_for_each_layer(transform, axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.MultiHeadAttention(2, name="attention")(x), None

    def body(_, x):
        options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}}
        if transform == "scan":
            return nn.scan(Block, length=5, **options)(name="blocks")(x, None)[0]
        return nn.vmap(Block, in_axes=None, axis_size=5, **options)(name="blocks")(x)[0].sum(0)

    learner = mc.build(Classifier(body), mc.cross_entropy)
    meta = jax.eval_shape(learner.objective.init, KEY, make_classification_task((3, 4)))
    query = meta.rule["blocks"]["attention"]["query"]
    assert query["kernel"].roles == ("lioo", "iloo")[axis]
    assert jax.tree.map(jnp.shape, query["kernel"].by_role) == {"i": (5, 4, 4), "o": (5, 4, 4)}
    assert query["bias"].size == 5 * 4
