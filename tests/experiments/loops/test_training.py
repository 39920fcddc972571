"""The training loop: resuming, weight averaging, divergence and signals."""

import random
import signal
import time

import jax
import numpy as np
import pytest

from experiments.configuration.loading import load_config, override_config
from experiments.loops import training
from experiments.loops.experiment import Experiment
from experiments.loops.training import TRAINING, run_phases
from experiments.runs import Run
from experiments.storage.metrics_log import read_metrics
from tests.experiments.helpers import SINUSOID_OVERRIDES, read_results
from tests.experiments.storage.test_checkpoints import assert_trees_equal, train_head
from tests.helpers import make_images, run_python, start_python, write_class_directories
from tests.stored.generate_runs import read_latest_checkpoint


def test_resumed_run_matches_uninterrupted_run(
    sinusoid_experiment, sinusoid_config, completed_workdir, partial_workdir
):
    results = sinusoid_experiment.run(sinusoid_config, partial_workdir)
    assert results == read_results(completed_workdir)
    records = read_metrics(partial_workdir)
    assert [record["step"] for record in records if "val.loss" in record] == [0, 10, 20, 30, 40]
    shorter_config = override_config(sinusoid_config, {"train.steps": 30})
    with pytest.raises(ValueError, match="has taken 40 steps"):
        sinusoid_experiment.run(shorter_config, partial_workdir)


def test_best_checkpoint_holds_the_averaged_parameters(tmp_path):
    path = tmp_path / "features.npz"
    np.savez(path, x=np.random.default_rng(0).normal(size=(600, 3)), y=[*range(60)] * 10)
    overrides = {"data.path": str(path), "data.queries": 2, "eval.every": 40}
    overrides |= {"train.ways": 7, "train.shots": 3, "train.queries": 4, "train.average": 0.9}
    config = load_config("features", {"model.head": "prototypes"} | SINUSOID_OVERRIDES | overrides)
    run_state = run_phases([Experiment(config).make_phase(TRAINING, config)], None)
    best, averaged, latest = (
        jax.tree.leaves(meta)[0]
        for meta in (
            run_state.best.get_ranked_params()[0],
            run_state.state.deployed,
            run_state.state.meta,
        )
    )
    assert np.array_equal(best, averaged)
    assert not np.array_equal(best, latest)


def test_frozen_layer_is_stored_once_and_resumes(tmp_path):
    config = load_config("sinusoid", SINUSOID_OVERRIDES | {"inner.frozen": "Dense_0"})
    experiment = Experiment(config)
    experiment.run(override_config(config, {"train.steps": 20}), tmp_path)
    assert experiment.run(config, tmp_path)["test"] == experiment.run(config, None)["test"]
    keys = read_latest_checkpoint(tmp_path)
    assert [key for key in keys if "Dense_0.kernel" in key] == ["state.meta.params.Dense_0.kernel"]
    assert "best.meta.params.head.kernel" in keys


def test_other_processes_receive_the_restored_state_with_each_frozen_leaf_once(monkeypatch):
    messages, expected = [], train_head(4)

    def send(tree):
        messages.append(tree)
        return tree

    def receive(template):
        message = messages.pop(0)
        assert jax.tree.map(np.shape, template) == jax.tree.map(np.shape, message)
        return message

    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr(training.multihost_utils, "broadcast_one_to_all", send)
    training._broadcast_run_state(expected)
    assert messages[-1].best.meta.params["body"] is None
    monkeypatch.setattr(training.multihost_utils, "broadcast_one_to_all", receive)
    assert_trees_equal(training._broadcast_run_state(train_head(0)), expected)


def test_divergence_reports_the_step_and_keeps_finite_parameters(
    sinusoid_experiment, sinusoid_config, tmp_path
):
    with pytest.raises(ValueError, match=r"finite since step 0\. Lower inner\.rate"):
        sinusoid_experiment.run(override_config(sinusoid_config, {"inner.rate": 1e30}), tmp_path)
    assert np.isfinite(Run(tmp_path).progress.state.meta.params["head"]["kernel"]).all()


@pytest.mark.slow
def test_signals_at_random_times_do_not_change_the_results(tmp_path):
    """Covers both phases of SHOT_p, with a checkpoint after every block."""
    images = make_images(9, 5, size=8)
    overrides = SINUSOID_OVERRIDES | {
        "data.path": write_class_directories(tmp_path / "dataset", map(str, range(9)), images),
        "data.size": 8,
        "data.ways": 2,
        "model.name": "mlp",
        "model.dropout": 0.1,
        "train.steps": 100,
        "shot.pretrain_steps": 100,
        "execution.cpu_devices": 1,
    }
    flags = [
        "--config=folder:scratch",
        *(f"--config.{key}={value}" for key, value in overrides.items()),
    ]
    workdir, reference_workdir = tmp_path / "interrupted", tmp_path / "uninterrupted"
    run_python("-m", "experiments.main", *flags, f"--workdir={reference_workdir}")

    generator, interrupted_phases = random.Random(0), set()
    faults = (signal.SIGKILL, 0), (signal.SIGTERM, 0), (signal.SIGKILL, 0.05), (signal.SIGINT, 0)
    for signal_number, max_delay in faults * 20:
        schedule = int(signal_number), generator.randint(4, 8), generator.uniform(0, max_delay)
        process = start_python(
            "-m",
            "tests.experiments.loops.signal_injector",
            *schedule,
            *flags,
            f"--workdir={workdir}",
        )
        stderr = process.communicate(timeout=600)[1]
        if (workdir / "results.json").exists():
            break
        assert "Traceback" not in stderr
        assert process.returncode in (-signal_number, 128 + signal_number), stderr
        if (signal_number, max_delay) == (signal.SIGKILL, 0):
            assert any(workdir.glob("checkpoints/*tmp*"))  # The process was killed during a save.
        interrupted_phases.add(read_metrics(workdir)[-1]["phase"])
    assert interrupted_phases == {"pretraining", "training"}
    assert read_results(workdir) == read_results(reference_workdir)
    final_kernels = (
        Run(path).progress.state.meta.params["Dense_0"]["kernel"]
        for path in (workdir, reference_workdir)
    )
    np.testing.assert_array_equal(*final_kernels)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_a_checkpoint_that_resumes_on_more_devices(tmp_path, signal_number):
    command = "-m", "experiments.main", "--config=sinusoid", f"--workdir={tmp_path}"
    process = start_python(*command, "--config.train.steps=1e8")
    while len(read_metrics(tmp_path)) < 3 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=60)[1]
    step = Run(tmp_path).progress.step
    assert process.returncode == 128 + signal_number
    assert f"Stopping at step {step}." in stderr
    resume_flags = f"--config.train.steps={step + 5}", "--config.execution.cpu_devices=3"
    assert f"Resuming training at step {step}." in run_python(*command, *resume_flags)[1]
    assert read_results(tmp_path)["step"] == step + 5
