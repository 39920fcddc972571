"""Work directories in Cloud Storage, against an emulator."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from experiments.configuration.loading import load_config, override_config
from experiments.loops.backbone import pretrain_backbone
from experiments.run_evaluation import print_evaluation
from experiments.runs import Run
from experiments.storage import checkpoints, locks
from experiments.storage.metrics_log import MetricsWriter, read_metrics
from experiments.utils import file_io
from tests.experiments.gcs_emulator import bucket_url as bucket_url
from tests.experiments.helpers import IMAGE_MLP_OVERRIDES, SHORT_RUN_OVERRIDES, read_results
from tests.experiments.storage.test_checkpoints import train_head
from tests.helpers import start_python


@pytest.fixture
def workdir(bucket_url, tmp_path, monkeypatch):
    """A remote directory. The test fails if it leaves a local directory such as `gs:`."""
    (current_directory := tmp_path / "current").mkdir()
    monkeypatch.chdir(current_directory)
    yield file_io.to_path(f"{bucket_url}/run")
    assert not any(current_directory.iterdir())


def write_claim(workdir, remaining_seconds):
    claim = {"host": "other-host", "expires": time.time() + remaining_seconds}
    file_io.write_json(workdir / ".leases/other", claim)


def test_remote_run_resumes_evaluates_and_predicts_like_a_local_run(
    sinusoid_experiment, sinusoid_config, completed_workdir, workdir, monkeypatch, caplog
):
    sinusoid_experiment.run(override_config(sinusoid_config, {"train.steps": 20}), str(workdir))
    with caplog.at_level("INFO", "experiments"):
        sinusoid_experiment.run(sinusoid_config, str(workdir))
    assert "Resuming training at step 20" in caplog.text
    assert read_results(workdir) == read_results(completed_workdir)
    steps = [record["step"] for record in read_metrics(workdir) if "val.loss" in record]
    assert steps == [0, 10, 20, 30, 40]
    assert len(list((workdir / "events/training").iterdir())) == 2

    monkeypatch.setattr("experiments.utils.runtime.start_jax", lambda *_: None)
    with pytest.raises(ValueError, match="would replace the input"):
        print_evaluation(str(workdir), {}, f"{workdir}/results.json", overwrite=True)
    print_evaluation(str(workdir), {}, f"{workdir}/again.json")
    assert file_io.read_json(workdir / "again.json")["test"] == read_results(workdir)["test"]
    inputs = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
    remote_outputs, local_outputs = (
        Run(str(path)).adapt(inputs, inputs[:, 0])(inputs) for path in (workdir, completed_workdir)
    )
    np.testing.assert_array_equal(remote_outputs, local_outputs)


@pytest.mark.slow
def test_backbone_writes_remote_features(image_directory, workdir):
    overrides = {"data.path": str(image_directory / "dataset"), "data.augment": ()}
    config = load_config("folder:scratch", SHORT_RUN_OVERRIDES | IMAGE_MLP_OVERRIDES | overrides)
    with pretrain_backbone(config, str(workdir)).open("rb") as stream:
        assert set(np.load(stream)["split"]) == {"train", "val", "test"}


def test_remote_checkpoints_rotate_and_skip_incomplete_and_damaged_ones(workdir):
    run_state = train_head(1)
    (workdir / "1_keep/notes.txt").write_text("notes")
    for seconds in (1.0, 2.0, 3.0):
        checkpoints.save_checkpoint(workdir, run_state._replace(seconds=seconds))
    assert [path.name for path in file_io.list_directory(workdir)] == ["1_keep", "2", "3"]
    (workdir / "3/commit_success.txt").unlink()
    assert checkpoints.restore_checkpoint(workdir, run_state).seconds == 2
    checkpoints.save_checkpoint(workdir, run_state._replace(seconds=4.0))
    assert checkpoints.restore_checkpoint(workdir, run_state).seconds == 4
    (workdir / "3/default/manifest.ocdbt").write_bytes(b"damaged")
    assert checkpoints.restore_checkpoint(workdir, run_state, rename_corrupt=True).seconds == 2
    assert not (workdir / "3").exists()


def test_remote_output_replaces_only_its_own_earlier_content(workdir):
    for content in (b"first", b"second"):
        file_io.write_output(workdir / "summary.md", content)
    (workdir / "summary.md").write_text("notes")
    with pytest.raises(ValueError, match="--overwrite"):
        file_io.write_output(workdir / "summary.md", b"third")
    with pytest.raises(ValueError, match="would replace the input"):
        file_io.write_output(workdir / "summary.md", b"third", overwrite=True, inputs=[workdir])
    assert (workdir / "summary.md").read_text() == "notes"


def test_missing_bucket_is_named(bucket_url):
    with pytest.raises(OSError, match="gs://missing/run"), locks.lock_workdir("gs://missing/run"):
        pass


def test_exactly_one_of_concurrent_jobs_gets_the_lease(workdir, monkeypatch):
    monkeypatch.setattr(locks, "_MAX_BACKOFF_SECONDS", 0.2)
    barrier = Barrier(3, timeout=60)

    def try_lock(_):
        barrier.wait()
        try:
            with locks.lock_workdir(workdir):
                barrier.wait()
                return True
        except locks.WorkdirLockedError:
            barrier.wait()
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(try_lock, range(3))) == 1
    assert file_io.list_directory(workdir / ".leases") == []


def test_lease_of_another_host_holds_until_it_expires(workdir):
    write_claim(workdir, 60)
    with pytest.raises(locks.WorkdirLockedError, match="other-host"), locks.lock_workdir(workdir):
        pass
    write_claim(workdir, -1)
    with locks.lock_workdir(workdir):
        assert not (workdir / ".leases/other").exists()


def test_lease_is_renewed(workdir, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    with locks.lock_workdir(workdir):
        (claim_path,) = (workdir / ".leases").iterdir()
        expiry_times = set()
        for _ in range(1000):
            expiry_times.add(json.loads(claim_path.read_text())["expires"])
            if len(expiry_times) > 1:
                break
    assert len(expiry_times) > 1


def test_job_that_lost_its_lease_writes_nothing(workdir):
    with locks.lock_workdir(workdir):
        writer = MetricsWriter(workdir, "training", 0, -1)
        writer.write(1, 0.0, {"train.loss": 1.0})
        write_claim(workdir, 60)
        with pytest.raises(locks.WorkdirLockedError, match="another job took"):
            writer.close()
    assert read_metrics(workdir) == []


@pytest.mark.slow
def test_lease_of_a_killed_local_job_is_free_at_once(workdir):
    script = (
        "import signal, sys; from experiments.storage.locks import lock_workdir\n"
        "with lock_workdir(sys.argv[1]): print(flush=True); signal.pause()"
    )
    with start_python("-c", script, workdir) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            with pytest.raises(locks.WorkdirLockedError), locks.lock_workdir(workdir):
                pass
        finally:
            process.kill()
    with locks.lock_workdir(workdir):
        assert len(file_io.list_directory(workdir / ".leases")) == 1
