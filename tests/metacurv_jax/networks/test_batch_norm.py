import flax.linen as nn
import jax
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    KEY,
    assert_close,
    init_perturbed_params,
    make_classification_task,
    sample_normal,
)
from tests.metacurv_jax.networks.classifier import Classifier


@pytest.mark.parametrize("normalization", ["support", "transductive"])
def test_queries_are_normalized_with_selected_statistics(float64, normalization):
    model, method = models.MLP(None, (5,), norm="batch"), mc.method("maml", steps=0)
    learner = mc.build(model, lambda *_: 0.0, method, normalization=normalization)
    task = make_classification_task(shots=2)
    meta = init_perturbed_params(learner, task)

    dense, batch_norm = jax.device_get((meta.params["Dense_0"], meta.params["BatchNorm_0"]))
    support_features, query_features = (
        np.asarray(batch.inputs) @ dense["kernel"] + dense["bias"] for batch in task
    )
    source = support_features if normalization == "support" else query_features
    normalized = (query_features - source.mean(0)) / np.sqrt(source.var(0) + 1e-5)
    expected = (normalized * batch_norm["scale"] + batch_norm["bias"]).clip(0)

    assert_close(jax.jit(learner.predict)(meta, task.support, task.query.inputs), expected)


def test_padding_is_excluded_from_time_major_inputs(float64):
    model = Classifier(lambda _, x: nn.BatchNorm()(x.swapaxes(0, 1)).swapaxes(0, 1))
    network, inputs, mask = mc.from_flax(model), sample_normal(5, 2, 3), np.arange(5) < 3
    params = jax.jit(network.init)(KEY, inputs)
    outputs = jax.jit(network.with_masks(mask, None).apply)(params, inputs, None)
    assert_close(outputs[:3], jax.jit(network.apply)(params, inputs[:3], None))


def test_padding_is_rejected_if_examples_are_merged_with_another_axis():
    model = Classifier(lambda _, x: nn.BatchNorm()(x.reshape(-1, 3)).reshape(x.shape))
    network, inputs = mc.from_flax(model), np.ones((5, 2, 3))
    params = jax.eval_shape(network.init, KEY, inputs)
    with pytest.raises(ValueError, match="no single axis holds the 5 examples"):
        jax.eval_shape(network.with_masks(np.arange(5) < 3, None).apply, params, inputs, None)
