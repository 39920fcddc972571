import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax.core.interpreter import iterate_equations
from tests.helpers import KEY, assert_close, assert_matches_differences, sample_normal
from tests.metacurv_jax.adaptation.problems import (
    compute_nonlinear_loss,
    make_curvature_rule,
    make_meta_params,
)

pytestmark = pytest.mark.usefixtures("float64")


def compute_outer_loss(meta, steps=3, optimizer=optax.sgd, remat=False):
    rule = make_curvature_rule(meta.rule, optimizer(0.05))
    return jnp.sum(jnp.sin(mc.adapt(compute_nonlinear_loss, meta.params, rule, steps, remat=remat)))


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam, optax.adamw])
def test_outer_gradient_matches_finite_differences(optimizer):
    outer_loss = functools.partial(compute_outer_loss, optimizer=optimizer)
    meta = make_meta_params()
    assert_matches_differences(outer_loss, meta, jax.jit(jax.grad(outer_loss))(meta))


def test_inner_adam_is_differentiable_at_zero_gradient():
    def compute_adapted_norm(theta):
        return jnp.sum(mc.adapt(lambda theta: theta[0] ** 2, theta, optax.adam(0.1), steps=2) ** 2)

    theta = jnp.array([1.0, 2.0])
    assert_matches_differences(compute_adapted_norm, theta, jax.grad(compute_adapted_norm)(theta))


def test_loss_receives_step_index_and_distinct_keys():
    def compute_random_loss(theta, step, key):
        return -theta[step] * jax.random.uniform(key)

    samples = mc.adapt(compute_random_loss, jnp.zeros(3), optax.sgd(1.0), steps=3, key=KEY)
    assert len(set(samples.tolist()) - {0.0}) == 3


def test_remat_preserves_outer_gradient():
    def compute_gradient(remat):
        outer_loss = functools.partial(compute_outer_loss, steps=50, remat=remat)
        return jax.jit(jax.grad(outer_loss))(make_meta_params())

    assert_close(compute_gradient(remat=True), compute_gradient(remat=False))


def test_remat_bounds_memory():
    def get_temp_bytes(steps, remat):
        def compute_adapted_loss(theta, inputs):
            def compute_loss(theta):
                return jnp.mean(jnp.tanh(jnp.tanh(inputs @ theta) @ theta) ** 2)

            return compute_loss(mc.adapt(compute_loss, theta, optax.sgd(0.1), steps, remat=remat))

        gradient_fn = jax.jit(jax.grad(compute_adapted_loss))
        compiled = gradient_fn.lower(sample_normal(32, 32), sample_normal(64, 32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    remat_bytes = get_temp_bytes(50, remat=True)
    assert remat_bytes <= 3 * get_temp_bytes(5, remat=True)
    assert get_temp_bytes(50, remat=False) > 5 * remat_bytes


def test_equation_count_is_independent_of_step_count():
    def count_equations(steps):
        gradient_fn = jax.grad(functools.partial(compute_outer_loss, steps=steps))
        return len(list(iterate_equations(jax.make_jaxpr(gradient_fn)(make_meta_params()).jaxpr)))

    assert count_equations(500) == count_equations(5)


def test_negative_step_count_is_rejected():
    with pytest.raises(ValueError, match="must be >= 0, got -1"):
        mc.adapt(jnp.sum, jnp.ones(2), optax.sgd(0.1), steps=-1)


@pytest.mark.parametrize("first_order", [False, True])
def test_complex_parameters_take_the_steps_of_their_real_and_imaginary_parts(first_order):
    def compute_loss(z):
        return jnp.sum(jnp.abs(z * z - (1 + 2j)) ** 2)

    def compute_complex_result(parts):
        z = parts[0] + 1j * parts[1]
        return compute_loss(mc.adapt(compute_loss, z, optax.sgd(0.01), 3, first_order=first_order))

    def compute_real_result(parts):
        def compute_real_loss(parts):
            return compute_loss(parts[0] + 1j * parts[1])

        for _ in range(3):
            gradient = jax.grad(compute_real_loss)(parts)
            parts -= 0.01 * (jax.lax.stop_gradient(gradient) if first_order else gradient)
        return compute_real_loss(parts)

    actual, expected = (
        jax.jit(jax.value_and_grad(function))(sample_normal(2, 3))
        for function in (compute_complex_result, compute_real_result)
    )
    assert_close(actual, expected)
