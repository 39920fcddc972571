"""Runs a sweep's trials in this process, or in one worker process per local device."""

import contextlib
import ctypes
import errno
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import connection
from typing import Any, NamedTuple

from tqdm import tqdm

from experiments.builders.learners import get_program_key
from experiments.loops.experiment import Experiment
from experiments.storage import schema, work_directory
from experiments.sweeps.trials import Trial, get_error_path, has_failed, is_finished
from experiments.utils import errors, file_io, runtime

log = logging.getLogger(__name__)


class _DeviceAssignment(NamedTuple):
    """A worker's `CUDA_VISIBLE_DEVICES` and CPU affinity. None leaves either unrestricted."""

    gpus: str | None = None
    cores: list[int] | None = None


class _Worker(NamedTuple):
    """A running process. `trial_index` is a shared index into `trials`, or -1 between trials."""

    process: multiprocessing.process.BaseProcess
    devices: _DeviceAssignment
    trials: list[Trial]
    trial_index: Any


def run_trials(
    trials: list[Trial],
    sweep_directory: file_io.AnyPath,
    trial_index: Any = None,
    *,
    overwrite: bool = False,
) -> None:
    """Runs, in this process, each trial that has not finished or failed, and is not locked.

    Trials with the same program key share one dataset and one compilation. A trial's exception is
    written to its `error.txt`, and does not stop the other trials unless the disk is full.

    Args:
        trials: The trials.
        sweep_directory: The parent of their work directories.
        trial_index: A `multiprocessing.Value` that holds the index of the running trial, or -1.
        overwrite: Whether a trial may replace files that the product did not write.
    """
    trial_index = ctypes.c_int() if trial_index is None else trial_index
    program_key, experiment = None, None
    for index, trial in sorted(enumerate(trials), key=lambda pair: get_program_key(pair[1].config)):
        trial_directory = sweep_directory / trial.name
        with contextlib.ExitStack() as stack:
            try:
                lock_directory = trial_directory / schema.TRIAL_LOCK_DIRECTORY
                stack.enter_context(work_directory.lock_workdir(lock_directory))
                if has_failed(trial, sweep_directory) or is_finished(trial, sweep_directory):
                    continue
                trial_index.value = index
                log.info("Trial %s", trial.name)
                config = work_directory.inherit_stored_values(trial_directory, trial.config)
                if experiment is None or program_key != get_program_key(config):
                    experiment = None  # Frees the previous dataset before the next one loads.
                    program_key, experiment = get_program_key(config), Experiment(config)
                experiment.run(config, trial_directory, overwrite=overwrite)
            except work_directory.WorkdirLockedError:
                pass
            except Exception as error:
                if errors.is_disk_full(error):
                    raise
                _record_failure(trial, sweep_directory, errors.format_error(error))
            trial_index.value = -1


def run_worker(
    trials: list[Trial], sweep_directory: str, trial_index: Any = None, *, overwrite: bool = False
) -> None:
    """Sets up a new process's logging and JAX, and calls `run_trials` with these arguments."""
    runtime.configure_logging()
    runtime.start_jax(max(trials, key=lambda trial: trial.config.train.tasks).config)
    run_trials(trials, file_io.to_path(sweep_directory), trial_index, overwrite=overwrite)


def run_local_workers(
    trials: list[Trial],
    sweep_directory: file_io.AnyPath,
    max_workers: int | None,
    *,
    overwrite: bool = False,
) -> None:
    """Runs trials in one process per GPU or CPU core, or in one process for all TPU cores.

    If a worker dies, its current trial fails and a new worker runs the others. No worker outlives
    this process.

    Args:
        trials: At least one trial.
        sweep_directory: The parent of their work directories.
        max_workers: The maximum number of processes, or None for no limit.
        overwrite: As for `run_trials`.

    Raises:
        OSError: If the disk is full, or JAX cannot start.
    """
    assignments = _assign_devices(min(max_workers or len(trials), len(trials)))
    running_workers: dict[Any, _Worker] = {}

    def start_worker(devices: _DeviceAssignment, trials: list[Trial]) -> None:
        context = multiprocessing.get_context("spawn")
        trial_index = context.Value("i", -1, lock=False)
        arguments = devices, trials, str(sweep_directory), trial_index, overwrite
        process = context.Process(target=_run_child_process, args=arguments)
        process.start()
        running_workers[process.sentinel] = _Worker(process, devices, trials, trial_index)

    with runtime.handle_signals(lambda number, _: sys.exit(128 + number)):
        try:
            for devices in assignments:
                start_worker(devices, trials)
            while running_workers:
                worker = running_workers.pop(connection.wait(running_workers)[0])
                if remaining_trials := _join_worker(worker, sweep_directory):
                    start_worker(worker.devices, remaining_trials)
        finally:
            for worker in running_workers.values():
                worker.process.terminate()  # On SIGTERM the worker saves, then exits.


def _run_child_process(
    devices: _DeviceAssignment,
    trials: list[Trial],
    sweep_directory: str,
    trial_index: Any,
    overwrite: bool,
) -> None:
    if devices.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices.gpus
    if devices.cores and sys.platform == "linux":
        os.sched_setaffinity(0, devices.cores)
    # tqdm's default lock is a semaphore, whose leak Python reports after a worker is terminated.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        run_worker(trials, sweep_directory, trial_index, overwrite=overwrite)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if errors.is_disk_full(error):  # The parent reports it once for all workers.
            sys.exit(errno.ENOSPC)
        raise


def _exit_with_parent() -> None:
    """Ends this process when its parent is killed, without a save, so that its locks are free."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _join_worker(worker: _Worker, sweep_directory: file_io.AnyPath) -> list[Trial]:
    """Returns the trials that need a new worker after a crash, such as an OOM kill."""
    worker.process.join()
    exit_code = worker.process.exitcode or 0
    if exit_code == errno.ENOSPC:
        raise OSError(f"Cannot write to {sweep_directory}: {os.strerror(errno.ENOSPC)}.")
    if worker.trial_index.value < 0 or exit_code - 128 in (signal.SIGINT, signal.SIGTERM):
        return []
    message = f"The worker exited with status {exit_code} during the trial."
    if exit_code < 0:
        message = (
            f"Signal {-exit_code} killed the worker. If it ran out of memory, lower --workers."
        )
    failed_trial = worker.trials[worker.trial_index.value]
    _record_failure(failed_trial, sweep_directory, message)
    return [trial for trial in worker.trials if trial is not failed_trial]


def _record_failure(trial: Trial, sweep_directory: file_io.AnyPath, message: str) -> None:
    log.error("Trial %s failed: %s", trial.name, message)
    content = f"{message}\n".encode(errors="backslashreplace")
    file_io.write_output(get_error_path(trial, sweep_directory), content)


def _assign_devices(max_workers: int) -> list[_DeviceAssignment]:
    """Distributes the GPUs, or else the CPU cores, round-robin over the workers."""
    platform, device_count = _query_backend()
    if platform == "gpu":
        all_gpus = ",".join(map(str, range(device_count)))
        gpus = os.getenv("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
        return [_DeviceAssignment(gpus=",".join(part)) for part in _partition(gpus, max_workers)]
    if platform != "cpu":
        return [_DeviceAssignment()]
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    return [_DeviceAssignment(cores=part) for part in _partition(sorted(cores), max_workers)]


def _partition(items: list[Any], max_part_count: int) -> list[list[Any]]:
    return [items[i::max_part_count] for i in range(min(max_part_count, len(items)))]


def _query_backend() -> tuple[str, int]:
    """Returns the platform and device count from a subprocess, which then releases the devices."""
    code = "import jax; print(jax.default_backend(), jax.local_device_count())"
    query = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if query.returncode:
        last_line = query.stderr.strip().rpartition("\n")[2]
        raise OSError(f"JAX cannot start on this machine's devices: {last_line}")
    platform, device_count = query.stdout.split()[-2:]
    return platform, int(device_count)
