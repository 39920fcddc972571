"""The output file of the evaluation of a stored run."""

import json
import shutil

import pytest

from experiments.run_evaluation import print_evaluation
from tests.experiments.helpers import read_results


@pytest.fixture
def workdir(completed_workdir, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.utils.runtime.start_jax", lambda *_: None)
    return shutil.copytree(completed_workdir, tmp_path / "run")


@pytest.mark.parametrize("pattern", ["results.json", "run.json", "checkpoints/*/default/_METADATA"])
def test_output_never_replaces_a_file_of_the_run(workdir, pattern):
    content = (path := next(workdir.glob(pattern))).read_bytes()
    with pytest.raises(ValueError, match="would replace the input"):
        print_evaluation(str(workdir), {}, str(path), overwrite=True)
    assert path.read_bytes() == content


def test_output_does_not_pose_as_the_results_of_an_unfinished_run(workdir):
    (workdir / "results.json").unlink()
    with pytest.raises(ValueError, match="would replace the input"):
        print_evaluation(str(workdir), {}, str(workdir / "results.json"))


def test_output_replaces_a_user_file_only_with_overwrite(workdir, tmp_path, caplog):
    (path := tmp_path / "scores.json").write_text("notes")
    with pytest.raises(ValueError, match="--overwrite"):
        print_evaluation(str(workdir), {}, str(path))
    expected = read_results(workdir)["test"]
    (workdir / "results.json").unlink()
    print_evaluation(str(workdir), {}, str(path), overwrite=True)
    assert json.loads(path.read_text())["test"] == expected
    assert "is unfinished" in caplog.text
