"""Complete sweeps, through the command."""

import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from experiments.runs import Run
from experiments.storage.metrics_log import read_metrics
from tests.experiments.sweeps.test_workers import SHORT_RUN
from tests.helpers import ROOT, run_python, start_python, write_bytes

pytestmark = pytest.mark.slow

SWEEP_COMMAND = (
    *("-m", "experiments.sweep", "--config=sinusoid"),
    *(f"--config.{key}={value}" for key, value in SHORT_RUN.items() if key != "train.steps"),
)


def wait_for_metrics(process, workdir, record_count):
    while len(read_metrics(workdir)) < record_count and process.poll() is None:
        time.sleep(0.01)


def test_interrupted_sweep_resumes_across_shards_and_writes_report(tmp_path):
    command = *SWEEP_COMMAND, "--grid.seed=0,1,2", f"--workdir={tmp_path}"
    # The step count is too large for the trial to finish before the signal.
    process = start_python(*command, "--config.train.steps=1e9", "--workers=1")
    wait_for_metrics(process, tmp_path / "seed=0", 3)
    process.send_signal(signal.SIGTERM)
    assert "Stopping at step" in process.communicate(timeout=60)[1]
    command += (f"--config.train.steps={Run(tmp_path / 'seed=0').progress.step + 5}",)
    assert "1 of 3 trials" in run_python(*command, "--shard=1/2")[0]
    output, errors = run_python(*command, "--report")
    assert "3 of 3 trials" in output and "Resuming training" in errors and "seed=1" not in errors
    assert "Fits before and after" in (tmp_path / "report.html").read_text()


def test_killed_worker_fails_only_its_trial_and_changed_data_is_rejected(tmp_path):
    write_bytes(tmp_path / "fatal.py", b"import os\ndef model(outputs): os.kill(os.getpid(), 9)")
    data_path, labels = tmp_path / "features.npz", np.arange(300) % 15
    np.savez(data_path, x=np.arange(300.0)[:, None], y=labels)
    command = *SWEEP_COMMAND[:2], *SWEEP_COMMAND[3:], "--config=features"
    command += ("--config.train.steps=30",)
    command += f"--config.data.path={data_path}", "--workers=1"
    command += f"--workdir={tmp_path}/sweep", "--grid.model.name=fatal:model,mlp"
    output, errors = run_python(*command, status=1, PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert "1 of 2 trials" in output and "Signal 9 killed the worker" in errors
    assert f"such as {next(tmp_path.glob('sweep/*/error.txt'))}." in errors
    np.savez(data_path, x=-np.arange(300.0)[:, None], y=labels)
    assert "is not the data" in run_python(*command, status=1)[1]


def test_workers_end_with_a_killed_sweep(tmp_path):
    command = *SWEEP_COMMAND, f"--workdir={tmp_path}", "--config.train.steps=1e8"
    process = start_python(*command)
    wait_for_metrics(process, tmp_path / "trial", 1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        process.communicate(timeout=30)  # The workers share its pipes, which close when all end.
    except subprocess.TimeoutExpired:
        for child in children:
            child.kill()
        raise
    assert children and process.returncode == -signal.SIGKILL


@pytest.mark.skipif("not config.getoption('slurm')", reason="pass --slurm to submit a real job")
def test_slurm_requeues_a_preempted_trial(tmp_path):
    options = "--config.train.steps=40000", f"--workdir={tmp_path}", "--slurm.time=10"
    process = start_python(*SWEEP_COMMAND, *options)
    wait_for_metrics(process, tmp_path / "trial", 1)
    job_id = next(tmp_path.glob("slurm/*_log.out")).name.partition("_")[0]
    for signal_name in ("TERM", "USR2"):  # The signals of a preemption, in order.
        subprocess.run(["scancel", f"--signal={signal_name}", job_id], check=True)
        time.sleep(5)
    assert "1 of 1 trials" in process.communicate(timeout=600)[0]
    assert "Resuming training" in next(tmp_path.glob("slurm/*_log.err")).read_text()
