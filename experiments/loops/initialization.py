"""`model.init_from`: starts a run from the best-validated parameters of another run."""

import logging
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets import Dataset
from experiments.builders.datasets.base import format_class_names
from experiments.builders.evaluation_data import find_seen_test_classes
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import get_base_method
from experiments.builders.models import make_model
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import SupervisedTaskType
from experiments.loops.training import Phase
from experiments.storage import checkpoints, input_schema, schema, work_directory
from experiments.utils import file_io
from experiments.utils.file_io import PathLike
from metacurv_jax.core.types import PyTree
from metacurv_jax.data.column_encoding import ColumnEncoding

log = logging.getLogger(__name__)

# The entry of a data record that lists the data records of the runs that it started from.
ANCESTORS_KEY = "ancestors"


def apply_init_from(
    config: ConfigDict, workdir: PathLike | None, dataset: Dataset, phase: Phase
) -> tuple[Phase, dict[str, Any]]:
    """Makes a run start from the parameters θ of `model.init_from`, if that key is set.

    The rule's values and the optimizer start afresh. A run that has a checkpoint does not read the
    other run again.

    Args:
        config: The run's config.
        workdir: The run's work directory, which need not exist, or None.
        dataset: The run's data.
        phase: The run's first phase.

    Returns:
        The phase to run, and the data record for run.json.

    Raises:
        ValueError: If the other run has no validated checkpoint, has another model or other
            columns, or has seen test classes of `dataset`.
    """
    record = dataset.make_record()
    if not config.model.init_from:
        return phase, record
    if workdir and checkpoints.has_checkpoint(
        file_io.to_path(workdir) / schema.CHECKPOINT_DIRECTORY
    ):
        stored_record = work_directory.read_record(file_io.to_path(workdir))["data"]
        return phase, record | {ANCESTORS_KEY: stored_record[ANCESTORS_KEY]}
    try:
        source = file_io.to_path(config.model.init_from)
        source_config, source_record = work_directory.read_run(source)
        source_record |= {"name": source_config.data.name, "path": source_config.data.path}
        _check_data(config, dataset, source_record)
        source_params = checkpoints.read_best_params(
            source / schema.CHECKPOINT_DIRECTORY, phase=int(source_config.shot.pretrain_steps > 0)
        )
        meta = phase.init_state(None).meta
        params = _merge_params(config, dataset.input_spec, meta.params, source_params)
    except ValueError as error:
        raise ValueError(f"Cannot use model.init_from={config.model.init_from}: {error}") from error
    ancestors = [*source_record.pop(ANCESTORS_KEY, ()), source_record]
    meta, init_state = meta._replace(params=params), phase.init_state
    return phase._replace(init_state=lambda _: init_state(meta)), record | {
        ANCESTORS_KEY: ancestors
    }


def _check_data(config: ConfigDict, dataset: Dataset, source_record: dict[str, Any]) -> None:
    if seen_names := find_seen_test_classes(config, dataset, source_record):
        raise ValueError(
            f"That run, or one that it started from, trained or validated on {len(seen_names)} of "
            f"this run's test classes or tasks: {format_class_names(seen_names)}. Use the same "
            "split and data.split_seed in both runs."
        )
    source_digest = input_schema.get_backbone_digest(source_record)
    if source_digest != (dataset.input_spec.backbone and dataset.input_spec.backbone.digest):
        raise ValueError("That run has another model.backbone. Use the same weights in both runs.")
    source_columns = _describe_columns(InputSpec.from_json(source_record["inputs"]))
    if source_columns != (columns := _describe_columns(dataset.input_spec)):
        raise ValueError(
            f"That run's features are {source_columns}, and this run's are {columns}. Set "
            "data.features to columns that have the same order and categories in both."
        )


def _describe_columns(input_spec: InputSpec) -> list[str]:
    """Returns what gives a table's input weights their meaning, which their shape does not show."""
    encodings = input_spec.encodings or [ColumnEncoding()] * len(input_spec.columns)
    return [
        " ".join([column, *encoding.categories, *encoding.cycles])
        for column, encoding in zip(input_spec.columns, encodings, strict=True)
    ]


def _merge_params(
    config: ConfigDict, input_spec: InputSpec, params: PyTree, source_leaves: dict[str, np.ndarray]
) -> PyTree:
    """Returns `params` with the values of `source_leaves`, except for a head of another size."""
    leaves = schema.flatten_params(params)
    shapes = {key: leaf.shape for key, leaf in leaves.items() if leaf.size}
    source_shapes = {key: leaf.shape for key, leaf in source_leaves.items()}
    mismatches = [
        key for key in shapes | source_shapes if shapes.get(key) != source_shapes.get(key)
    ]
    head_keys = [*_find_head_keys(config, input_spec)] if mismatches else []
    if any(key.startswith("head.") for key in mismatches):  # Such as the prior of a ridge head.
        head_keys += [key for key in shapes | source_shapes if key.startswith("head.")]
        head_keys = list(dict.fromkeys(head_keys))
    for key in mismatches:
        if key not in head_keys:
            raise ValueError(
                f"The parameter {key} is {_describe_shape(source_shapes.get(key))} in that run and "
                f"{_describe_shape(shapes.get(key))} in this one. Use the same model keys and "
                "input shape in both runs."
            )
    log.info("Starting from the parameters of %s.", config.model.init_from)
    if new_keys := [key for key in head_keys if key in shapes]:
        log.info("The head has another size, so it is initialized afresh: %s.", ", ".join(new_keys))
    elif head_keys:
        log.info("This model has no learned head, so that run's head is not used.")
    merged_leaves = [
        source_leaves[key].astype(leaf.dtype) if key in shapes and key not in head_keys else leaf
        for key, leaf in leaves.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(params), merged_leaves)


def _find_head_keys(config: ConfigDict, input_spec: InputSpec) -> Collection[str]:
    """Returns the parameters whose shape depends on the number of outputs, under any names."""
    task_type = get_task_type(input_spec)
    if not isinstance(task_type, SupervisedTaskType) or get_base_method(config).model_class:
        return ()

    def trace_params(output_count: int) -> dict[str, Any]:
        learner = mc.build(make_model(config, input_spec, output_count), task_type.loss_fn, "maml")
        state = jax.eval_shape(learner.init, jax.random.key(0), task_type.make_example_task(config))
        return schema.flatten_params(state.meta.params)

    output_count = task_type.get_output_count(config)
    leaves, wider_leaves = trace_params(output_count), trace_params(output_count + 1)
    return [key for key, leaf in leaves.items() if leaf.shape != wider_leaves[key].shape]


def _describe_shape(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else f"of shape {shape}"
