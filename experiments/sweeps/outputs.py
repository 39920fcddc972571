"""The files that a sweep writes beside its trials' runs: summaries, the report and error files."""

import dataclasses
import functools
import re
from collections.abc import Mapping

from experiments.storage import schema, work_directory
from experiments.sweeps import summary
from experiments.sweeps.trials import Trial, get_error_path
from experiments.utils import file_io

REPORT_FILE = "report.html"
# Release 0.1.0 did not record its outputs, so they are recognized by their content.
_UNRECORDED_OUTPUT_PATTERNS = {
    summary.CSV_FILE: rb".*seeds,metric,val_mean,.*,difference_ci95\n(?s:.*)",
    summary.MARKDOWN_FILE: rb".*\| seeds +\| metric .*\n(\|.*\n)+",
    REPORT_FILE: rb"<!doctype html>(?s:.*)<title>metacurv-jax report</title>(?s:.*)",
    schema.TRIAL_ERROR_FILE: rb".*\n",
}


@dataclasses.dataclass(frozen=True)
class SweepOutputs:
    """The writer of one launch's outputs. Each method takes the finished trials by name.

    Attributes:
        directory: The parent of the trials' work directories.
        trials: All trials of the sweep, in every shard.
        with_report: Whether the launch writes `REPORT_FILE`.
        overwrite: Whether to replace files that the product did not write.
    """

    directory: file_io.AnyPath
    trials: list[Trial]
    with_report: bool
    overwrite: bool

    def check_files(self, pending_trials: list[Trial]) -> None:
        """Raises ValueError if the launch, which runs `pending_trials`, may not write a file."""
        self._record_released_outputs()
        names = [summary.CSV_FILE, summary.MARKDOWN_FILE, *[REPORT_FILE] * self.with_report]
        error_paths = [get_error_path(trial, self.directory) for trial in pending_trials]
        for path in [*(self.directory / name for name in names), *error_paths]:
            file_io.check_output(path, overwrite=self.overwrite, inputs=self._inputs)

    def mark_unfinished(self, finished: Mapping[str, Trial], pending_trials: list[Trial]) -> None:
        """Removes the old scores and errors of `pending_trials`, in case the launch is killed."""
        self.write_summary(finished)
        for trial in pending_trials:
            get_error_path(trial, self.directory).unlink(missing_ok=True)
        result_paths = (self.directory / x.name / schema.RESULTS_FILE for x in pending_trials)
        if self._has_own_report() and any(path.exists() for path in result_paths):
            from experiments.reporting import html_report  # Matplotlib is slow to import.

            notice = "The sweep was extended, and is unfinished. Run it again with --report."
            self._write_file(REPORT_FILE, html_report.render_page(notice=notice))

    def write_summary(self, finished: Mapping[str, Trial]) -> str:
        """Writes the summary files, and returns the table as plain text."""
        rows = summary.group_trials(list(finished.values()), self.directory)
        unfinished = [trial for trial in self.trials if trial.name not in finished]
        text, contents = summary.format_summary(summary.build_summary_records(rows, unfinished))
        for name, content in contents.items():
            self._write_file(name, content)
        return text

    def write_report(self, finished: Mapping[str, Trial]) -> file_io.AnyPath:
        """Writes the report of the settings that validation selects, and returns its path."""
        from experiments.reporting import html_report  # Matplotlib is slow to import.

        rows = summary.group_trials(list(finished.values()), self.directory)
        workdirs = [
            path for row in summary.select_best_rows(rows) for path in row.workdirs.values()
        ]
        path = self.directory / REPORT_FILE
        return html_report.write_report(workdirs, path, overwrite=self.overwrite)

    @functools.cached_property
    def _inputs(self) -> set[str]:
        configs = (trial.config for trial in self.trials)
        return {path for x in configs for path in (x.data.path, x.eval.data.path) if path}

    def _write_file(self, name: str, content: bytes) -> None:
        path = self.directory / name
        file_io.write_output(path, content, overwrite=self.overwrite, inputs=self._inputs)

    def _has_own_report(self) -> bool:
        path = self.directory / REPORT_FILE
        try:
            file_io.check_output(path)
        except ValueError:
            return False
        return path.exists()

    def _record_released_outputs(self) -> None:
        """Lets a sweep of release 0.1.0 resume, the first time that this release opens it."""
        if (self.directory / file_io.MARKER_DIRECTORY).exists():
            return
        workdirs = [self.directory / trial.name for trial in self.trials]
        if not any(map(work_directory.predates_output_records, workdirs)):
            return
        paths = [self.directory / x for x in (summary.CSV_FILE, summary.MARKDOWN_FILE, REPORT_FILE)]
        for path in [*paths, *(get_error_path(trial, self.directory) for trial in self.trials)]:
            pattern = _UNRECORDED_OUTPUT_PATTERNS[path.name]
            if path.is_file() and re.fullmatch(pattern, content := path.read_bytes()):
                file_io.record_output(path, content)
