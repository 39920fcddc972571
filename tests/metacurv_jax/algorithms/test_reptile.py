"""Reptile's outer gradient, against `reference`."""

import jax
import numpy as np

import metacurv_jax as mc
from tests.helpers import assert_close, compute_meta_gradient, init_perturbed_params
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import INNER_RATE, make_wide_problem


def test_gradient_is_initial_minus_adapted_params(float64):
    learner, task = make_wide_problem(mc.method("reptile", rate=INNER_RATE))
    meta = init_perturbed_params(learner, task)
    adapted = jax.jit(lambda: reference.adapt_params("maml", meta, task, 5, INNER_RATE))()
    expected = jax.tree.map(np.subtract, meta.params, adapted)
    assert_close(compute_meta_gradient(learner, meta, task).params, expected)
