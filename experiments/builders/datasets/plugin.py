"""The loader of `data.name=module:function`. docs/extending.md states the function's contract."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets.base import Dataset
from experiments.builders.datasets.splitting import split_classes
from experiments.builders.episode_size import EpisodeSize, get_episode_size
from experiments.builders.input_spec import InputSpec
from experiments.configuration.registry import call_factory, list_parameters
from metacurv_jax import data
from metacurv_jax.core.types import Sampler, Stream
from metacurv_jax.data.splits import SPLITS

_STORED_DATA_KEYS = ("data.split_seed", "data.stream", "train.min_ways", "train.min_shots")


class RegressionData(NamedTuple):
    """Stored regression tasks, as a data plug-in returns them.

    Attributes:
        tasks: The rows of each task, as `data.from_arrays(rows, task_names)` groups them, or
            `data.Splits` of such groups.
        target_count: The number of last columns of a row that are its targets.
    """

    tasks: data.Classes | data.Splits
    target_count: int = 1


def load_plugin_dataset(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    """Calls the function of `data.name`. The arguments are those of `load_dataset`.

    Raises:
        ValueError: If the function's result does not follow the contract.
    """
    config_key = "eval.data.name" if training_spec else "data.name"
    result = call_factory(config_key, config.data.name, config.data.options)
    source_name = f"{config_key}={config.data.name}"
    if isinstance(result, data.Classes | data.Splits):
        dataset = _make_classification_dataset(config, training_spec, result, source_name)
    elif isinstance(result, RegressionData):
        dataset = _make_regression_dataset(config, training_spec, result, source_name)
    elif isinstance(result, Mapping) and set(result) == set(SPLITS):
        dataset = _make_generated_dataset(config, training_spec, result, source_name)
    else:
        keys = f" with the keys {list(result)}" if isinstance(result, Mapping) else ""
        raise ValueError(
            f"{source_name} returned a {type(result).__name__}{keys}. Return data.Classes, "
            "data.Splits, RegressionData, or a dict with a sampler for train, val and test."
        )
    if training_spec and training_spec.output_count != dataset.input_spec.output_count:
        raise ValueError(
            f"The model has {training_spec.output_count} outputs, but {source_name} has "
            f"{dataset.input_spec.output_count} targets. Choose a dataset that matches."
        )
    return dataset


def _make_classification_dataset(
    config: ConfigDict,
    training_spec: InputSpec | None,
    result: data.Classes | data.Splits,
    source_name: str,
) -> Dataset:
    splits = split_classes(config, training_spec, *_merge_splits(result, source_name))
    examples = splits.train.examples
    input_spec = InputSpec(
        "images" if examples.dtype == np.uint8 else "features", examples.shape[1:]
    )
    return Dataset(input_spec, splits)


def _make_regression_dataset(
    config: ConfigDict, training_spec: InputSpec | None, result: RegressionData, source_name: str
) -> Dataset:
    tasks, split_by_task = _merge_splits(result.tasks, source_name)
    shape, target_count = tasks.examples.shape, result.target_count
    if len(shape) != 2 or not 0 < target_count < shape[1]:
        raise ValueError(
            f"{source_name} must return rows of shape (count, features + targets), got the shape "
            f"{shape} with target_count={target_count}."
        )
    splits = split_classes(config, training_spec, tasks, split_by_task, 1, allow_small_classes=True)
    input_spec = InputSpec("regression", (shape[1] - target_count,), output_count=target_count)
    return Dataset(
        input_spec, splits, fixed_ways=1, target_count=target_count, allow_small_classes=True
    )


def _merge_splits(
    result: data.Classes | data.Splits, source_name: str
) -> tuple[data.Classes, dict[str, str]]:
    """Returns all classes over one array of examples, and the split of each assigned class."""
    if isinstance(result, data.Classes):
        return result, {}
    is_shared = all(classes.examples is result.train.examples for classes in result)
    rows: dict[str, np.ndarray] = {}
    split_by_class: dict[str, str] = {}
    offset = 0
    for split, classes in zip(SPLITS, result, strict=True):
        if shared_names := sorted(set(classes.rows) & set(rows)):
            raise ValueError(
                f"{source_name} has {shared_names[0]!r} in both {split_by_class[shared_names[0]]} "
                f"and {split}. The splits must be disjoint, and their names distinct."
            )
        rows |= {name: indices + offset for name, indices in classes.rows.items()}
        split_by_class |= dict.fromkeys(classes.rows, split)
        offset += 0 if is_shared else len(classes.examples)
    if is_shared:  # A copy would load a memory-mapped dataset.
        return data.Classes(result.train.examples, result.train.digests, rows), split_by_class
    examples = np.concatenate([classes.examples for classes in result])
    digests = np.concatenate([classes.digests for classes in result])
    return data.Classes(examples, digests, rows), split_by_class


def _make_generated_dataset(
    config: ConfigDict,
    training_spec: InputSpec | None,
    samplers: Mapping[str, Any],
    source_name: str,
) -> Dataset:
    for key in () if training_spec else _STORED_DATA_KEYS:
        if config[key]:
            raise ValueError(f"{key} has no effect, because {source_name} returns samplers.")
    sampler = _bind_size(samplers["val"], get_episode_size(config, "val"))
    input_spec = _infer_input_spec(_trace_task(sampler), source_name)

    def make_generator(split: str, size: EpisodeSize) -> Sampler:
        sampler = _bind_size(samplers[split], size)
        task = _trace_task(sampler)
        if _infer_input_spec(task, source_name) != input_spec:
            raise ValueError(f"The {split} and val examples of {source_name} differ in shape.")
        ways = 1 if input_spec.kind == "regression" else size.ways
        counts = [len(batch.targets) for batch in task]
        if counts != (expected_counts := [ways * size.shots, ways * size.queries]):
            raise ValueError(
                f"The {split} tasks of {source_name} have {counts} support and query examples, but "
                f"the config's ways, shots and queries give {expected_counts}. Change data.shots "
                "and data.queries, or read them from a sampler's parameter `size`."
            )
        return sampler

    return Dataset(input_spec, make_generator=make_generator)


def _bind_size(sample: Callable[..., mc.Task], size: EpisodeSize) -> Sampler:
    """Passes `size` to a sampler that takes it. The arrays of a pytree remain its leaves."""
    if "size" not in list_parameters(sample):
        return sample
    if jax.tree_util.all_leaves([sample]):
        return functools.partial(sample, size=size)
    return jax.tree_util.Partial(lambda sample, key: sample(key, size=size), sample)


def _trace_task(sampler: Sampler) -> Any:
    if isinstance(sampler, Stream):  # It needs a concrete key.
        return sampler(jax.random.key(0))
    return jax.eval_shape(lambda: sampler(jax.random.key(0)))


def _infer_input_spec(task: Any, source_name: str) -> InputSpec:
    def has_array(name: str, kind: Any) -> bool:
        array: Any = getattr(task.support, name, None)
        return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, kind)

    if isinstance(task, mc.Task) and has_array("inputs", jnp.floating):
        shape, targets = task.support.inputs.shape[1:], task.support.targets
        if has_array("targets", jnp.integer) and targets.ndim == 1:
            return InputSpec("features", shape)
        if has_array("targets", jnp.floating) and targets.ndim == 2:
            return InputSpec("regression", shape, output_count=targets.shape[1])
    raise ValueError(
        f"A sampler of {source_name} must return an mc.Task of two mc.Batch, with float inputs of "
        "shape (examples, ...), and integer labels of shape (examples,) or float targets of shape "
        f"(examples, outputs). Got {jax.tree.map(lambda x: f'{x.dtype}{list(x.shape)}', task)}."
    )
