"""A sweep's checks and outputs. Its trials run in this process, or do not run."""

import csv
import shutil
from unittest import mock

import pytest

from experiments.sweeps import runner, workers
from experiments.sweeps.runner import run_sweep
from experiments.sweeps.trials import SearchSpace
from experiments.utils import file_io
from tests.experiments.gcs_emulator import bucket_url as bucket_url
from tests.experiments.helpers import SINUSOID_OVERRIDES

OVERRIDES = SINUSOID_OVERRIDES | {"train.rate": 0.1}
SEED_ZERO = SearchSpace({"seed": "0"})


@pytest.fixture
def run_workers(monkeypatch):
    """Replaces the worker processes by a mock that runs nothing."""
    monkeypatch.setattr(runner.runtime, "start_jax", mock.Mock())
    monkeypatch.setattr(workers, "run_local_workers", mock.Mock())
    return workers.run_local_workers


def read_csv_rows(directory):
    return list(csv.DictReader((directory / "summary.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", ["summary.md", "summary.csv", "report.html", "seed=0/error.txt"])
def test_users_file_is_refused_before_training(run_workers, tmp_path, name):
    (tmp_path / "seed=0").mkdir()
    (tmp_path / name).write_text("My notes")
    with pytest.raises(ValueError, match=f"{name} exists.*--overwrite"):
        run_sweep("sinusoid", OVERRIDES, SEED_ZERO, tmp_path, with_report=True)
    assert (tmp_path / name).read_text() == "My notes" and not run_workers.called


def test_overwrite_replaces_a_users_file_but_not_the_data(run_workers, completed_workdir, tmp_path):
    shutil.copytree(completed_workdir, tmp_path / "seed=0")
    (tmp_path / "summary.csv").write_text("task,x,target\n")
    overrides = {"data.path": str(tmp_path / "summary.csv")}
    with pytest.raises(ValueError, match="would replace the input"):
        run_sweep("table", overrides, SearchSpace({}), tmp_path, overwrite=True)
    run_sweep("sinusoid", OVERRIDES, SEED_ZERO, tmp_path, overwrite=True)
    assert read_csv_rows(tmp_path)[0]["seeds"] == "1"


def test_sweep_without_output_records_reopens_unless_the_user_edited_it(
    run_workers, completed_workdir, tmp_path, monkeypatch
):
    shutil.copytree(completed_workdir, tmp_path / "seed=0")
    monkeypatch.setattr("experiments.storage.work_directory.predates_output_records", bool)
    run_sweep("sinusoid", OVERRIDES, SEED_ZERO, tmp_path)
    shutil.rmtree(tmp_path / file_io.MARKER_DIRECTORY)
    run_sweep("sinusoid", OVERRIDES, SEED_ZERO, tmp_path)
    shutil.rmtree(tmp_path / file_io.MARKER_DIRECTORY)
    with (tmp_path / "summary.md").open("a") as stream:
        stream.write("My notes\n")
    with pytest.raises(ValueError, match=r"summary\.md exists"):
        run_sweep("sinusoid", OVERRIDES, SEED_ZERO, tmp_path)


@pytest.mark.parametrize(
    "fixture_name", ["tmp_path", pytest.param("bucket_url", marks=pytest.mark.slow)]
)
def test_sweep_reports_and_an_interrupted_extension_hides_its_scores(
    run_workers, sinusoid_experiment, request, fixture_name, monkeypatch
):
    monkeypatch.setattr(workers, "Experiment", lambda config: sinusoid_experiment)
    run_workers.side_effect = lambda trials, path, *_, **__: workers.run_trials(trials, path)
    workdir = request.getfixturevalue(fixture_name)
    directory = file_io.to_path(workdir)
    run_sweep("sinusoid", OVERRIDES, SEED_ZERO, workdir, with_report=True)
    expected = file_io.read_json(directory / "seed=0/results.json")["test"]["loss"]["mean"]
    assert float(read_csv_rows(directory)[0]["test_mean"]) == pytest.approx(expected)
    page = (directory / "report.html").read_text()
    assert f"loss {expected:.4f}" in page and "Fits before and after" in page

    run_workers.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        run_sweep("sinusoid", OVERRIDES | {"train.steps": 80}, SEED_ZERO, workdir)
    (row,) = read_csv_rows(directory)
    assert (row["unfinished"], row["val_mean"], row["test_mean"]) == ("1", "", "")
    page = (directory / "report.html").read_text()
    assert "unfinished" in page and f"{expected:.4f}" not in page


def test_grid_over_methods_that_ignore_some_keys_starts_every_trial(run_workers, tmp_path):
    search_space = SearchSpace({"method": "maml,protonet,leo"})
    overrides = {"model.width": 8, "inner.steps": 2}
    with pytest.raises(ValueError, match="interrupted, or that another job") as caught:
        run_sweep("features", overrides, search_space, tmp_path)
    assert len(run_workers.call_args.args[0]) == 3 and "error.txt" not in str(caught.value)


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        ({}, {"max_workers": 2, "slurm_options": {"time": "9"}}, "--workers has no effect"),
        ({}, {"max_workers": 10**6}, "--workers must be from 1 to 1024"),
        ({}, {"slurm_options": {"folder": "gs://test-bucket/logs"}}, "cannot write its logs"),
        ({"data.crop": "true,false"}, {}, "data.crop has no effect"),
        ({"method_options.rank": "1,2"}, {}, "method_options.rank has no effect"),
    ],
)
def test_invalid_flag_is_refused_before_any_write(run_workers, tmp_path, grid, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_sweep("sinusoid", {}, SearchSpace(grid), tmp_path / "sweep", **arguments)
    assert not (tmp_path / "sweep").exists()
