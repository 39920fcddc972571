"""The hook that sends metrics to a user's own writer."""

import shutil

import pytest

from experiments.configuration.loading import override_config
from experiments.loops.experiment import Experiment
from experiments.loops.training import PRETRAINING, TRAINING
from experiments.loops.writer_plugin import open_writer
from experiments.storage.metrics_log import read_metrics

WRITERS = []


class RecordingWriter:
    def __init__(self, config, workdir, options=None):
        self.arguments, self.records, self.is_closed = (config, workdir, options), [], False
        WRITERS.append(self)

    def write_scalars(self, step, scalars):
        self.records.append((step, scalars))

    def close(self):
        self.is_closed = True


@pytest.fixture
def writer_config(sinusoid_config):
    WRITERS.clear()
    overrides = {"train.writer": f"{__name__}:RecordingWriter", "train.writer_options.tag": "a"}
    return override_config(sinusoid_config, overrides)


def test_writer_added_on_resume_receives_all_metrics(
    sinusoid_experiment, writer_config, completed_workdir, tmp_path
):
    workdir = shutil.copytree(completed_workdir, tmp_path / "run")
    results = sinusoid_experiment.run(override_config(writer_config, {"train.steps": 50}), workdir)
    (writer,) = WRITERS
    config, *other_arguments = writer.arguments
    assert (config["train"]["steps"], *other_arguments) == (50, str(workdir), {"tag": "a"})
    *_, training, validation = read_metrics(workdir)
    assert [step for step, _ in writer.records[-3:]] == [50] * 3
    training_scalars, validation_scalars, test_scalars = (pair[1] for pair in writer.records[-3:])
    assert training_scalars["train/loss"] == training["train.loss"]
    assert validation_scalars["val/loss"] == validation["val.loss"]
    assert test_scalars == {
        f"{group}/loss{suffix}": results[group]["loss"][field]
        for group in ("test", "ensemble")
        for field, suffix in (("mean", ""), ("ci95", "_ci95"))
    }
    assert writer.is_closed


def test_steps_increase_across_phases_and_a_failure_closes_the_writer(writer_config):
    with pytest.raises(SystemExit), open_writer(writer_config, None, 100) as write_metrics:
        write_metrics(PRETRAINING, 100, {"train.shot": 1.0})
        write_metrics(TRAINING, 1, {"train.loss": 2.0})
        raise SystemExit
    (writer,) = WRITERS
    assert writer.records == [(100, {"pretraining/train/shot": 1.0}), (101, {"train/loss": 2.0})]
    assert writer.is_closed


def test_only_the_first_process_has_a_writer(writer_config, monkeypatch):
    monkeypatch.setattr("jax.process_index", lambda: 1)
    with open_writer(writer_config, None) as write_metrics:
        write_metrics(TRAINING, 1, {"train.loss": 2.0})
    assert not WRITERS


def test_invalid_writer_is_rejected(sinusoid_experiment, sinusoid_config):
    with pytest.raises(ValueError, match="there is no module missing"):
        Experiment(override_config(sinusoid_config, {"train.writer": "missing:make"}))
    config = override_config(sinusoid_config, {"train.writer": "builtins:dict"})
    with pytest.raises(ValueError, match=r"returned a dict.*write_scalars"):
        sinusoid_experiment.run(config, None)
