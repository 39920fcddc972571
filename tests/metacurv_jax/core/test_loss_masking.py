"""`mask_loss` gives the loss of the valid examples, or raises an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax.core.loss_masking import mask_loss
from tests.helpers import assert_close, sample_normal

MASK = np.array([False, True, True, False, True])


def compute_label_losses(logits, labels):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def compute_weighted_loss(logits, labels):
    weights = jnp.array([[1.0, 2.0, 3.0]]) * jax.nn.one_hot(labels, 3)
    return optax.softmax_cross_entropy(logits, weights).mean()


def compute_masked_root_loss(outputs, targets, mask=None):
    return jnp.sqrt(mc.squared_error(outputs, targets, mask))


def make_batch(kind):
    if kind == "regression":
        return sample_normal(5, 2), sample_normal(5, 2, seed=1)
    if kind == "labels":
        return sample_normal(5, 3), np.array([0, 2, 1, 1, 0])
    return sample_normal(5, 2, 3), np.array([[0, 0], [2, -1], [1, 0], [1, 1], [-1, -1]])


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (mc.cross_entropy, "labels"),
        (mc.squared_error, "regression"),
        (compute_weighted_loss, "labels"),
        (compute_masked_root_loss, "regression"),
        (lambda x, y: optax.huber_loss(x, y).mean(), "regression"),
        (lambda x, y: jnp.linalg.norm(x - y, axis=1).sum(), "regression"),
        (lambda x, y: compute_label_losses(x, y).mean(where=y >= 0), "tokens"),
    ],
)
def test_masked_loss_and_gradient_match_the_valid_rows(float64, loss, kind):
    outputs, targets = make_batch(kind)
    expected, valid_gradient = jax.jit(jax.value_and_grad(loss))(outputs[MASK], targets[MASK])
    outputs, targets = np.array(outputs), np.array(targets)
    outputs[~MASK], targets[~MASK] = np.nan, np.inf if kind == "regression" else 99
    actual, gradient = jax.jit(jax.value_and_grad(mask_loss(loss, MASK)))(outputs, targets)
    assert_close((actual, np.asarray(gradient)[MASK]), (expected, valid_gradient))
    assert not np.asarray(gradient)[~MASK].any()


@pytest.mark.parametrize(
    ("loss", "kind", "message"),
    [
        (lambda x, y: jnp.sqrt(mc.squared_error(x, y)), "regression", "not a mean or a sum"),
        (lambda x, y: mc.squared_error(x - x.mean(), y), "regression", "not a mean or a sum"),
        (
            lambda x, y: jnp.average(compute_label_losses(x, y), weights=y + 2.0),
            "labels",
            "not a mean or a sum",
        ),
        (
            lambda x, y: mc.cross_entropy(x, y) - 0.1 * jax.nn.log_softmax(x).mean(),
            "labels",
            "label smoothing",
        ),
    ],
)
def test_loss_that_padding_would_change_is_rejected(loss, kind, message):
    with pytest.raises(ValueError, match=f"{message}.*mask=None"):
        jax.eval_shape(mask_loss(loss, MASK), *make_batch(kind))


def test_loss_that_closes_over_a_tracer_is_rejected():
    def compute_scaled_loss(scale):
        return mask_loss(lambda x, y: scale * mc.squared_error(x, y), MASK)(jnp.ones(5), MASK * 1.0)

    with pytest.raises(ValueError, match="closes over traced values"):
        jax.eval_shape(compute_scaled_loss, 2.0)


@pytest.mark.parametrize("mask", [MASK[:4], MASK.astype(np.float32), MASK[:, None]])
def test_invalid_mask_is_rejected(mask):
    with pytest.raises(ValueError, match="mask must have"):
        mask_loss(mc.squared_error, mask)(*make_batch("regression"))
