"""Max pooling by selection matches XLA's to second order."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax.networks.batch_norm import scale_and_shift
from tests.helpers import sample_normal
from tests.metacurv_jax.execution.activations import (
    FALSE_RELUS,
    clip_below,
    make_custom_relu,
    mask_tangent,
)
from tests.metacurv_jax.execution.helpers import assert_accelerate_matches_to_second_order


@pytest.mark.parametrize(
    ("window_shape", "strides"),
    [((2, 2), (2, 2)), ((3, 1), (3, 1)), ((3, 3), (2, 2)), ((2, 2), (3, 1))],
)
def test_pooling_with_ties_matches_xla(float64, window_shape, strides):
    assert_accelerate_matches_to_second_order(
        lambda x, scale: nn.max_pool(x * scale, window_shape, strides),
        sample_normal(2, 7, 6, 3).round(),
        jnp.array(1.5),
    )


def test_pooling_with_padding_matches_xla(float64):
    # The input has no ties: with padding, XLA's forward and reverse modes break them differently.
    assert_accelerate_matches_to_second_order(
        lambda x, scale: nn.max_pool(x * scale, (3, 3), (2, 2), "SAME"),
        sample_normal(2, 7, 6, 3) - 2,
        jnp.array(1.5),
    )


def pool_images(x):
    return nn.max_pool(x, (2, 2), (2, 2))


@pytest.mark.parametrize("name", FALSE_RELUS)
def test_function_that_resembles_relu_keeps_its_value_and_derivatives(float64, name):
    # Rounding creates exact zeros, at which the functions' derivatives differ.
    assert_accelerate_matches_to_second_order(
        lambda x, scale: pool_images(FALSE_RELUS[name](x * scale)),
        sample_normal(2, 4, 4, 3).round() - 1,
        jnp.array(1.5),
    )


def apply_per_example(x, gain):
    """Normalizes and pools channels-first examples under `vmap`, as Equinox does."""

    def apply_to_example(x):
        x = nn.relu(scale_and_shift(x, gain.reshape(-1, 1, 1), gain.reshape(-1, 1, 1) / 4))
        return jax.vmap(lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *WINDOW))(x)

    return jax.vmap(apply_to_example)(x.transpose(0, 3, 1, 2))


WINDOW = (2, 2), (2, 2), "VALID"
USER_RELU = make_custom_relu(clip_below, mask_tangent)
HOISTED_LAYERS = {
    "jitted": lambda x, gain: pool_images(nn.relu(scale_and_shift(x, gain, gain / 4))),
    "centered": lambda x, gain: pool_images(jax.jit(lambda y: nn.relu(y))((x - 1) * gain + 0.5)),
    "relu_first": lambda x, gain: pool_images(1 + -2 * USER_RELU(x) / gain),
    "per_example": apply_per_example,
}


@pytest.mark.parametrize("name", HOISTED_LAYERS)
def test_relu_and_affine_maps_run_after_the_pooling(float64, name):
    x, gain = sample_normal(2, 6, 6, 3).round(), jnp.array([[[[1.5, -0.5, 2.0]]]])
    assert_accelerate_matches_to_second_order(HOISTED_LAYERS[name], x, gain)
    program_text = jax.jit(mc.accelerate(HOISTED_LAYERS[name])).lower(x, gain).as_text()
    (relu_line,) = (line for line in program_text.splitlines() if "stablehlo.maximum" in line)
    assert "3x3" in relu_line and "6x6" not in relu_line


def test_gain_that_varies_within_a_window_runs_before_the_pooling(float64):
    assert_accelerate_matches_to_second_order(
        lambda x, gain: pool_images(scale_and_shift(x, gain, gain)),
        sample_normal(2, 4, 4, 3),
        sample_normal(1, 4, 1, 3, seed=1),
    )
