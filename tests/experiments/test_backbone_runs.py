"""Runs on a pretrained backbone, from image files to predictions and exports."""

import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from experiments.builders import image_encoder
from experiments.builders.datasets import load_dataset
from experiments.configuration.loading import load_config, override_config
from experiments.inference.input_readers import SupportTasks, read_queries
from experiments.inference.pretrained_classifier import fit_classifier
from experiments.loops.experiment import Experiment
from experiments.reporting.html_report import write_report
from experiments.runs import Run
from experiments.sweeps.trials import is_finished
from tests.backbones import write_backbone
from tests.experiments.helpers import NEW_CLASS_NAMES, read_results, train_short_run


@pytest.fixture(scope="module")
def overrides(image_directory, tmp_path_factory):
    backbone = write_backbone(tmp_path_factory.mktemp("backbone"))
    return {
        "model.backbone": str(backbone),
        "data.path": str(image_directory / "dataset"),
        "data.size": 8,
        "eval.episodes": 20,
    }


@pytest.fixture(scope="module")
def stationary_run(overrides, tmp_path_factory):
    """A run whose outer rate is zero, so that it stays at its start."""
    settings = {"train.rate": 0, "train.steps": 500, "eval.every": 1, "train.early_stopping": 2}
    return train_short_run("folder", tmp_path_factory.mktemp("run"), overrides | settings)


def assert_export_matches(predictor, queries, path):
    predictor.export(path)
    input_spec, tasks = predictor.task_type.input_spec, SupportTasks("task", frozenset())
    images = np.array([query.example for query in read_queries(queries, input_spec, tasks)])
    assert images.shape[1:] == tuple(json.loads(path.with_suffix(".json").read_text())["shape"])
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    np.testing.assert_allclose(exported.call(images), predictor(queries), atol=1e-4)


def test_run_that_cannot_improve_stops_and_returns_the_whitened_centroid(stationary_run):
    results = read_results(stationary_run.workdir)
    assert (results["step"], results["stopped_early"]) == (3, True)
    baselines = results["baselines"]
    assert list(baselines) == ["nearest_centroid", "logistic_regression", "whitened_centroid"]
    for name, interval in results["test"].items():
        assert baselines["whitened_centroid"][name] == pytest.approx(interval, abs=1e-4)
    difference = results["baseline_differences"]["nearest_centroid"]["loss"]["mean"]
    expected = results["test"]["loss"]["mean"] - baselines["nearest_centroid"]["loss"]["mean"]
    assert difference == pytest.approx(expected)


def test_report_shows_images_baselines_and_the_config(stationary_run, tmp_path):
    page = write_report([stationary_run.workdir], tmp_path / "report.html").read_text()
    assert "unfinished" not in page and "missing" not in page
    assert "An episode of" in page and "logistic_regression" in page and "lora_rank" in page


def test_features_are_cached(stationary_run, monkeypatch):
    expected = load_dataset(stationary_run.config).features
    monkeypatch.delattr(image_encoder.ImageEncoder, "_map_batches")
    np.testing.assert_array_equal(load_dataset(stationary_run.config).features, expected)


def test_moved_weights_are_accepted_and_other_weights_refused(
    stationary_run, image_directory, tmp_path
):
    run, support = Run(stationary_run.workdir), image_directory / "support"
    run.config.model.backbone = str(shutil.copytree(run.config.model.backbone, tmp_path / "moved"))
    assert run.adapt(support).labels == sorted(NEW_CLASS_NAMES)
    run.config.model.backbone = str(write_backbone(tmp_path / "other", seed=1))
    with pytest.raises(ValueError, match="Restore those weights"):
        run.adapt(support)
    with pytest.raises(ValueError, match="weights have the digest"):
        Experiment(run.config).run(run.config, run.workdir)


@pytest.mark.slow
def test_adapters_train_with_a_curvature_and_shot(overrides, image_directory, tmp_path):
    settings = {"method": "mc2", "inner.steps": 2, "shot.weight": 0.1, "model.lora_rank": 2}
    settings["model.lora_blocks"] = 2
    run = train_short_run("folder", tmp_path, overrides | settings | {"train.rate": 0.01})
    params, curvature = run.progress.state.meta
    assert np.any(params["encoder"]["block1_value_up"]["kernel"])
    factor = curvature["encoder"]["block1_value_up"]["kernel"].by_role["i"]
    assert factor.shape == (2, 2) and np.any(factor != np.eye(2))
    assert set(params) == {"encoder", "center", "projection", "log_scale"}
    predictor = run.adapt(image_directory / "support")
    assert_export_matches(predictor, image_directory / "query", tmp_path / "model")


def test_classifier_without_a_run_fits_its_support_set(overrides, image_directory, tmp_path):
    support = image_directory / "support"
    predictor = fit_classifier(load_config("folder", overrides), support)
    is_correct = [f"/{label}/" in file for file, label, _ in predictor.label(support)]
    assert np.mean(is_correct) > 0.6  # Chance is 1/7, and the backbone is random.
    assert_export_matches(predictor, image_directory / "query", tmp_path / "model")


def test_failed_download_names_both_remedies(overrides, monkeypatch):
    def fail(*args):
        raise OSError("No connection.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(OSError, match=r"--config\.model\.backbone.*--config=folder:scratch"):
        load_dataset(load_config("folder", overrides | {"model.backbone": "nobody/nothing"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.ways": 6}, "experiments.predict --support=.* needs no run"),
        ({"data.augment": "flip"}, "encodes each image only once"),
        ({"model.name": "conv4"}, "Use --config=folder:scratch"),
        ({"model.lora_rank": 2, "model.lora_blocks": 3}, "lora_blocks must be at most 2"),
    ],
)
def test_invalid_settings_name_the_remedy(overrides, settings, message):
    with pytest.raises(ValueError, match=message):
        Experiment(override_config(load_config("folder", overrides), settings))


def test_trial_that_stopped_early_is_finished(stationary_run):
    workdir, config = stationary_run.workdir, stationary_run.config
    assert is_finished(SimpleNamespace(name=workdir.name, config=config), workdir.parent)
    config = override_config(config, {"train.early_stopping": 0})
    assert not is_finished(SimpleNamespace(name=workdir.name, config=config), workdir.parent)
