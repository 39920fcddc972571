"""iMAML's gradient matches a dense solve and finite differences, in memory that is flat."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from metacurv_jax.algorithms.imaml import solve_by_conjugate_gradients
from tests.helpers import (
    assert_close,
    assert_matches_differences,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
    sample_normal,
)
from tests.metacurv_jax.execution.helpers import build_classifier, trace_step

pytestmark = pytest.mark.usefixtures("float64")

PROXIMAL_WEIGHT = 2.0
LINEAR_NETWORK = mc.Network(lambda key, x: jnp.zeros(3), lambda params, x, key: x @ params)
CONVERGED_METHOD = mc.method(
    "imaml", proximal_weight=PROXIMAL_WEIGHT, cg_steps=30, steps=300, rate=0.1
)


class SmoothNetwork(nn.Module):
    """Has no ReLU, at whose kinks the inner loop would not reach a zero gradient."""

    has_head: bool

    @nn.compact
    def __call__(self, x):
        features = jnp.tanh(nn.Dense(4)(x)) / 2
        return nn.Dense(3)(features) if self.has_head else features


def compute_absolute_squared_error(outputs, targets):
    return jnp.mean(jnp.real((outputs - targets) * jnp.conj(outputs - targets)))


@pytest.mark.parametrize("imaginary_unit", [0, 1j])
def test_ridge_regression_matches_dense_solve(imaginary_unit):
    x, query_x, y, query_y, theta = (
        np.asarray(sample_normal(*shape, seed=seed) + imaginary_unit * sample_normal(*shape))
        for seed, shape in enumerate([(8, 3), (8, 3), (8,), (8,), (3,)], start=1)
    )
    hessian = 2 * x.conj().T @ x / len(x) + PROXIMAL_WEIGHT * np.eye(3)
    solution = np.linalg.solve(hessian, 2 * x.conj().T @ y / len(x) + PROXIMAL_WEIGHT * theta)
    query_gradient = 2 * query_x.conj().T @ (query_x @ solution - query_y) / len(query_x)
    expected = np.linalg.solve(hessian / PROXIMAL_WEIGHT, query_gradient).conj()

    learner = mc.build(LINEAR_NETWORK, compute_absolute_squared_error, CONVERGED_METHOD)
    meta, task = mc.MetaParams(theta), mc.Task(mc.Batch(x, y), mc.Batch(query_x, query_y))
    np.testing.assert_allclose(compute_meta_gradient(learner, meta, task).params, expected, 1e-9)
    evaluation_learner = dataclasses.replace(learner, method=learner.method.for_evaluation(400))
    predictions = jax.jit(evaluation_learner.predict)(meta, task.support, query_x)
    np.testing.assert_allclose(predictions, query_x @ solution, 1e-9)


@pytest.mark.parametrize(
    "changes", [{}, {"adapts": "head"}, {"adapts": "body", "head": "prototypes"}]
)
def test_outer_gradient_matches_finite_differences(changes):
    method = dataclasses.replace(CONVERGED_METHOD, **changes)
    model = SmoothNetwork(has_head="head" not in changes)
    learner = mc.build(model, mc.cross_entropy, method, ways=3)
    task = make_classification_task(shots=2)
    meta = init_perturbed_params(learner, task)
    gradient = compute_meta_gradient(learner, meta, task)
    assert_matches_differences(lambda meta: learner.evaluate(meta, task)["loss"], meta, gradient)


def test_padding_and_frozen_leaves_do_not_change_the_gradient():
    def pad_batch(batch):
        inputs, targets = (jnp.concatenate([x, x[:2] + 1]) for x in batch)
        return mc.MaskedBatch(inputs, targets, jnp.arange(len(inputs)) < len(batch.inputs))

    model, task = models.MLP(3, (4,)), make_classification_task()
    learner = build_classifier(model, mc.method("imaml", adapts="head", rate=0.3))
    meta = init_perturbed_params(learner, task)
    expected = compute_meta_gradient(learner, meta, task).params["head"]
    frozen_learner = build_classifier(model, mc.method("imaml", frozen="body", rate=0.3))
    gradient = compute_meta_gradient(frozen_learner, meta, mc.Task(*map(pad_batch, task)))
    assert not jax.tree.leaves(gradient.params["Dense_0"])
    assert_close(gradient.params["head"], expected)


@pytest.mark.slow
def test_memory_is_flat_in_inner_steps():
    def get_temp_bytes(steps, **changes):
        learner = build_classifier(models.MLP(3, (32,)), mc.method("imaml", steps=steps, **changes))
        traced = trace_step(learner, make_classification_task((32,)), task_count=2)
        return traced.lower().compile().memory_analysis().temp_size_in_bytes

    short_loop_bytes = get_temp_bytes(10)
    # Only the vector of step indices grows.
    assert get_temp_bytes(200) <= short_loop_bytes + 200 * 8
    assert get_temp_bytes(200, outer_gradient="second_order") > 10 * short_loop_bytes


def test_inner_loop_converges_at_a_rate_for_which_plain_steps_diverge():
    method = mc.method("imaml", proximal_weight=PROXIMAL_WEIGHT)
    rule = method.rule.transform(None, 1.0)
    solution = mc.adapt(lambda x: 9 * (x - 1) ** 2, jnp.array(0.0), rule, steps=30)
    assert solution == pytest.approx(18 / (18 + PROXIMAL_WEIGHT))


def test_each_solve_under_vmap_is_safe():
    eigenvalues, rhs, expected = np.array(
        [
            ([1, 2, 4], [1, 1, 1], [1, 0.5, 0.25]),
            ([2, 2, 2], [1, 1, 1], [0.5, 0.5, 0.5]),  # Converged after one step.
            ([1, 2, 4], [0, 0, 0], [0, 0, 0]),
            ([-1, -2, 1], [1, 1, 1], [1, 1, 1]),  # Negative curvature along b.
            ([1, -1, 1e-9], [1, 1, 1], [1, 1, 1]),  # Almost no curvature along b.
            ([4, -1, 1], [1, 1, 0], [2 / 3, 2 / 3, 0]),  # Negative in the second direction.
        ]
    ).swapaxes(0, 1)
    solve = jax.vmap(lambda a, b: solve_by_conjugate_gradients(lambda v: a * v, b, steps=50))
    np.testing.assert_allclose(solve(eigenvalues, rhs), expected, atol=1e-12)


def test_no_solver_steps_give_the_first_order_gradient():
    model, task = models.MLP(3, (4,)), make_classification_task()
    learners = [
        build_classifier(model, mc.method("imaml", rate=0.3, **options))
        for options in ({"cg_steps": 0}, {"outer_gradient": "first_order"})
    ]
    meta = init_perturbed_params(learners[0], task)
    assert_close(*(compute_meta_gradient(learner, meta, task) for learner in learners))
