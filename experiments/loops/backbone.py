"""Supervised pretraining of a backbone on all training classes, and extraction of its features."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets import Dataset, load_dataset
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_execution, make_optimizer
from experiments.builders.models import make_network
from experiments.builders.task_types.classification import Classification
from experiments.loops.evaluation import (
    ProgressCallback,
    average_validation_metrics,
    make_split_key,
)
from experiments.loops.experiment import check_launch, open_workdir
from experiments.loops.initialization import apply_init_from
from experiments.loops.training import TRAINING, Phase, run_phases
from experiments.loops.writer_plugin import bind_writer, open_writer
from experiments.storage import schema
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath, PathLike
from experiments.utils.progress_bar import ProgressBar
from metacurv_jax.algorithms.computed_head import remove_head
from metacurv_jax.data import Classes, Splits
from metacurv_jax.data.sampling import to_model_inputs
from metacurv_jax.networks.base import Normalization

_MAX_CLASSES_PER_BATCH = 32
_EXTRACTION_BATCH_SIZE = 64
_CALIBRATION_IMAGE_COUNT = 256


def pretrain_backbone(config: ConfigDict, workdir: PathLike, *, overwrite: bool = False) -> AnyPath:
    """Trains a classifier of the training classes, and writes the features of every image.

    Args:
        config: The data, the model and the outer optimizer. Its method is not used.
        workdir: The directory for checkpoints and features. Training resumes from it.
        overwrite: Whether the features may replace a file that the run did not write.

    Returns:
        The path of an .npz file with the features `x`, of shape (images, features), and each
        image's class name `y` and `split`.

    Raises:
        ValueError: If the data has no images, or `workdir` holds an incompatible run or a
            `features.npz` of the user's.
    """
    workdir = file_io.to_path(workdir)
    config = check_launch(workdir, "pretrain", config, overwrite=overwrite)
    bind_writer(config)
    if config.model.backbone:
        raise ValueError(
            f"experiments.pretrain trains a backbone, but model.backbone={config.model.backbone} "
            "selects a pretrained one. Use --config=folder:scratch."
        )
    dataset = load_dataset(config)
    if dataset.splits is None or not dataset.input_spec.has_images:
        raise ValueError(
            f"A backbone needs images, but the kind of data.name={config.data.name} is "
            f"{dataset.input_spec.kind!r}. Use a config such as miniimagenet:backbone."
        )
    phase = _make_phase(config, dataset, dataset.splits)
    phase, data_record = apply_init_from(config, workdir, dataset, phase)
    with (
        open_workdir(workdir, config, data_record, "pretrain", overwrite=overwrite) as outputs,
        open_writer(config, workdir) as write_metrics,
    ):
        run_state = run_phases([phase], outputs.workdir if outputs else None, write_metrics)
        if outputs:
            meta = _remove_head(run_state.best.get_ranked_params()[0])
            embed = _make_embedding_fn(config, dataset.input_spec, dataset.splits.train, meta)
            features = _extract_features(embed, dataset.splits)
            outputs.write(schema.FEATURES_FILE, file_io.encode_arrays(features))
    return workdir / schema.FEATURES_FILE


def _make_phase(config: ConfigDict, dataset: Dataset, splits: Splits) -> Phase:
    task_type = Classification(dataset.input_spec)
    class_count = len(splits.train.rows) + config.data.train_on_val * len(splits.val.rows)
    # With no inner steps a meta-learner is a classifier of its queries, and ignores its support.
    classifier = mc.build(
        make_network(config, dataset.input_spec, class_count, "transductive"),
        Classification.loss_fn,
        mc.method("maml", steps=0),
        make_optimizer(config, TracedHyperparameters.from_config(config), config.train.steps),
        normalization="transductive",
        execution=make_execution(config),
    )
    batch_config = config.copy_and_resolve_references()
    batch_config.train.ways = min(class_count, _MAX_CLASSES_PER_BATCH)
    batch_config.train.shots = batch_config.train.queries = 1
    sampler = dataset.make_sampler(batch_config, "train", relabel=False)
    train = mc.trainer(classifier, sampler, config.train.tasks)
    init_key, key = jax.random.split(make_split_key(config.seed, "train"))
    return Phase(
        TRAINING,
        step_count=config.train.steps,
        validation_interval=config.eval.every,
        init_state=lambda meta: jax.jit(classifier.init)(
            init_key, task_type.make_example_task(config), meta
        ),
        train=lambda state, step_count: train(state, key, step_count),
        validate=_make_validation_fn(config, dataset),
        selection_metric=None if config.data.train_on_val else task_type.selection_metric,
        max_stale_validations=config.train.early_stopping,
    )


def _make_validation_fn(
    config: ConfigDict, dataset: Dataset
) -> Callable[[mc.MetaParams, ProgressCallback], dict[str, float]]:
    """Returns `Phase.validate` for nearest-mean classification of the validation episodes."""
    protonet = mc.build(
        _make_backbone(config, dataset.input_spec, "transductive"),
        Classification.loss_fn,
        "protonet",
        execution=mc.Execution(precision=config.execution.precision),
        ways=config.data.ways,
    )
    sampler, key = dataset.make_sampler(config, "val"), make_split_key(config.eval.seed, "val")
    evaluate = mc.evaluator(protonet.evaluate, sampler, config.eval.val_episodes)

    def validate(meta: mc.MetaParams, on_progress: ProgressCallback) -> dict[str, float]:
        return average_validation_metrics(evaluate(_remove_head(meta), key, on_progress))

    return validate


def _make_backbone(
    config: ConfigDict, input_spec: InputSpec, normalization: Normalization
) -> mc.Network:
    """Returns the model without a head. Its features have unit length."""

    # Otherwise the differences in length would dominate the distances between classes.
    def normalize_outputs(apply: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def apply_normalized(*args: object) -> jax.Array:
            features = apply(*args)
            squared_norms = (features * features).sum(axis=-1, keepdims=True)
            return features * jax.lax.rsqrt(squared_norms + 1e-12)

        return apply_normalized

    network = make_network(config, input_spec, None, normalization)
    return network._replace(
        apply=normalize_outputs(network.apply),
        apply_with_support=normalize_outputs(network.apply_to_queries),
        make_masked=None,  # It would skip the normalization, and these episodes have no padding.
    )


def _make_embedding_fn(
    config: ConfigDict, input_spec: InputSpec, training_classes: Classes, meta: mc.MetaParams
) -> Callable[[jax.Array], jax.Array]:
    """Returns the backbone, with batch statistics that a sample of training images fixes."""
    rows = np.random.default_rng(config.seed).permutation(training_classes.get_all_rows())
    images = training_classes.examples[rows[:_CALIBRATION_IMAGE_COUNT]]
    learner = mc.build(
        _make_backbone(config, input_spec, "support"),
        lambda *_: jnp.zeros(()),
        mc.method("maml", steps=0),
        execution=mc.Execution(precision=config.execution.precision),
    )
    return learner.adapt(meta, mc.Batch(to_model_inputs(jnp.asarray(images)), None))


def _extract_features(
    embed: Callable[[jax.Array], jax.Array], splits: Splits
) -> dict[str, np.ndarray]:
    rows = np.concatenate([classes.get_all_rows() for classes in splits])
    progress_bar, batches = ProgressBar("Writing features", 0, len(rows), "image"), []
    for start in range(0, len(rows), _EXTRACTION_BATCH_SIZE):
        # Clipping pads the last batch, so that one compiled program serves all batches.
        batch_rows = rows.take(range(start, start + _EXTRACTION_BATCH_SIZE), mode="clip")
        images = jnp.asarray(splits.train.examples[batch_rows])  # All splits share one array.
        batches.append(np.asarray(embed(to_model_inputs(images))))
        progress_bar.update(start)
    progress_bar.close()
    return {
        "x": np.concatenate(batches)[: len(rows)],
        "y": np.concatenate([_list_labels(classes) for classes in splits]),
        "split": np.repeat(splits._fields, [len(classes.get_all_rows()) for classes in splits]),
    }


def _list_labels(classes: Classes) -> np.ndarray:
    return np.repeat(list(classes.rows), [len(rows) for rows in classes.rows.values()])


def _remove_head(meta: mc.MetaParams) -> mc.MetaParams:
    return mc.MetaParams(remove_head(meta.params))
