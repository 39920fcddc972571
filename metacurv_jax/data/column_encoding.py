"""The encoding of a table's feature columns as the inputs of a model.

It has two stages. Reading gives one float64 *value* for each cell: the number, the Unix time
of a date, or the index of a category, and NaN if the cell is missing or its category is unknown.
`expand_values` turns values into features with array operations alone, so it can be exported.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metacurv_jax.data.readers import table_cells
from metacurv_jax.data.readers.table_cells import ColumnKind
from metacurv_jax.data.readers.tables import Table, fold_text

log = logging.getLogger(__name__)

MAX_CATEGORY_COUNT = 100

_DAY_SECONDS = 86_400
_YEAR_SECONDS = 365.2425 * _DAY_SECONDS
_PERIOD_SECONDS = {"day": _DAY_SECONDS, "year": _YEAR_SECONDS}


class ColumnEncoding(NamedTuple):
    """The features of one column, which `fit_column` chooses from the training rows.

    Attributes:
        kind: A number gives itself, a date its time in years, and a category a one-hot vector.
        categories: The known categories, after `fold_text` and without a final period. An empty
            cell is the category `""`.
        cycles: The periodic features of a date. `"week"` is a one-hot weekday, and `"day"` and
            `"year"` are the sine and cosine of the phase.
        day_first: Whether the training table wrote dates as day/month/year. None if unknown.
        has_missing_indicator: Whether a last feature is 1 for a missing number or date.
    """

    kind: ColumnKind = "number"
    categories: tuple[str, ...] = ()
    cycles: tuple[str, ...] = ()
    day_first: bool | None = None
    has_missing_indicator: bool = False


class Column(NamedTuple):
    """An encoding, and the values of a table's rows under it, `(row_count,)`."""

    encoding: ColumnEncoding
    values: np.ndarray


def read_encoded_columns(
    table: Table,
    columns: Sequence[str],
    encodings: Sequence[ColumnEncoding],
    decimal_mark: str | None,
) -> np.ndarray:
    """Reads a new table for a trained model, and logs the cells for which it has no feature.

    Args:
        table: The table.
        columns: The names of the feature columns.
        encodings: The encoding of each column. If it is empty, every cell must be a number.
        decimal_mark: The decimal mark of the training table, if it is known.

    Returns:
        The values, `(row_count, len(columns))`.

    Raises:
        ValueError: If a column is missing, or a cell does not match the kind of its column.
    """
    if not encodings:
        return np.column_stack([table_cells.parse_numbers(table, column) for column in columns])
    values = []
    for column, encoding in zip(columns, encodings, strict=True):
        values.append(_read_values(table, column, encoding, decimal_mark))
        row_indices = np.flatnonzero(np.isnan(values[-1]))
        if len(row_indices) and not encoding.has_missing_indicator:
            log.warning(
                "In %s, column %r is missing or unknown to the model in %d rows, such as %r in "
                "row %d. Those cells get the training mean.",
                *(table.path, column, len(row_indices)),
                *(table.get_cells(column)[row_indices[0]][:80], table.row_numbers[row_indices[0]]),
            )
    return np.column_stack(values)


def read_new_column(table: Table, column: str) -> Column:
    """Infers the kind of a column, and reads it with every text as a category.

    Raises:
        ValueError: If the column is missing, or a cell does not match the inferred kind.
    """
    encoding = ColumnEncoding(table_cells.infer_kind(table, column))
    if encoding.kind == "category":
        encoding = encoding._replace(categories=tuple(sorted(set(_fold_cells(table, column)))))
    elif encoding.kind == "date":
        encoding = encoding._replace(day_first=table_cells.find_day_first(table, column))
    return Column(encoding, _read_values(table, column, encoding, None))


def fit_column(column: Column, rows_by_task: Sequence[np.ndarray]) -> Column | None:
    """Chooses the features of a column from the training tasks alone.

    Args:
        column: The result of `read_new_column`.
        rows_by_task: The row indices of each training task.

    Returns:
        The final encoding with the values of all rows, or None if the column is of no use.
    """
    if column.encoding.kind == "category":
        return _fit_categories(column, rows_by_task)
    values = column.values[np.concatenate(rows_by_task)]
    if (is_missing := np.isnan(values)).all():
        return None
    cycles = _select_cycles(values[~is_missing]) if column.encoding.kind == "date" else ()
    encoding = column.encoding._replace(cycles=cycles, has_missing_indicator=bool(is_missing.any()))
    return Column(encoding, column.values)


def expand_values(values: Any, encodings: Sequence[ColumnEncoding]) -> Any:
    """Computes the features of rows, before they are centered and scaled.

    Args:
        values: A NumPy or JAX array, `(row_count, len(encodings))`.
        encodings: The encoding of each column.

    Returns:
        An array of the same library and dtype, `(row_count, feature_count)`. The features of a
        missing value are NaN, except for its indicator.
    """
    xp = values.__array_namespace__()
    blocks = [_expand_column(values[:, i : i + 1], x) for i, x in enumerate(encodings)]
    return xp.concat(blocks, axis=1)


def fit_standardization(
    values: np.ndarray, encodings: Sequence[ColumnEncoding]
) -> tuple[list[float], list[float]]:
    """Computes the mean and the scale of each feature of `expand_values`.

    Only numbers and times are scaled to unit variance. Booleans, indicators and phases already
    have a fixed range, and scaling would amplify a rare one.

    Args:
        values: The training rows, `(row_count, len(encodings))`.
        encodings: The encoding of each column.

    Returns:
        The means and the scales.
    """
    means, scales = [], []
    for column_values, encoding in zip(values.T, encodings, strict=True):
        features = _expand_column(column_values[:, None], encoding)
        first_feature = features[~np.isnan(column_values), 0]
        is_scaled = np.ptp(first_feature) > 0 and not np.isin(first_feature, (0, 1)).all()
        means += np.nanmean(features, axis=0).tolist()
        scales += [float(first_feature.std()) if is_scaled else 1.0]
        scales += [1.0] * (features.shape[1] - 1)
    return means, scales


def _read_values(
    table: Table, column: str, encoding: ColumnEncoding, decimal_mark: str | None
) -> np.ndarray:
    if encoding.kind == "number":
        return table_cells.parse_numbers(table, column, known_mark=decimal_mark, allow_missing=True)
    if encoding.kind == "date":
        return table_cells.parse_dates(table, column, known_day_first=encoding.day_first)
    index_by_category = {name: index for index, name in enumerate(encoding.categories)}
    return np.array([index_by_category.get(x, math.nan) for x in _fold_cells(table, column)], float)


def _select_cycles(times: np.ndarray) -> tuple[str, ...]:
    days = np.unique(times // _DAY_SECONDS)
    is_observed = {
        "day": np.ptp(times % _DAY_SECONDS) > 0,
        # The weekday of a weekly or monthly series is constant or arbitrary.
        "week": len(days) > 1 and np.median(np.diff(days)) < 7,
        # Over less than a year, the seasons cannot be told from the trend.
        "year": np.ptp(days) >= 364,
    }
    return tuple(name for name in is_observed if is_observed[name])


def _fit_categories(column: Column, rows_by_task: Sequence[np.ndarray]) -> Column | None:
    """Keeps the most frequent of the categories that occur in several training tasks.

    A text that occurs in only one task says nothing about a new task, and would let the model
    memorize the training tasks instead of adapting to them. If such texts fill most of the
    non-empty cells, the column holds identifiers or free text.
    """
    texts, indices = np.array(column.encoding.categories, object), column.values.astype(int)
    row_counts = np.bincount(indices[np.concatenate(rows_by_task)], minlength=len(texts))
    task_indices = np.concatenate([np.unique(indices[rows]) for rows in rows_by_task])
    shared = np.flatnonzero(np.bincount(task_indices) > 1)
    kept = np.sort(shared[np.argsort(-row_counts[shared], kind="stable")[:MAX_CATEGORY_COUNT]])
    row_counts[texts == ""] = 0
    if len(kept) < 2 or 2 * row_counts[kept].sum() < row_counts.sum():
        return None
    new_values = np.full(len(texts), math.nan)
    new_values[kept] = np.arange(len(kept))
    return Column(ColumnEncoding("category", tuple(texts[kept])), new_values[indices])


def _expand_column(values: Any, encoding: ColumnEncoding) -> Any:
    xp = values.__array_namespace__()
    is_missing = xp.isnan(values)

    def encode_one_hot(indices: Any, count: int) -> Any:
        matches = indices == np.arange(count, dtype=np.float32)[None]
        is_known = xp.any(matches, axis=1, keepdims=True)
        return xp.where(is_known, matches.astype(values.dtype), math.nan)

    if encoding.kind == "category":
        return encode_one_hot(values, len(encoding.categories))
    blocks = [values / _YEAR_SECONDS if encoding.kind == "date" else values]
    for cycle in encoding.cycles:
        if cycle == "week":
            blocks.append(encode_one_hot(values // _DAY_SECONDS % 7, 7))
        else:
            phases = values % _PERIOD_SECONDS[cycle] * (2 * math.pi / _PERIOD_SECONDS[cycle])
            blocks += [xp.sin(phases), xp.cos(phases)]
    if encoding.has_missing_indicator:
        blocks.append(is_missing.astype(values.dtype))
    return xp.concat(blocks, axis=1)


def _fold_cells(table: Table, column: str) -> list[str]:
    cells = table.get_cells(column)
    text_by_cell = {cell: fold_text(cell).removesuffix(".") for cell in set(cells)}
    return [text_by_cell[cell] for cell in cells]
