"""Tests of telling copied examples from those that repeat by nature."""

import numpy as np
import pytest

from metacurv_jax import data
from tests.helpers import make_images

RNG = np.random.default_rng(0)
LABELS = np.arange(300) // 10
IMAGES = make_images(30, 10, size=4).reshape(300, 4, 4, 3)


def count_rows(*splits):
    return sum(len(classes.get_all_rows()) for classes in splits)


@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(IMAGES, id="images"),
        pytest.param(IMAGES / 255, id="float images"),
        pytest.param(IMAGES.reshape(300, -1), id="flattened images"),
        pytest.param(RNG.normal(size=(300, 2)), id="two features"),
        pytest.param(RNG.normal(-0.5, size=(300, 32)).clip(0), id="sparse features"),
        pytest.param(np.c_[np.arange(300) % 10, RNG.normal(size=300)], id="grid and target"),
    ],
)
def test_copies_are_dropped_and_counted(examples, caplog):
    copied = data.from_arrays(np.r_[examples, examples[:200]], np.r_[LABELS, LABELS[:200]])
    expected_splits = data.split_by_seed(data.from_arrays(examples, LABELS))
    for actual, expected in zip(data.split_by_seed(copied), expected_splits, strict=True):
        assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert "Dropped 200 of 500 examples" in caplog.text
    assert count_rows(*data.split_by_seed(copied, keep_copies=True)) == 500


@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(RNG.integers(2, size=(6000, 4)), id="binary"),
        pytest.param((RNG.random((6000, 200)) < 0.005), id="sparse binary"),
        pytest.param(RNG.integers(10, size=(6000, 3)) / 2 - 0.37, id="shifted half stars"),
        pytest.param(RNG.integers(100, size=(6000, 1)) / 7, id="one rounded feature"),
        pytest.param(RNG.integers(50, size=(6000, 2)), id="ages and counts"),
        pytest.param(
            np.c_[RNG.integers(7, size=6000), RNG.normal(size=6000).clip(0)], id="zero-inflated"
        ),
    ],
)
@pytest.mark.parametrize("task_size", [2, 200])
def test_naturally_repeating_rows_are_neither_dropped_nor_refused(examples, task_size, caplog):
    classes = data.from_arrays(examples, np.arange(6000) // task_size)
    assert len(set(classes.digests.tolist())) < 5000
    assert count_rows(*data.split_by_seed(classes, ways=1)) == 6000
    assert not caplog.text


def test_image_in_two_splits_is_dropped_from_the_earlier_one(caplog):
    classes = data.from_arrays(np.r_[IMAGES, IMAGES[:1]], np.r_[LABELS, 29])
    splits = data.split_by_seed(classes, assigned={"29": "test", "28": "val"})
    assert sorted(splits.train.rows["0"]) == list(range(1, 10))
    assert len(splits.test.rows["29"]) == 11
    assert "Dropped 1 examples from the train split" in caplog.text


def test_copied_task_of_continuous_rows_is_refused():
    rows = np.random.default_rng(1).normal(size=(300, 2))
    classes = data.from_arrays(np.r_[rows, rows[:10]], [*LABELS.astype(str), *["copy"] * 10])
    with pytest.raises(ValueError, match="10 of 10 distinct rows of the test task 'copy'"):
        data.split_by_seed(classes, ways=1, assigned={"copy": "test", "5": "val"})


@pytest.mark.parametrize(("width", "expected_size"), [(784, 10), (12, 20)])
def test_only_long_binary_vectors_are_copies(width, expected_size):
    x = np.random.default_rng(0).integers(2, size=(150, width)).astype(np.float32)
    classes = data.drop_copies(data.from_arrays(np.tile(x, (2, 1)), np.arange(300) % 15))
    assert set(map(len, classes.rows.values())) == {expected_size}
