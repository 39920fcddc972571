import math

import jax
import jax.numpy as jnp
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax.adaptation.inner_loop import make_inner_problem, run_inner_loop
from metacurv_jax.adaptation.shot import (
    compute_shot_loss,
    mean_squared_distance,
    root_mean_squared_distance,
)
from tests.helpers import sample_normal
from tests.metacurv_jax.adaptation.problems import (
    compute_nonlinear_loss,
    make_curvature_rule,
    make_meta_params,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("steps", "partner_steps"), [(3, 1), (1, 2), (6, 3)])
def test_shot_loss_is_zero_only_for_linear_inner_loss(steps, partner_steps):
    meta = make_meta_params()
    rule = make_curvature_rule(meta.rule, optax.sgd(0.1))

    def evaluate_shot_loss(inner_loss):
        problem = make_inner_problem(inner_loss, meta.params, rule)
        deployed = run_inner_loop(problem, steps)
        return compute_shot_loss(
            problem,
            deployed,
            deployed.final_params,
            output_fn=lambda params: params,
            distance=mean_squared_distance,
            steps=steps,
            partner_steps=partner_steps,
        )

    assert evaluate_shot_loss(lambda theta: jnp.sum(theta * sample_normal(3, 2, seed=3))) < 1e-28
    assert evaluate_shot_loss(compute_nonlinear_loss) > 1e-6


def test_root_mean_square_has_zero_gradient_for_equal_arguments():
    assert jax.grad(root_mean_squared_distance)(jnp.ones(2), jnp.ones(2)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distance": "l1"}, "Unknown SHOT distance 'l1'"),
        ({"weight": -1}, "weight must be finite and >= 0, got -1"),
        ({"weight": math.nan}, "weight must be finite and >= 0, got nan"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        mc.Shot(**options)
