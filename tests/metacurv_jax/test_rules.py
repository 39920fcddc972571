import jax
import jax.numpy as jnp
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import rules
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def test_layer_rates_share_one_rate_between_kernel_and_bias():
    grads = {"dense": {"kernel": jnp.ones(2), "bias": jnp.ones(1)}, "gain": jnp.ones(())}
    rule = rules.layer_rates()
    assert rule.init(grads, 0.5) == {"dense": 0.5, "gain": 0.5}

    transform = rule.transform({"dense": 2.0, "gain": 3.0}, 0.5)
    updates, _ = transform.update(grads, transform.init(grads))
    expected = {"dense": {"kernel": jnp.full(2, -2.0), "bias": jnp.full(1, -2.0)}, "gain": -3.0}
    assert_close(updates, expected)


def test_weight_rates_are_float32_for_bfloat16_params():
    rates = rules.weight_rates().init(jnp.ones((2, 3), jnp.bfloat16), 0.1)
    assert (rates.shape, rates.dtype) == ((2, 3), jnp.float32)


def test_per_step_reuses_last_values_for_further_steps():
    rule, theta = rules.per_step(rules.weight_rates(), 2), jnp.zeros(())
    assert rule.init(theta, 0.1).shape == (2,)
    transform = rule.transform(jnp.array([1.0, 10.0]), 0.1)
    assert_close(mc.adapt(lambda theta: theta, theta, transform, steps=4), -31.0)


def test_with_optimizer_applies_learned_rates_after_adam_normalization():
    rates = jnp.array([0.1, 0.3])
    transform = rules.with_optimizer(rules.weight_rates(), optax.adam).transform(rates, 1.0)
    grads = jnp.array([5.0, -7.0])
    updates, _ = jax.jit(transform.update)(grads, transform.init(grads))
    assert_close(updates, -rates * jnp.sign(grads), 1e-5)
