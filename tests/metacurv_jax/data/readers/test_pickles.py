"""Tests of the restricted unpickler."""

import os
import pickle

import pytest

from metacurv_jax import data
from tests.helpers import write_bytes


def test_pickle_cannot_execute_code(tmp_path):
    marker_path = tmp_path / "executed"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    content = pickle.dumps(DirectoryCreator(), protocol=2)
    write_bytes(tmp_path / "mini-imagenet-cache-train.pkl", content)
    with pytest.raises(ValueError, match="mkdir, which is not an allowed data type"):
        data.load_benchmark("miniimagenet", tmp_path)
    assert not marker_path.exists()
