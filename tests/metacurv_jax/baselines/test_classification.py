"""The classifiers, against SciPy."""

import numpy as np
import pytest
import scipy

import metacurv_jax as mc
from metacurv_jax import baselines, data
from metacurv_jax.baselines.classification import fit_logistic_regression


@pytest.mark.parametrize("width", [2, 20], ids=["tall", "wide"])
def test_logistic_regression_reaches_the_optimum(width):
    features = np.random.default_rng(0).normal(size=(9, width)) / np.sqrt(width)
    labels, design = np.arange(9) % 3, np.insert(features, width, 1, axis=1)

    def compute_objective(weights):
        log_probabilities = scipy.special.log_softmax(design @ weights.reshape(-1, 3), axis=1)
        return weights @ weights / 200 - log_probabilities[np.arange(9), labels].sum()

    optimum = scipy.optimize.minimize(compute_objective, np.zeros(3 * width + 3), tol=1e-9).x
    kernel, bias = fit_logistic_regression(features.astype(np.float32), labels, 3, 100.0)
    np.testing.assert_allclose(np.vstack([kernel, bias]).ravel(), optimum, atol=0.02)


def test_whitened_centroid_matches_the_matrix_power():
    x = np.random.default_rng(0).normal(size=(40, 4)) * [5, 1, 1, 0.2] + 3
    labels = np.arange(40) % 4

    def normalize(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    unit_rows = normalize(x - x.mean(axis=0))
    scatter = sum(np.cov(unit_rows[labels == label].T) for label in range(4))
    matrix = scatter / (np.trace(scatter) / 4) + 0.01 * np.eye(4)
    whitened = normalize(unit_rows @ scipy.linalg.fractional_matrix_power(matrix, -0.5))
    centroids = normalize(whitened[:4] + whitened[4:8])
    expected = 1 - scipy.spatial.distance.cdist(whitened[8:], centroids, "sqeuclidean")
    baseline = baselines.make_whitened_centroid(data.from_arrays(x, labels), 4)
    logits = baseline.predict(baseline.candidates[-1], mc.Batch(x[:8], labels[:8]), x[8:])
    np.testing.assert_allclose(logits, expected, atol=1e-4)
