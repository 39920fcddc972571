"""A first layer's batch statistics and pooling, computed from its inputs, match XLA's."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from benchmarks import frameworks
from metacurv_jax.networks.batch_norm import scale_and_shift
from tests.helpers import (
    KEY,
    assert_close,
    make_classification_task,
    override_policy,
    sample_normal,
)
from tests.metacurv_jax.execution.helpers import assert_accelerate_matches_to_second_order, convolve


@pytest.mark.parametrize("block_bytes", [None, 2000])
@pytest.mark.parametrize("has_bias", [False, True])
def test_first_layer_is_normalized_and_pooled_from_its_inputs(float64, block_bytes, has_bias):
    def apply_layer(x, kernel):
        y = convolve(x, kernel)
        y = y + kernel[:1, :1, :1] if has_bias else y
        mean, mean_square = (values.mean((0, 1, 2), keepdims=True) for values in (y, y**2))
        gain = jax.lax.rsqrt(mean_square - mean**2) * kernel[1:2, 1:2, :1]  # Has both signs.
        return nn.max_pool(nn.relu(scale_and_shift(y, gain, -mean * gain)), (2, 2), (2, 2))

    x, kernel = 3 + sample_normal(6, 7, 6, 1), sample_normal(2, 2, 1, 8, seed=1)
    with override_policy(block_bytes=block_bytes):
        assert_accelerate_matches_to_second_order(apply_layer, x, kernel)
        program_text = jax.jit(mc.accelerate(apply_layer)).lower(x, kernel).as_text()
    has_full_activation = "6x7x6x8xf64" in program_text
    assert has_full_activation == (block_bytes is None)


@pytest.mark.parametrize("block_bytes", [None, 500])
def test_pooled_first_layer_keeps_examples_independent_and_zeros_exact(block_bytes):
    def apply_layer(x, kernel):
        return nn.max_pool(nn.relu(convolve(x, kernel)), (2, 2), (2, 2))

    x = jnp.stack([jnp.zeros((6, 6, 1)), jnp.full((6, 6, 1), jnp.nan), *sample_normal(4, 6, 6, 1)])
    kernel = sample_normal(2, 2, 1, 8, seed=1)
    with override_policy(block_bytes=block_bytes):
        y = jax.jit(mc.accelerate(apply_layer))(x, kernel)
    assert not y[0].any()
    assert jnp.isnan(y[1]).all()
    assert_close(y[2:], apply_layer(x[2:], kernel), 1e-6)


def test_sum_of_squares_is_accurate_for_inputs_with_a_large_mean():
    def compute_sum_of_squares(x, kernel):
        return jnp.sum(convolve(x, kernel, padding="VALID") ** 2, (0, 1, 2))

    x = np.float32(300 + sample_normal(4, 9, 9, 1))
    kernel = np.float32(np.arange(1, 5) * np.array([1, -1])[:, None, None, None])
    expected = np.sum(np.diff(x.astype(float), axis=1) ** 2) * np.arange(1, 5) ** 2
    assert_close(jax.jit(mc.accelerate(compute_sum_of_squares))(x, kernel), expected, 1e-5)


def test_channels_first_examples_under_vmap_take_the_same_path(float64):
    def apply_to_example(x, kernel):
        y = jax.lax.conv(x[None], kernel, (1, 1), "SAME")[0] + kernel[:, 0, :1, :1]
        mean, mean_square = (
            jax.lax.pmean(values.mean((1, 2), keepdims=True), "batch") for values in (y, y * y)
        )
        gain = jax.lax.rsqrt(mean_square - mean**2) * kernel[:, 0, 1:, 1:]
        y = nn.relu(scale_and_shift(y, gain, -mean * gain))
        return jax.vmap(lambda y: nn.max_pool(y[..., None], (2, 2), (2, 2))[..., 0])(y)

    apply_layer = jax.vmap(apply_to_example, (0, None), axis_name="batch")
    x, kernel = 3 + sample_normal(5, 1, 7, 6), sample_normal(8, 1, 2, 2, seed=1)
    with override_policy(block_bytes=2000):
        assert_accelerate_matches_to_second_order(apply_layer, x, kernel)
        program_text = jax.jit(mc.accelerate(apply_layer)).lower(x, kernel).as_text()
    assert "5x7x6x8xf64" not in program_text and "5x8x7x6xf64" not in program_text


@pytest.mark.parametrize("library", ["Linen", "NNX", "Equinox"])
def test_conv4_of_each_library_never_stores_its_first_activation(monkeypatch, library):
    monkeypatch.setattr(frameworks, "INPUT_WIDTHS", (1, *frameworks.INPUT_WIDTHS[1:]))
    method = mc.method("maml", steps=0)
    learner = mc.build(frameworks.make_models()[library], mc.cross_entropy, method)
    task = make_classification_task((32, 32, 1), ways=5, queries=1)
    meta = jax.eval_shape(learner.objective.init, KEY, task)
    with override_policy(block_bytes=2000):
        program_text = jax.jit(learner.evaluate).lower(meta, task).as_text()
    shapes = {
        tuple(map(int, each.split("x"))) for each in re.findall(r"<([\dx]+)xf32", program_text)
    }
    assert (5, 16, 16, 48) in shapes
    assert not [shape for shape in shapes if math.prod(shape) == 5 * 32 * 32 * 48]
