"""Initializes the models for fixed features and tables so that they equal a tuned baseline."""

import jax
import numpy as np
import scipy  # It imports `scipy.linalg`, which is slow, on first access.
from ml_collections import ConfigDict

from experiments.builders.datasets import Dataset
from experiments.builders.learners import get_head
from experiments.loops.baselines import EMPIRICAL_BAYES_RIDGE, WHITENED_CENTROID, Baselines
from experiments.loops.training import Phase
from metacurv_jax.algorithms.ridge import encode_prior
from metacurv_jax.core.ridge_regression import LinearPrior
from metacurv_jax.core.types import PyTree

# The prior of the hidden features' weights: negligible, but with a gradient, which is zero at 0.
_HIDDEN_PRIOR_STDDEV = 1e-3


def apply_baseline_start(
    config: ConfigDict, dataset: Dataset, baselines: Baselines, phase: Phase
) -> Phase:
    """Makes `projection` start at whitened centroids, and `wide_deep` at empirical-Bayes ridge.

    Args:
        config: The run's config. `model.init_from` takes precedence.
        dataset: The run's data.
        baselines: The baselines of that data.
        phase: The run's first phase.

    Returns:
        `phase` with another `init_state`, or unchanged for any other model.
    """
    is_ridge_table = dataset.input_spec.kind == "table" and get_head(config) == "ridge"
    if config.model.init_from or not dataset.splits:
        return phase
    if config.model.name == "projection" and dataset.input_spec.has_features:
        fit_params = _fit_projection
    elif config.model.name == "wide_deep" and is_ridge_table:
        fit_params = _fit_prior
    else:
        return phase

    def init_state(_: object) -> PyTree:
        meta = phase.init_state(None).meta
        params = fit_params(meta.params, baselines)
        params = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), params, meta.params)
        return phase.init_state(meta._replace(params=params))

    return phase._replace(init_state=init_state)


def _fit_projection(params: PyTree, baselines: Baselines) -> PyTree:
    whitening, logit_scale = baselines.tune(WHITENED_CENTROID)
    # A prototype head's logits are quadratic in the features' scale.
    return params | {
        "center": whitening.center,
        "projection": {"kernel": whitening.matrix},
        "log_scale": np.log(logit_scale) / 2,
    }


def _fit_prior(params: PyTree, baselines: Baselines) -> PyTree:
    """Extends the linear prior, whose rows are the inputs and the intercept, to hidden features."""
    mean, factor, noise_variance = baselines.tune(EMPIRICAL_BAYES_RIDGE).settings
    hidden_count = len(params["head"]["mean"]) - len(mean)
    factor = scipy.linalg.block_diag(factor, _HIDDEN_PRIOR_STDDEV * np.eye(hidden_count))
    rows = [*range(len(mean) - 1), *range(len(mean), len(factor)), len(mean) - 1]
    mean = np.pad(mean, ((0, hidden_count), (0, 0)))
    return params | {"head": encode_prior(LinearPrior(mean[rows], factor[rows], noise_variance))}
