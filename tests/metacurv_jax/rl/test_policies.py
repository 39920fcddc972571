"""The action distributions, against SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from metacurv_jax import rl
from metacurv_jax.rl import policies
from tests.helpers import KEY, assert_close, sample_normal

pytestmark = pytest.mark.usefixtures("float64")


def test_gaussian_density_and_kl_divergence_match_scipy():
    p, q = (
        rl.Gaussian(sample_normal(1, 2, seed=seed), sample_normal(1, 2, seed=seed + 1) / 3)
        for seed in (0, 2)
    )
    actions = policies.compute_actions(p, policies.sample_noise(KEY, p, (40_000, 1))[:, 0])
    log_p, log_q = (stats.norm(x.mean, np.exp(x.log_std)).logpdf(actions).sum(1) for x in (p, q))
    assert_close(policies.compute_log_probability(p, actions), log_p)
    assert policies.compute_kl_divergence(p, q) == pytest.approx((log_p - log_q).mean(), 0.02)


def test_discrete_action_frequencies_match_probabilities():
    logits = jnp.asarray(np.log([[0.1, 0.3, 0.6]]))
    actions = policies.compute_actions(logits, policies.sample_noise(KEY, logits, (5000,)))
    assert stats.chisquare(np.bincount(actions), [500, 1500, 3000]).pvalue > 0.01
