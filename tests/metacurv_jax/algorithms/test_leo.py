"""LEO's predictions, outer loss and outer gradient, against `reference.Leo`."""

import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    KEY,
    assert_close,
    assert_matches_differences,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
)
from tests.metacurv_jax.algorithms import reference

pytestmark = pytest.mark.usefixtures("float64")


def make_learner(shot=None, **model_options):
    model = models.LEO(6, latents=4, tuning_steps=1, **model_options)
    return mc.build(model, mc.cross_entropy, mc.method("leo", steps=2, shot=shot), ways=3)


def test_prediction_matches_reference():
    learner, task = make_learner(), make_classification_task((6,), shots=2)
    meta = init_perturbed_params(learner, task)

    @jax.jit
    def compute_expected():
        leo = reference.Leo(meta, task, ways=3)
        return leo.predict(leo.adapt_codes(leo.encode()[0], 2))

    assert_close(
        jax.jit(learner.predict)(meta, task.support, task.query.inputs), compute_expected()
    )


def test_outer_gradient_matches_finite_differences_through_samples():
    # The encoder penalty holds the adapted codes constant, which finite differences cannot do.
    learner, task = make_learner(encoder_weight=0.0), make_classification_task((6,))
    meta, key = init_perturbed_params(learner, task), jax.random.split(KEY, 1)[0]
    gradient = compute_meta_gradient(learner, meta, task)
    assert_matches_differences(lambda m: learner.objective.loss(m, task, key)[0], meta, gradient)


@pytest.mark.parametrize("shot", [None, mc.Shot(0.7)], ids=["encoder_penalty", "shot"])
def test_training_loss_matches_reference(shot):
    weights = {"kl_weight": 0.1, "encoder_weight": 0.2, "l2_weight": 0.03}
    learner = make_learner(shot, orthogonality_weight=0.4, partner_scale=0.1, **weights)
    task = make_classification_task((6,))
    meta = init_perturbed_params(learner, task)

    @jax.jit
    def compute_expected():
        leo = reference.Leo(meta, task, ways=3, key=KEY)
        initial_codes, kl_divergence = leo.encode()
        codes = leo.adapt_codes(initial_codes, 2)
        loss = reference.compute_cross_entropy(leo.predict(codes), task.query.targets)
        loss += 0.1 * kl_divergence + 0.03 * leo.compute_squared_norm()
        loss += 0.4 * leo.compute_orthogonality_penalty()
        other_codes = leo.adapt_codes(initial_codes, 1, scale=0.1 * 2) if shot else initial_codes
        code_distance = jnp.mean((other_codes - codes) ** 2)
        return loss + (0.7 if shot else 0.2) * code_distance, code_distance

    loss, metrics = jax.jit(learner.objective.loss)(meta, task, KEY)
    expected_loss, expected_distance = compute_expected()
    assert_close(loss, expected_loss)
    if shot:
        assert_close(metrics["shot"], expected_distance)


def test_model_without_decoder_is_refused():
    with pytest.raises(ValueError, match=r"methods of models\.LEO, got MLP"):
        mc.build(models.MLP(3), mc.cross_entropy, "leo", ways=3)
