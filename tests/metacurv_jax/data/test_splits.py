"""Tests of seeded and published class splits."""

import numpy as np
import pytest

from metacurv_jax import data
from metacurv_jax.data.splits import SPLITS, _load_published_splits


def make_classes(class_count, examples_per_class, offset=0):
    indices = np.arange(class_count * examples_per_class)
    return data.from_arrays(indices[:, None] + offset, indices % class_count)


def test_seeded_split_is_a_partition_that_depends_on_the_seed():
    classes = make_classes(50, 2)
    splits, other_splits = (data.split_by_seed(classes, seed) for seed in (0, 1))
    assert [len(split.rows) for split in splits] == [30, 10, 10]
    assert sorted(name for split in splits for name in split.rows) == sorted(classes.rows)
    assert set(splits.test.rows) != set(other_splits.test.rows)


def test_seeded_split_matches_the_released_version():
    # Stored runs recompute their split. The expected values are from version 0.1.0.
    splits = data.split_by_seed(make_classes(10, 2), seed=0, ways=2)
    assert [set(split.rows) for split in splits] == [set("013567"), set("49"), set("28")]


def test_seeded_split_is_independent_of_example_values():
    splits, other_splits = (
        data.split_by_seed(make_classes(9, 1, offset), seed=0, ways=2) for offset in (0, 50)
    )
    assert set(splits.test.rows) == set(other_splits.test.rows)


def test_predefined_split_without_usable_classes_is_rejected():
    with pytest.raises(ValueError, match="No class of the predefined test split"):
        data.split_by_seed(make_classes(9, 1), ways=2, assigned={"dropped class": "test"})


def test_held_out_duplicate_of_a_training_class_is_rejected():
    classes = data.from_arrays(np.uint8([0, 1, 2, 3, 1, 0]).reshape(6, 1, 1), list("aabbcc"))
    with pytest.raises(ValueError, match="'c' are also in train"):
        data.split_by_seed(classes, ways=1, assigned={"b": "val", "c": "test"})


@pytest.mark.parametrize("name", ["miniimagenet", "tieredimagenet", "cifar_fs", "fc100", "cars"])
def test_published_splits_have_the_expected_class_counts(name):
    # A class that is listed in two splits appears only once here, which lowers a count.
    class_splits = list(_load_published_splits(name).values())
    assert tuple(map(class_splits.count, SPLITS)) == data.BENCHMARKS[name].class_counts
