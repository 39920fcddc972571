"""Sweeps through submitit, with shell scripts in place of Slurm's commands."""

import os

import pytest

from experiments.sweeps import slurm
from experiments.sweeps.runner import run_sweep
from experiments.sweeps.trials import SearchSpace
from tests.experiments.gcs_emulator import bucket_url as bucket_url
from tests.experiments.sweeps.test_workers import SHORT_RUN
from tests.helpers import ROOT, write_bytes

# The scripts record their calls in $RECORDS. sbatch repeats its job while scontrol requeues it.
SLURM_COMMANDS = {
    "sbatch": """cp "$1" "$RECORDS/job.sh"
        touch "$RECORDS/queued"; set -- "$RECORDS/job.sh"  # submitit moves the original.
        while rm "$RECORDS/queued"; do SLURM_JOB_ID=7 bash "$1"; done >>"$RECORDS/log" 2>&1 &
        echo Submitted batch job 7""",
    "srun": """while [[ $1 == -* ]]; do
            case $1 in --output|--error) shift;; *) echo "$1" >> "$RECORDS/srun";; esac
            shift
        done
        "$@" || [ -e "$RECORDS/queued" ] || touch "$RECORDS/failed" """,
    "scontrol": 'echo "$@" >> "$RECORDS/scontrol"; touch "$RECORDS/queued"',
    "sacct": '[ ! -e "$RECORDS/failed" ] || printf "JobID|State|NodeList\\n7|FAILED|node\\n"',
}
# A metrics writer that sends Slurm's time limit signal to the first launch, at step 20.
SIGNALING_WRITER = """
import os, signal
class Writer:
    def __init__(self, config, workdir): assert os.environ["FROM_SETUP"] == "a,b"
    def write_scalars(self, step, scalars):
        if step == 20 and not os.path.exists(os.environ["RECORDS"] + "/scontrol"):
            signal.raise_signal(signal.SIGUSR2)
    def close(self): pass
"""


@pytest.fixture
def records(tmp_path, monkeypatch):
    """Puts the scripts on the PATH, enters a launch directory, and returns $RECORDS."""
    directory = tmp_path / "records"
    for name, script in SLURM_COMMANDS.items():
        write_bytes(directory / "bin" / name, f"#!/bin/bash\n{script}\n".encode()).chmod(0o755)
    monkeypatch.setenv("PATH", str(directory / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("RECORDS", str(directory))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    slurm.submitit.SlurmJob.watcher.clear()  # It remembers the state of job 7.
    return directory


@pytest.mark.slow
def test_job_with_a_plugin_and_a_remote_workdir_is_requeued(records, tmp_path, bucket_url, capsys):
    (tmp_path / "signaling_writer.py").write_text(SIGNALING_WRITER)
    options = {
        "time": "2:00:00",
        "setup": "export FROM_SETUP=a,b\ncd /",
        "srun_args": "--cpu-bind=none --label",
        "additional_parameters.mail-type": "END",
    }
    overrides = SHORT_RUN | {"eval.every": 10, "train.writer": "signaling_writer:Writer"}
    run_sweep("sinusoid", overrides, SearchSpace({}), bucket_url, slurm_options=options)
    assert "1 of 1 trials" in capsys.readouterr().out
    assert (records / "scontrol").read_text() == "requeue 7\n"
    assert "Resuming training at step 20" in (records / "log").read_text()
    assert "--cpu-bind=none\n--label\n" in (records / "srun").read_text()
    script = (records / "job.sh").read_text()
    assert "#SBATCH --time=120\n" in script and "#SBATCH --mail-type=END\n" in script
    assert f"#SBATCH --output={tmp_path}/slurm/" in script and not (tmp_path / "gs:").exists()


def test_job_that_never_starts_points_to_the_logs_and_not_to_an_error_file(records, tmp_path):
    with pytest.raises(ValueError, match=f"Slurm's logs are in {tmp_path}/sweep/slurm") as caught:
        run_sweep("sinusoid", {}, SearchSpace({}), "sweep", slurm_options={"python": "false"})
    assert "error.txt" not in str(caught.value)
