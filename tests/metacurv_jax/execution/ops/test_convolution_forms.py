"""Each implementation of the convolution primitive matches XLA's convolution to second order."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from metacurv_jax.core import backends
from metacurv_jax.execution.ops import convolution_forms, patches, winograd
from tests.helpers import override_policy, sample_normal
from tests.metacurv_jax.execution.helpers import assert_accelerate_matches_to_second_order, convolve

AXIS_GEOMETRIES = st.tuples(
    st.integers(5, 7),  # Input size.
    st.integers(1, 3),  # Window size.
    st.integers(1, 2),  # Stride.
    st.tuples(st.integers(1, 3), st.integers(-1, 2)),  # Low and high padding.
    st.integers(1, 2),  # Input dilation.
    st.integers(1, 2),  # Window dilation.
)


# "by_size" only dispatches to "patches" or "per_task".
@pytest.mark.parametrize("form_name", sorted(set(convolution_forms.FORMS) - {"by_size"}))
@settings(max_examples=6)
@given(st.lists(AXIS_GEOMETRIES, min_size=1, max_size=2), st.integers(1, 2))
def test_random_geometry_matches_xla(float64, form_name, axis_geometries, group_count):
    input_shape, window_shape, strides, padding, input_dilation, window_dilation = zip(
        *axis_geometries, strict=True
    )
    apply_layer = functools.partial(
        convolve,
        strides=strides,
        padding=padding,
        lhs_dilation=input_dilation,
        rhs_dilation=window_dilation,
        feature_group_count=group_count,
    )
    x = sample_normal(2, *input_shape, 2 * group_count)
    kernel = sample_normal(*window_shape, 2, 4, seed=1)
    # The relative error is undefined if every window reads only the zeros of padding and dilation.
    assume(np.any(apply_layer(x, kernel)))
    with override_policy(convolution_form=form_name):
        assert_accelerate_matches_to_second_order(apply_layer, x, kernel)


def test_gathered_patches_match_xla(float64):
    channel_count = patches._MIN_GATHER_CHANNELS
    x, kernel = sample_normal(2, 5, 6, channel_count), sample_normal(3, 2, channel_count, 3) / 9
    apply_layer = functools.partial(convolve, strides=(2, 1))
    assert_accelerate_matches_to_second_order(apply_layer, x, kernel)


@pytest.mark.parametrize(("out_channels", "backend"), [(4, "cpu"), (30, "cpu"), (4, "gpu")])
def test_kernel_gradient_summed_in_blocks_matches_xla(float64, monkeypatch, out_channels, backend):
    monkeypatch.setattr(convolution_forms, "_GPU_BLOCK_ROWS", 256)
    x, kernel = sample_normal(5, 12, 20, 3), sample_normal(3, 3, 3, out_channels) / 5
    assert x[..., 0].size > 2 * convolution_forms._CPU_BLOCK_ROWS
    with backends.select_backend(backend):
        assert_accelerate_matches_to_second_order(convolve, x, kernel)


@pytest.mark.parametrize(("enable_x64", "tolerance"), [(True, 1e-9), (False, 1e-5)])
def test_winograd_convolution_matches_xla(monkeypatch, enable_x64, tolerance):
    correlate_spy = mock.Mock(wraps=winograd.correlate_tiles)
    monkeypatch.setattr(winograd, "correlate_tiles", correlate_spy)
    monkeypatch.setattr(convolution_forms, "_WINOGRAD_BLOCK_POSITIONS", 600)
    with jax.enable_x64(enable_x64):
        x, kernel = sample_normal(4, 15, 18, 32), sample_normal(3, 3, 32, 33) / 30
        assert_accelerate_matches_to_second_order(convolve, x, kernel, tolerance)
    correlate_spy.assert_called()
