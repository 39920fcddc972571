"""Runs a sweep end to end: validates its trials, executes them, and summarizes the results."""

import re
from collections.abc import Mapping
from typing import Any

import jax

from experiments.builders import key_effects
from experiments.builders.evaluation_data import load_recorded_dataset
from experiments.builders.learners import TracedHyperparameters, make_method
from experiments.configuration.options import OPTION_GROUPS
from experiments.configuration.registry import is_import_path
from experiments.storage import work_directory
from experiments.sweeps import slurm, workers
from experiments.sweeps.outputs import SweepOutputs
from experiments.sweeps.slurm_options import parse_slurm_options
from experiments.sweeps.trials import (
    SearchSpace,
    Trial,
    drop_unused_options,
    generate_trials,
    get_error_path,
    has_failed,
    is_finished,
)
from experiments.utils import file_io, runtime

MAX_WORKERS = 1024
_MAX_LISTED_TRIALS = 10


def run_sweep(
    config_name: str,
    overrides: Mapping[str, Any],
    search_space: SearchSpace,
    sweep_directory: file_io.PathLike,
    *,
    shard: str = "0/1",
    max_workers: int | None = None,
    slurm_options: Mapping[str, str] | None = None,
    with_report: bool = False,
    overwrite: bool = False,
) -> None:
    """Runs the unfinished trials of a shard, then writes and prints the summary of all trials.

    Args:
        config_name: The base config, as for `load_config`.
        overrides: Values for every trial, by dotted key.
        search_space: The values that vary between trials.
        sweep_directory: The parent of the trials' work directories and of the summary files.
        shard: `i/n` selects every nth trial, starting at index i.
        max_workers: The maximum number of local worker processes, or None for no limit.
        slurm_options: As for `parse_slurm_options`. Without any, trials run locally.
        with_report: Whether to write `report.html` for the settings that validation selects.
        overwrite: Whether to replace output files that the product did not write.

    Raises:
        ValueError: If an argument or a trial's config is invalid, an output would replace a file of
            the user's, a stored trial has another config or other data, or a trial of the shard is
            unfinished at the end.
    """
    directory = file_io.to_path(sweep_directory)
    _check_worker_count(max_workers, uses_slurm=bool(slurm_options))
    slurm_parameters = parse_slurm_options(slurm_options) if slurm_options else {}
    log_directory = slurm.get_log_directory(directory, slurm_parameters) if slurm_options else None
    trials = generate_trials(config_name, overrides, search_space)
    _configure_jax(trials, with_report)
    trials = drop_unused_options(trials)
    shard_trials = _select_shard(trials, shard)
    settings = key_effects.list_user_settings(config_name, overrides)
    settings |= {**search_space.grid, **search_space.distributions}
    settings.pop("variant", None)
    workdirs = [directory / trial.name for trial in trials]
    key_effects.check_settings(settings, [trial.config for trial in trials], workdirs)
    _check_configs(trials, directory)
    finished = _find_finished_trials(trials, directory)
    pending = [trial for trial in shard_trials if trial.name not in finished]
    outputs = SweepOutputs(directory, trials, with_report, overwrite)
    outputs.check_files(pending)
    _check_datasets(list(finished.values()), directory)

    if pending:
        outputs.mark_unfinished(finished, pending)
        if slurm_options:
            slurm.run_on_slurm(pending, directory, slurm_parameters, overwrite=overwrite)
        else:
            workers.run_local_workers(pending, directory, max_workers, overwrite=overwrite)
        finished = _find_finished_trials(trials, directory)

    print(outputs.write_summary(finished))
    print(f"{len(finished)} of {len(trials)} trials are finished.")
    if finished and with_report:
        print(f"Wrote {outputs.write_report(finished)}")
    if unfinished := [trial for trial in pending if trial.name not in finished]:
        raise ValueError(_describe_unfinished_trials(unfinished, directory, log_directory))


def _check_worker_count(max_workers: int | None, *, uses_slurm: bool) -> None:
    if max_workers is None:
        return
    if uses_slurm:
        raise ValueError(
            "--workers has no effect with --slurm flags. Use --slurm.array_parallelism instead."
        )
    if not 1 <= max_workers <= MAX_WORKERS:
        raise ValueError(f"--workers must be from 1 to {MAX_WORKERS}, got {max_workers}.")


def _configure_jax(trials: list[Trial], with_report: bool) -> None:
    """Prepares this process for the plug-ins that its checks call, which may start a backend."""
    names = {trial.config[key] for trial in trials for key in OPTION_GROUPS.values()}
    if any(is_import_path(name.removeprefix("tfds:")) for name in names):
        jax.config.update("jax_platforms", "cpu")  # The accelerators belong to the workers.
    if with_report:
        runtime.start_jax(trials[0].config)


def _find_finished_trials(trials: list[Trial], directory: file_io.AnyPath) -> dict[str, Trial]:
    return {trial.name: trial for trial in trials if is_finished(trial, directory)}


def _check_configs(trials: list[Trial], sweep_directory: file_io.AnyPath) -> None:
    """Raises for an invalid method or a conflict with a stored trial, before any trial starts."""
    for trial in trials:
        make_method(trial.config, TracedHyperparameters.from_config(trial.config))
        trial_directory = sweep_directory / trial.name
        config = work_directory.inherit_stored_values(trial_directory, trial.config)
        work_directory.check_config(trial_directory, config)


def _check_datasets(finished_trials: list[Trial], sweep_directory: file_io.AnyPath) -> None:
    """Raises if a finished trial's data has changed, because skipping it would then be wrong."""
    distinct_datasets = {}
    for trial in finished_trials:
        data_record = work_directory.read_record(sweep_directory / trial.name)["data"]
        if fingerprint := data_record["fingerprint"]:
            config = work_directory.inherit_stored_values(
                sweep_directory / trial.name, trial.config
            )
            distinct_datasets[config.data.path, fingerprint] = config, data_record
    for config, data_record in distinct_datasets.values():
        load_recorded_dataset(config, data_record)


def _select_shard(trials: list[Trial], shard: str) -> list[Trial]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--shard must be i/n with 0 <= i < n, got {shard!r}.")
    return trials[int(match[1]) :: int(match[2])]


def _describe_unfinished_trials(
    trials: list[Trial], sweep_directory: file_io.AnyPath, log_directory: file_io.AnyPath | None
) -> str:
    failed = {trial.name: trial for trial in trials if has_failed(trial, sweep_directory)}
    sentences = []
    if failed:
        error_path = get_error_path(next(iter(failed.values())), sweep_directory)
        sentences.append(
            f"Failed trials: {_format_names(list(failed))}. Each has an error file, such as "
            f"{error_path}."
        )
    if names := [trial.name for trial in trials if trial.name not in failed]:
        sentences.append(
            f"Trials that were interrupted, or that another job is running: {_format_names(names)}."
        )
        if log_directory:
            sentences.append(f"Slurm's logs are in {log_directory}.")
    return " ".join([*sentences, "Run the command again to resume."])


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_TRIALS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return " ".join(names[:_MAX_LISTED_TRIALS]) + suffix
