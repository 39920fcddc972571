"""Regression tasks from a CSV, .xlsx or Parquet table, with a column that names each row's task.

    python -m experiments.main --config=table --config.data.path=FILE.csv \\
        --config.data.task=COLUMN --config.data.target=COLUMN

The model is a ridge head on the columns and on an MLP's features, and starts at empirical-Bayes
ridge regression. The variant `mlp` adapts an MLP with MC2 instead.

All other columns are features, unless `data.features` lists the feature columns.
docs/tables.md describes how numbers, dates, categories and empty cells are encoded.
"""

from ml_collections import ConfigDict

from experiments.recipes import Settings, configure

_SHARED_SETTINGS = {
    "data.name": "table",
    "data.shots": 5,
    "model.width": 64,
    "inner.rate": 0.01,
    "train.steps": 20_000,
    "train.tasks": 16,
    "train.clip_norm": 10.0,
    "execution.cpu_devices": 1,
}
_VARIANTS: dict[str, Settings] = {
    "": {
        "method": "ridge",
        "model.name": "wide_deep",
        "model.head": "ridge",
        "train.early_stopping": 10,
        "eval.every": 100,
    },
    "mlp": {"model.name": "mlp"},
}


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    return configure(_SHARED_SETTINGS, variant, _VARIANTS)
