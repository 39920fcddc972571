"""The linear baselines, on tasks from a known prior."""

import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import baselines, data

MEAN, STDDEVS, NOISE_STDDEV = np.array([1.0, -2.0, 0.5]), np.array([0.5, 0.1, 1.0]), 0.3


@pytest.fixture(scope="module")
def tasks():
    rng = np.random.default_rng(0)
    weights, x = rng.normal(MEAN, STDDEVS, (1500, 1, 3)), rng.normal(size=(1500, 8, 2))
    y = (x * weights[..., :2]).sum(-1) + weights[..., 2] + rng.normal(0, NOISE_STDDEV, (1500, 8))
    return data.from_arrays(np.dstack([x, y]).reshape(-1, 3), np.arange(12_000) // 8)


def test_empirical_bayes_recovers_the_prior(tasks):
    mean, factor, noise_variance = baselines.make_empirical_bayes_ridge(tasks).candidates[-1]
    np.testing.assert_allclose(mean[:, 0], MEAN, atol=0.06)
    np.testing.assert_allclose(np.linalg.norm(factor, axis=1), STDDEVS, rtol=0.1)
    np.testing.assert_allclose(noise_variance, NOISE_STDDEV**2, rtol=0.05)


def test_pooled_ridge_has_shared_slopes_and_the_intercept_of_the_task(tasks):
    baseline = baselines.make_pooled_ridge(tasks)
    x = np.eye(3, 2, dtype=np.float32)
    support = mc.Batch(x[2:], np.float32([[7]]))
    predictions = baseline.predict(baseline.candidates[4], support, x)
    np.testing.assert_allclose(predictions[:, 0], [8, 5, 7], atol=0.06)


def test_per_task_ridge_with_a_small_penalty_is_least_squares(tasks):
    rows = tasks.examples[:8]
    baseline, design = baselines.make_per_task_ridge(tasks), np.insert(rows[:, :2], 2, 1, axis=1)
    support = mc.Batch(rows[:, :2], rows[:, 2:])
    predictions = baseline.predict(baseline.candidates[0], support, support.inputs)
    expected = design @ np.linalg.lstsq(design, support.targets)[0]
    np.testing.assert_allclose(predictions, expected, atol=0.01)
