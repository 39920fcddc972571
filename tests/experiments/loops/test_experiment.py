"""Complete experiments: validation of the config, and the results."""

from unittest import mock

import numpy as np
import pytest
from scipy import stats

from experiments.configuration.loading import load_config, override_config
from experiments.loops.experiment import Experiment, launch_experiment
from experiments.storage.metrics_log import read_metrics
from tests.experiments.helpers import read_results


def test_best_validated_checkpoints_are_tested(completed_workdir):
    results, records = read_results(completed_workdir), read_metrics(completed_workdir)
    ranking = sorted(
        (record["val.loss"], record["step"]) for record in records if "val.loss" in record
    )
    assert results["ensemble"]["steps"] == [step for _, step in ranking[:3]]
    assert (results["step"], results["val"]["loss"], results["best_step"]) == (40, *ranking[0])
    losses = np.load(completed_workdir / "test_episodes.npz")["loss"]
    low, high = stats.ttest_1samp(losses, 0).confidence_interval()
    expected_interval = {"mean": (low + high) / 2, "ci95": (high - low) / 2}
    assert results["test"]["loss"] == pytest.approx(expected_interval)
    assert list((completed_workdir / "events/training").glob("events.out.tfevents.*"))


def test_launch_without_workdir_warns_before_the_data_loads(monkeypatch, caplog):
    monkeypatch.setattr("experiments.utils.runtime.start_jax", lambda *_: None)
    monkeypatch.setattr(
        "experiments.loops.experiment.load_dataset", mock.Mock(side_effect=EOFError)
    )
    with pytest.raises(EOFError):
        launch_experiment("sinusoid", {}, None, {})
    assert "nothing will be kept" in caplog.text


def test_seed_determines_the_results(sinusoid_experiment, sinusoid_config, completed_workdir):
    stored_metrics = read_results(completed_workdir)["test"]
    assert sinusoid_experiment.run(sinusoid_config, None)["test"] == stored_metrics
    reseeded_config = override_config(sinusoid_config, {"seed": 1})
    assert sinusoid_experiment.run(reseeded_config, None)["test"] != stored_metrics


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("sinusoid", {"method": "mc3"}, "Unknown method 'mc3'. Use one of: maml"),
        ("sinusoid", {"model.name": "mpl"}, "Unknown model.name 'mpl'. Use one of: mlp, .*conv4"),
        ("sinusoid", {"data.name": "sine"}, "Unknown data.name 'sine'. Use one of: sinusoid"),
        ("sinusoid", {"eval.data.name": "sine"}, "Unknown eval.data.name 'sine'"),
        ("sinusoid", {"method": "protonet"}, "need classes"),
        ("sinusoid", {"method": "leo"}, "takes feature vectors"),
        ("sinusoid", {"shot.weight": 1, "shot.distance": "kl"}, "needs logits"),
        ("sinusoid", {"shot.pretrain_steps": 5}, "need images"),
        ("sinusoid", {"model.norm": "bach"}, "Unknown norm"),
        ("sinusoid", {"inner.adapts": "Conv_0"}, "No parameter is under"),
        ("sinusoid", {"model.name": "math:sin"}, r"Cannot call math:sin\(outputs"),
        ("sinusoid", {"eval.ways": 3}, "no classes"),
        ("navigation", {"method": "protonet"}, "A policy adapts"),
        ("navigation", {"model.name": "conv4"}, "Use one of: mlp, module:function"),
        ("navigation", {"data.name": "env:builtins:dict"}, "returned a dict"),
        ("navigation", {"train.shots": 3}, "Remove train.shots"),
        ("navigation", {"train.ways": 3}, "no classes"),
        ("navigation", {"data.augment": "crop"}, "need images"),
        ("omniglot", {"data.path": "nowhere"}, "nowhere does not exist"),
        ("miniimagenet", {}, "Set --config.data.path"),
    ],
)
def test_invalid_config_is_rejected_before_training(name, overrides, message):
    with pytest.raises((ValueError, OSError), match=message):
        Experiment(load_config(name, overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.ways": 30}, "20 classes, but an episode needs 30"),
        ({"data.ways": 8}, "20 usable classes to split, but needs 24"),
        ({"data.shots": 10}, "data.shots and the queries to 20"),
        ({"train.shots": 10}, "Lower train.shots"),
        ({"train.ways": 6}, "exactly 5 classes"),
        ({"eval.shots": 10}, "test split has too few"),
        ({"eval.ways": 3}, "exactly 5 classes"),
        ({"model.name": "conv4"}, "Use model.name=mlp"),
    ],
)
def test_config_that_does_not_fit_the_data_is_rejected(tmp_path, overrides, message):
    path = tmp_path / "features.npz"
    np.savez(path, x=np.arange(400.0)[:, None], y=np.arange(400) % 20)
    with pytest.raises(ValueError, match=message):
        Experiment(load_config("features", overrides | {"data.path": str(path)}))
