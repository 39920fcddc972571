"""The structure of the programs that are lowered for GPUs and TPUs. No accelerator is needed."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from metacurv_jax.core import backends
from metacurv_jax.core.interpreter import iterate_equations
from tests.helpers import make_classification_task
from tests.metacurv_jax.execution.helpers import (
    build_classifier,
    make_squared_gradient_norm_fn,
    trace_step,
)

# Captures the kernel's axis labels, the output's axis labels, the kernel type and the output type.
CONVOLUTION_PATTERN = re.compile(
    r"stablehlo.convolution.*?\]x\[(.*?)\]->\[(.*?)\].*: \(.*, tensor<(.*?)>\) -> tensor<(.*?)>"
)


class UserNetwork(nn.Module):
    """A CNN with overlapping pooling and rematerialized, depthwise and NCHW convolutions."""

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(64, (3, 3))(x)), (3, 3), (2, 2), "SAME")
        x = nn.relu(nn.remat(nn.Conv)(64, (3, 3), feature_group_count=64)(x))
        kernel = self.param("kernel", nn.initializers.normal(), (64, 64, 3, 3))
        x = jax.lax.conv(x.transpose(0, 3, 1, 2), kernel, (1, 1), "SAME")
        return nn.Dense(5)(jnp.tanh(x).mean((2, 3)))


def trace_mc2_step(model, input_shape, steps=2, **execution_options):
    learner = build_classifier(model, mc.method("mc2", steps=steps), **execution_options)
    task = make_classification_task(input_shape, ways=5, queries=4)
    return trace_step(learner, task, task_count=2)


def lower_to_text(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def get_max_window_size(program_text):
    """Returns the maximum over all convolutions of min(window size, output positions).

    A kernel gradient has a large window but few output positions, so it does not count as large.
    """

    def count_positions(axis_labels, tensor_type):
        pairs = zip(axis_labels.split(", "), tensor_type.split("x")[:-1], strict=True)
        return math.prod(int(size) for label, size in pairs if label.isdigit())

    matches = CONVOLUTION_PATTERN.findall(program_text)
    assert len(matches) == program_text.count("stablehlo.convolution") > 0
    return max(
        min(
            count_positions(kernel_labels, kernel_type), count_positions(output_labels, output_type)
        )
        for kernel_labels, output_labels, kernel_type, output_type in matches
    )


@pytest.mark.parametrize(
    "model", [models.Conv4(5), models.ResNet12(5, multiples=(1, 2)), UserNetwork()]
)
def test_accelerator_programs_have_no_oversized_window(model):
    traced = trace_mc2_step(model, (84, 84, 3))
    for platform in ("cuda", "tpu"):
        program_text = lower_to_text(traced, platform)
        assert get_max_window_size(program_text) == 9
        assert "select_and_scatter" not in program_text


def test_native_layers_have_an_oversized_window():
    traced = trace_mc2_step(models.Conv4(5), (84, 84, 3), layers="native")
    program_text = lower_to_text(traced, "cuda")
    assert get_max_window_size(program_text) >= 42 * 42
    assert "select_and_scatter" in program_text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerate_has_no_oversized_window_at_third_order(platform):
    def compute_loss(x, kernel):
        return jnp.sin(jax.lax.conv(x, kernel, (1, 1), "SAME")).sum()

    loss_fn = mc.accelerate(compute_loss)
    for _ in range(3):
        loss_fn = make_squared_gradient_norm_fn(loss_fn)
    traced = jax.jit(loss_fn).trace(jnp.ones((4, 32, 20, 20)), jnp.ones((32, 32, 3, 3)))
    assert get_max_window_size(lower_to_text(traced, platform)) == 9


@pytest.mark.parametrize(
    ("platform", "precision", "expected"),
    [("gpu", None, "DEFAULT"), ("gpu", "highest", "HIGHEST"), ("tpu", None, "HIGHEST")],
)
def test_every_product_has_the_selected_precision(monkeypatch, platform, precision, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    traced = trace_mc2_step(models.Conv4(5), (42, 42, 3), steps=1, precision=precision)
    precisions = {
        "HIGHEST" if "HIGHEST" in line else "DEFAULT"
        for line in lower_to_text(traced, platform.replace("gpu", "cuda")).splitlines()
        if "stablehlo.dot_general" in line or "stablehlo.convolution" in line
    }
    assert precisions == {expected}


def test_only_short_inner_loops_are_unrolled():
    def list_primitives(steps):
        traced = trace_mc2_step(models.MLP(5), (4,), steps, backend="gpu")
        return [eqn.primitive.name for eqn in iterate_equations(traced.jaxpr.jaxpr)]

    assert "scan" not in list_primitives(backends.get_policy("gpu").max_unrolled_steps)
    assert list_primitives(20) == list_primitives(200)
