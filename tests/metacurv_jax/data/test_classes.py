"""Tests of grouping examples into classes."""

import numpy as np

from metacurv_jax import data


def test_class_order_and_fingerprint_match_the_released_version():
    # Work directories store the fingerprint. The expected values are from version 0.1.0.
    classes = data.from_arrays(np.arange(20.0)[:, None], np.arange(20) % 10)
    assert list(classes.rows) == list("8649051732")
    assert classes.compute_fingerprint() == "3042f5e36c803b65"
