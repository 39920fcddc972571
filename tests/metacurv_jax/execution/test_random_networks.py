"""Every fast path gives plain JAX's loss and meta-gradient on seeded random networks.

Set METACURV_TEST_SEEDS to a range such as `100:200` to test other networks.
"""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax.execution.low_rank import inner_problem
from metacurv_jax.execution.ops import convolution_forms, winograd
from tests.helpers import (
    KEY,
    assert_close,
    make_classification_task,
    override_policy,
    perturb_leaves,
    stack_trees,
)
from tests.metacurv_jax.execution.random_networks import WAYS, RandomNetwork

RATE, TASK_COUNT = 0.05, 3
EXECUTIONS = {
    "cpu": mc.Execution(backend="cpu", low_rank=False, chunk=TASK_COUNT),
    "gpu_in_chunks": mc.Execution(backend="gpu", low_rank=False, chunk=2),
    "cpu_low_rank": mc.Execution(backend="cpu", chunk=TASK_COUNT),
    "tpu": mc.Execution(backend="tpu", low_rank=False, chunk=TASK_COUNT),
    "gpu_low_rank": mc.Execution(backend="gpu", chunk=TASK_COUNT),
    "cpu_in_chunks_with_remat": mc.Execution(backend="cpu", low_rank=False, chunk=1, remat=True),
}


def list_cases():
    """Pairs each seed with one path. A case compiles for several seconds, so CI has few."""
    start, stop = map(int, os.environ.get("METACURV_TEST_SEEDS", "0:6").split(":"))
    return [
        pytest.param(
            seed, list(EXECUTIONS)[seed % len(EXECUTIONS)], marks=[pytest.mark.slow] * (seed >= 3)
        )
        for seed in range(start, stop)
    ]


@pytest.fixture
def no_size_thresholds(monkeypatch):
    """Makes small networks take the paths that only pay off for large ones."""
    monkeypatch.setattr(inner_problem, "_MAX_SIZE_RATIO", math.inf)
    monkeypatch.setattr(convolution_forms, "_MAX_UNBLOCKED_PATCH_BYTES", 0)
    monkeypatch.setattr(convolution_forms, "_PATCH_BLOCK_BYTES", 1)
    monkeypatch.setattr(convolution_forms, "_MIN_CUDNN_PATCH_BYTES", 0)
    monkeypatch.setattr(
        convolution_forms,
        "_should_use_winograd",
        lambda geometry, *_: winograd.supports_geometry(geometry),
    )
    with override_policy(block_bytes=1):
        yield


def compute_plain_outer_loss(network, steps, meta, task):
    """Computes MC2's query loss with no interpreter and no library loop."""

    def compute_loss(params, batch):
        log_probabilities = jax.nn.log_softmax(network.apply(params, batch.inputs))
        return -jnp.take_along_axis(log_probabilities, batch.targets[:, None], 1).mean()

    params = meta.params
    for _ in range(steps):
        gradient = jax.grad(compute_loss)(params, task.support)
        directions, _ = mc.scale_by_curvature(meta.rule).update(gradient, ())
        params = jax.tree.map(lambda x, direction: x - RATE * direction, params, directions)
    return compute_loss(params, task.query)


@pytest.mark.parametrize(("seed", "path_name"), list_cases())
def test_fast_paths_match_plain_jax(float64, no_size_thresholds, seed, path_name):
    network = RandomNetwork(seed)
    print(network.input_shape, *network.description, sep="\n")  # Pytest shows it on failure.
    tasks = [
        make_classification_task(network.input_shape, WAYS, seed=index)
        for index in range(TASK_COUNT)
    ]
    meta = mc.MetaParams(network.params, perturb_leaves(mc.init_curvature(network.params), 0.02))
    # Only the low-rank path differs between its first and its later steps.
    steps = 2 if EXECUTIONS[path_name].low_rank else 1
    plain_fn = jax.jit(
        jax.value_and_grad(functools.partial(compute_plain_outer_loss, network, steps))
    )
    expected_loss, expected_gradient = jax.tree.map(
        lambda *values: np.mean(values, axis=0), *(plain_fn(meta, task) for task in tasks)
    )

    learner = mc.build(
        mc.Network(lambda key, x: network.params, network.apply),
        mc.cross_entropy,
        mc.method("mc2", steps=steps, rate=RATE),
        execution=EXECUTIONS[path_name],
    )
    task_inputs = stack_trees(tasks), jax.random.split(KEY, TASK_COUNT)
    weights = np.full(TASK_COUNT, 1 / TASK_COUNT)
    gradient, metrics = jax.jit(learner.gradient)(meta, task_inputs, weights)
    assert_close(metrics["loss"], expected_loss)
    assert_close(gradient, expected_gradient)
