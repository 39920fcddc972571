import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax.adaptation import masks
from tests.helpers import KEY, make_classification_task
from tests.metacurv_jax.networks.classifier import Classifier


def test_head_is_last_used_layer_regardless_of_name():
    model = Classifier(lambda _, x: nn.Dense(4, name="z")(x))
    learner = mc.build(model, mc.cross_entropy, mc.method("meta_sgd", adapts="head"))
    rates = jax.eval_shape(learner.init, KEY, make_classification_task()).meta.rule
    assert rates["z"]["kernel"] is None
    assert rates["Dense_0"]["kernel"].shape == (4, 3)


def test_named_mask_matches_complete_path_components():
    params = {"Dense_1": {"kernel": 0, "bias": 0}, "Dense_10": {"kernel": 0, "bias": 0}}
    assert mc.named("Dense_1", "Dense_10/bias")(params) == {
        "Dense_1": {"kernel": True, "bias": True},
        "Dense_10": {"kernel": False, "bias": True},
    }


def test_learnable_mask_excludes_frozen_and_integer_leaves():
    params = {"count": np.int32(1), "frozen": np.ones(2), "kernel": np.ones(2)}
    mask = masks.get_learnable_mask(mc.named("frozen"), params, lambda params: params["kernel"])
    assert mask == {"count": False, "frozen": False, "kernel": True}


def test_frozen_state_is_never_learnable_and_a_mask_may_omit_it():
    params = {"frozen_state": {"mean": np.ones(2)}, "kernel": np.ones(2)}
    mask = masks.get_learnable_mask({"kernel": False}, params, lambda params: params["kernel"])
    assert mask == {"frozen_state": {"mean": False}, "kernel": True}


def test_unknown_mask_name_is_rejected():
    with pytest.raises(ValueError, match=r"Unknown mask 'encoder'.*named\('encoder'\)"):
        masks.resolve_mask("encoder", np.ones(2), jnp.sum)
