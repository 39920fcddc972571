"""Builds this library's learner, sampler and reference gradient for a workload."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from benchmarks import workloads
from benchmarks.workloads import Arrays, Workload
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_learner
from experiments.configuration.loading import load_config
from metacurv_jax import data, rl
from metacurv_jax.core.tree_utils import get_leaf_paths
from metacurv_jax.core.types import Sampler


def make_config_learner(config: ConfigDict, input_spec: InputSpec) -> mc.Learner | rl.PolicyLearner:
    """Builds the learner that `experiments.main` would train.

    Args:
        config: An experiment config.
        input_spec: The kind and the shape of the inputs.

    Returns:
        The learner, with the hyperparameters of `config`.
    """
    return make_learner(config, input_spec, TracedHyperparameters.from_config(config))


def make_workload_learner(workload: Workload) -> mc.Learner:
    """Builds the learner of a workload's shipped config.

    Args:
        workload: Names the config and its overrides.

    Returns:
        An MC2 learner.
    """
    config = load_config(workload.config_name, workload.get_config_overrides())
    classification_kind = "images" if workload.is_convolutional else "features"
    kind = "sinusoid" if workload.is_regression else classification_kind
    return make_config_learner(config, InputSpec(kind, workload.input_shape))


def make_sampler(workload: Workload, *augmentation_names: str) -> Sampler:
    """Builds a sampler of a workload's tasks from random examples.

    Args:
        workload: Determines the shapes of a task.
        *augmentation_names: Arguments of `data.augmentation`, for an image workload.

    Returns:
        A function from a key to one task.
    """
    if workload.is_regression:
        return data.Sinusoids(workload.shots, workload.queries)
    inputs, labels = workloads.make_random_examples(workload.input_shape, workload.ways)
    if not workload.is_convolutional:
        inputs = (inputs / np.float32(255) - 0.5) / 8
    return data.episodes(
        data.from_arrays(inputs, labels),
        *(workload.ways, workload.shots, workload.queries),
        rotate=workload.config_name == "omniglot",
        augment=data.augmentation(*augmentation_names) if augmentation_names else None,
    )


def compute_exact_gradient(workload: Workload) -> Arrays:
    """Computes the float64 meta-gradient of two tasks, on the default device and execution path.

    Args:
        workload: Determines the learner and the tasks.

    Returns:
        The gradient of each `params/` and `rule/` array that `write_reference` writes.
    """
    learner = make_workload_learner(workload)
    meta = jax.tree.map(lambda x: x.astype(np.float64), _init_meta_params(workload, learner))
    check_workload, arrays = workloads.make_check_inputs(
        workload, workloads.make_random_tasks(workload)
    )
    task_count = check_workload.task_count

    def compute_gradient(meta: mc.MetaParams, tasks: mc.Task) -> mc.MetaParams:
        task_inputs = tasks, jax.random.split(jax.random.key(0), task_count)
        return learner.gradient(meta, task_inputs, jnp.ones(task_count) / task_count)[0]

    with jax.enable_x64():
        return to_named_arrays(jax.jit(compute_gradient)(meta, _to_task(arrays)))


def write_reference(workload: Workload, directory: Path) -> None:
    """Writes the inputs of the peers, and the gradient that they must reproduce.

    Args:
        workload: Determines the learner and the tasks.
        directory: Receives the parameters, curvature and tasks as `arrays.npz`, and the result of
            `compute_exact_gradient` as `gradient.npz`.
    """
    meta = _init_meta_params(workload, make_workload_learner(workload))
    arrays = to_named_arrays(meta) | workloads.make_random_tasks(workload)
    np.savez(directory / "arrays.npz", **arrays)
    np.savez(directory / "gradient.npz", **compute_exact_gradient(workload))


def perturb_meta_params(meta: mc.MetaParams, dtype: type) -> mc.MetaParams:
    """Adds seeded noise, since identity factors would hide a transposed factor in a peer.

    Args:
        meta: The parameters and the curvature.
        dtype: The NumPy type of the result.

    Returns:
        `meta` with Gaussian noise of standard deviation 0.01 added to every leaf.
    """
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: np.asarray(np.asarray(x) + rng.normal(0, 0.01, x.shape), dtype), meta
    )


def to_named_arrays(meta: mc.MetaParams) -> Arrays:
    """Flattens meta-parameters, or their gradient, into the format that the peers read.

    Args:
        meta: The parameters and the curvature.

    Returns:
        A NumPy array for each leaf, under a name such as `rule/Conv_0/kernel/o`.
    """
    names = ("/".join(path).replace("by_role/", "") for path in get_leaf_paths(meta))
    return dict(zip(names, jax.device_get(jax.tree.leaves(meta)), strict=True))


def _init_meta_params(workload: Workload, learner: mc.Learner) -> mc.MetaParams:
    task = jax.tree.map(lambda x: x[0], _to_task(workloads.make_random_tasks(workload)))
    with jax.default_device(jax.devices("cpu")[0]):  # Gives equal values on every platform.
        meta = jax.jit(learner.objective.init)(jax.random.key(0), task)
    return perturb_meta_params(meta, np.float32)


def _to_task(arrays: Arrays) -> mc.Task:
    batches = (mc.Batch(arrays[f"{name}/x"], arrays[f"{name}/y"]) for name in ("support", "query"))
    return mc.Task(*batches)
