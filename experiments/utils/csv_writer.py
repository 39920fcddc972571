"""Formats CSV whose text cells a spreadsheet does not evaluate as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Sequence


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats a table as CSV.

    Args:
        header: The column names.
        rows: The cells of each row. Floats get 9 significant digits, and None is an empty cell.
            Text that could start a formula, such as `=SUM(1)`, gets a leading apostrophe.

    Returns:
        The header and the rows, each terminated by a line feed.
    """
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in (header, *rows))
    return stream.getvalue()


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}"
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value):
        is_signed_number = re.fullmatch(r"[+-]\d+(\.\d+)?", value)
        return value if is_signed_number else f"'{value}"
    return value
