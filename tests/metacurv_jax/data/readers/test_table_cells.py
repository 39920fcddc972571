"""Tests of parsing a table's numbers and dates."""

import datetime
import math
from pathlib import Path

import numpy as np
import pytest

from metacurv_jax.data.readers import table_cells
from metacurv_jax.data.readers.tables import parse_csv


def parse_table(text):
    return parse_csv(text.encode(), Path("table.csv"), ("x",))


def make_column(cells):
    return parse_table("n\tx\n" + "".join(f"1\t{cell}\n" for cell in cells))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,234", "1,23,456", ".5", "1E3"], [1234.5, 1234, 123456, 0.5, 1000]),
        (["1.234,5", "1.234", "1,5e1", "0,125"], [1234.5, 1234, 15, 0.125]),
        (["1\xa0234,5", "1 234 567", "1’234"], [1234.5, 1234567, 1234]),
        (["−1", "(2.5)", "3-", "１．５"], [-1, -2.5, -3, 1.5]),
        (["$1,200.50", "-$3", "12.5 %"], [1200.5, -3, 0.125]),
        (["TRUE", "false", "Yes", "0"], [1, 0, 1, 0]),
        (["1", "", "NA", "nan", "#N/A"], [1, *[math.nan] * 4]),
    ],
)
def test_number_formats_are_parsed(cells, expected):
    table = make_column(cells)
    assert table_cells.infer_kind(table, "x") == "number"
    np.testing.assert_array_equal(
        table_cells.parse_numbers(table, "x", allow_missing=True), expected
    )


@pytest.mark.parametrize(
    "cell", ["about 3", "#DIV/0!", "inf", "1e999", "1_0", "2,5", "3 kg", "1-2"]
)
def test_stray_text_among_numbers_is_rejected(cell):
    table = make_column(["1.5", "2", cell])
    assert table_cells.infer_kind(table, "x") == "number"
    with pytest.raises(ValueError, match="row 4 of column 'x'"):
        table_cells.parse_numbers(table, "x", allow_missing=True)


def test_names_that_differ_only_in_case_are_rejected_unless_they_are_identifiers():
    cells = ["São Paulo", "Sa\u0303o\xa0Paulo", "00150Gv7qJ", "00150Gv7qj"]
    assert len(set(table_cells.parse_names(make_column(cells), "x"))) == 3
    with pytest.raises(ValueError, match=r"row 3 .* 'north'\. An earlier row has 'North'"):
        table_cells.parse_names(make_column(["North", "north"]), "x")


def test_mixed_currencies_are_rejected():
    with pytest.raises(ValueError, match="mixes the currencies"):
        table_cells.parse_numbers(make_column(["$1", "2 €"]), "x")


@pytest.mark.parametrize(
    ("text", "known_mark", "expected"),
    [
        ("z\tx\n1,5\t1.200\n2,5\t950\n", None, [1200, 950]),
        ('z,x\n1.5,"1,200"\n', None, [1200]),
        ("z\tx\n1\t1.200\n", None, [1.2]),
        ("x\n1,5\n2,5\n", None, [1.5, 2.5]),
        ("z;x\n1;1,125\n", ",", [1.125]),
        ("z;x\n1;1.125\n", ",", [1125]),
        ("z;x\n1;1.125\n", ".", [1.125]),
        ("z,x\n1,1.125\n", ",", [1.125]),
        ("z;x\n1;1,125\n", None, None),
        ("z;x\n1;1,125\n", ".", None),
        ("z;x\n1;1.125\n", None, None),
        ("x\n1.125\n", ",", None),
        ('z,x\n1,"1,234"\n', None, None),
        ('z,x\n"1,5",1.234\n', None, None),
        ("y\tz\tx\n1.5\t1,5\t1.234\n", None, None),
    ],
)
def test_ambiguous_separator_is_resolved_or_rejected(text, known_mark, expected):
    table = parse_table(text)
    if expected:
        assert table_cells.parse_numbers(table, "x", known_mark=known_mark).tolist() == expected
    else:
        with pytest.raises(ValueError, match=r"row 2 of column 'x' .* ambiguous"):
            table_cells.parse_numbers(table, "x", known_mark=known_mark)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01", "2024-01-31T00:00:00Z"],
        ["2024/2/1", "2024-01-31 01:00:00+01:00"],
        ["01/02/2024", "31/01/2024"],
        ["2/1/24", "1/31/2024 12:00 AM"],
        ["01.02.2024", "31.01.2024 00:00"],
        ["1-Feb-24", "January 31, 2024"],
        ["2024-02", "31 Jan 2024"],
    ],
)
def test_date_formats_give_the_same_times(cells):
    table, expected = make_column(cells), datetime.datetime(2024, 2, 1, tzinfo=datetime.UTC)
    assert table_cells.infer_kind(table, "x") == "date"
    assert (table_cells.parse_dates(table, "x") - expected.timestamp()).tolist() == [0, -86400]


def test_ambiguous_date_needs_a_known_order():
    table = make_column(["01/01/1970", "02/01/1970"])
    assert table_cells.parse_dates(table, "x", known_day_first=True).tolist() == [0, 86400]
    with pytest.raises(ValueError, match=r"row 3 .* order of day and month is ambiguous"):
        table_cells.parse_dates(table, "x")


@pytest.mark.parametrize("cell", ["01/31/2024", "30/02/2024", "2024-13-01", "soon"])
def test_invalid_date_is_rejected(cell):
    with pytest.raises(ValueError, match="row 3 of column 'x'"):
        table_cells.parse_dates(make_column(["31/01/2024", cell]), "x")


@pytest.mark.parametrize(
    "cells", [["north", "south", "7"], ["yes", "no", "maybe"], ["36 months", "60 months"]]
)
def test_text_is_categorical(cells):
    assert table_cells.infer_kind(make_column(cells), "x") == "category"
