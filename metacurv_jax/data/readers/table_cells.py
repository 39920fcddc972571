"""Converts a table's text cells to numbers and dates, with errors that name the row and column."""

import contextlib
import datetime
import itertools
import math
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from metacurv_jax.data.readers.tables import Table, clean_text, fold_text, is_total_label

ColumnKind: TypeAlias = Literal["number", "date", "category"]

_SAMPLE_CELL_COUNT = 200
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "–", "?"}
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0.0),
}

_CURRENCY_SYMBOL = re.compile(r" ?[$€£¥₹₩₽] ?")
_PLAIN_NUMBER_CHARACTERS = re.compile(r"[-+0-9.eE]*")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_NUMBER_WITH_UNIT = re.compile(r"[+-]?\d+([.,]\d+ ?| )[^\d ]{1,4}")
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"""(?P<sign>[+-]?) (?=[{mark}]?\d)
        (?P<integer>\d* | [1-9]\d{{0,2}} (?P<separator>[{separator}'’ ])
            (\d{{3}} (?P=separator))* \d{{3}} | [1-9]\d? ({indian_separator}\d\d)+ ,\d{{3}})
        ([{mark}] (?P<fraction>\d*))? (?P<exponent>e[+-]?\d+)? (?P<percent>[ ]?%)?""",
        re.VERBOSE,
    )
    # Indian digit groups, as in 1,23,456, occur only with a decimal point.
    for mark, separator, indian_separator in ((".", ",", ","), (",", ".", "(?!)"))
}
_DECIMAL_MARK_BY_DELIMITER = {",": ".", ";": ",", None: "."}

_DEFAULT_DATE = datetime.datetime(2000, 1, 1)  # A month without a day stands for its first day.
_TIME = r"([ t,]+\d\d?:\d\d[\d:.]*( ?[ap]m)?( ?(z|utc|gmt|[+-]\d\d(:?\d\d)?))?)?"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)" + _TIME)
_YEAR_FIRST_DATE = re.compile(r"\d{4}([-/.](\d\d?)[-/.]\d\d?|-(0[1-9]|1[0-2]))" + _TIME)
_NAMED_MONTH_DATE = re.compile(
    rf"([a-z]+, )?(\d\d?[- ]{_MONTH}[- ](\d\d)?\d\d|{_MONTH}[- ](\d\d?,? )?\d{{4}}){_TIME}"
)

# Identifiers such as 0015000000Gv7qJ can differ in case alone.
_GENERATED_IDENTIFIER = re.compile(r"(?=.*\d)[\w-]{8,}")

# Each ambiguous column consults all others, which would take quadratic time without this cache.
_marks_by_table = weakref.WeakKeyDictionary[Table, list[str]]()


def infer_kind(table: Table, column: str) -> ColumnKind:
    """Infers what a column holds from its first values.

    Most values decide, so that a stray text among numbers or dates is an error and not a category.

    Args:
        table: The table.
        column: The column name.

    Returns:
        The kind. Booleans, and a column without values, are numbers.
    """
    texts = _sample_texts(table.get_cells(column))
    if all(text in _BOOLEANS or _list_decimal_marks(text) for text in texts):
        return "number"
    if 2 * sum(map(_is_date, texts)) > len(texts):
        return "date"
    numbers = [x for x in texts if _list_decimal_marks(x) or _NUMBER_WITH_UNIT.fullmatch(x)]
    return "number" if 2 * len(numbers) > len(texts) else "category"


def parse_names(table: Table, column: str) -> list[str]:
    """Returns the cells of `column` after `clean_text`.

    Raises:
        ValueError: If a cell is empty, or two names differ only in letter case.
    """
    cells = table.get_text_column(column)
    name_by_cell = {cell: clean_text(cell) for cell in dict.fromkeys(cells)}
    name_by_key: dict[str, str] = {}
    for cell, name in name_by_cell.items():
        first_name = name_by_key.setdefault(name.casefold(), name)
        if first_name != name and not _GENERATED_IDENTIFIER.fullmatch(name):
            explanation = f"An earlier row has {first_name!r}. Use one spelling, or distinct names."
            raise table.make_cell_error(column, cell, explanation)
    return [name_by_cell[cell] for cell in cells]


def find_decimal_mark(table: Table) -> str | None:
    """Returns the decimal mark on which all unambiguous numeric columns agree, or None."""
    marks = _find_table_marks(table)
    return marks[0] if len(marks) == 1 else None


def parse_numbers(
    table: Table, column: str, *, known_mark: str | None = None, allow_missing: bool = False
) -> np.ndarray:
    """Parses a column of numbers or booleans.

    In 1,234 or 1.234, the separator can be a decimal mark or a thousands separator. The column's
    other cells decide, then the other columns, and then `known_mark` and the delimiter.

    Args:
        table: The table.
        column: The column name.
        known_mark: The decimal mark of a related table, such as the one that a run was trained on.
        allow_missing: Whether an empty cell, or a text such as NA, gives NaN instead of an error.

    Returns:
        A float64 array, `(row_count,)`.

    Raises:
        ValueError: If the column is missing or duplicated, or a cell is ambiguous or is not a
            finite number.
    """
    cells = table.get_cells(column)
    mark = _find_column_mark(cells) or _resolve_ambiguous_mark(table, column, known_mark)
    text = "".join(cells)
    if mark == "." and _PLAIN_NUMBER_CHARACTERS.fullmatch(text):
        with contextlib.suppress(ValueError):  # The general path handles missing and bad cells.
            if np.isfinite(values := np.array(cells, float)).all():
                return values
    if len(symbols := {match.strip() for match in _CURRENCY_SYMBOL.findall(text)}) > 1:
        raise ValueError(
            f"In {table.path}, column {column!r} mixes the currencies {sorted(symbols)}. Convert "
            "its values to one currency."
        )
    explanation = f"Enter a finite number without a unit, with the decimal mark {mark!r}."
    return _parse_cells(table, column, lambda x: _parse_number(x, mark), allow_missing, explanation)


def parse_revision_1_numbers(table: Table, column: str) -> np.ndarray:
    """Parses a column as `data.revision=1` did, whose stored runs depend on the exact values.

    Commas are decimal marks unless a cell of the same column has a point or several commas.
    """
    cells = table.get_cells(column)
    has_decimal_point = any("." in cell or cell.count(",") > 1 for cell in cells)

    def parse_number(text: str) -> float:
        text = text.replace("\N{MINUS SIGN}", "-").replace(",", "" if has_decimal_point else ".")
        with contextlib.suppress(ValueError):
            return float(text)
        return math.nan

    return _parse_cells(table, column, parse_number, False, "Enter a finite number.")


def parse_targets(table: Table, column: str, *, known_mark: str | None = None) -> np.ndarray:
    """Parses a column of targets as `parse_numbers` does, and rejects a row of subtotals.

    Such a row starts with a label such as Total, and holds the sum of the rows since the last one.
    """
    targets, start = parse_numbers(table, column, known_mark=known_mark), 0
    labels = [next(filter(None, row), "") for row in table.rows]
    total_labels = set(filter(is_total_label, set(labels)))
    for index in (index for index, label in enumerate(labels) if label in total_labels):
        if index - start > 1 and math.isclose(targets[index], targets[start:index].sum()):
            raise ValueError(
                f"In {table.path}, row {table.row_numbers[index]} holds the totals of the rows "
                "above it. Remove the rows of totals."
            )
        start = index + 1
    return targets


def find_day_first(table: Table, column: str) -> bool | None:
    """Returns whether the day comes first in dates such as 01/02/2024, or None if unknown."""
    for cell in dict.fromkeys(table.get_cells(column)):
        if match := _YEAR_LAST_DATE.fullmatch(fold_text(cell)):
            if int(match[1]) > 12 or match[2] == ".":
                return True
            if int(match[3]) > 12:
                return False
    return None


def parse_dates(table: Table, column: str, *, known_day_first: bool | None = None) -> np.ndarray:
    """Parses a column of dates, which may have times. A time without an offset is taken as UTC.

    Args:
        table: The table.
        column: The column name.
        known_day_first: `find_day_first` of a related table, for a column that does not show it.

    Returns:
        The Unix times in seconds as a float64 array, `(row_count,)`, with NaN for missing values.

    Raises:
        ValueError: If the column is missing or duplicated, or a cell is ambiguous or is not a date.
    """
    day_first = find_day_first(table, column)
    day_first = known_day_first if day_first is None else day_first
    explanation = "Enter a valid date as YYYY-MM-DD."
    if day_first is None:
        explanation += " In a date such as 01/02/2024, the order of day and month is ambiguous."
    return _parse_cells(table, column, lambda x: _parse_date(x, day_first), True, explanation)


def _parse_cells(
    table: Table,
    column: str,
    parse_fn: Callable[[str], float],
    allow_missing: bool,
    explanation: str,
) -> np.ndarray:
    """Calls `parse_fn`, which returns NaN for invalid text, once for each distinct cell."""
    cells = table.get_cells(column)
    value_by_cell = dict.fromkeys(cells, math.nan)
    for cell in value_by_cell:
        if not ((text := fold_text(cell)) in _MISSING_VALUES and allow_missing):
            value_by_cell[cell] = parse_fn(text)
            if not math.isfinite(value_by_cell[cell]):
                raise table.make_cell_error(column, cell, explanation)
    return np.array([value_by_cell[cell] for cell in cells])


def _sample_texts(cells: Iterable[str]) -> list[str]:
    texts = (text for text in map(fold_text, filter(None, cells)) if text not in _MISSING_VALUES)
    return list(itertools.islice(texts, _SAMPLE_CELL_COUNT))


def _parse_number(text: str, mark: str) -> float:
    """Parses the result of `fold_text`. Returns NaN if it is not a number with that mark."""
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    text = _CURRENCY_SYMBOL.sub("", text).replace("\N{MINUS SIGN}", "-")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not (match := _NUMBER_BY_DECIMAL_MARK[mark].fullmatch(text)):
        return math.nan
    parts, digits = match.groupdict(""), "".join(filter(str.isdigit, match["integer"]))
    value = float(f"{parts['sign']}0{digits}.{parts['fraction']}{parts['exponent']}")
    return value / 100 if parts["percent"] else value


def _list_decimal_marks(text: str) -> list[str]:
    """Returns the decimal marks with which `text` is a number, other than a boolean."""
    marks = [mark for mark in ".," if not math.isnan(_parse_number(text, mark))]
    return [] if text in _BOOLEANS else marks


def _find_column_mark(cells: Sequence[str]) -> str | None:
    """Returns the decimal mark of the first number that is valid with only one mark."""
    separated_cells = (cell for cell in cells if "." in cell or "," in cell)
    candidates = itertools.filterfalse(_AMBIGUOUS_NUMBER.fullmatch, separated_cells)  # For speed.
    marks_by_cell = (_list_decimal_marks(fold_text(cell)) for cell in candidates)
    return next((marks[0] for marks in marks_by_cell if len(marks) == 1), None)


def _find_table_marks(table: Table) -> list[str]:
    """Returns the distinct decimal marks of the numeric columns."""
    if table not in _marks_by_table:
        columns = ([row[index] for row in table.rows] for index in range(len(table.columns)))
        numeric_columns = (x for x in columns if all(map(_list_decimal_marks, _sample_texts(x))))
        _marks_by_table[table] = list(set(filter(None, map(_find_column_mark, numeric_columns))))
    return _marks_by_table[table]


def _resolve_ambiguous_mark(table: Table, column: str, known_mark: str | None) -> str:
    """Chooses the decimal mark of a column in which no cell determines it."""
    separated_cells = [cell for cell in table.get_cells(column) if "." in cell or "," in cell]
    cell = next((x for x in separated_cells if _list_decimal_marks(fold_text(x))), None)
    if cell is None:
        return "."
    separator = "." if "." in cell else ","
    usual_mark = _DECIMAL_MARK_BY_DELIMITER.get(table.delimiter)
    if table.delimiter is None and separator == ".":  # The cell was a binary number.
        return "."
    if table_marks := _find_table_marks(table):
        # A comma-delimited file with decimal commas is too unusual to turn 1.234 into 1234.
        if table_marks == [separator] or (len(table_marks) == 1 and usual_mark != separator):
            return table_marks[0]
    elif known_mark and known_mark in (separator, usual_mark):
        return known_mark
    elif separator == "." and (usual_mark or known_mark or ".") == ".":
        return "."
    raise table.make_cell_error(
        column,
        cell,
        f"That is ambiguous: {separator!r} can be a decimal mark or a thousands separator. Remove "
        "thousands separators, and write decimals with a point in a comma-delimited file.",
    )


def _is_date(text: str) -> bool:
    patterns = (_YEAR_FIRST_DATE, _YEAR_LAST_DATE, _NAMED_MONTH_DATE)
    return any(pattern.fullmatch(text) for pattern in patterns)


def _parse_date(text: str, day_first: bool | None) -> float:
    """Parses the result of `fold_text`. Returns NaN if it is invalid or ambiguous."""
    import dateutil.parser  # Only date columns need it.

    if not _is_date(text):
        return math.nan
    # dateutil would swap the day and the month of a date that is invalid in the expected order.
    if (match := _YEAR_FIRST_DATE.fullmatch(text)) and int(match[2] or 1) > 12:
        return math.nan
    if match := _YEAR_LAST_DATE.fullmatch(text):
        if int(match[3 if day_first else 1]) > 12:
            return math.nan
        if day_first is None and int(match[1]) != int(match[3]):
            return math.nan
    try:
        try:  # This is much faster than dateutil.
            time = datetime.datetime.fromisoformat(text.upper())
        except ValueError:
            time = dateutil.parser.parse(
                text.upper(), default=_DEFAULT_DATE, dayfirst=bool(match and day_first)
            )
    except (ValueError, OverflowError):
        return math.nan
    return (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)).timestamp()
