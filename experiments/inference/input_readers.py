"""Reads the examples that a user passes to a trained run, with the preprocessing of its data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from experiments.builders.datasets.base import format_class_names
from experiments.builders.input_spec import InputSpec
from metacurv_jax.data import column_encoding
from metacurv_jax.data.cache import Example, decode_examples
from metacurv_jax.data.classes import to_examples
from metacurv_jax.data.readers import folders, table_cells, tables
from metacurv_jax.data.readers.features import convert_images, load_arrays

FilePath: TypeAlias = str | Path
Source: TypeAlias = FilePath | Sequence[FilePath] | np.ndarray
Targets: TypeAlias = Sequence[object] | np.ndarray


class Support(NamedTuple):
    """Labeled examples.

    Attributes:
        examples: The preprocessed examples, of shape (count, *input_spec.shape).
        targets: The raw target of each example.
        tasks: The task of each example. Empty unless a table has the task column.
    """

    examples: np.ndarray
    targets: Any
    tasks: Sequence[str] = ()


class SupportTasks(NamedTuple):
    """The name of a table's task column, and the tasks that a support set has in that column."""

    column: str = "task"
    names: frozenset[str] = frozenset()


class Query(NamedTuple):
    """A file path or row number, its preprocessed example, and its task if a table names one."""

    name: str
    example: np.ndarray
    task: str | None = None


class _FileReader(NamedTuple):
    """`read_support` and `read_queries` for one file format."""

    read_support: Callable[[FilePath, InputSpec, ConfigDict], Support]
    read_queries: Callable[[FilePath, InputSpec, SupportTasks], Iterator[Query]]


def read_support(
    source: Source, targets: Targets | None, input_spec: InputSpec, config: ConfigDict
) -> Support:
    """Reads a support set.

    Args:
        source: A directory or zip archive with a subdirectory for each class, an .npz file with
            `x` and `y`, or a table. With `targets`, any source of `read_queries`.
        targets: The target of each example, or None to read them from `source`.
        input_spec: The run's inputs.
        config: The run's config, which names a table's task and target columns.

    Raises:
        ValueError: If the examples have no targets, or do not match `input_spec`.
    """
    if targets is not None:
        queries = read_queries(source, input_spec, SupportTasks(config.data.task))
        return Support(np.array([query.example for query in queries]), targets)
    if not isinstance(source, str | Path):
        raise ValueError(
            f"A support set of type {type(source).__name__} has no labels. Pass targets as well."
        )
    return _get_file_reader(source, input_spec).read_support(source, input_spec, config)


def read_queries(source: Source, input_spec: InputSpec, tasks: SupportTasks) -> Iterator[Query]:
    """Reads unlabeled examples lazily.

    Args:
        source: An image, a directory of images, an .npz file with `x`, a table, a list of such
            paths, or an array whose first axis indexes examples.
        input_spec: The run's inputs.
        tasks: The tasks of the support set, to which each example must belong.

    Yields:
        Each query, whose example has the shape `input_spec.shape`.

    Raises:
        ValueError: If an example does not match `input_spec`, or its task has no support rows.
    """
    if not (paths := list_paths(source)):
        _check_query_tasks("The array of queries", set(), tasks)
        yield from _name_by_index(_preprocess(np.asarray(source), input_spec))
    for path in paths:
        yield from _get_file_reader(path, input_spec).read_queries(path, input_spec, tasks)


def list_paths(source: Source) -> list[FilePath]:
    """Returns the files and directories of `source`. An array of examples has none."""
    paths = [source] if isinstance(source, str | Path) else source
    return list(paths) if len(paths) and isinstance(paths[0], str | Path) else []


def _read_table_support(path: FilePath, input_spec: InputSpec, config: ConfigDict) -> Support:
    target_column = config.data.target if input_spec.columns else "y"
    table = tables.read_table(path, (target_column, *_get_feature_columns(input_spec)))
    targets = table_cells.parse_targets(table, target_column, known_mark=input_spec.decimal_mark)
    row_tasks = _read_row_tasks(table, config.data.task)
    return Support(_read_table_examples(table, input_spec), targets[:, None], row_tasks)


def _read_table_queries(
    path: FilePath, input_spec: InputSpec, tasks: SupportTasks
) -> Iterator[Query]:
    table = tables.read_table(path, _get_feature_columns(input_spec))
    row_tasks = _read_row_tasks(table, tasks.column)
    _check_query_tasks(str(path), set(row_tasks), tasks)
    names, examples = map(str, table.row_numbers), _read_table_examples(table, input_spec)
    return itertools.starmap(Query, itertools.zip_longest(names, examples, row_tasks))


def _read_row_tasks(table: tables.Table, task_column: str) -> list[str]:
    return table_cells.parse_names(table, task_column) if table.has_column(task_column) else []


def _read_table_examples(table: tables.Table, input_spec: InputSpec) -> np.ndarray:
    columns, mark = _get_feature_columns(input_spec), input_spec.decimal_mark
    values = column_encoding.read_encoded_columns(table, columns, input_spec.encodings, mark)
    return _preprocess(values, input_spec)


def _check_query_tasks(source_name: str, query_tasks: set[str], tasks: SupportTasks) -> None:
    """A table without the task column stands for one task, of any name."""
    if tasks.names and (unsupported_tasks := query_tasks - tasks.names):
        raise ValueError(
            f"{source_name} has tasks without support rows in the column {tasks.column!r}: "
            f"{format_class_names(unsupported_tasks)}. Add rows of these tasks to the support set, "
            "or remove their queries."
        )
    if len(tasks.names) > 1 and not query_tasks:
        raise ValueError(
            f"{source_name} has no column {tasks.column!r}, but the support set has "
            f"{len(tasks.names)} tasks. Pass a table that names the task of each query."
        )
    if len(query_tasks) > 1 and not tasks.names:
        raise ValueError(
            f"{source_name} has the tasks {format_class_names(query_tasks)}, but the support set "
            f"does not name its tasks. Pass a support table with the column {tasks.column!r}."
        )


def _read_image_support(path: FilePath, input_spec: InputSpec, config: ConfigDict) -> Support:
    assert input_spec.image_format
    return Support(*folders.read_labeled_images(path, input_spec.image_format))


def _read_image_queries(
    path: FilePath, input_spec: InputSpec, tasks: SupportTasks
) -> Iterator[Query]:
    files = (Example(file.location, None, file) for file in folders.list_images(path))
    for example, image in decode_examples(files, input_spec.image_format):
        yield Query(example.label, image)


def _read_npz_support(path: FilePath, input_spec: InputSpec, config: ConfigDict) -> Support:
    arrays = load_arrays(path, "x", "y", has_labels=input_spec.kind != "regression")
    return Support(_preprocess(arrays["x"], input_spec), arrays["y"])


def _read_npz_queries(
    path: FilePath, input_spec: InputSpec, tasks: SupportTasks
) -> Iterator[Query]:
    return _name_by_index(_preprocess(load_arrays(path, "x")["x"], input_spec))


_TABLE_READER = _FileReader(_read_table_support, _read_table_queries)
_IMAGE_READER = _FileReader(_read_image_support, _read_image_queries)
_NPZ_READER = _FileReader(_read_npz_support, _read_npz_queries)
READERS_BY_KIND = {
    "sinusoid": _TABLE_READER,
    "table": _TABLE_READER,
    "regression": _NPZ_READER,
    "features": _NPZ_READER,
    "images": _NPZ_READER,  # Image files also need an image format, to be decoded.
}


def _get_file_reader(path: FilePath, input_spec: InputSpec) -> _FileReader:
    if input_spec.image_format and not str(path).lower().endswith(".npz"):
        return _IMAGE_READER
    return READERS_BY_KIND[input_spec.kind]


def _get_feature_columns(input_spec: InputSpec) -> tuple[str, ...]:
    return input_spec.columns or ("x",)  # The table of a sinusoid has the columns x and y.


def _name_by_index(examples: np.ndarray) -> Iterator[Query]:
    return (Query(str(index), example) for index, example in enumerate(examples))


def _preprocess(raw_examples: np.ndarray, input_spec: InputSpec) -> np.ndarray:
    """Returns uint8 images in the run's format, or standardized features."""
    # A table's encoding takes NaN as a missing value, which `to_examples` rejects.
    has_missing_values = input_spec.encodings and raw_examples.dtype.kind == "f"
    examples = to_examples(
        np.where(np.isnan(raw_examples), 0, raw_examples) if has_missing_values else raw_examples
    )
    if input_spec.has_images and examples.dtype != np.uint8:
        raise ValueError(
            f"The run takes uint8 images, got an array of dtype {raw_examples.dtype} and shape "
            f"{raw_examples.shape}."
        )
    if input_spec.image_format:
        return convert_images(examples, input_spec.image_format)
    if examples.shape[1:] != input_spec.raw_shape:
        raise ValueError(
            f"The run takes examples of shape {input_spec.raw_shape}, got {examples.shape[1:]}."
        )
    # The raw values keep float64 until they are centered.
    return examples if input_spec.has_images else input_spec.standardize(raw_examples.astype(float))
