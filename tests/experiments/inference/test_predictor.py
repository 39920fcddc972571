"""Predictions of an adapted model, and its export."""

import json

import numpy as np
import pytest

from tests.experiments.helpers import NEW_CLASS_NAMES
from tests.experiments.inference.table_rows import make_rows, write_table
from tests.helpers import make_images, run_python


@pytest.fixture(scope="module")
def predictor(image_run, image_directory):
    return image_run.adapt(image_directory / "support")


def test_prediction_does_not_depend_on_the_batch(predictor, image_directory):
    predictions = predictor.label(image_directory / "query")
    assert [predictor.label(prediction.file)[0] for prediction in predictions] == predictions


def test_export_runs_without_this_package(predictor, tmp_path):
    predictor.export(tmp_path / "model.jax")
    images = make_images(3, 1, seed=5)[:, 0]
    np.save(tmp_path / "images.npy", images)
    code = f"""import sys, jax, numpy
sys.modules.update(metacurv_jax=None, flax=None, experiments=None)
model = jax.export.deserialize(bytearray(open("{tmp_path}/model.jax", "rb").read()))
print(model.call(numpy.load("{tmp_path}/images.npy")).tolist())"""
    np.testing.assert_allclose(json.loads(run_python("-c", code)[0]), predictor(images), atol=1e-4)
    metadata = json.loads((tmp_path / "model.jax.json").read_text())
    assert metadata["labels"] == sorted(NEW_CLASS_NAMES)


def test_table_predictions_are_in_the_units_of_the_data(table_run, tmp_path):
    predictor = table_run.adapt(write_table(tmp_path / "support.csv", make_rows("new", 5400, 5)))
    rows = ["new,1000000002,south,2026-01-02,1,", "new,1000000007,north,2026-01-03,,"]
    predictions = predictor.label(write_table(tmp_path / "query.csv", rows))
    assert dict(predictions) == pytest.approx({"2": 5460, "3": 5710}, abs=10)
