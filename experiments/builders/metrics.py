"""The metrics that a config's `eval.metrics` adds to those of its task type."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from ml_collections import ConfigDict

from experiments.configuration.registry import bind_plugin

# Maps the predictions and the targets of one episode's queries to a number.
Metric: TypeAlias = Callable[[np.ndarray, np.ndarray], float]

# The other entries that results.json may have beside these metrics.
_RESERVED_NAMES = ("loss", "accuracy", "squared_error", "steps")


def load_metrics(config: ConfigDict) -> dict[str, Metric]:
    """Imports each function of `config.eval.metrics`, under its own name.

    Raises:
        ValueError: If a function does not exist, has another signature, or its name is taken.
    """
    metrics: dict[str, Metric] = {}
    for import_path in config.eval.metrics:
        name = import_path.rpartition(":")[2]
        if name in (*metrics, *_RESERVED_NAMES):
            raise ValueError(
                f"eval.metrics cannot add {import_path}, because the name {name!r} is taken. "
                "Rename the function."
            )
        metrics[name] = bind_plugin("eval.metrics", import_path, None, "predictions", "targets")
    return metrics
