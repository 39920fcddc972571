import jax
import jax.numpy as jnp
import numpy as np

import metacurv_jax as mc
from experiments.builders.stored_methods import with_stored_curvature
from tests.helpers import KEY, make_classification_task


def test_stored_run_has_full_factors_and_no_stacked_axes():
    network = mc.Network(
        init=lambda *_: {"kernel": np.ones((2, 1000, 3))},
        apply=lambda params, x, key: x @ params["kernel"].sum(0),
        get_roles=lambda *_: {"kernel": "l.."},
    )
    learner = mc.build(network, mc.cross_entropy, with_stored_curvature(mc.method("mc2"), "mc2"))
    meta = jax.eval_shape(learner.objective.init, KEY, make_classification_task((1000,)))
    shapes = jax.tree.map(jnp.shape, meta.rule["kernel"].by_role)
    assert shapes == {"f": (2, 2), "i": (1000, 1000), "o": (3, 3)}
