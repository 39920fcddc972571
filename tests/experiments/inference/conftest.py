"""A run on a table with every kind of column."""

import numpy as np
import pytest

from tests.experiments.helpers import train_short_run
from tests.experiments.inference.table_rows import make_rows, write_table


@pytest.fixture(scope="session")
def table_run(tmp_path_factory):
    """A linear model, trained on tasks of 3 to 12 rows."""
    directory, offsets = tmp_path_factory.mktemp("table"), np.linspace(5000, 5500, 30)
    rows = [row for i, offset in enumerate(offsets) for row in make_rows(i, offset, 3 + i % 10, i)]
    overrides = {
        "data.path": str(write_table(directory / "dataset.csv", rows)),
        "train.steps": 3000,
        "train.schedule": "cosine",
        "train.tasks": 8,
        "train.rate": 0.01,
        "inner.rate": 0.1,
        "model.depth": 0,
    }
    return train_short_run("table:mlp", directory, overrides)
