"""A new objective needs only its own class and a row of `METHODS`."""

import dataclasses

import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax.algorithms.maml import MamlObjective
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import (
    INNER_RATE,
    assert_outer_gradient_matches,
    make_wide_problem,
)


@dataclasses.dataclass(frozen=True)
class HeadPenaltyObjective(MamlObjective):
    """MAML's objective plus the squared norm of the head's kernel."""

    @classmethod
    def validate(cls, method):
        if method.frozen:
            raise ValueError("HeadPenaltyObjective does not support frozen.")

    def loss(self, meta, task, key):
        loss, metrics = super().loss(meta, task, key)
        return loss + jnp.sum(meta.params["head"]["kernel"] ** 2), metrics


@pytest.fixture(autouse=True)
def custom_methods(monkeypatch):
    head_penalty = mc.Method(rate=INNER_RATE, objective=HeadPenaltyObjective)
    monkeypatch.setitem(mc.METHODS, "head_penalty", head_penalty)


def test_custom_objective_defines_outer_loss(float64):
    def compute_outer_loss(meta, task):
        params = reference.adapt_params("maml", meta, task, 1, INNER_RATE)
        penalty = (meta.params["head"]["kernel"] ** 2).sum()
        return reference.compute_loss(params, task.query) + penalty

    assert_outer_gradient_matches(*make_wide_problem("head_penalty"), compute_outer_loss)


def test_method_calls_custom_validation():
    with pytest.raises(ValueError, match="does not support frozen"):
        mc.method("head_penalty", frozen="body")
