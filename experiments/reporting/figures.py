"""The figures of a report, plotted from plain arrays."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MAX_FACTOR_COLUMNS = 5


class SinusoidFit(NamedTuple):
    """One task's curves over `inputs`, each of shape (points, 1), and its support set."""

    inputs: np.ndarray
    targets: np.ndarray
    before_adaptation: np.ndarray
    after_adaptation: np.ndarray
    support: tuple[Any, Any]


class Trajectories(NamedTuple):
    """One task's rollouts, each of shape (time, rollouts, 2), and its goal if it has one."""

    before_adaptation: np.ndarray
    after_adaptation: np.ndarray
    goal: np.ndarray | None


def plot_sinusoid_fits(fits: Sequence[SinusoidFit]) -> Figure:
    """Plots each of `fits` in a panel."""
    figure, axes = make_grid(len(fits), len(fits))
    for axis, fit in zip(axes, fits, strict=True):
        axis.plot(fit.inputs, fit.targets, "k:")
        axis.plot(fit.inputs, fit.before_adaptation, "C7--")
        axis.plot(fit.inputs, fit.after_adaptation, "C0")
        axis.plot(*fit.support, "C3o")
    add_legend(figure, ["target", "before adaptation", "after adaptation", "support"])
    return figure


def plot_trajectories(tasks: Sequence[Trajectories]) -> Figure:
    """Plots the rollouts of each of `tasks` in a panel."""
    figure, axes = make_grid(len(tasks), len(tasks))
    for axis, task in zip(axes, tasks, strict=True):
        for positions, color in ((task.before_adaptation, "C7"), (task.after_adaptation, "C0")):
            # NaN separates the rollouts within one line, so that they share a legend entry.
            padded = np.pad(positions, ((0, 1), (0, 0), (0, 0)), constant_values=np.nan)
            axis.plot(*padded.swapaxes(0, 1).reshape(-1, 2).T, color, linewidth=0.7)
        if task.goal is not None:
            axis.plot(*task.goal, "C3*", markersize=14)
            limit = max(0.8, 1.2 * float(np.abs(task.goal).max()))
            axis.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    add_legend(figure, ["before adaptation", "after adaptation", "goal"][: len(axes[0].lines)])
    return figure


def plot_image_episode(
    support: Sequence[tuple[np.ndarray, str]], queries: Sequence[tuple[np.ndarray, str, bool]]
) -> Figure:
    """Plots a row of support images above a row of queries. Incorrect predictions are red.

    Args:
        support: Each image, of shape (height, width, channels), and its label.
        queries: Each image, its predicted label, and whether that is correct.
    """
    column_count = max(len(support), len(queries))
    figure, axes = make_grid(2 * column_count, column_count, panel_size=1.4)
    for axis in axes:
        axis.set_axis_off()
    for axis, (image, label) in zip(axes, support, strict=False):
        axis.imshow(image.squeeze(), cmap="gray")
        axis.set_title(_wrap_title(label), size=8, parse_math=False)
    for axis, (image, label, is_correct) in zip(axes[column_count:], queries, strict=False):
        symbol, color = ("✓", "C2") if is_correct else ("✗", "C3")
        axis.imshow(image.squeeze(), cmap="gray")
        axis.set_title(_wrap_title(f"{symbol} {label}"), size=8, color=color, parse_math=False)
    return figure


def plot_factors(factors: Mapping[str, np.ndarray]) -> Figure:
    """Plots M − I for each of `factors`, which are square matrices, with separate color scales."""
    figure, axes = make_grid(len(factors), min(len(factors), _MAX_FACTOR_COLUMNS), panel_size=2.4)
    for axis, (name, factor) in zip(axes, factors.items(), strict=True):
        difference = factor - np.eye(len(factor))
        limit = np.abs(difference).max() or 1
        figure.colorbar(axis.imshow(difference, cmap="RdBu_r", vmin=-limit, vmax=limit), shrink=0.7)
        axis.set_title(f"{name} ({len(factor)})", size=9, parse_math=False)
        axis.set(xticks=[], yticks=[])
    return figure


def _wrap_title(text: str) -> str:
    return textwrap.fill(_to_printable(text), width=20, max_lines=3, placeholder="…")


def _to_printable(name: str) -> str:
    """Escapes the bytes of a file name that is not UTF-8, which Matplotlib cannot render."""
    return name.encode(errors="backslashreplace").decode()


def make_grid(
    panel_count: int, column_count: int, panel_size: float = 3.2
) -> tuple[Figure, list[Axes]]:
    """Returns a figure with `panel_count` panels of `panel_size` inches, and their axes."""
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((panel_size * column_count, panel_size * row_count + 0.3), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    return figure, axes


def add_legend(figure: Figure, labels: list[str]) -> None:
    """Labels the lines of the first panel of `figure`, below all panels."""
    max_column_count = 4 if max(map(len, labels)) < 25 else 2
    legend = figure.legend(
        figure.axes[0].lines[: len(labels)],
        list(map(_to_printable, labels)),
        loc="outside lower center",
        ncols=min(len(labels), max_column_count),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # The name of a run may contain dollar signs.
