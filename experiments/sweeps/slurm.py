"""Runs a sweep's trials as a Slurm job array."""

import logging
import shlex
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import submitit

from experiments.sweeps.trials import Trial
from experiments.sweeps.workers import run_worker
from experiments.utils import file_io

log = logging.getLogger(__name__)

_REQUEUE_SIGNAL_TIMEOUT_SECONDS = 120
_MAX_REQUEUE_COUNT = 1000


class SlurmJob(submitit.helpers.Checkpointable):
    """A job that submitit requeues after a preemption or a timeout."""

    def __call__(self, trial: Trial, sweep_directory: str, overwrite: bool) -> None:
        """Runs or resumes one trial.

        Args:
            trial: The trial.
            sweep_directory: The absolute path or the URL of the parent of its work directory.
            overwrite: As for `workers.run_trials`.
        """
        try:
            run_worker([trial], sweep_directory, overwrite=overwrite)
        except SystemExit as exit_request:
            # The run has saved. Stay alive for Slurm's SIGKILL, or for the signal that requeues.
            if exit_request.code == 128 + signal.SIGTERM:
                time.sleep(_REQUEUE_SIGNAL_TIMEOUT_SECONDS)
            raise


def get_log_directory(sweep_directory: file_io.AnyPath, parameters: Mapping[str, Any]) -> Path:
    """Returns the directory of the jobs' scripts and logs, which Slurm needs on a file system.

    Args:
        sweep_directory: The parent of the trials' work directories.
        parameters: The result of `parse_slurm_options`.

    Returns:
        The parameter `folder`, or else `slurm` in a local `sweep_directory`, or else `slurm` in the
        current directory.

    Raises:
        ValueError: If `folder` is remote.
    """
    default = "slurm" if file_io.is_remote(sweep_directory) else sweep_directory / "slurm"
    directory = str(parameters.get("folder", default))
    if file_io.is_remote(directory):
        raise ValueError(
            f"Slurm cannot write its logs to --slurm.folder={directory}. Use a directory that the "
            "nodes share."
        )
    return Path(file_io.resolve_path(directory))


def run_on_slurm(
    trials: list[Trial],
    sweep_directory: file_io.AnyPath,
    parameters: Mapping[str, Any],
    *,
    overwrite: bool = False,
) -> None:
    """Submits one job per trial as a job array, and waits for all of them.

    Args:
        trials: At least one trial.
        sweep_directory: The parent of the trials' work directories.
        parameters: The result of `parse_slurm_options`.
        overwrite: As for `workers.run_trials`.

    Raises:
        ValueError: If a parameter is unknown, or Slurm is not installed or rejects the jobs.
    """
    executor = _make_executor(get_log_directory(sweep_directory, parameters), dict(parameters))
    location = str(file_io.resolve_path(sweep_directory))
    try:
        jobs = executor.map_array(
            SlurmJob(), trials, [location] * len(trials), [overwrite] * len(trials)
        )
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"Slurm rejected the jobs. Check the --slurm flags. {error}") from error
    log.info("Waiting for Slurm job %s, which continues if this command exits.", jobs[0].job_id)
    for job in jobs:
        job.wait()


def _make_executor(log_directory: Path, parameters: dict[str, Any]) -> submitit.SlurmExecutor:
    parameters.pop("folder", None)
    max_requeue_count = parameters.pop("max_num_timeout", _MAX_REQUEUE_COUNT)
    python_command = parameters.pop("python", None)
    # Plug-ins and relative paths resolve in the launch directory, even if `setup` leaves it.
    parameters["setup"] = [*parameters.get("setup", ()), f"cd {shlex.quote(str(Path.cwd()))}"]
    try:
        executor = submitit.SlurmExecutor(log_directory, max_requeue_count, python=python_command)
    except RuntimeError as error:
        raise ValueError("Slurm's srun is not on the PATH. Remove the --slurm flags.") from error
    executor.update_parameters(**parameters)
    return executor
