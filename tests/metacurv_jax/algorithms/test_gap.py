"""GAP matches a NumPy SVD, and its outer gradient matches finite differences."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from metacurv_jax.execution import low_rank
from tests.helpers import (
    KEY,
    assert_close,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
    perturb_leaves,
    sample_normal,
)
from tests.metacurv_jax.execution.helpers import (
    assert_meta_gradient_matches_reference,
)

RATE = 0.3


def compute_scales(values):
    return np.log1p(np.exp(2 * np.asarray(values.raw_scales))) / 2


def compute_update(name, gradient, roles):
    """Returns the update for `gradient` under perturbed scales, and those scales."""
    rule = mc.method(name, roles={"w": roles}).rule
    values = perturb_leaves(rule.init({"w": gradient}, RATE), scale=0.5)
    transform = rule.transform(values, RATE)
    updates, _ = jax.jit(transform.update)({"w": gradient}, transform.init({"w": gradient}))
    return np.asarray(updates["w"]), compute_scales(values["w"])


def precondition_by_svd(matrix, scales):
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ np.diag(scales * singular_values) @ right


@pytest.mark.parametrize("name", ["gap", "gap_approximate"])
@pytest.mark.parametrize(
    ("shape", "roles"),
    [((3, 2, 4, 5), "ffio"), ((2, 2, 1, 7), "ffio"), ((5, 4, 3), "oif"), ((3, 4), "io")],
)
def test_update_matches_numpy(float64, name, shape, roles):
    gradient = sample_normal(*shape)
    update, scales = compute_update(name, gradient, roles)
    matrix, actual = (
        np.moveaxis(np.asarray(x), roles.index("o"), 0).reshape(shape[roles.index("o")], -1)
        for x in (gradient, update)
    )
    expected = precondition_by_svd(matrix, scales) if name == "gap" else scales[:, None] * matrix
    assert_close(actual, -RATE * expected)


@pytest.mark.parametrize("name", ["gap", "gap_approximate"])
def test_stacked_layers_are_preconditioned_separately(float64, name):
    gradient = np.asarray(sample_normal(3, 2, 4))
    update, scales = compute_update(name, gradient, "oli")
    for index, layer_scales in enumerate(scales):
        matrix = gradient[:, index]
        by_svd = precondition_by_svd(matrix, layer_scales)
        expected = by_svd if name == "gap" else layer_scales[:, None] * matrix
        assert_close(update[:, index], -RATE * expected)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_complex_update_matches_numpy(float64, shape):
    gradient = sample_normal(*shape) + 1j * sample_normal(*shape, seed=1)
    update, scales = compute_update("gap", gradient, "oi")
    np.testing.assert_allclose(update, -RATE * precondition_by_svd(gradient, scales), rtol=1e-9)


@pytest.mark.parametrize("shape", [(6, 9), (9, 6)])
@pytest.mark.parametrize("magnitude", [0, 1e-25, 1e25])
def test_float32_update_is_accurate_at_low_rank_and_any_magnitude(shape, magnitude):
    matrix = np.asarray(sample_normal(shape[0], 2) @ sample_normal(2, shape[1], seed=1), float)
    update, scales = compute_update("gap", jnp.float32(magnitude * matrix), "oi")
    expected = -RATE * magnitude * precondition_by_svd(matrix, scales)
    np.testing.assert_allclose(update, expected, atol=1e-5 * magnitude)


@pytest.mark.parametrize("fan_in", [2, 5])
def test_outer_gradient_treats_singular_vectors_as_constants(float64, fan_in):
    x, query_x = (np.asarray(sample_normal(8, fan_in, seed=seed)) for seed in (0, 1))
    y, query_y = (np.asarray(sample_normal(8, 4, seed=seed)) for seed in (2, 3))
    task = mc.Task(mc.Batch(x, y), mc.Batch(query_x, query_y))
    network = mc.Network(lambda key, x: jnp.zeros((fan_in, 4)), lambda kernel, x, key: x @ kernel)
    learner = mc.build(network, mc.squared_error, mc.method("gap", steps=1, rate=RATE))
    meta = perturb_leaves(learner.objective.init(KEY, task), scale=0.5)

    def compute_support_gradient(kernel):
        return 2 * (x @ kernel - y).T @ x / y.size

    basis = np.linalg.svd(compute_support_gradient(np.asarray(meta.params)))[0]

    def compute_outer_loss(flat_meta):
        kernel, values = unravel(flat_meta)
        scales = np.ones(4)
        scales[: min(4, fan_in)] = compute_scales(values)
        step = basis @ np.diag(scales) @ basis.T @ compute_support_gradient(np.asarray(kernel))
        return np.mean((query_x @ (np.asarray(kernel) - RATE * step.T) - query_y) ** 2)

    flat_meta, unravel = jax.flatten_util.ravel_pytree(meta)
    expected = [
        (compute_outer_loss(flat_meta + offset) - compute_outer_loss(flat_meta - offset)) / 2e-6
        for offset in 1e-6 * np.eye(len(flat_meta))
    ]
    assert_close(compute_meta_gradient(learner, meta, task), unravel(np.array(expected)), 1e-7)


@pytest.mark.parametrize(
    ("model", "options", "expected_layers"),
    [
        (models.Conv4(3, 4), {}, ["Conv_0", "Conv_1", "Conv_2", "Conv_3"]),
        (models.Conv4(3, 4), {"dense": True}, ["Conv_0", "Conv_1", "Conv_2", "Conv_3", "head"]),
        (models.Conv4(3, 4), {"adapts": "head"}, ["head"]),
        (models.MLP(3, (4,)), {}, ["Dense_0", "head"]),
    ],
)
def test_dense_kernels_are_preconditioned_on_request_or_without_convolutions(
    model, options, expected_layers
):
    learner = mc.build(model, mc.cross_entropy, mc.method("gap", **options))
    meta = jax.eval_shape(learner.objective.init, KEY, make_classification_task((16, 16, 1)))
    paths = [path[:2] for path, _ in jax.tree.leaves_with_path(meta.rule)]
    assert [(layer.key, leaf.key) for layer, leaf in paths] == [
        (layer, "kernel") for layer in expected_layers
    ]


def test_initial_scales_give_the_predictions_of_maml():
    task, model = make_classification_task(), models.MLP(3, (4,))
    predictions = []
    for name in ("gap", "maml"):
        learner = mc.build(model, mc.cross_entropy, mc.method(name, steps=1, rate=RATE))
        meta = init_perturbed_params(learner, task)
        meta = meta._replace(rule=learner.method.rule.init(meta.params, RATE))
        predictions.append(jax.jit(learner.predict)(meta, task.support, task.query.inputs))
    assert_close(*predictions, 1e-3)


def test_approximate_form_takes_the_low_rank_path(float64, monkeypatch):
    method = mc.method("gap_approximate", steps=2, rate=RATE)
    build_problem = mock.Mock(wraps=low_rank.build_low_rank_problem)
    monkeypatch.setattr(low_rank, "build_low_rank_problem", build_problem)
    task = make_classification_task((64,))
    assert_meta_gradient_matches_reference(models.MLP(3, (64,)), method, task)
    build_problem.assert_called()
