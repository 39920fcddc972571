"""The simple alternatives to meta-learning on fixed features and tables."""

from metacurv_jax.baselines.base import Baseline
from metacurv_jax.baselines.classification import (
    make_logistic_regression,
    make_nearest_centroid,
    make_whitened_centroid,
)
from metacurv_jax.baselines.regression import (
    make_empirical_bayes_ridge,
    make_per_task_ridge,
    make_pooled_ridge,
)

__all__ = [
    "Baseline",
    "make_empirical_bayes_ridge",
    "make_logistic_regression",
    "make_nearest_centroid",
    "make_per_task_ridge",
    "make_pooled_ridge",
    "make_whitened_centroid",
]
