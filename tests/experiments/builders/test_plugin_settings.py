"""Settings that must reach a plug-in or a method unchanged, and those of stored runs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_learner
from experiments.configuration.loading import load_config
from metacurv_jax.adaptation.masks import resolve_mask
from metacurv_jax.core.loss_masking import mask_loss
from tests.helpers import KEY

BATCH = mc.Batch(np.arange(3, dtype=np.float32)[:, None], np.ones((3, 1), np.float32))


class NormalizedModel(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        if self.outputs > 1:
            self.variable("buffers", "flags", jnp.ones, 2, bool)
        x = nn.BatchNorm(use_running_average=True)(x)
        return nn.LayerNorm()(nn.Dense(self.outputs)(x))


def make_network(outputs):
    return mc.from_flax(NormalizedModel(outputs), "transductive")


def compute_rmse(outputs, targets, mask=None):
    return jnp.sqrt(mc.squared_error(outputs, targets, mask))


def build_learner(overrides, config_name="sinusoid", kind="sinusoid"):
    config = load_config(config_name, overrides)
    return make_learner(config, InputSpec(kind, (1,)), TracedHyperparameters.from_config(config))


def test_loss_receives_the_mask():
    loss = build_learner({"loss": f"{__name__}:compute_rmse"}).loss
    assert mask_loss(loss, np.array([False, False, True]))(*BATCH) == pytest.approx(1)


def test_network_follows_the_normalization_of_the_config():
    overrides = {"model.name": f"{__name__}:make_network", "model.normalization": "support"}
    assert build_learner(overrides).model.apply_with_support is not None


def test_method_keeps_its_head_and_its_options():
    assert (
        build_learner({"method": "ridge"}, "features:any_ways", "features").method.head == "ridge"
    )
    overrides = {"method": "imaml", "method_options.cg_steps": 20, "inner.gradient": "implicit"}
    assert build_learner(overrides).method.gradient_strategy.cg_steps == 20


@pytest.mark.parametrize(
    ("revision", "has_frozen_state", "expected_head"),
    [(1, False, {"LayerNorm_0"}), (None, True, {"Dense_0", "LayerNorm_0"})],
)
def test_stored_run_keeps_its_statistics_and_its_head(revision, has_frozen_state, expected_head):
    overrides = {"model.name": f"{__name__}:NormalizedModel", "method": "anil"}
    learner = build_learner(overrides | {"data.revision": revision})
    params = learner.model.init(KEY, BATCH.inputs)
    assert ("frozen_state" in params) == has_frozen_state
    mask = resolve_mask(learner.method.adapts, params, learner.model.bind_inputs(BATCH.inputs))
    assert {name for name in mask if any(jax.tree.leaves(mask[name]))} == expected_head


def test_reptile_ignores_boolean_frozen_state():
    learner = mc.build(NormalizedModel(2), mc.squared_error, "reptile")
    batch = BATCH._replace(targets=np.ones((3, 2), np.float32))
    task = mc.Task(batch, batch)
    loss, _ = jax.eval_shape(
        lambda: learner.objective.loss(learner.init(KEY, task).meta, task, KEY)
    )
    assert loss.shape == ()
