"""Starts and times subprocesses: `experiments.main` on random data, and the peers."""

import contextlib
import json
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import make_random_examples
from experiments.storage.metrics_log import read_metrics

_WARMUP_BLOCK_COUNT = 3  # The training loop calibrates its block size during these blocks.


class TrainingMeasurement(NamedTuple):
    """The speed and the memory of one launch of `experiments.main`.

    Attributes:
        startup_seconds: The time from the launch until the first step starts.
        step_seconds: The mean duration of an outer step after the warmup.
        peak_megabytes: The peak resident memory of the process.
    """

    startup_seconds: float
    step_seconds: float
    peak_megabytes: float


class PeerProcess:
    """A running peer, which writes one JSON line at startup and one for each timing request.

    Attributes:
        startup_info: The parsed startup line, or None if the peer was killed at `startup_timeout`.
        step_seconds: The step time of each timing round.
        peak_megabytes: The peak resident memory of the process after the latest timing round.
    """

    def __init__(self, process: subprocess.Popen, startup_timeout: float | None) -> None:
        self._process = process
        self.step_seconds: list[float] = []
        self.peak_megabytes = 0.0
        is_ready = select.select([process.stdout], [], [], startup_timeout)[0]
        self.startup_info = self._read_response() if is_ready else None
        if self.startup_info is None:
            process.kill()

    def run_timing_round(self, min_seconds: float) -> None:
        """Appends one measurement to `step_seconds`, unless the peer timed out at startup.

        Args:
            min_seconds: The minimum duration of the measurement.

        Raises:
            SystemExit: If the peer has exited.
        """
        if self.startup_info is not None:
            print(min_seconds, file=self._process.stdin, flush=True)
            self.step_seconds.append(self._read_response())
            self.peak_megabytes = _read_peak_megabytes(self._process.pid)

    def _read_response(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        command = " ".join(map(str, self._process.args))
        sys.exit(f"The peer `{command}` exited without a response. Its error output is above.")


@contextlib.contextmanager
def start_peer(
    command: Sequence[str | Path], startup_timeout: float | None = None
) -> Iterator[PeerProcess]:
    """Starts a peer and waits for its startup line. The peer exits at the end of the context.

    Args:
        command: The program and its arguments.
        startup_timeout: The seconds to wait before the peer is killed. None waits indefinitely.

    Yields:
        The peer.

    Raises:
        SystemExit: If the peer exits during startup.
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield PeerProcess(process, startup_timeout)


def write_random_dataset(
    directory: Path, input_shape: tuple[int, ...], ways: int
) -> dict[str, str]:
    """Writes an `.npz` dataset of random images or feature vectors.

    Args:
        directory: Receives the file.
        input_shape: The shape of one example.
        ways: The number of classes in a task.

    Returns:
        The config overrides that select the dataset.
    """
    inputs, labels = make_random_examples(input_shape, ways)
    path = directory / f"{'x'.join(map(str, (ways, *input_shape)))}.npz"
    np.savez(path, x=inputs, y=labels)
    return {"data.name": "features", "data.path": str(path)}


def make_command(
    config_name: str, overrides: Mapping[str, object], module_name: str = "main"
) -> list[str]:
    """Builds the command line of an `experiments` command.

    Args:
        config_name: The value of `--config`.
        overrides: Config values by dotted key.
        module_name: The module in `experiments` to run.

    Returns:
        The program and its arguments.
    """
    flags = (f"--config.{key}={value}" for key, value in overrides.items())
    return [sys.executable, "-m", f"experiments.{module_name}", f"--config={config_name}", *flags]


def time_training(
    config_name: str, overrides: Mapping[str, object], block_count: int = 2
) -> TrainingMeasurement:
    """Starts an unbounded training run, measures it from its metrics log, and kills it.

    The step time comes from the timestamps in the log, so it includes sampling and logging.

    Args:
        config_name: The value of `--config`.
        overrides: Config values by dotted key.
        block_count: The number of blocks of steps to measure. A block lasts a few seconds.

    Returns:
        The startup time, step time and peak memory.

    Raises:
        RuntimeError: If the run exits before the measurement is complete.
    """
    command = make_command(config_name, {**overrides, "train.steps": 10**9, "eval.every": 10**9})
    with tempfile.TemporaryDirectory() as workdir, tempfile.TemporaryFile() as stderr_file:
        start_time, first_record_seconds = time.perf_counter(), 0.0
        process = subprocess.Popen([*command, f"--workdir={workdir}"], stderr=stderr_file)
        try:
            while len(records := read_metrics(Path(workdir))) < _WARMUP_BLOCK_COUNT + block_count:
                if process.poll() is not None:
                    stderr_file.seek(0)
                    raise RuntimeError(
                        f"Training with --config={config_name} exited with status "
                        f"{process.returncode}:\n{stderr_file.read().decode()}"
                    )
                if records and not first_record_seconds:
                    first_record_seconds = time.perf_counter() - start_time
                time.sleep(0.1)
            peak_megabytes = _read_peak_megabytes(process.pid)
        finally:
            process.kill()
            process.wait()
    first, last = records[_WARMUP_BLOCK_COUNT - 1], records[-1]
    step_seconds = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
    startup_seconds = first_record_seconds - step_seconds  # The first block has one step.
    return TrainingMeasurement(startup_seconds, step_seconds, peak_megabytes)


def _read_peak_megabytes(process_id: int) -> float:
    """Reads the peak resident memory. Linux's `ru_maxrss` would include that of the parent."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
