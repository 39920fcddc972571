"""Rows whose target is a task's offset, plus 30 for each second, plus 100 in the north."""

import numpy as np

from tests.helpers import write_bytes


def make_rows(task, offset, row_count, seed=0):
    """The columns `date` and `noise` have no effect on the target, and `noise` has empty cells."""
    generator = np.random.default_rng(seed)
    for seconds, is_north, day in generator.integers((10, 2, 9), size=(row_count, 3)):
        cells = f"{10**9 + seconds},{'north' if is_north else 'south'},2026-01-0{day + 1}"
        noise = generator.choice(["", "1", "2"])
        yield f"{task},{cells},{noise},{offset + 30 * seconds + 100 * is_north}"


def write_table(path, rows):
    return write_bytes(path, "\n".join(["task,time,region,date,noise,target", *rows]).encode())
