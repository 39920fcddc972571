"""The comparison of a method's outer gradient with that of a reference loss."""

import jax

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    assert_close,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
)

INNER_RATE = 0.3


def make_wide_problem(method):
    """Returns a learner and a task that are wide enough for the low-rank path."""
    learner = mc.build(models.MLP(2, (24,)), mc.cross_entropy, method)
    return learner, make_classification_task((24,), ways=2)


def assert_outer_gradient_matches(learner, task, compute_outer_loss):
    """Compares with the gradient of `compute_outer_loss(meta, task)`, at perturbed parameters."""
    meta = init_perturbed_params(learner, task)
    expected = jax.jit(jax.grad(compute_outer_loss))(meta, task)
    assert_close(compute_meta_gradient(learner, meta, task), expected)
