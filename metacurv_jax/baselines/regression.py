"""Linear regression of a table's tasks. The baselines differ only in their `LinearPrior`."""

import jax
import numpy as np

from metacurv_jax.baselines.base import Baseline
from metacurv_jax.core.padding import get_mask
from metacurv_jax.core.ridge_regression import LinearPrior, apply_linear, fit_ridge
from metacurv_jax.core.types import AnyBatch
from metacurv_jax.data import Classes

_PENALTIES = tuple(np.logspace(-3, 3, 13))
_FREE_INTERCEPT_STDDEV = 30.0
_EM_CHECKPOINTS = (1, 3, 10, 30, 100)
# One iteration inverts a matrix for each task, so a wide table uses a sample of its tasks.
_MAX_EM_OPERATIONS = 2e7
_MIN_EM_TASKS, _MAX_EM_TASKS = 32, 2000
_MIN_VARIANCE = 1e-6


def make_per_task_ridge(training_tasks: Classes) -> Baseline:
    """Creates ridge regression on the support rows alone, with an almost free intercept.

    Args:
        training_tasks: Standardized rows whose last column is the target. Only their width is used.

    Returns:
        A baseline with a `LinearPrior` for each penalty.
    """
    size = training_tasks.examples.shape[1]

    def make_factor(penalty: float) -> np.ndarray:
        return np.diag([*[penalty**-0.5] * (size - 1), _FREE_INTERCEPT_STDDEV])

    return Baseline(_predict, [_make_prior(np.zeros(size), make_factor(p), 1) for p in _PENALTIES])


def make_pooled_ridge(training_tasks: Classes) -> Baseline:
    """Creates one ridge regression of all training rows, with an intercept for each task.

    Args:
        training_tasks: Standardized rows whose last column is the target.

    Returns:
        A baseline with a `LinearPrior` for each penalty of the slopes and of the intercept.
    """
    unit_vector = np.eye(training_tasks.examples.shape[1])[:, -1:]
    weights = _fit_pooled(training_tasks, _PENALTIES[::4])
    stddevs = (0.0, 0.3, 1.0, 3.0, _FREE_INTERCEPT_STDDEV)
    return Baseline(
        _predict, [_make_prior(w, unit_vector * s, 1) for w in weights for s in stddevs]
    )


def make_empirical_bayes_ridge(training_tasks: Classes) -> Baseline:
    """Creates ridge regression toward the prior that maximizes the training tasks' likelihood.

    Args:
        training_tasks: Standardized rows whose last column is the target.

    Returns:
        A baseline with a `LinearPrior` for a full and a diagonal covariance, after each of several
        numbers of iterations of expectation maximization.
    """
    size = training_tasks.examples.shape[1]
    task_count = int(np.clip(_MAX_EM_OPERATIONS / size**3, _MIN_EM_TASKS, _MAX_EM_TASKS))
    task_rows = list(training_tasks.rows.values())[:task_count]
    # Each task's products of the columns [x, 1, y] are sufficient statistics.
    columns = (np.insert(training_tasks.examples[rows], -1, 1, axis=1) for rows in task_rows)
    moments = np.array([x.T.astype(float) @ x for x in columns])
    (pooled_weights,) = _fit_pooled(training_tasks, (1.0,))
    priors = []
    for pattern in (np.eye(size), np.ones((size, size))):
        mean, covariance, noise_variance = pooled_weights, np.eye(size) / size, 0.5
        for iteration in range(1, _EM_CHECKPOINTS[-1] + 1):
            mean, covariance, noise_variance = _take_em_step(
                moments, mean, covariance, noise_variance
            )
            covariance = covariance * pattern + _MIN_VARIANCE * np.eye(size)
            if iteration in _EM_CHECKPOINTS:
                priors.append(_make_prior(mean, np.linalg.cholesky(covariance), noise_variance))
    return Baseline(_predict, priors)


def _take_em_step(
    moments: np.ndarray, mean: np.ndarray, covariance: np.ndarray, noise_variance: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Updates the prior from the posterior of each task's weights."""
    grams, projections = moments[:, :-1, :-1], moments[:, :-1, -1]
    precision = np.linalg.inv(covariance)
    covariances = np.linalg.inv(precision + grams / noise_variance)
    means = np.einsum("tij,tj->ti", covariances, precision @ mean + projections / noise_variance)
    deviations = means - means.mean(axis=0)
    coefficients = np.insert(means, len(mean), -1, axis=1)  # Of the residual, [x, 1]·w − y.
    squared_error = np.einsum("ti,tij,tj->", coefficients, moments, coefficients)
    expected_squared_error = squared_error + np.sum(grams * covariances)
    return (
        means.mean(axis=0),
        covariances.mean(axis=0) + deviations.T @ deviations / len(means),
        max(expected_squared_error / grams[:, -1, -1].sum(), _MIN_VARIANCE),
    )


def _fit_pooled(tasks: Classes, penalties: tuple[float, ...]) -> list[np.ndarray]:
    """Returns shared weights for each penalty, with the slopes fitted within the tasks."""
    task_rows = [np.asarray(tasks.examples[rows], float) for rows in tasks.rows.values()]
    task_means = np.array([rows.mean(axis=0) for rows in task_rows])
    deviations = np.concatenate([rows - rows.mean(axis=0) for rows in task_rows])
    center = task_means.mean(axis=0)
    # All task means together count as one row, so a feature that is constant in a task has a slope.
    deviations = np.concatenate([deviations, (task_means - center) / np.sqrt(len(task_means))])
    moments = deviations.T @ deviations

    def solve(penalty: float) -> np.ndarray:
        gram = moments[:-1, :-1] + penalty * np.eye(len(moments) - 1)
        slopes = np.linalg.solve(gram, moments[:-1, -1])
        return np.append(slopes, center[-1] - center[:-1] @ slopes)

    return list(map(solve, penalties))


def _make_prior(mean: np.ndarray, factor: np.ndarray, noise_variance: float) -> LinearPrior:
    prior = LinearPrior(mean[:, None], factor, noise_variance)
    return jax.tree.map(np.float32, prior)


def _predict(prior: LinearPrior, support: AnyBatch, query_inputs: jax.Array) -> jax.Array:
    fit = fit_ridge(prior, support.inputs, support.targets, get_mask(support))
    return apply_linear(fit.weights, query_inputs)
