"""`Execution` validates its options, and they do not change the meta-gradient beyond rounding."""

import jax
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import (
    REFERENCE_EXECUTION,
    assert_close,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
)


@pytest.mark.parametrize(
    ("model", "input_shape", "normalization"),
    [
        (models.Conv4(3, width=4), (19, 16, 3), "support"),
        (models.Conv4(3, width=8, pooled=False, dropout=0.2), (9, 9, 1), "transductive"),
        (models.Conv4(3, width=18), (16, 16, 1), "transductive"),  # Wide enough for `first_layer`.
    ],
)
def test_conv4_meta_gradient_matches_reference(float64, model, input_shape, normalization):
    tasks = [make_classification_task(input_shape, seed=seed) for seed in range(3)]
    method = mc.method("mc2", rate=0.05)
    reference_learner, *learners = (
        mc.build(model, mc.cross_entropy, method, normalization=normalization, execution=execution)
        for execution in (REFERENCE_EXECUTION, mc.Execution(chunk=2), mc.Execution(backend="gpu"))
    )
    meta = init_perturbed_params(reference_learner, tasks[0])
    # A negative scale turns the maximum of a pooling window into its minimum.
    meta.params["BatchNorm_0"]["scale"] *= np.array([1, -1] * (model.width // 2))
    expected = compute_meta_gradient(reference_learner, meta, *tasks)
    for learner in learners:
        assert_close(compute_meta_gradient(learner, meta, *tasks), expected)


def test_bfloat16_meta_gradient_is_float32_and_close_to_full_precision():
    task = make_classification_task((8, 8, 1))
    model = models.Conv4(3, width=8, pooled=False, norm="none")
    bfloat16_learner, float32_learner = (
        mc.build(model, mc.cross_entropy, execution=mc.Execution(dtype=dtype))
        for dtype in ("bfloat16", None)
    )
    meta = init_perturbed_params(float32_learner, task)
    actual = compute_meta_gradient(bfloat16_learner, meta, task)
    expected = compute_meta_gradient(float32_learner, meta, task)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}
    assert_close(actual, expected, 0.05)
    assert not np.array_equal(actual.params["head"]["kernel"], expected.params["head"]["kernel"])


@pytest.mark.parametrize("option_name", ["layers", "precision", "backend"])
def test_unknown_option_value_raises(option_name):
    with pytest.raises(ValueError, match=f"Unknown {option_name} 'fast'"):
        mc.Execution(**{option_name: "fast"})


def test_chunk_below_one_raises():
    with pytest.raises(ValueError, match=r"chunk of 0 tasks.*Set chunk to an integer >= 1"):
        mc.Execution(chunk=0)
