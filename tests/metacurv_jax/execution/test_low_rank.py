"""The low-rank path selects the eligible kernels and matches the reference meta-gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from metacurv_jax.execution import low_rank
from tests.helpers import KEY, make_classification_task
from tests.metacurv_jax.execution.helpers import (
    assert_meta_gradient_matches_reference,
    build_classifier,
    trace_mlp_step,
)


class SharedLayerNetwork(nn.Module):
    """An MLP that applies its first layer twice."""

    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(32)
        return nn.Dense(3)(jnp.tanh(nn.Dense(32)(jnp.tanh(layer(jnp.tanh(layer(x)))))))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("is_per_step", [False, True])
def test_first_layer_matches_reference(float64, backend, is_per_step):
    rule = mc.rules.meta_curvature()
    rule = mc.rules.per_step(rule, 3) if is_per_step else rule
    method = mc.Method(rule, steps=3, rate=0.1, shot=mc.Shot(0.5, partner_steps=2))
    task = make_classification_task((32,))
    assert_meta_gradient_matches_reference(models.MLP(3, (32,)), method, task, backend=backend)


@pytest.mark.parametrize("outer_gradient", ["first_order", "second_order"])
def test_layer_after_a_non_adapting_layer_matches_reference(float64, outer_gradient):
    adapts = mc.named("Dense_1", "head")
    method = mc.method("mc2", steps=2, rate=0.1, adapts=adapts, outer_gradient=outer_gradient)
    task = make_classification_task()
    assert_meta_gradient_matches_reference(models.MLP(3, (32, 32)), method, task)


def test_first_layer_products_are_computed_once_for_all_inner_steps():
    def count_input_products(steps):
        method = mc.method("mc2", steps=steps)
        learner = build_classifier(models.MLP(3, (64,)), method, backend="gpu")
        task = make_classification_task((101,))  # No other axis has this size.
        meta = jax.eval_shape(learner.objective.init, KEY, task)
        lowered = jax.jit(learner.predict).lower(meta, task.support, task.query.inputs)
        return sum(
            "dot_general" in line and "101" in line.split(" : ")[-1]
            for line in lowered.as_text().splitlines()
        )

    assert count_input_products(2) == count_input_products(4) > 0


def test_only_kernels_that_are_used_once_are_selected(float64, monkeypatch):
    selections, select_kernels = [], low_rank.select_low_rank_kernels

    def record_selection(*args):
        selections.append(select_kernels(*args))
        return selections[-1]

    monkeypatch.setattr(low_rank, "select_low_rank_kernels", record_selection)
    method, task = mc.method("mc2", steps=3, rate=0.1), make_classification_task((32,))
    assert_meta_gradient_matches_reference(SharedLayerNetwork(), method, task)
    assert selections[0] == {5: 3}  # The kernel of Dense_2, with one row for each support example.


def test_low_rank_option_has_no_effect_without_inner_steps():
    method = mc.method("maml", steps=0)
    low_rank_jaxpr = trace_mlp_step(method, low_rank=True).jaxpr
    dense_jaxpr = trace_mlp_step(method, low_rank=False).jaxpr
    assert str(low_rank_jaxpr) == str(dense_jaxpr)
