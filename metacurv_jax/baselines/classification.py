"""Nearest centroids and logistic regression on fixed features."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.baselines.base import Baseline
from metacurv_jax.core.array_utils import compute_class_means, normalize_rows
from metacurv_jax.core.types import AnyBatch, PyTree
from metacurv_jax.data import Classes

_WHITENING_SHRINKAGES = (1e3, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_INVERSE_REGULARIZATIONS = (0.1, 1.0, 10.0, 100.0, 1000.0)
_MAX_FITTED_EXAMPLES = 50_000
_MAX_ITERATIONS = 2000
_GRADIENT_TOLERANCE = 1e-4


class Preprocessing(NamedTuple):
    """The scaling of features.

    Attributes:
        center: The vector to subtract, of shape (features,).
        divisor: The number that scales all centered vectors, or 0 to scale each to length 1.
    """

    center: jax.Array | np.ndarray
    divisor: float

    def apply(self, features: jax.Array) -> jax.Array:
        """Returns `features`, of shape (examples, ...), as centered and scaled rows."""
        centered = features.reshape(len(features), -1) - self.center[None]
        is_shared = self.divisor > 0
        scaled = centered / jnp.where(is_shared, self.divisor, 1)
        return jnp.where(is_shared, scaled, normalize_rows(centered))


class Whitening(NamedTuple):
    """A linear map of features that have been centered and scaled to length 1.

    Attributes:
        center: The vector to subtract, of shape (features,).
        matrix: The map, of shape (features, features).
    """

    center: np.ndarray
    matrix: np.ndarray

    def apply(self, features: jax.Array) -> jax.Array:
        """Returns `features`, of shape (examples, ...), as whitened rows of length 1."""
        return normalize_rows(Preprocessing(self.center, 0.0).apply(features) @ self.matrix)


def make_nearest_centroid(training_classes: Classes, ways: int) -> Baseline:
    """Creates the classifier whose logits are the negated squared distances to the class means.

    Args:
        training_classes: The features that determine the center and the scale.
        ways: The number of classes in a task.

    Returns:
        A baseline whose settings are a `Preprocessing`, with or without scaling to length 1.
    """
    predict = functools.partial(_predict_centroids, ways=ways)
    return Baseline(predict, _list_preprocessings(training_classes))


def make_whitened_centroid(training_classes: Classes, ways: int) -> Baseline:
    """Creates the nearest-centroid classifier after the map (S/s + λI)^−½.

    S is the within-class covariance of the normalized features, and s is its mean eigenvalue. The
    mapped features and their centroids are scaled to length 1, so it compares them by cosine.

    Args:
        training_classes: The features that determine the center and S.
        ways: The number of classes in a task.

    Returns:
        A baseline whose settings are a `Whitening` for each λ.
    """
    class_features = _get_class_features(training_classes)
    center = np.concatenate(class_features).mean(axis=0)

    def compute_deviations(features: np.ndarray) -> np.ndarray:
        normalized = normalize_rows(features - center)
        return normalized - normalized.mean(axis=0)

    deviations = np.concatenate(list(map(compute_deviations, class_features)))
    eigenvalues, eigenvectors = np.linalg.eigh((deviations.T @ deviations).astype(float))
    eigenvalues = eigenvalues.clip(0) / (eigenvalues.mean() or 1)

    def make_whitening(shrinkage: float) -> Whitening:
        # Later normalization cancels the factor, which keeps the matrix near the identity's size.
        gains = np.sqrt((1 + shrinkage) / (eigenvalues + shrinkage))
        return Whitening(center, ((eigenvectors * gains) @ eigenvectors.T).astype(np.float32))

    predict = functools.partial(_predict_centroids, ways=ways, use_cosine=True)
    return Baseline(predict, list(map(make_whitening, _WHITENING_SHRINKAGES)))


def make_logistic_regression(training_classes: Classes, ways: int) -> Baseline:
    """Creates multinomial logistic regression on the support set.

    Args:
        training_classes: The features that determine the center and the scale.
        ways: The number of classes in a task.

    Returns:
        A baseline whose settings are a `Preprocessing` and the C of `fit_logistic_regression`.
    """

    def predict(
        settings: tuple[Preprocessing, float], support: AnyBatch, x: jax.Array
    ) -> jax.Array:
        preprocessing, inverse_regularization = settings
        features = preprocessing.apply(support.inputs)
        kernel, bias = fit_logistic_regression(
            features, support.targets, ways, inverse_regularization
        )
        return preprocessing.apply(x) @ kernel + bias[None]

    preprocessings = _list_preprocessings(training_classes)
    return Baseline(predict, [(p, c) for p in preprocessings for c in _INVERSE_REGULARIZATIONS])


def fit_logistic_regression(
    features: jax.Array, labels: jax.Array, ways: int, inverse_regularization: float
) -> tuple[jax.Array, jax.Array]:
    """Minimizes the summed cross-entropy plus (‖kernel‖² + ‖bias‖²) / 2C, by Nesterov's method.

    Args:
        features: The inputs, of shape (examples, features), with lengths of about 1.
        labels: Integer labels in [0, ways), of shape (examples,).
        ways: The number of classes.
        inverse_regularization: C.

    Returns:
        The kernel, of shape (features, ways), and the bias, of shape (ways,).
    """
    design = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
    # The solution is designᵀ·coefficients, so few examples need only their small Gram matrix.
    gram = design @ design.T if len(design) <= design.shape[1] else None
    one_hot_labels = jax.nn.one_hot(labels, ways, dtype=design.dtype)
    convexity = 1 / inverse_regularization
    # The Frobenius norm bounds the largest eigenvalue, and softmax's curvature is at most 1/2.
    smoothness = jnp.linalg.norm(design.T @ design if gram is None else gram) / 2 + convexity
    ratio = jnp.sqrt(convexity / smoothness)

    def take_step(carry: PyTree) -> PyTree:
        iteration, _, previous, lookahead = carry
        logits = design @ (design.T @ lookahead) if gram is None else gram @ lookahead
        gradient = jax.nn.softmax(logits) - one_hot_labels + convexity * lookahead
        current = lookahead - gradient / smoothness
        lookahead = current + (1 - ratio) / (1 + ratio) * (current - previous)
        return iteration + 1, jnp.abs(gradient).max(), current, lookahead

    zeros = jnp.zeros_like(one_hot_labels)
    _, _, coefficients, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < _MAX_ITERATIONS) & (carry[1] > _GRADIENT_TOLERANCE),
        take_step,
        (jnp.int32(0), jnp.ones((), design.dtype), zeros, zeros),
    )
    weights = design.T @ coefficients
    return weights[:-1], weights[-1]


def _predict_centroids(
    transform: Preprocessing | Whitening,
    support: AnyBatch,
    query_inputs: jax.Array,
    *,
    ways: int,
    use_cosine: bool = False,
) -> jax.Array:
    centroids = compute_class_means(transform.apply(support.inputs), support.targets, ways)
    centroids = normalize_rows(centroids) if use_cosine else centroids
    return 2 * transform.apply(query_inputs) @ centroids.T - jnp.sum(centroids**2, axis=1)[None]


def _list_preprocessings(classes: Classes) -> list[Preprocessing]:
    features = np.concatenate(_get_class_features(classes))
    center, rms_length = features.mean(axis=0), float(np.sqrt(features.var(axis=0).sum()))
    return [Preprocessing(center, 0.0), Preprocessing(center, rms_length)]


def _get_class_features(classes: Classes) -> list[np.ndarray]:
    """Returns each class's examples as rows. A large dataset gives an equal sample of each."""
    max_count = max(2, _MAX_FITTED_EXAMPLES // len(classes.rows))
    samples = (np.asarray(classes.examples[rows[:max_count]]) for rows in classes.rows.values())
    return [examples.reshape(len(examples), -1) for examples in samples]
