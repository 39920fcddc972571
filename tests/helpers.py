"""Test data generators, assertions and subprocess utilities."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from PIL import Image

import metacurv_jax as mc
from metacurv_jax.core import backends

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
# Disables the fast paths, to compute the expected values for them.
REFERENCE_EXECUTION = mc.Execution(layers="native", low_rank=False, chunk=1000)


def sample_normal(*shape, seed=0):
    """Returns a standard normal array of `shape`, in float64 if that is enabled."""
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def perturb_leaves(tree, scale=0.1, seed=0):
    """Adds Gaussian noise to each floating-point leaf, and casts it to the widest enabled dtype.

    Initial values such as zeros and identity matrices would hide errors.
    """
    rng = np.random.default_rng(seed)

    def perturb_leaf(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.asarray(np.asarray(leaf, float) + scale * rng.normal(size=leaf.shape))

    return jax.tree.map(perturb_leaf, tree)


def override_policy(**overrides):
    """Returns a context manager that overrides fields of the CPU policy.

    The overrides are not part of JAX's tracing cache key, so jit a new function in the context.
    """
    return mock.patch.dict(backends.POLICIES, cpu=backends.POLICIES["cpu"]._replace(**overrides))


def make_classification_task(shape=(4,), ways=3, shots=1, queries=2, seed=0):
    """Returns a task with random inputs of shape `(examples, *shape)` and cyclic labels."""

    def make_batch(examples_per_class, seed):
        example_count = ways * examples_per_class
        inputs = sample_normal(example_count, *shape, seed=seed)
        return mc.Batch(inputs, jnp.arange(example_count) % ways)

    return mc.Task(make_batch(shots, 2 * seed), make_batch(queries, 2 * seed + 1))


def stack_trees(trees):
    """Stacks the leaves of `trees` along a new axis 0."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def init_perturbed_params(learner, task):
    """Returns the learner's initial `MetaParams`, with `perturb_leaves` applied."""
    return perturb_leaves(jax.jit(learner.objective.init)(KEY, task))


def compute_meta_gradient(learner, meta, *tasks):
    """Returns the mean outer gradient over `tasks`, whose keys are split from `KEY`."""
    task_inputs = stack_trees(tasks), jax.random.split(KEY, len(tasks))
    task_weights = np.full(len(tasks), 1 / len(tasks))
    return jax.jit(learner.gradient)(meta, task_inputs, task_weights)[0]


def assert_close(actual, expected, tolerance=1e-9):
    """Asserts equal structure and ‖actual − expected‖ < tolerance · ‖expected‖ over all leaves.

    It always fails if `expected` is zero.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    actual, expected = (
        np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def assert_matches_differences(function, params, gradient, tolerance=1e-5):
    """Asserts that `gradient` matches central differences at `params` in two random directions."""
    function = jax.jit(function)
    flat_params, unravel = ravel_pytree(params)
    directions = np.random.default_rng(0).normal(size=(2, flat_params.size))
    epsilon = 1e-6

    def estimate_derivative(direction):
        upper = function(unravel(flat_params + epsilon * direction))
        lower = function(unravel(flat_params - epsilon * direction))
        return (upper - lower) / (2 * epsilon)

    expected = np.array([estimate_derivative(direction) for direction in directions])
    assert_close(directions @ np.asarray(ravel_pytree(gradient)[0]), expected, tolerance)


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives an event for each trace, lowering and compilation."""
    events = []

    def record_event(name, _seconds, **details):
        if name.startswith("/jax/core/compile/"):
            events.append((name, details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def make_images(class_count, images_per_class, size=16, seed=0):
    """Returns uint8 images of shape `(class_count, images_per_class, size, size, 3)`.

    Each image is its class's upsampled 4×4 pattern plus noise.
    """
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(40, 215, (class_count, 1, 4, 4, 3))
    upsampled = np.kron(patterns, np.ones((size // 4, size // 4, 1)))
    noise = rng.uniform(-40, 40, (class_count, images_per_class, size, size, 3))
    return (upsampled + noise).astype(np.uint8)


def encode_png(pixels):
    """Returns the PNG bytes of a uint8 image array."""
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "png")
    return stream.getvalue()


def write_bytes(path, content):
    """Writes `content` to `path`, creating its parent directories, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_class_directories(root, class_names, images):
    """Writes each class's images to `root/<class name>/<index>.png`, and returns `root`."""
    for class_name, class_images in zip(class_names, images, strict=True):
        for index, image in enumerate(class_images):
            write_bytes(root / class_name / f"{index}.png", encode_png(image))
    return root


def start_python(*arguments, **environment):
    """Starts Python in the repository root, with additional environment variables."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(*arguments, status=0, **environment):
    """Runs Python, asserts that it exits with `status`, and returns `(stdout, stderr)`."""
    process = start_python(*arguments, **environment)
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == status, stderr
    return stdout, stderr
