"""Prints Markdown tables one row at a time, so that each result appears when it is measured."""

import sys


def print_header(*column_names: str) -> None:
    """Prints the header row and the separator row of a table.

    Args:
        *column_names: The name of each column.
    """
    print_row(*column_names)
    print(f"{'|---' * len(column_names)}|", flush=True)


def print_row(*cells: object) -> None:
    """Prints a row with a single write, so that rows from different threads do not interleave.

    Args:
        *cells: The value of each column.
    """
    sys.stdout.write(f"| {' | '.join(map(str, cells))} |\n")
    sys.stdout.flush()
