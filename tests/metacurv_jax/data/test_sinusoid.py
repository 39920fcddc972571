"""Tests of the sinusoid task distribution."""

import jax
import numpy as np
from scipy import stats

from metacurv_jax import data
from tests.helpers import KEY


def test_amplitude_phase_and_inputs_are_uniform_in_the_published_ranges():
    x, y = jax.device_get(jax.vmap(data.Sinusoids(5, 3))(jax.random.split(KEY, 600)).support)
    # A·sin(x − φ) = A·cos(φ)·sin(x) − A·sin(φ)·cos(x), so least squares recovers A and φ.
    design_matrices = np.concatenate([np.sin(x), np.cos(x)], -1)
    sine_weights, cosine_weights = (np.linalg.pinv(design_matrices) @ y)[..., 0].T
    amplitudes = np.hypot(sine_weights, cosine_weights)
    phases = np.arctan2(-cosine_weights, sine_weights)
    for samples, low, high in ((amplitudes, 0.1, 5), (phases, 0, np.pi), (x.ravel(), -5, 5)):
        assert stats.kstest(samples, "uniform", (low, high - low)).pvalue > 0.01
