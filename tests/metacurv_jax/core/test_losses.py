import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.losses import compute_metrics


@pytest.mark.parametrize("label", [-1, 2])
def test_cross_entropy_is_nan_for_out_of_range_label(label):
    assert np.isnan(mc.cross_entropy(jnp.zeros((2, 2)), jnp.array([0, label])))


def test_squared_error_rejects_broadcastable_shapes():
    with pytest.raises(AssertionError, match="different shapes"):
        mc.squared_error(jnp.zeros((2, 1)), jnp.zeros((2, 2)))


def test_metrics_include_accuracy_only_for_classification():
    logits = jnp.log(jnp.array([[0.75, 0.25], [0.75, 0.25]]))
    metrics = compute_metrics(mc.cross_entropy, logits, jnp.array([0, 1]))
    assert metrics["loss"] == pytest.approx(-np.log(0.75 * 0.25) / 2)
    assert metrics["accuracy"] == 0.5
    assert compute_metrics(mc.squared_error, jnp.zeros(2), jnp.full(2, 3.0)) == {"loss": 9}


def test_accuracy_excludes_negative_labels_and_padding():
    logits, labels = jnp.eye(4), jnp.array([0, 0, -1, 3])

    def compute_loss(logits, labels, mask=None):
        return mc.cross_entropy(logits, labels, labels >= 0)

    assert compute_metrics(compute_loss, logits, labels)["accuracy"] == pytest.approx(2 / 3)
    masked_loss = mask_loss(compute_loss, jnp.array([True, True, True, False]))
    assert compute_metrics(masked_loss, logits, labels)["accuracy"] == 0.5


def test_squared_error_of_complex_values_is_real():
    assert mc.squared_error(jnp.array([3 + 4j]), jnp.zeros(1)) == 25
