"""Evaluation and adaptation of a stored run."""

import shutil

import numpy as np
import pytest

from experiments.configuration.loading import override_config
from experiments.loops.experiment import Experiment
from experiments.run_evaluation import evaluate_run, override_evaluation_config
from experiments.runs import Run
from tests.experiments.helpers import read_results
from tests.helpers import ROOT, make_images, record_compilations


def test_evaluation_reproduces_the_stored_results(completed_workdir):
    run = Run(completed_workdir)
    assert evaluate_run(run, run.config)["test"] == read_results(completed_workdir)["test"]


def test_evaluation_applies_overrides(completed_workdir):
    run = Run(completed_workdir)
    overrides = {"eval.shots": 3, "eval.inner_steps": 4, "eval.diagnostics": True}
    results = evaluate_run(run, override_evaluation_config(run, overrides))
    assert results["test_episodes"]["shots"] == 3
    assert [len(results["diagnostics"][name]) for name in ("loss", "cosine")] == [5, 4]


def test_evaluation_rejects_overrides_of_training_keys(completed_workdir):
    with pytest.raises(ValueError, match=r"inner\.rate cannot change after training"):
        override_evaluation_config(Run(completed_workdir), {"eval.shots": 3, "inner.rate": 0.5})


def test_format_1_run_can_be_evaluated_and_resumed(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format_1.zip", tmp_path)
    run, stored_results = Run(tmp_path), read_results(tmp_path)
    loss = evaluate_run(run, run.config)["test"]["loss"]
    assert loss == pytest.approx(stored_results["test"]["loss"], rel=1e-4)
    step_count = stored_results["step"] + 1
    config = override_config(run.config, {"train.steps": step_count})
    assert Experiment(config).run(config, tmp_path)["step"] == step_count


def test_second_adaptation_compiles_nothing(image_run):
    first_support, second_support, queries = make_images(3, 4, seed=6)
    labels = ["a", "a", "b", "b"]
    first_outputs = image_run.adapt(first_support, labels)(queries)
    with record_compilations() as events:
        second_outputs = image_run.adapt(second_support, labels)(queries)
    assert events == [] and not np.allclose(second_outputs, first_outputs)
    expected = Run(image_run.workdir).adapt(second_support, labels)(queries)
    np.testing.assert_array_equal(second_outputs, expected)


def test_adaptation_uses_a_modified_config(image_run):
    # The labels contradict the patterns, so that the inner steps have a nonzero gradient.
    images, labels = make_images(2, 2, seed=6).reshape(4, 16, 16, 3), ["a", "b", "a", "b"]
    run = Run(image_run.workdir)
    outputs = run.adapt(images, labels)(images)
    run.config.eval.inner_steps = 0
    assert not np.allclose(run.adapt(images, labels)(images), outputs)
