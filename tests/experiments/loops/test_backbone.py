"""Pretraining of a backbone, and the use of its features."""

import numpy as np
import pytest

from experiments.configuration.loading import load_config
from experiments.loops.backbone import pretrain_backbone
from experiments.runs import Run
from tests.experiments.helpers import IMAGE_MLP_OVERRIDES, SHORT_RUN_OVERRIDES, train_short_run


@pytest.mark.slow
def test_backbone_features_support_training_and_prediction(image_directory, tmp_path):
    overrides = {"data.path": str(image_directory / "dataset"), "data.augment": ()}
    config = load_config("folder:scratch", SHORT_RUN_OVERRIDES | IMAGE_MLP_OVERRIDES | overrides)
    features_path = pretrain_backbone(config, tmp_path / "backbone")
    overrides = {"data.path": str(features_path), "data.queries": 2, "model.width": 256}
    run = train_short_run("features", tmp_path, overrides)
    assert run.data_record["classes"] == Run(tmp_path / "backbone").data_record["classes"]

    arrays = np.load(features_path)
    features, labels = (arrays[name][arrays["split"] == "test"] for name in ("x", "y"))
    np.savez(tmp_path / "support.npz", x=features[::5], y=labels[::5])
    predictions = run.adapt(tmp_path / "support.npz").label(features)
    assert np.mean([prediction.label for prediction in predictions] == labels) > 0.8
    with pytest.raises(ValueError, match="exactly 5 classes, and got 2"):
        run.adapt(features[:10], labels[:10])


def test_user_features_are_refused_before_the_data_loads(tmp_path):
    np.savez(path := tmp_path / "features.npz", x=np.ones((1, 2)), y=[0], split=["train"])
    content = path.read_bytes()
    with pytest.raises(ValueError, match=r"features\.npz exists.*--overwrite"):
        pretrain_backbone(load_config("folder:scratch", {"data.path": "missing"}), tmp_path)
    with pytest.raises(ValueError, match="would replace the input"):
        pretrain_backbone(
            load_config("folder:scratch", {"data.path": str(path)}), tmp_path, overwrite=True
        )
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
