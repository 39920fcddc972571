"""The checks that protect a work directory from incompatible runs."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from etils import epath

from experiments.builders.learners import make_execution
from experiments.configuration.loading import override_config
from experiments.loops.evaluation import Evaluation
from experiments.runs import Run
from experiments.storage import work_directory
from tests.experiments.gcs_emulator import bucket_url as bucket_url
from tests.experiments.helpers import read_results
from tests.helpers import override_policy, write_bytes


@pytest.mark.parametrize(("recorded", "current"), [("highest", "default"), ("default", "highest")])
def test_resumed_run_keeps_its_recorded_precision(
    sinusoid_experiment, sinusoid_config, tmp_path, recorded, current
):
    data_record = sinusoid_experiment.dataset.make_record()
    with override_policy(precision=recorded):
        work_directory.initialize_workdir(tmp_path, "main", sinusoid_config, data_record)
    with override_policy(precision=current):
        resumed_config = work_directory.inherit_stored_values(tmp_path, sinusoid_config)
        assert make_execution(resumed_config).get_precision() == recorded
        work_directory.initialize_workdir(tmp_path, "main", resumed_config, data_record)
    assert Run(tmp_path).config.execution.precision == recorded
    explicit_config = work_directory.inherit_stored_values(
        tmp_path, override_config(sinusoid_config, {"execution.precision": current})
    )
    with pytest.raises(ValueError, match=f"execution.precision was '{recorded}'"):
        work_directory.check_config(tmp_path, explicit_config)


def test_changed_config_is_rejected(sinusoid_experiment, sinusoid_config, completed_workdir):
    config = override_config(sinusoid_config, {"seed": 1, "inner.rate": 0.5})
    with pytest.raises(ValueError, match=r"inner\.rate was 0\.01, is 0\.5; seed was 0, is 1"):
        sinusoid_experiment.run(config, completed_workdir)


def test_locked_workdir_is_rejected(sinusoid_experiment, sinusoid_config, tmp_path):
    with work_directory.lock_workdir(tmp_path), pytest.raises(OSError, match="Another job"):
        sinusoid_experiment.run(sinusoid_config, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a\\b", r"a\\b has a backslash"), (os.fsdecode(b"caf\xe9"), r"caf\\udce9 has .* not UTF-8")],
)
def test_unsupported_path_is_rejected(
    sinusoid_experiment, sinusoid_config, tmp_path, name, message
):
    with pytest.raises(ValueError, match=message):
        sinusoid_experiment.run(sinusoid_config, tmp_path / name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"id": 7}', r"run\.json is damaged, or another tool wrote it"),
        ("run.json", "[1]", r"run\.json is damaged"),
        ("run.json", '{"format": 1}', r"run\.json is damaged"),
        ("config.json", "{}", r"contains config\.json but no run\.json"),
        ("events/training/notes", "", r"contains events but no run\.json"),
        ("results.json", '{"step": 1, "test": {}}', r"results\.json exists.*--overwrite"),
        ("test_episodes.npz", "mine", r"test_episodes\.npz exists.*--overwrite"),
    ],
)
def test_user_file_stops_the_run_before_training(
    sinusoid_experiment, sinusoid_config, tmp_path, name, content, message
):
    path = write_bytes(tmp_path / name, content.encode())
    with pytest.raises(ValueError, match=message):
        sinusoid_experiment.run(sinusoid_config, tmp_path)
    assert path.read_text() == content and not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("path", [Path("/s3/runs"), epath.Path("gs://bucket/run#1")])
def test_path_that_orbax_would_misread_is_rejected(path, bucket_url):
    with pytest.raises(ValueError, match="checkpoints do not support"):
        work_directory.check_path(path)


def test_edited_results_are_replaced_only_with_overwrite(
    sinusoid_experiment, sinusoid_config, completed_workdir, tmp_path
):
    workdir = shutil.copytree(completed_workdir, tmp_path / "run")
    (workdir / "results.json").write_text("notes")
    with pytest.raises(ValueError, match="--overwrite"):
        sinusoid_experiment.run(sinusoid_config, workdir)
    sinusoid_experiment.run(sinusoid_config, workdir, overwrite=True)
    assert read_results(workdir) == read_results(completed_workdir)


def test_data_path_that_is_not_utf8_is_stored_exactly(
    sinusoid_experiment, sinusoid_config, tmp_path
):
    config = override_config(sinusoid_config, {"data.cache": os.fsdecode(b"caf\xe9")})
    record = sinusoid_experiment.dataset.make_record()
    work_directory.initialize_workdir(tmp_path, "main", config, record)
    assert Run(tmp_path).config.data.cache == config.data.cache


def test_results_are_stale_during_an_extension(
    sinusoid_experiment, sinusoid_config, partial_workdir, monkeypatch
):
    assert work_directory.read_current_results(partial_workdir)["step"] == 20
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluation, "test", mock.Mock(side_effect=KeyboardInterrupt))
        sinusoid_experiment.run(sinusoid_config, partial_workdir)
    assert work_directory.read_current_results(partial_workdir) is None
    with pytest.raises(ValueError, match=r"past train\.steps=20"):
        sinusoid_experiment.run(
            override_config(sinusoid_config, {"train.steps": 20}), partial_workdir
        )
    assert work_directory.read_current_results(partial_workdir) is None
    sinusoid_experiment.run(sinusoid_config, partial_workdir)
    assert work_directory.read_current_results(partial_workdir)["step"] == 40
