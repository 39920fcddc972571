"""The figures that compare settings, each with a band over its seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.reporting.figures import add_legend, make_grid

_MAX_MARKED_POINTS = 30
_DIAGNOSTIC_LABELS = {
    "accuracy": "query accuracy",
    "loss": "query loss",
    "support_loss": "support loss",
    "cosine": "cosine to the total displacement",
    "hessian_norm": "‖Hv‖ along the step",
}
# These describe a step, and start at 1. The others describe an iterate, and start at 0.
_STEP_DIAGNOSTICS = ("cosine", "hessian_norm")


class _Panel(NamedTuple):
    """The axis labels of a panel, and for each setting one array (points, 2) for each seed."""

    x_label: str
    y_label: str
    curves: list[list[np.ndarray]]


def plot_learning_curves(
    records_by_setting: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]],
    training_metric: str,
    validation_metric: str,
    chance: float | None = None,
) -> Figure | None:
    """Plots the metrics of runs against the step and the elapsed time.

    Args:
        records_by_setting: The records of each seed's metrics.jsonl, by the name of the setting.
        training_metric: The name of the training metric to plot, without its prefix.
        validation_metric: The name of the validation metric to plot, without its prefix.
        chance: The validation accuracy of guessing, if all runs have the same one.

    Returns:
        The figure, or None if no curve has two points.
    """

    def make_panel(x_key: str, y_key: str) -> _Panel:
        def get_curve(records: Sequence[Mapping[str, Any]]) -> np.ndarray:
            points = [(record[x_key], record[y_key]) for record in records if y_key in record]
            return np.array(points, float).reshape(-1, 2)

        curves = [list(map(get_curve, seeds)) for seeds in records_by_setting.values()]
        return _Panel(x_key, y_key.replace(".", " "), curves)

    panels = [
        make_panel("step", f"train.{training_metric}"),
        make_panel("step", f"val.{validation_metric}"),
        make_panel("seconds", f"val.{validation_metric}"),
        make_panel("step", "inner.cosine"),
    ]
    figure = _plot_panels(panels, list(records_by_setting), chance)
    for axis in figure.axes if figure else ():
        # The loss of a policy is its negated return, which a logarithmic axis would hide.
        has_negative = any(np.any(np.asarray(line.get_ydata()) < 0) for line in axis.lines)
        if axis.get_ylabel().endswith(" loss") and not has_negative:
            axis.set_yscale("log")
    return figure


def plot_inner_steps(
    diagnostics_by_setting: Mapping[str, Sequence[Mapping[str, Sequence[float]]]],
    query_metric: str,
    chance: float | None = None,
) -> Figure | None:
    """Plots the diagnostics that all runs have against the inner step.

    Args:
        diagnostics_by_setting: Each seed's `Evaluation.diagnose`, by the name of the setting.
        query_metric: The name of the query set's metric to plot.
        chance: As for `plot_learning_curves`.

    Returns:
        As `plot_learning_curves`.
    """

    def make_panel(name: str) -> _Panel:
        def get_curve(diagnostics: Mapping[str, Sequence[float]]) -> np.ndarray:
            steps = np.arange(len(diagnostics[name])) + (name in _STEP_DIAGNOSTICS)
            return np.stack([steps, np.round(diagnostics[name], 5)], axis=1)

        curves = [list(map(get_curve, seeds)) for seeds in diagnostics_by_setting.values()]
        return _Panel("inner step", _DIAGNOSTIC_LABELS.get(name, name), curves)

    panels = [
        make_panel(name)
        for name in (query_metric, "support_loss", *_STEP_DIAGNOSTICS)
        if all(name in values for seeds in diagnostics_by_setting.values() for values in seeds)
    ]
    return _plot_panels(panels, list(diagnostics_by_setting), chance)


def _plot_panels(panels: list[_Panel], labels: list[str], chance: float | None) -> Figure | None:
    panels = [p for p in panels if any(len(curve) > 1 for seeds in p.curves for curve in seeds)]
    if not panels:
        return None
    figure, axes = make_grid(len(panels), len(panels))
    for axis, panel in zip(axes, panels, strict=True):
        for curves in panel.curves:
            # Only a sweep's first seed waits for compilation, so the seeds' times do not align.
            _plot_band(axis, curves[:1] if panel.x_label == "seconds" else curves)
        if chance and panel.y_label.endswith("accuracy"):
            axis.axhline(chance, color="C7", linestyle=":")
            transform = axis.get_yaxis_transform()
            axis.text(
                0.98, chance, "chance", color="C7", ha="right", va="bottom", transform=transform
            )
        axis.set(xlabel=panel.x_label, ylabel=panel.y_label)
        axis.locator_params(axis="x", nbins=5, integer=panel.x_label != "seconds")
    add_legend(figure, labels)
    return figure


def _plot_band(axis: Axes, curves: list[np.ndarray]) -> None:
    """Plots the mean of `curves`, and their range, over those that cover each x."""
    x = np.unique(np.concatenate(curves)[:, 0])
    rows = [
        np.interp(x, curve[:, 0], curve[:, 1], np.nan, np.nan) for curve in curves if len(curve)
    ]
    values = np.ma.masked_invalid(np.reshape(rows, (len(rows), len(x))))
    marker = "." if len(x) < _MAX_MARKED_POINTS else ""
    (line,) = axis.plot(x, values.mean(axis=0), marker=marker)
    if len(rows) > 1:
        low, high = values.min(axis=0), values.max(axis=0)
        axis.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
