"""Tests of reading examples and labels from .npz files."""

import numpy as np
import pytest

from metacurv_jax import data


@pytest.mark.parametrize(
    "labels", [[1, 2, 1], [1.0, 2.0, 1.0], ["1", "2", "1"], [[b"1"], [b"2"], [b"1"]]]
)
def test_numeric_and_string_labels_give_the_same_classes(tmp_path, labels):
    np.savez(tmp_path / "features.npz", X=np.eye(3), y=labels)
    classes, _ = data.read_features(tmp_path / "features.npz")
    assert {name: sorted(rows) for name, rows in classes.rows.items()} == {"1": [0, 2], "2": [1]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2)}, "no y"),
        ({"x": [[0], [np.nan]], "y": [0, 1]}, r"x\[1\] contains NaN"),
        ({"x": np.eye(2), "y": [0, 1, 2]}, "one label for each of 2"),
        ({"x": np.eye(2), "y": np.array(["a", 1], object)}, "Python objects"),
        ({"x": np.eye(2), "y": [0, 0], "split": ["train", "test"]}, "must have the same split"),
    ],
)
def test_error_for_invalid_arrays_reports_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "features.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        data.read_features(tmp_path / "features.npz")


def test_split_values_are_matched_in_any_case(tmp_path):
    splits = ["Train", "training", "Val ", "TEST"]
    np.savez(tmp_path / "features.npz", x=np.eye(4), y=[0, 0, 1, 2], split=splits)
    _, split_by_class = data.read_features(tmp_path / "features.npz")
    assert split_by_class == {"0": "train", "1": "val", "2": "test"}
