"""Reads a CSV file, a workbook or Parquet data as a table of text cells.

`table_cells` converts the cells to numbers, dates and categories.
"""

import csv
import dataclasses
import functools
import gzip
import io
import itertools
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from metacurv_jax.data.files import expand_existing_path

log = logging.getLogger(__name__)

_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROW_COUNT = 20

# A few accented letters do not identify a code page, so Latin text is taken to be Windows-1252.
# Other scripts have whole words of non-ASCII bytes, and are detected among all encodings.
_LATIN_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NON_LATIN_WORD = re.compile(rb"[\x80-\xff]{3}")
_NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f]\w{0,20}")

_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\x1a\u200b\ufeff"))
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_TOTAL_LABEL = re.compile(
    r"((grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt(ergebnis)?|итого|合计|合計):?"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A table of text cells. Column lookup ignores case and surrounding whitespace.

    Attributes:
        path: The source file, for error messages.
        columns: The column names.
        rows: The data rows, each with a cell for every column.
        row_numbers: The one-based number of each data row. Except in Parquet, it counts the header
            and skipped rows, as a spreadsheet does.
        delimiter: The delimiter of a CSV file. None if the file stores numbers in binary.
    """

    path: Path
    columns: list[str]
    rows: list[list[str]]
    row_numbers: list[int]
    delimiter: str | None = None

    def has_column(self, column: str) -> bool:
        """Returns whether the table has a column named `column`."""
        return fold_text(column) in self._indices_by_name

    def get_cells(self, column: str) -> list[str]:
        """Returns the cell of each row in `column`.

        Raises:
            ValueError: If the column is missing or duplicated.
        """
        indices = self._indices_by_name.get(fold_text(column), [])
        if (match_count := len(indices)) != 1:
            raise ValueError(
                f"{self.path} has {match_count or 'no'} columns named {column!r}, but exactly one "
                f"is required. Its columns are {self.columns}."
            )
        return [row[indices[0]] for row in self.rows]

    def get_text_column(self, column: str) -> list[str]:
        """Returns the cell of each row in `column`, none of which may be empty.

        Raises:
            ValueError: If the column is missing or duplicated, or has an empty cell.
        """
        cells = self.get_cells(column)
        if "" in cells:
            raise self.make_cell_error(column, "", "Enter a value or remove the row.")
        return cells

    def get_other_columns(self, *columns: str) -> list[str]:
        """Returns the non-empty column names that are not in `columns`, in table order."""
        excluded_names = set(map(fold_text, columns))
        return [name for name in self.columns if name and fold_text(name) not in excluded_names]

    def make_cell_error(self, column: str, cell: str, explanation: str) -> ValueError:
        """Returns an error that names the first row in which `column` has the text `cell`."""
        row_number = self.row_numbers[self.get_cells(column).index(cell)]
        content = repr(cell[:80]) if cell else "empty"
        return ValueError(
            f"In {self.path}, row {row_number} of column {column!r} is {content}. {explanation}"
        )

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.columns):
            indices_by_name.setdefault(fold_text(name), []).append(index)
        return indices_by_name


def clean_text(text: str) -> str:
    """Returns `text` in Unicode NFC, without invisible characters and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE_CHARACTERS).split())


def fold_text(text: str) -> str:
    """Returns `clean_text(text)` in a form that compares equal in any case and width."""
    return clean_text(text).translate(_FULL_WIDTH_TO_ASCII).casefold()


def is_total_label(text: str) -> bool:
    """Returns whether `text` is a word with which spreadsheets label a row of sums."""
    return bool(_TOTAL_LABEL.fullmatch(fold_text(text)))


def read_table(path: str | Path, expected_columns: Sequence[str], *, revision: int = 2) -> Table:
    """Reads a table in the format that the suffix of `path` names. The default is CSV.

    A last row of totals is left out with a warning.

    Args:
        path: A CSV file, which may be gzipped, a workbook, or a Parquet file or directory.
        expected_columns: Column names, which identify the header row and a workbook's sheet.
        revision: As for `parse_csv`. With 1, a row of totals is kept.

    Returns:
        The table, which has at least one row.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file cannot be parsed, or has no data row.
    """
    path = expand_existing_path(path)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _PARQUET_SUFFIXES:
        table = _read_parquet(path)
    elif suffix in _WORKBOOK_SUFFIXES:
        table = _read_workbook(path, expected_columns)
    else:
        content = _read_gzip(path) if suffix == ".gz" else path.read_bytes()
        table = parse_csv(content, path, expected_columns, revision=revision)
    return _drop_total_row(table) if revision > 1 else table


def parse_csv(
    content: bytes, path: Path, expected_columns: Sequence[str], *, revision: int = 2
) -> Table:
    """Parses a CSV file, and detects its encoding, delimiter and header row.

    Args:
        content: The content of the file.
        path: The source file, for error messages.
        expected_columns: The header is the first row that contains the most of these names.
        revision: 1 gives the cells on which a run of that `data.revision` was trained: it has no
            preferred code page, and does not check for stray quotes.

    Returns:
        The non-empty rows after the header. Short rows are padded with empty cells.

    Raises:
        ValueError: If the content is not text, there is no header or no data row, a row is longer
            than the header, or a stray quote joins rows.
    """
    text = _decode_text(content, path, revision)
    delimiter, header_index, header = _find_header(
        {delimiter: _parse_rows(text, delimiter, path) for delimiter in _DELIMITERS},
        path,
        expected_columns,
    )
    if len(header) == 1:  # A single column needs no delimiter, so a comma belongs to a number.
        delimiter = "\t"
    # The added blank line becomes an empty row, unless it is inside quotes.
    rows = list(_parse_rows(text + "\n\n", delimiter, path))
    if revision > 1:
        _check_quotes(rows, len(header), delimiter, path)
    return _make_table(path, rows, header_index, delimiter)


def _make_table(
    path: Path, rows: Sequence[list[str]], header_index: int, delimiter: str | None = None
) -> Table:
    header, data_rows, row_numbers = [name.strip() for name in rows[header_index]], [], []
    for row_number, row in enumerate(rows[header_index + 1 :], start=header_index + 2):
        row[:] = map(str.strip, row)  # In place, so that a large table is in memory only once.
        if any(row[len(header) :]):
            raise ValueError(
                f"In {path}, row {row_number} has more cells ({len(row)}) than the header "
                f"({len(header)}). Quote cells that contain the delimiter {delimiter!r}."
            )
        if any(row):
            row.extend([""] * (len(header) - len(row)))
            data_rows.append(row)
            row_numbers.append(row_number)
    if not data_rows:
        raise ValueError(f"{path} has a header but no data rows.")
    return Table(path, header, data_rows, row_numbers, delimiter)


def _drop_total_row(table: Table) -> Table:
    """A label that also occurs in an earlier row is the name of a task or of a category."""
    *earlier_rows, last_row = table.rows
    column_index, label = next(((i, cell) for i, cell in enumerate(last_row) if cell), (0, ""))
    if len(earlier_rows) < 2 or not is_total_label(label):
        return table
    if any(row[column_index] == label for row in earlier_rows):
        return table
    log.warning("Left out row %d of %s, which holds totals.", table.row_numbers[-1], table.path)
    return dataclasses.replace(table, rows=earlier_rows, row_numbers=table.row_numbers[:-1])


def _read_gzip(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or is not a gzip file. Write it again.") from error


def _decode_text(content: bytes, path: Path, revision: int) -> str:
    import chardet  # Only CSV files need it.

    is_latin = revision > 1 and not _NON_LATIN_WORD.search(content)
    candidates = _LATIN_ENCODINGS if is_latin else None
    detection = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=candidates)
    encoding = detection["encoding"] or "utf-8"
    try:
        text = content.decode(encoding, errors="strict" if revision > 1 else "replace")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in a supported encoding. Save it as CSV in UTF-8, or as .xlsx."
        ) from error
    is_unicode = text.isascii() or encoding.lower().startswith("utf")
    if not is_unicode and (word := _NON_ASCII_WORD.search(text)):
        log.warning(
            "Decoded %s as %s, with text such as %r. If that is wrong, save the file as UTF-8.",
            *(path, encoding, word[0]),
        )
    return text


def _find_header(
    rows_by_key: Mapping[str, Iterable[list[str]]], path: Path, expected_columns: Sequence[str]
) -> tuple[str, int, list[str]]:
    """Returns the key, index and cells of the first row that matches the most expected names."""
    expected_names = set(map(fold_text, expected_columns))
    candidates = [
        (len(expected_names.intersection(map(fold_text, row))), key, row_index, row)
        for key, rows in rows_by_key.items()
        for row_index, row in enumerate(itertools.islice(rows, _HEADER_SEARCH_ROW_COUNT))
        if any(row)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty.")
    match_count, key, row_index, row = max(candidates, key=lambda candidate: candidate[0])
    if not match_count:
        raise ValueError(
            f"{path} has no column named {expected_columns[0]!r}. Its first row is "
            f"{','.join(row)[:200]!r}."
        )
    return key, row_index, row


def _parse_rows(text: str, delimiter: str, path: Path) -> Iterator[list[str]]:
    # pyarrow.csv can only reject or skip a row of a different length, such as one with a trailing
    # delimiter, and it does not recognize a quote after a space.
    stream, row_count = io.StringIO(text, newline=None), 0
    try:
        for row in csv.reader(stream, delimiter=delimiter, skipinitialspace=True):
            row_count += 1
            yield row
    except csv.Error as error:  # The rest of a large file exceeds the size limit of a cell.
        raise _make_quote_error(path, row_count + 1) from error


def _check_quotes(rows: Sequence[list[str]], column_count: int, delimiter: str, path: Path) -> None:
    """Rejects a quote that never closes, or that joins lines which are complete rows."""
    for row_number, row in enumerate(rows, start=1):
        lines = delimiter.join(row).split("\n")
        if len(lines) > 1 and sum(line.count(delimiter) >= column_count - 1 for line in lines) > 1:
            raise _make_quote_error(path, row_number)
    if rows[-1]:
        raise _make_quote_error(path, len(rows))


def _make_quote_error(path: Path, row_number: int) -> ValueError:
    return ValueError(
        f"In {path}, row {row_number} has an unmatched quote, which would join the following rows "
        'into one cell. Remove it, or write a literal quote as """".'
    )


def _read_workbook(path: Path, expected_columns: Sequence[str]) -> Table:
    import python_calamine  # Only this format needs it.

    def format_cell(value: object) -> str:
        if isinstance(value, python_calamine.CellError):
            return value.value
        # A workbook stores every number as a float, including the name of the task 7.
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)

    rows_by_sheet = {}
    try:
        with path.open("rb") as stream, python_calamine.load_workbook(stream) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                rows_by_sheet[name] = [list(map(format_cell, row)) for row in rows]
    except python_calamine.CalamineError as error:
        raise ValueError(f"Cannot read the workbook {path}: {error}. Save it again.") from error
    name, header_index, _ = _find_header(rows_by_sheet, path, expected_columns)
    expected_names = set(map(fold_text, expected_columns))
    matching_sheets = [
        name
        for name, rows in rows_by_sheet.items()
        if any(
            expected_names <= set(map(fold_text, row)) for row in rows[:_HEADER_SEARCH_ROW_COUNT]
        )
    ]
    if len(matching_sheets) > 1:
        raise ValueError(
            f"The sheets {matching_sheets} of {path} all have the columns "
            f"{list(expected_columns)}. Put all rows in one sheet, or save one as a separate file."
        )
    return _make_table(path, rows_by_sheet[name], header_index)


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet  # Slow to import, and only this format needs it.

    try:
        values_by_column = pyarrow.parquet.read_table(path).to_pydict()
    except (ValueError, pyarrow.ArrowException) as error:
        raise ValueError(
            f"{path} is truncated, or is neither a Parquet file nor a directory of Parquet files."
        ) from error
    rows = [
        ["" if value is None else str(value) for value in row]
        for row in zip(*values_by_column.values(), strict=True)
    ]
    if not rows:
        raise ValueError(f"{path} has no data rows.")
    return Table(path, list(values_by_column), rows, list(range(1, len(rows) + 1)))
