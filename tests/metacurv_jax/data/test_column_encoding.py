"""Tests of the features of a table's columns."""

import datetime
from pathlib import Path

import numpy as np
import pytest

from metacurv_jax.data import column_encoding
from metacurv_jax.data.readers.tables import Table


def fit_cells(cells, training_count=None):
    """Fits a column whose first `training_count` cells alternate between two training tasks."""
    table = Table(
        Path("table.csv"), ["x"], [[cell] for cell in cells], list(range(len(cells))), ","
    )
    rows = np.arange(training_count or len(cells))
    column = column_encoding.read_new_column(table, "x")
    return column_encoding.fit_column(column, [rows[::2], rows[1::2]])


def test_categories_ignore_case_and_come_from_the_training_rows():
    column = fit_cells(["Oak", " oak.", "", "", "Elm", "ＥＬＭ", "ash", "ash"], training_count=6)
    assert column.encoding.categories == ("", "elm", "oak")
    np.testing.assert_array_equal(column.values, [2, 2, 0, 0, 1, 1, np.nan, np.nan])


def test_only_the_most_frequent_categories_are_kept():
    cells = [f"c{index}" for index in range(150) for _ in range(2 if index < 50 else 4)]
    assert set(fit_cells(cells).encoding.categories) == {f"c{index}" for index in range(50, 150)}


@pytest.mark.parametrize(
    ("interval_hours", "count", "expected"),
    [(1, 20, ("day",)), (24, 30, ("week",)), (24, 400, ("week", "year")), (168, 60, ("year",))],
)
def test_dates_get_the_cycles_that_they_cover(interval_hours, count, expected):
    start, interval = datetime.datetime(2024, 1, 1), datetime.timedelta(hours=interval_hours)
    cells = [str(start + index * interval) for index in range(count)]
    assert fit_cells(cells).encoding.cycles == expected


def test_date_features_match_the_calendar():
    encoding = column_encoding.ColumnEncoding("date", (), ("day", "week"), None, True)
    values = np.array([[86400 * 9.25], [np.nan]])  # Saturday, 10 January 1970, 06:00.
    saturday = [0, 0, 1, 0, 0, 0, 0]  # The epoch is a Thursday.
    expected = [[9.25 / 365.2425, 1, 0, *saturday, 0], [*[np.nan] * 10, 1]]
    np.testing.assert_allclose(
        column_encoding.expand_values(values, [encoding]), expected, atol=1e-12
    )


def test_rare_boolean_is_not_amplified():
    values = np.column_stack([np.arange(1000) == 0, np.arange(1000) % 2 * 10.0])
    means, scales = column_encoding.fit_standardization(
        values, [column_encoding.ColumnEncoding()] * 2
    )
    assert (means, scales) == ([0.001, 5], [1, 5])
