"""Tests of reading CSV files, workbooks and Parquet data."""

import datetime
import gzip

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from metacurv_jax.data.readers.table_cells import parse_dates, parse_numbers, parse_targets
from metacurv_jax.data.readers.tables import read_table
from tests.helpers import write_bytes

CONTENT = b"task,x,y\n007,1.5,-2\nNA,1200,3\n"
EXPECTED = {"task": ["007", "NA"], "x": [1.5, 1200], "y": [-2, 3]}


def read_columns(path):
    table = read_table(path, expected_columns=("task", "y"))
    values = {"x": parse_numbers(table, "x").tolist(), "y": parse_targets(table, "y").tolist()}
    return {"task": table.get_text_column("task")} | values


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CONTENT, id="plain"),
        pytest.param(
            "\ufeffTask; x ;Y;\r\n007;1,5;-2;\r\n;;;\r\nNA;1200;3;\r\n".encode(), id="semicolon"
        ),
        pytest.param(
            'Measurements\n\ntask\tx\ty\n007\t1.5\t−2\nNA\t"1,200.0"\t3'.encode("utf-16"),
            id="utf16_title",
        ),
        pytest.param(b",task,x,y\r0,007,1.5,-2\r1,NA,1.2e3,3\r", id="index_column"),
        pytest.param(b"task,x,y,\n007,1.5,-2\nNA,1200,3,,\n", id="ragged_rows"),
        pytest.param(
            b'task, x, y\n"007" , 1.5, -2\n"NA", "1,200.0", 3\n', id="spaces_around_quotes"
        ),
        pytest.param(
            b'task,x,y,note\n007,1.5,-2,"one,\ntwo"\nNA,1200,3,5" disk\n', id="quotes_in_text"
        ),
        pytest.param(CONTENT + b"Total,1201.5,1\n", id="total_row"),
    ],
)
def test_csv_dialects_give_the_same_table(tmp_path, content):
    assert read_columns(write_bytes(tmp_path / "table.csv", content)) == EXPECTED


def test_gzipped_csv_is_read_unless_it_is_truncated(tmp_path):
    path, content = tmp_path / "table.csv.gz", gzip.compress(CONTENT)
    assert read_columns(write_bytes(path, content)) == EXPECTED
    with pytest.raises(ValueError, match=r"table\.csv\.gz is truncated"):
        read_columns(write_bytes(path, content[:-9]))


def test_parquet_directory_is_read_with_its_partition_column(tmp_path):
    columns = {"task": ["a", "b"], "x": [1.125, 2.375], "y": [-2, 3]}
    pyarrow.parquet.write_to_dataset(pyarrow.table(columns), tmp_path, partition_cols=["task"])
    (tmp_path / "_SUCCESS").touch()
    assert read_columns(tmp_path) == columns


def test_workbook_is_read_from_the_sheet_with_the_expected_columns(tmp_path):
    rows = [["Report"], [], ["task", "x", "y", "date"], [7, 1.125, True, datetime.date(1970, 1, 2)]]
    path = write_workbook(tmp_path / "table.xlsx", notes=[["task", "owner"]], data=rows)
    assert read_columns(path) == {"task": ["7"], "x": [1.125], "y": [1]}
    table = read_table(path, ("task", "y"))
    assert (table.row_numbers, parse_dates(table, "date").tolist()) == ([4], [86400])


def test_workbook_errors_name_the_cell_or_the_sheets(tmp_path):
    rows = [["task", "x", "y"], ["a", "#DIV/0!", 1]]
    with pytest.raises(ValueError, match="row 2 of column 'x' is '#DIV/0!'"):
        read_columns(write_workbook(tmp_path / "table.xlsx", data=rows))
    with pytest.raises(ValueError, match=r"sheets \['north', 'south'\]"):
        read_columns(write_workbook(tmp_path / "table.xlsx", north=rows, south=rows))
    with pytest.raises(ValueError, match="Cannot read the workbook"):
        read_columns(write_bytes(tmp_path / "table.xlsx", CONTENT))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"task,x,y\n", "no data rows"),
        (b"task,x,y\na,1,2\n\na,NaN,2\n", "row 4 of column 'x' is 'NaN'"),
        (b"task,x,y\na,1\n", "row 2 of column 'y' is empty"),
        (b"task,x\na,1\n", "no columns named 'y'"),
        (b"task,x,x,y\na,1,2,3\n", "2 columns named 'x'"),
        (b"task,x,y\na,1,5,2\n", "row 2 has more cells"),
        (b'task\tx\ty\tnote\na\t1\t2\t"\na\t3\t4\tok\n', "row 2 has an unmatched quote"),
        (b'task,x,y,note\na,1,2,ok\na,1,2,"\na,3,4,"\nb,5,6,ok\n', "row 3 has an unmatched quote"),
        (b'task,x,y,note\na,1,2,"\nb,3,4', "row 2 has an unmatched quote"),
        (b"task,x,y\na,1,2\na,1,3\nTotal,2,5\nb,1,1\nb,1,1\nTotal,2,2\n", "row 4 holds the totals"),
    ],
)
def test_table_errors_report_row_and_column(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_columns(write_bytes(tmp_path / "table.csv", content))


def test_total_row_is_reported_and_a_task_named_total_is_kept(tmp_path, caplog):
    read_columns(write_bytes(tmp_path / "table.csv", CONTENT + b",Grand Total,1\n"))
    assert "Left out row 4" in caplog.text
    content = b"task,x,y\nShell,1,2\nShell,2,3\nTotal,1,4\nTotal,2,6\n"
    assert read_columns(write_bytes(tmp_path / "table.csv", content))["y"] == [2, 3, 4, 6]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("año", "°C", "µg", "m²", "São Paulo", "prix €")),
        *(("Feë Büfî-Giçlöfö", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("магазин", "cp1251"),
        ("店舗の売上", "cp932"),
    ],
)
def test_text_is_decoded_and_a_code_page_is_reported(tmp_path, caplog, text, encoding):
    content = f"task;{text};y\r\na;1,5;2\r\nb;2,5;3\r\n".encode(encoding)
    assert read_table(write_bytes(tmp_path / "table.csv", content), ("task",)).columns[1] == text
    assert ("save the file as UTF-8" in caplog.text) == encoding.startswith("cp")
