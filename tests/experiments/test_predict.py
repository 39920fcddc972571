"""The command `experiments.predict`."""

import csv
import io
import types

import pytest

from experiments import predict
from experiments.run_prediction import write_predictions
from tests.helpers import run_python


def test_five_way_run_predicts_seven_classes_with_unequal_shots(image_run, image_directory):
    flags = [f"--{name}={image_directory / name}" for name in ("support", "query")]
    stdout, _ = run_python("-m", "experiments.predict", f"--workdir={image_run.workdir}", *flags)
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert list(rows[0]) == ["file", "label", "probability"] and len(rows) == 14
    expected_labels = [row["file"].split("/")[-2].replace("=", "'=") for row in rows]
    assert [row["label"] for row in rows] == expected_labels


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "No output is requested"), ({"query": "a", "overwrite": True}, "has no effect")],
)
def test_flags_without_an_effect_are_rejected(monkeypatch, options, message):
    values = types.SimpleNamespace(**{"query": None, "export": None} | options)
    monkeypatch.setattr(predict, "flags", types.SimpleNamespace(FLAGS=values))
    with pytest.raises(ValueError, match=message):
        predict.main({})


def test_export_does_not_replace_the_queries(image_run, image_directory):
    support, query = image_directory / "support", next((image_directory / "query").rglob("*.png"))
    with pytest.raises(ValueError, match="would replace the input"):
        write_predictions(image_run.workdir, support, query, query, overwrite=True)
