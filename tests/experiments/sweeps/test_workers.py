"""The execution of a sweep's trials in one process."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest

from experiments.sweeps import workers
from experiments.sweeps.trials import SearchSpace, generate_trials, get_error_path, is_finished
from tests.experiments.plugin_modules import write_module as write_module

SHORT_RUN = {"train.steps": 30, "eval.episodes": 20, "eval.val_episodes": 20, "model.width": 4}


def test_trials_share_one_experiment_survive_a_failure_and_are_not_repeated(tmp_path, monkeypatch):
    experiment_class = mock.Mock(wraps=workers.Experiment)
    monkeypatch.setattr(workers, "Experiment", experiment_class)
    search_space = SearchSpace({"inner.rate": "1e30,0.01", "seed": "0,1"})
    trials = generate_trials("sinusoid", SHORT_RUN, search_space)
    workers.run_trials(trials, tmp_path)
    assert experiment_class.call_count == 1
    assert [is_finished(trial, tmp_path) for trial in trials] == [False, False, True, True]
    assert "finite" in (tmp_path / trials[0].name / "error.txt").read_text()
    workers.run_trials(trials[2:], tmp_path)
    assert experiment_class.call_count == 1


def test_error_file_has_a_plugins_traceback_and_one_line_for_invalid_input(write_module):
    source = """
        import flax.linen as nn
        class Model(nn.Module):
            outputs: int
            @nn.compact
            def __call__(self, inputs):
                return int("not a number")
    """
    module_name = write_module(source)
    search_space = SearchSpace({"model.name": f"{module_name}:Model,{module_name}:missing"})
    trials = generate_trials("sinusoid", {"model.stddev": None}, search_space)
    workers.run_trials(trials, Path())
    bug_text, typo_text = (get_error_path(trial, Path()).read_text() for trial in trials)
    assert bug_text.startswith("Traceback") and f'{module_name}.py", line 7' in bug_text
    assert "has no function missing" in typo_text and typo_text.count("\n") == 1


def test_full_disk_stops_the_trials_with_one_error(tmp_path, monkeypatch):
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(workers, "Experiment", mock.Mock(side_effect=error))
    trials = generate_trials("sinusoid", {}, SearchSpace({"seed": "0,1"}))
    with pytest.raises(OSError, match=error.strerror):
        workers.run_trials(trials, tmp_path)
    assert workers.Experiment.call_count == 1
