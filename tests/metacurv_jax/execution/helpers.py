"""Comparisons with the reference execution, and traced training steps."""

import jax
import jax.numpy as jnp

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    KEY,
    REFERENCE_EXECUTION,
    assert_close,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
    stack_trees,
)


def convolve(x, kernel, strides=None, padding="SAME", **options):
    """Applies XLA's channels-last convolution with 1 to 3 spatial axes."""
    image_layout = "N" + "HWD"[: x.ndim - 2] + "C"
    dimension_numbers = image_layout, image_layout[1:-1] + "IO", image_layout
    strides = strides or (1,) * (x.ndim - 2)
    return jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=dimension_numbers, **options
    )


def make_squared_gradient_norm_fn(loss_fn):
    """Returns the squared norm of the gradient of `loss_fn` in both of its arguments."""
    return lambda *args: sum(jnp.sum(grad**2) for grad in jax.grad(loss_fn, (0, 1))(*args))


def assert_accelerate_matches_to_second_order(layer_fn, x, weights, tolerance=1e-9):
    """Compares the outputs and second derivatives of `accelerate(layer_fn)` and `layer_fn`."""

    def compute_results(apply_fn):
        norm_fn = make_squared_gradient_norm_fn(lambda *args: jnp.sum(jnp.sin(apply_fn(*args))))
        gradient_fn = jax.grad(norm_fn, (0, 1))
        return jax.jit(lambda *args: (apply_fn(*args), gradient_fn(*args)))(x, weights)

    actual_outputs, actual_derivatives = compute_results(mc.accelerate(layer_fn))
    expected_outputs, expected_derivatives = compute_results(layer_fn)
    assert_close(actual_outputs, expected_outputs, tolerance)
    assert_close(actual_derivatives, expected_derivatives, tolerance)


def build_classifier(model, method, **execution_options):
    """Builds a cross-entropy learner with `Execution(**execution_options)`."""
    return mc.build(model, mc.cross_entropy, method, execution=mc.Execution(**execution_options))


def assert_meta_gradient_matches_reference(model, method, task, **execution_options):
    """Compares the meta-gradient under `execution_options` with that of `REFERENCE_EXECUTION`."""
    learner = build_classifier(model, method, **execution_options)
    reference_learner = mc.build(model, mc.cross_entropy, method, execution=REFERENCE_EXECUTION)
    meta = init_perturbed_params(reference_learner, task)
    assert_close(
        compute_meta_gradient(learner, meta, task),
        compute_meta_gradient(reference_learner, meta, task),
    )


def trace_step(learner, task, task_count):
    """Traces one outer step on `task_count` copies of `task`."""
    state = jax.eval_shape(learner.init, KEY, task)
    return jax.jit(learner.step).trace(state, stack_trees([task] * task_count), KEY)


def trace_mlp_step(method, task_count=1, **execution_options):
    """Traces one outer step of an MLP whose hidden layers are wide enough for the low-rank path."""
    learner = build_classifier(models.MLP(3, (64, 64)), method, **execution_options)
    return trace_step(learner, make_classification_task((64,), shots=4, queries=20), task_count)
