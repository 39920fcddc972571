"""The loaders of feature vectors and tables."""

import logging
import re

import numpy as np
from ml_collections import ConfigDict

from experiments.builders.datasets.base import Dataset, format_class_names, replace_examples
from experiments.builders.datasets.images import make_image_format
from experiments.builders.datasets.splitting import require_path, split_classes
from experiments.builders.episode_size import get_episode_size
from experiments.builders.feature_scaling import fit_scales
from experiments.builders.input_spec import InputSpec
from metacurv_jax import data
from metacurv_jax.data import column_encoding
from metacurv_jax.data.classes import compute_digest, group_by_label
from metacurv_jax.data.readers import table_cells
from metacurv_jax.data.readers.features import convert_images
from metacurv_jax.data.readers.tables import Table, fold_text, read_table
from metacurv_jax.data.splits import SPLITS

log = logging.getLogger(__name__)

# The names that pandas, Arrow and R give to an unnamed index.
_INDEX_NAME = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
# A column of one of these names is an index if no value repeats.
_ROW_IDENTIFIER_NAMES = ("index", "level_0", "id", "row", "row_id", "#")


def load_features(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    """Loads an .npz file of feature vectors or images; see `load_dataset`."""
    splits = split_classes(config, training_spec, *data.read_features(require_path(config)))
    examples = splits.train.examples
    if image_format := _choose_image_format(config, training_spec, examples):
        examples = convert_images(examples, image_format)
    shape = examples.shape[1:]
    if examples.dtype == np.uint8:
        return Dataset(InputSpec("images", shape, image_format), replace_examples(splits, examples))
    input_spec = training_spec
    if input_spec is None or input_spec.shape != shape:
        mean = examples[splits.train.get_all_rows()].mean(0, float).ravel().tolist()
        scale = fit_scales(splits.train, allow_separate=config.data.revision != 1)
        input_spec = InputSpec("features", shape, mean=tuple(mean), scale=scale)
    return Dataset(input_spec, replace_examples(splits, input_spec.standardize(examples)))


def load_table(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    """Loads a table of regression tasks; see `load_dataset`."""
    if config.data.revision == 1:
        return _load_revision_1_table(config, training_spec)
    table = read_table(require_path(config), (config.data.task, config.data.target))
    tasks = table_cells.parse_names(table, config.data.task)
    known_mark = training_spec.decimal_mark if training_spec else None
    targets = table_cells.parse_targets(table, config.data.target, known_mark=known_mark)

    def split_rows(values: np.ndarray) -> data.Splits:
        rows = np.column_stack([values, targets])
        classes = group_by_label(rows, _compute_row_digests(rows), tasks)
        return split_classes(config, training_spec, classes, {}, ways=1, allow_small_classes=True)

    if training_spec and training_spec.encodings:
        input_spec, columns, encodings = (
            training_spec,
            training_spec.columns,
            training_spec.encodings,
        )
        values = column_encoding.read_encoded_columns(table, columns, encodings, known_mark)
        splits = split_rows(values)
    else:
        # The split needs the content of the rows, and the encodings need the split.
        unfitted_columns = _read_feature_columns(config, table)
        splits = split_rows(np.column_stack([x.values for x in unfitted_columns.values()]))
        input_spec, values = _fit_table_spec(config, table, unfitted_columns, targets, splits.train)
    rows = np.column_stack([values, targets])
    splits = replace_examples(splits, input_spec.standardize(rows))
    # Only the columns in use identify a row, so that others change neither episodes nor resuming.
    digests = _compute_row_digests(rows)
    splits = data.Splits(*(_replace_digests(classes, digests) for classes in splits))
    # A table whose tasks all fill an episode keeps the faster program without masks.
    episode_size = max(get_episode_size(config, split).examples_per_class for split in SPLITS)
    is_masked = any(len(x) < episode_size for classes in splits for x in classes.rows.values())
    return Dataset(input_spec, splits, fixed_ways=1, target_count=1, allow_small_classes=is_masked)


def _choose_image_format(
    config: ConfigDict, training_spec: InputSpec | None, examples: np.ndarray
) -> data.ImageFormat | None:
    """Returns the format to which the images of an .npz file are resized, or None."""
    has_images = examples.dtype == np.uint8 and examples.ndim == 4 and examples.shape[-1] <= 4
    if training_spec:
        fits_model = examples.shape[1:] == training_spec.shape
        return training_spec.image_format if has_images and not fits_model else None
    if config.data.revision == 1 or not (config.data.size or config.data.crop):
        return None
    if not has_images:
        key = "data.size" if config.data.size else "data.crop"
        raise ValueError(
            f"{key}={config[key]} applies to uint8 images of at most 4 channels, but x in "
            f"{config.data.path} holds examples of shape {examples.shape[1:]} that are not. "
            f"Remove {key}."
        )
    size = config.data.size or min(examples.shape[1:3])
    return make_image_format(config, size)._replace(grey=examples.shape[-1] < 3)


def _read_feature_columns(config: ConfigDict, table: Table) -> dict[str, column_encoding.Column]:
    columns = _select_feature_columns(config, table)
    try:
        return {name: column_encoding.read_new_column(table, name) for name in columns}
    except ValueError as error:
        raise ValueError(
            f"{error} To exclude a column, list the others in data.features."
        ) from error


def _select_feature_columns(config: ConfigDict, table: Table) -> tuple[str, ...]:
    task_column, target_column = config.data.task, config.data.target
    names = [fold_text(name) for name in (task_column, target_column, *config.data.features)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"data.task={task_column!r}, data.target={target_column!r} and "
            f"data.features={list(config.data.features)} must name different columns of "
            f"{table.path}, whose letter case does not matter. Remove the repeated name."
        )
    if config.data.features:
        return tuple(config.data.features)
    columns = table.get_other_columns(task_column, target_column)
    if index_columns := [name for name in columns if _is_index_column(table, name)]:
        log.info("Left out the index columns %s of %s.", index_columns, table.path)
    if not (columns := [name for name in columns if name not in index_columns]):
        raise ValueError(
            f"{table.path} needs feature columns other than data.task={task_column!r} and "
            f"data.target={target_column!r}. Its columns are {table.columns}."
        )
    return tuple(columns)


def _is_index_column(table: Table, column: str) -> bool:
    if fold_text(column) in _ROW_IDENTIFIER_NAMES:
        return len(set(table.get_cells(column))) == len(table.rows)
    return bool(_INDEX_NAME.fullmatch(fold_text(column)))


def _fit_table_spec(
    config: ConfigDict,
    table: Table,
    unfitted_columns: dict[str, column_encoding.Column],
    targets: np.ndarray,
    training_split: data.Classes,
) -> tuple[InputSpec, np.ndarray]:
    """Returns the spec for the usable columns, and the values of those columns in all rows."""
    rows_by_task, fitted_columns = list(training_split.rows.values()), {}
    for name, column in unfitted_columns.items():
        if fitted := column_encoding.fit_column(column, rows_by_task):
            fitted_columns[name] = fitted
    if unused_columns := [name for name in unfitted_columns if name not in fitted_columns]:
        description = (
            f"The columns {unused_columns} of {table.path} are empty or constant text in the "
            "training tasks, or hold text that those tasks do not share, as identifiers do."
        )
        if config.data.features or not fitted_columns:
            raise ValueError(f"{description} Choose other columns with data.features.")
        log.warning("%s They are left out.", description)
    encodings, column_values = zip(*fitted_columns.values(), strict=True)
    values, training_rows = np.column_stack(column_values), np.sort(training_split.get_all_rows())
    mean, scale = column_encoding.fit_standardization(values[training_rows], encodings)
    target_mean, target_scale = _compute_mean_and_scale(targets[training_rows, None])
    descriptions = (f"{name} ({x.kind})" for name, x in zip(fitted_columns, encodings, strict=True))
    log.info("The feature columns are %s.", format_class_names(list(descriptions)))
    input_spec = InputSpec(
        "table",
        (len(mean),),
        mean=(*mean, *target_mean),
        scale=(*scale, *target_scale),
        columns=tuple(fitted_columns),
        encodings=encodings,
        decimal_mark=table_cells.find_decimal_mark(table),
    )
    return input_spec, values


def _load_revision_1_table(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    """Every feature is a number, and a task needs the rows of a whole episode."""
    key_columns = config.data.task, config.data.target
    # Only the run's own table must give the values that it gave then.
    table = read_table(require_path(config), key_columns, revision=2 if training_spec else 1)
    parse_fn = table_cells.parse_numbers if training_spec else table_cells.parse_revision_1_numbers
    index_columns = () if table.delimiter else ("__index_level_0__",)
    columns = tuple(
        (training_spec and training_spec.columns)
        or config.data.features
        or table.get_other_columns(*key_columns, *index_columns)
    )
    rows = np.array([parse_fn(table, name) for name in (*columns, config.data.target)]).T
    classes = data.from_arrays(rows, table.get_text_column(config.data.task))
    splits = split_classes(config, training_spec, classes, {}, ways=1)
    input_spec = training_spec
    if input_spec is None or input_spec.columns != columns:
        mean, scale = _compute_mean_and_scale(rows[splits.train.get_all_rows()])
        input_spec = InputSpec("table", (len(columns),), mean=mean, scale=scale, columns=columns)
    splits = replace_examples(splits, input_spec.standardize(rows))
    return Dataset(input_spec, splits, fixed_ways=1, target_count=1)


def _compute_mean_and_scale(rows: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    scale = np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
    return tuple(rows.mean(0).tolist()), tuple(scale.tolist())


def _compute_row_digests(rows: np.ndarray) -> np.ndarray:
    return np.array([compute_digest(row) for row in rows], np.uint64)


def _replace_digests(classes: data.Classes, digests: np.ndarray) -> data.Classes:
    """Restores the order by digest. Names break ties, which discrete tables have."""
    rows = {name: x[np.argsort(digests[x], kind="stable")] for name, x in classes.rows.items()}
    names = sorted(rows, key=lambda name: (digests[rows[name][0]], name))
    return data.Classes(classes.examples, digests, {name: rows[name] for name in names})
