"""Confidence intervals of metrics, and the ordering of the metrics that select a model."""

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
import scipy  # It imports `scipy.special`, which is slow, on first access.

# +1 if higher is better, -1 if lower is. In order of priority, because every run has a loss.
SELECTION_METRIC_SIGNS = {"accuracy": 1, "return": 1, "loss": -1}


def compute_interval(values: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Computes the mean of `values` and its 95% confidence interval, by Student's t.

    Args:
        values: Independent samples, of shape (count,).

    Returns:
        `mean`, and `ci95`, which is half the interval's width, or NaN for a single sample.
    """
    count, half_width = len(values), math.nan
    if count > 1:
        quantile = scipy.special.stdtrit(count - 1, 0.975)
        half_width = np.std(values, ddof=1) * quantile / math.sqrt(count)
    return {"mean": float(np.mean(values)), "ci95": float(half_width)}


def compute_intervals(metrics: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Returns the `compute_interval` of each of `metrics`, whose values have shape (episodes,)."""
    return {name: compute_interval(values) for name, values in metrics.items()}


def format_interval(statistics: Mapping[str, float | None], format_spec: str) -> str:
    """Formats a mean with its confidence interval.

    Args:
        statistics: The result of `compute_interval`. JSON stores a non-finite number as None.
        format_spec: The format of both numbers.

    Example:
        >>> format_interval({"mean": 0.977, "ci95": 0.003}, ".2%")
        '97.70% ± 0.30%'
    """
    numbers = np.array([statistics["mean"], statistics["ci95"]], float)
    if format_spec == ".4f" and 0 < abs(numbers[0]) < 0.001:  # It would hide a small loss.
        format_spec = ".1e"
    return " ± ".join(format(number, format_spec) for number in numbers)


def get_primary_metric(names: Container[str]) -> str:
    """Returns the selection metric among the metric `names` of stored results."""
    return next((name for name in SELECTION_METRIC_SIGNS if name in names), "loss")


def to_higher_is_better(name: str, value: float) -> float:
    """Returns `value`, negated if the selection metric `name` is better when lower."""
    return SELECTION_METRIC_SIGNS[name] * value
