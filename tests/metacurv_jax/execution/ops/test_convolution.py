"""The convolution primitive matches XLA's convolution in every layout and transformation."""

import functools

import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax.core import backends
from metacurv_jax.execution.ops import convolution_forms
from tests.helpers import assert_close, sample_normal
from tests.metacurv_jax.execution.helpers import assert_accelerate_matches_to_second_order, convolve


@pytest.mark.parametrize(
    ("layout", "x_shape", "kernel_shape", "group_options"),
    [
        (("NCHW", "OIHW", "NCHW"), (2, 4, 5, 6), (6, 2, 3, 2), {"feature_group_count": 2}),
        (("HCNW", "WOIH", "CWHN"), (5, 3, 4, 6), (2, 4, 3, 3), {"batch_group_count": 2}),
    ],
)
def test_grouped_convolution_matches_xla_in_other_layouts(
    float64, layout, x_shape, kernel_shape, group_options
):
    def apply_layer(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, (2, 1), "SAME", dimension_numbers=layout, **group_options
        )

    x, kernel = sample_normal(*x_shape), sample_normal(*kernel_shape, seed=1)
    assert_accelerate_matches_to_second_order(apply_layer, x, kernel)


def test_convolution_inside_cond_is_rewritten(float64):
    def apply_layer(x, kernel):
        return jax.lax.cond(x.sum() > 0, convolve, lambda *args: -convolve(*args), x, kernel)

    x, kernel = sample_normal(2, 5, 6, 3), sample_normal(3, 3, 3, 2, seed=1)
    assert_accelerate_matches_to_second_order(apply_layer, x, kernel)
    assert "conv_general_dilated" not in str(jax.make_jaxpr(mc.accelerate(apply_layer))(x, kernel))


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_gradient_under_vmap_matches_xla(float64, monkeypatch, in_axes, backend):
    # These thresholds select the per-task and the blocked implementations for small arrays.
    monkeypatch.setattr(convolution_forms, "_MIN_CUDNN_CHANNELS", 1)
    monkeypatch.setattr(convolution_forms, "_MIN_CUDNN_PATCH_BYTES", 1)
    monkeypatch.setattr(convolution_forms, "_PATCH_BLOCK_BYTES", 4000)
    monkeypatch.setattr(convolution_forms, "_MAX_UNBLOCKED_PATCH_BYTES", 4000)
    stacked_operands = sample_normal(2, 4, 5, 6, 3), sample_normal(2, 3, 3, 3, 2, seed=1)
    operands = [x if axis == 0 else x[0] for x, axis in zip(stacked_operands, in_axes, strict=True)]

    def compute_gradient(layer_fn):
        mapped_fn = jax.vmap(layer_fn, in_axes)
        return jax.jit(jax.grad(lambda *args: jnp.sin(mapped_fn(*args)).sum(), (0, 1)))(*operands)

    apply_layer = functools.partial(convolve, strides=(2, 2))
    with backends.select_backend(backend):
        assert_close(compute_gradient(mc.accelerate(apply_layer)), compute_gradient(apply_layer))
