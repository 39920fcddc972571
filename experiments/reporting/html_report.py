"""Renders the results and figures of runs as one self-contained HTML file."""

import base64
import io
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from experiments.builders.evaluation_data import load_recorded_dataset
from experiments.builders.learners import TracedHyperparameters
from experiments.configuration.loading import flatten_config
from experiments.loops.evaluation import Evaluation, format_difference
from experiments.loops.training import TRAINING
from experiments.reporting import curves
from experiments.reporting.run_figures import (
    CaptionedFigure,
    plot_curvature,
    plot_example_episodes,
)
from experiments.runs import Run
from experiments.storage import work_directory
from experiments.storage.metrics_log import read_metrics
from experiments.storage.run_outputs import list_data_paths
from experiments.utils import errors, file_io

log = logging.getLogger(__name__)

_TEMPLATE_PATH = Path(__file__).with_name("report.html")


class _SettingAnalysis(NamedTuple):
    """The first seed's figures, and each seed's inner-loop diagnostics if they are available."""

    figures: list[CaptionedFigure]
    diagnostics: list[dict[str, list[float]]]


def write_report(
    workdirs: Sequence[file_io.PathLike], output_path: file_io.PathLike, *, overwrite: bool = False
) -> file_io.AnyPath:
    """Writes a report that compares runs.

    Its episodes come from the validation split, so it reveals no test data. If a run's data or
    checkpoint is unavailable, a note replaces the figures that need it.

    Args:
        workdirs: The work directory of each run.
        output_path: The HTML file to write. It never replaces a file of the runs or of their data.
        overwrite: Whether to replace a file that the product did not write.

    Returns:
        `output_path`.

    Raises:
        ValueError: If a directory holds no run, or `output_path` may not be replaced.
    """
    output_path = file_io.to_path(output_path)
    paths = list(map(file_io.resolve_path, workdirs))
    runs = {name: Run(path) for name, path in zip(_name_runs(paths), paths, strict=True)}
    inputs = [path for run in runs.values() for path in _list_inputs(run)]
    file_io.check_output(output_path, overwrite=overwrite, inputs=inputs)
    settings = _group_seeds(runs)
    analyses = {name: _analyze_setting(name, seeds) for name, seeds in settings.items()}
    sections = [
        ("Training", _plot_comparisons(settings, analyses)),
        *((name, analysis.figures) for name, analysis in analyses.items()),
    ]
    table = [_make_table_row(name, run) for name, run in runs.items()]
    page = render_page(
        table=table,
        baseline_table=[
            row for name, run in runs.items() for row in _list_baseline_rows(name, run)
        ],
        sections=sections,
        configs={name: file_io.to_json(run.config.to_dict(), 2) for name, run in runs.items()},
    )
    file_io.write_output(output_path, page, overwrite=overwrite, inputs=inputs)
    return output_path


def render_page(**variables: Any) -> bytes:
    """Renders `report.html` with the variables of `write_report`, or with only a `notice`."""
    template = jinja2.Template(_TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    return template.render(encode_png=_encode_png, **variables).encode(errors="backslashreplace")


def _name_runs(paths: Sequence[file_io.AnyPath]) -> list[str]:
    """Returns each path relative to the common parent, if local and remote paths have one."""
    parts = [PurePath(str(path)).parts for path in paths]
    columns = zip(*(path_parts[:-1] for path_parts in parts), strict=False)
    start = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))
    return ["/".join(x[start:]) for x in parts] if start else list(map(str, paths))


def _list_inputs(run: Run) -> list[file_io.PathLike]:
    return [*work_directory.list_run_paths(run.workdir), *list_data_paths(run.config)]


def _analyze_setting(name: str, runs: Sequence[Run]) -> _SettingAnalysis:
    """Plots the first of `runs`, which differ only in their seed, and diagnoses all of them."""
    run, run_figures, diagnostics = runs[0], [], []
    try:
        run_figures = plot_curvature(run)
        dataset = load_recorded_dataset(run.config, run.data_record)
        hyperparameters = TracedHyperparameters.from_config(run.config)
        validation = Evaluation(run.config, dataset, "val")
        diagnostics = [validation.diagnose(each.meta, hyperparameters) for each in runs]
        run_figures = plot_example_episodes(run, dataset) + run_figures
    except (ValueError, OSError) as error:  # The data or a plug-in may be on another machine.
        log.warning("Some figures of %s are missing: %s", name, errors.format_error(error))
        run_figures.append(CaptionedFigure(f"Some figures are missing: {error}", None))
    return _SettingAnalysis(run_figures, diagnostics)


def _plot_comparisons(
    settings: Mapping[str, Sequence[Run]], analyses: Mapping[str, _SettingAnalysis]
) -> list[CaptionedFigure]:
    runs = [run for seeds in settings.values() for run in seeds]
    records = {
        name: [[x for x in read_metrics(run.workdir) if x["phase"] == TRAINING] for run in seeds]
        for name, seeds in settings.items()
    }
    diagnostics = {name: values for name, (_, values) in analyses.items() if values}
    training_metric = _get_common_metric(run.task_type.training_metric for run in runs)
    metric = _get_common_metric(run.task_type.selection_metric for run in runs)
    way_counts = {run.config.data.ways for run in runs}
    chance = 1 / way_counts.pop() if len(way_counts) == 1 else None
    note = " A line is the mean over seeds, with their range. The time panel shows the first seed."
    note *= len(settings) < len(runs)
    comparisons = [
        CaptionedFigure(
            f"Learning curves.{note}",
            curves.plot_learning_curves(records, training_metric, metric, chance),
        ),
        CaptionedFigure(
            "The inner loop of the best checkpoint, averaged over validation episodes.",
            curves.plot_inner_steps(diagnostics, metric, chance),
        ),
    ]
    return [comparison for comparison in comparisons if comparison.figure]


def _group_seeds(runs: Mapping[str, Run]) -> dict[str, list[Run]]:
    """Returns the runs that differ only in their seed, by a label for each group."""
    groups: dict[str, list[str]] = {}
    for name, run in runs.items():
        groups.setdefault(repr(flatten_config(run.config) | {"seed": None}), []).append(name)
    return {
        names[0] + f" and {len(names) - 1} more" * (len(names) > 1): [runs[x] for x in names]
        for names in groups.values()
    }


def _get_common_metric(names: Iterable[str]) -> str:
    """Returns the name if all are equal, and otherwise "loss", which every task type reports."""
    distinct_names = set(names)
    return distinct_names.pop() if len(distinct_names) == 1 else "loss"


def _make_table_row(name: str, run: Run) -> list[str]:
    config = run.config
    method = config.method
    if options := config.method_options.items():
        method += f" ({', '.join(f'{key}={value}' for key, value in options)})"
    if config.shot.weight or config.shot.pretrain_steps:
        method += " + SHOT"
    test_metrics = "The run is unfinished."
    step_count = config.train.steps
    if results := work_directory.read_current_results(run.workdir):
        test_metrics, step_count = run.task_type.format_metrics(results["test"]), results["step"]
    settings = config.data.name, config.model.normalization, str(step_count)
    return [name, method, *settings, test_metrics]


def _list_baseline_rows(name: str, run: Run) -> list[list[str]]:
    results, task_type = work_directory.read_current_results(run.workdir) or {}, run.task_type
    return [
        [
            *(name, baseline, task_type.format_metrics(scores)),
            format_difference(results["baseline_differences"][baseline], task_type),
        ]
        for baseline, scores in results.get("baselines", {}).items()
    ]


def _encode_png(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return base64.b64encode(stream.getvalue()).decode()
