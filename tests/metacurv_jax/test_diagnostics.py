import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import diagnostics
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def test_trajectory_diagnostics_match_closed_form_for_quadratic_loss():
    hessian, theta = np.diag([1.0, 4.0]), np.array([1.0, 1.0])

    def quadratic_loss(theta):
        return theta @ hessian @ theta / 2

    step_matrix = np.eye(2) - 0.1 * hessian
    expected = np.array([np.linalg.matrix_power(step_matrix, step) @ theta for step in range(4)])
    directions = np.diff(expected, axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    total_direction = (expected[-1] - theta) / np.linalg.norm(expected[-1] - theta)

    iterates = diagnostics.trajectory(quadratic_loss, theta, optax.sgd(0.1), 3)
    assert_close(iterates, expected)
    assert_close(diagnostics.step_cosines(iterates), directions @ total_direction)
    norms = diagnostics.hessian_norms(jax.grad(quadratic_loss), iterates)
    assert_close(norms, np.linalg.norm(directions @ hessian, axis=1))


def test_factor_diagnostics_match_closed_form():
    factor = jnp.array([[0.0, 3.0], [1.0, 0.0]])
    curvature = {"w": mc.Factors("io", {"i": factor}), "b": jnp.array([-2.0, 4.0])}
    expected_spectra = {"w/i": np.array([3, 1]), "b": np.array([4, 2])}
    assert_close(diagnostics.factor_spectra(curvature), expected_spectra)
    assert_close(diagnostics.factor_distances(curvature), {"w/i": 6**0.5, "b": 3})


def test_stacked_layers_have_separate_factor_diagnostics():
    factors = {"i": np.array([np.eye(2), 3 * np.eye(2)]), "o": np.array([[1.0, 1.0], [1.0, 3.0]])}
    distances = diagnostics.factor_distances({"w": mc.Factors("lio", factors)})
    assert_close(distances, {"w/0/i": 0, "w/1/i": 2, "w/0/o": 0, "w/1/o": 2**0.5})
