"""A classifier with a configurable body, and a check of its second-order gradient."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

import metacurv_jax as mc
from tests.helpers import (
    KEY,
    assert_matches_differences,
    compute_meta_gradient,
    init_perturbed_params,
)


class Classifier(nn.Module):
    """A three-way linear classifier on the features `tanh(body(module, inputs))`."""

    body: Callable

    @nn.compact
    def __call__(self, inputs):
        features = jnp.tanh(self.body(self, inputs))
        return nn.Dense(3)(features.reshape(len(features), -1))


def check_second_order_gradient(model, task, loss=mc.cross_entropy):
    """Asserts that MC2's outer gradient matches finite differences, and returns the parameters."""
    learner = mc.build(model, loss, mc.method("mc2", rate=0.1))
    meta = init_perturbed_params(learner, task)
    task_key = jax.random.split(KEY, 1)[0]  # The key that `compute_meta_gradient` uses.
    gradient = compute_meta_gradient(learner, meta, task)
    assert_matches_differences(
        lambda meta: learner.objective.loss(meta, task, task_key)[0], meta, gradient
    )
    return meta
