"""The built-in families of environments."""

import jax
import numpy as np

import metacurv_jax as mc
from metacurv_jax import rl
from tests.helpers import KEY
from tests.metacurv_jax.rl.initialization import init_state


def test_cartpole_terminates_early_and_has_forces_of_both_signs():
    family = rl.cartpole()
    learner = rl.build(rl.policy_for(family, (4,)), family, "maml")
    metrics = mc.evaluator(learner.evaluate, family, 4)(init_state(learner).meta, KEY)
    assert np.all((metrics["return_before"] > 8) & (metrics["return_before"] < 70))
    forces = jax.jit(jax.vmap(family))(jax.random.split(KEY, 20)).params.force_mag
    assert forces.min() < -5 and forces.max() > 5
