"""Compares a sweep's trials. Every selection among them uses validation scores only."""

import dataclasses
import functools
import html
import io
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from tabulate import tabulate

from experiments.configuration.loading import flatten_config
from experiments.storage import schema
from experiments.sweeps.trials import Trial
from experiments.utils import file_io, scoring
from experiments.utils.csv_writer import to_csv

Interval: TypeAlias = dict[str, float]  # `mean`, and the 95% half-width `ci95`.

CSV_FILE = "summary.csv"
MARKDOWN_FILE = "summary.md"

# The keys under comparison. Among rows that agree on them, validation selects the other keys.
_COMPARED_KEYS = re.compile(
    r"variant|method|loss|model\.normalization|(data|eval|loss_options)\..*"
)
# The keys that determine the test episodes. Two rows must agree on them to be paired.
_EPISODE_KEY_PREFIXES = (
    *("data.", "eval.data."),
    *("eval.ways", "eval.shots", "eval.seed", "eval.episodes"),
)
_SCORE_COLUMNS = ("val", "test", "difference")
_INTERVAL_FIELDS = ("mean", "ci95")


@dataclasses.dataclass(frozen=True)
class Row:
    """The finished trials that differ only in their seed.

    Attributes:
        settings: The values of the swept keys, without `seed`.
        group_key: Equal for the rows among which validation selects one.
        episode_key: Equal for rows that have the same test episodes.
        loss_key: Equal for rows that have the same loss function.
        extra_metrics: The metrics that get their own test column, if the results have them.
        workdirs: The work directory of each seed.
    """

    settings: dict[str, Any]
    group_key: tuple[Any, ...]
    episode_key: tuple[Any, ...]
    loss_key: str
    extra_metrics: tuple[str, ...]
    workdirs: dict[int, file_io.AnyPath]

    @property
    def first_seed(self) -> int:
        """The seed of the row's first trial."""
        return next(iter(self.workdirs))

    @property
    def metric(self) -> str:
        """The name of the primary metric: `accuracy`, `return` or `loss`."""
        return scoring.get_primary_metric(self._results[0]["test"])

    @property
    def pairing_key(self) -> tuple[Any, ...]:
        """Equal for rows whose test scores measure the same quantity on the same episodes."""
        return self.episode_key, self.loss_key if self.metric == "loss" else self.metric

    def compute_test_intervals(self) -> dict[str, Interval]:
        """Returns the column `test`, and `test_<name>` for each of `extra_metrics`.

        An interval is over seeds, or over episodes if there is only one seed.
        """
        names = (name for name in self.extra_metrics if name in self._results[0]["test"])
        columns = {"test": self.metric} | {f"test_{name}": name for name in names}
        return {
            column: scoring.compute_interval(
                self.read_seed_scores("test", metric)
                if len(self.workdirs) > 1
                else self.read_episode_scores(self.first_seed, metric)
            )
            for column, metric in columns.items()
        }

    def read_seed_scores(self, split: str, metric: str | None = None) -> list[float]:
        """Reads each seed's mean of a metric.

        Args:
            split: `"val"` or `"test"`.
            metric: Its name, or None for the primary metric.

        Returns:
            One score per seed, with NaN for a score that was not finite.
        """
        scores = []
        for results in self._results:
            entry = results[split][metric or self.metric]
            score = entry["mean"] if split == "test" else entry
            scores.append(np.nan if score is None else score)
        return scores

    def read_episode_scores(self, seed: int, metric: str | None = None) -> np.ndarray:
        """Reads a metric of each test episode.

        Args:
            seed: A key of `workdirs`.
            metric: Its name, or None for the primary metric.

        Returns:
            The scores, shape `(episodes,)`.
        """
        content = (self.workdirs[seed] / schema.TEST_EPISODES_FILE).read_bytes()
        return np.load(io.BytesIO(content))[metric or self.metric]

    @functools.cached_property
    def _results(self) -> list[dict[str, Any]]:
        return [file_io.read_json(path / schema.RESULTS_FILE) for path in self.workdirs.values()]


def group_trials(trials: list[Trial], sweep_directory: file_io.AnyPath) -> list[Row]:
    """Groups the trials that differ only in their seed.

    Args:
        trials: Finished trials.
        sweep_directory: The parent of their work directories.

    Returns:
        The rows, in the order of their first trials.
    """
    rows: dict[str, Row] = {}
    for trial in trials:
        settings, values = _get_row_settings(trial), flatten_config(trial.config)
        group_key = (
            *(repr(item) for item in settings.items() if _COMPARED_KEYS.fullmatch(item[0])),
            bool(trial.config.shot.weight),
            bool(trial.config.shot.pretrain_steps),
        )
        episode_key = tuple(
            repr(value)
            for key, value in values.items()
            if key.startswith(_EPISODE_KEY_PREFIXES) and key != "data.augment"
        )
        loss_key = repr((values["loss"], values["loss_options"]))
        # Regression reports the squared error if it trains with another loss.
        extra_metrics = *(x.rpartition(":")[2] for x in values["eval.metrics"]), "squared_error"
        row = Row(settings, group_key, episode_key, loss_key, extra_metrics, {})
        row = rows.setdefault(repr(settings), row)
        row.workdirs[trial.config.seed] = sweep_directory / trial.name
    return list(rows.values())


def select_best_rows(rows: list[Row]) -> list[Row]:
    """Selects the row with the best mean validation score in each group.

    Args:
        rows: The result of `group_trials`.

    Returns:
        One row per `group_key`, in the order of the groups' first rows.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[row.group_key].append(row)
    return [max(group, key=_compute_selection_score) for group in groups.values()]


def compute_paired_difference(row: Row, baseline: Row) -> Interval | None:
    """Computes `row`'s test score minus `baseline`'s, on the same episodes and seeds.

    Args:
        row: A row.
        baseline: A row with the same `pairing_key`.

    Returns:
        The interval over the common seeds, or over episodes if there is only one such seed. None if
        `row` is `baseline`, or they have no seed in common.
    """
    seeds = sorted(set(row.workdirs) & set(baseline.workdirs))
    if row is baseline or not seeds:
        return None
    differences = [
        row.read_episode_scores(seed) - baseline.read_episode_scores(seed) for seed in seeds
    ]
    return scoring.compute_interval(
        differences[0] if len(seeds) == 1 else np.mean(differences, axis=1)
    )


def build_summary_records(
    rows: list[Row], unfinished_trials: Sequence[Trial] = ()
) -> list[dict[str, Any]]:
    """Builds the summary table.

    Only the rows that validation selects get a test score, so that nobody selects on test scores.

    Args:
        rows: The result of `group_trials`.
        unfinished_trials: The sweep's other trials, which are counted but have no scores.

    Returns:
        For each setting: the swept keys, `seeds`, `unfinished` if any trial is, `metric`, and an
        `Interval` or None under `val`, `test`, `difference` and each `test_<name>`. The
        difference is to the first selected row with the same `pairing_key`.
    """
    unfinished_settings = list(map(_get_row_settings, unfinished_trials))
    unfinished_counts = Counter(map(repr, unfinished_settings))
    all_settings = [*(row.settings for row in rows), *unfinished_settings]
    template = dict.fromkeys(key for settings in all_settings for key in settings) | {"seeds": 0}
    if unfinished_trials:
        template["unfinished"] = 0
    template |= dict.fromkeys(("metric", *_SCORE_COLUMNS))
    records = {repr(settings): template | settings for settings in all_settings}
    for name, count in unfinished_counts.items():
        records[name]["unfinished"] = count
    for row in rows:
        validation = scoring.compute_interval(row.read_seed_scores("val"))
        values = {"seeds": len(row.workdirs), "metric": row.metric, "val": validation}
        records[repr(row.settings)] |= values
    baselines: dict[tuple[Any, ...], Row] = {}
    for row in select_best_rows(rows):
        record = records[repr(row.settings)]
        record |= row.compute_test_intervals()
        baseline = baselines.setdefault(row.pairing_key, row)
        record["difference"] = compute_paired_difference(row, baseline)
    columns = dict.fromkeys(column for record in records.values() for column in record)
    return [columns | record for record in records.values()]


def format_summary(records: list[dict[str, Any]]) -> tuple[str, dict[str, bytes]]:
    """Formats the summary table.

    Args:
        records: The result of `build_summary_records`, with at least one record.

    Returns:
        The table as plain text for a terminal, and the contents of `CSV_FILE` and `MARKDOWN_FILE`.
    """
    header = list(records[0])
    cells = [[_format_cell(record, column) for column in header] for record in records]
    escaped_cells = [list(map(_escape_markdown, row_cells)) for row_cells in cells]
    markdown = tabulate(escaped_cells, header, "github", disable_numparse=True)
    texts = {CSV_FILE: _format_csv(records), MARKDOWN_FILE: f"{markdown}\n"}
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    plain_text = tabulate(cells, header, disable_numparse=True)
    return plain_text.encode(errors="backslashreplace").decode(), contents


def _get_row_settings(trial: Trial) -> dict[str, Any]:
    return {key: value for key, value in trial.settings.items() if key != "seed"}


def _is_score_column(column: str) -> bool:
    return column in _SCORE_COLUMNS or column.startswith("test_")


def _compute_selection_score(row: Row) -> float:
    score = scoring.to_higher_is_better(row.metric, float(np.mean(row.read_seed_scores("val"))))
    return float(np.nan_to_num(score, nan=-np.inf))


def _format_csv(records: list[dict[str, Any]]) -> str:
    """Gives each field of an interval its own column."""
    label_columns = [column for column in records[0] if not _is_score_column(column)]
    score_fields = list(itertools.product(filter(_is_score_column, records[0]), _INTERVAL_FIELDS))
    header = [*label_columns, *(f"{column}_{field}" for column, field in score_fields)]
    rows = (
        [record[column] for column in label_columns]
        + [_get_finite_value(record[column], field) for column, field in score_fields]
        for record in records
    )
    return to_csv(header, rows)


def _format_cell(record: dict[str, Any], column: str) -> str:
    if not _is_score_column(column):
        return "" if record[column] is None else str(record[column])
    format_spec = ".2%" if column in _SCORE_COLUMNS and record["metric"] == "accuracy" else ".3f"
    values = [_get_finite_value(record[column], field) for field in _INTERVAL_FIELDS]
    if format_spec == ".3f" and values[0] and abs(values[0]) < 0.01:  # It would hide a small loss.
        format_spec = ".2e"
    return " ± ".join(format(value, format_spec) for value in values if value is not None)


def _get_finite_value(interval: Interval | None, field: str) -> float | None:
    return interval[field] if interval and np.isfinite(interval[field]) else None


def _escape_markdown(text: str) -> str:
    return re.sub(r"([|\\`*\[\]])", r"\\\1", html.escape(text))
