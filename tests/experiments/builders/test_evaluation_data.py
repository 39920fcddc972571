"""Test data from another dataset than the training data."""

import shutil

import numpy as np
import pytest

from experiments.builders.datasets import Dataset, load_dataset
from experiments.builders.evaluation_data import find_seen_test_classes, load_test_dataset
from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import load_config
from experiments.run_evaluation import evaluate_run, override_evaluation_config
from metacurv_jax import data
from tests.experiments.helpers import NEW_CLASS_NAMES
from tests.helpers import make_images, write_class_directories


def test_cross_domain_test_split_excludes_seen_classes(image_run, image_directory, tmp_path):
    seen_classes = image_run.data_record["classes"]
    unseen_names = [f"new{index}" for index in range(5)]
    names = [f"{split}/{split}{index}" for split in ("train", "val") for index in range(5)]
    names += [f"test/{name}" for name in (*unseen_names, seen_classes["train"][0])]
    write_class_directories(tmp_path, names, make_images(16, 5, size=20, seed=3))
    shutil.copytree(image_directory / "dataset" / seen_classes["val"][0], tmp_path / "test/renamed")
    config = override_evaluation_config(image_run, {"eval.data.path": str(tmp_path)})
    assert sorted(load_test_dataset(config, image_run.data_record).splits.test.rows) == unseen_names
    assert evaluate_run(image_run, config)["test"]["accuracy"]["mean"] > 0.8


def test_directory_without_splits_is_used_entirely_for_testing(image_run, image_directory):
    config = override_evaluation_config(
        image_run, {"eval.data.path": str(image_directory / "query")}
    )
    record = image_run.data_record | {"classes": {"train": ["E"], "val": []}}
    assert set(load_test_dataset(config, record).splits.test.rows) == set(NEW_CLASS_NAMES) - {"e"}


@pytest.mark.parametrize(
    ("distinct_count", "expected_size", "message"),
    [(5, 5, "Dropped 25 test examples"), (3, 6, "The test score is inflated")],
)
def test_revision_1_keeps_its_fingerprint_and_tests_without_copies_if_possible(
    tmp_path, caplog, distinct_count, expected_size, message
):
    images = make_images(15, distinct_count).repeat(2, axis=1)
    write_class_directories(tmp_path, map(str, range(15)), images)
    config = load_config("folder:scratch", {"data.path": str(tmp_path), "data.revision": 1})
    dataset = load_dataset(config)
    assert {len(rows) for rows in dataset.splits.test.rows.values()} == {2 * distinct_count}
    test_classes = load_test_dataset(config, dataset.make_record()).splits.test
    assert {len(rows) for rows in test_classes.rows.values()} == {expected_size}
    assert message in caplog.text


def make_feature_dataset(examples, names):
    classes = data.from_arrays(examples, np.repeat(names, len(examples) // len(names)))
    return Dataset(InputSpec("features", examples.shape[1:]), data.Splits(*[classes] * 3))


@pytest.mark.parametrize(("is_discrete", "expected"), [(False, {"renamed"}), (True, set())])
def test_shared_examples_identify_a_class_unless_they_are_discrete(is_discrete, expected):
    examples = np.random.default_rng(0).normal(size=(150, 3))
    examples = examples > 0 if is_discrete else examples
    ancestor = make_feature_dataset(examples[:100], ["a", "b"]).make_record() | {"name": "features"}
    record = {"name": "sinusoid", "classes": {}, "seen": [], "ancestors": [ancestor]}
    config = load_config("features", {"data.path": "features.npz"})
    dataset = make_feature_dataset(examples[50:], ["renamed", "new"])
    assert find_seen_test_classes(config, dataset, record) == expected


@pytest.mark.parametrize(("path", "expected"), [("features.npz", {"1"}), ("other.npz", set())])
def test_class_numbers_identify_a_class_only_in_the_same_source(path, expected):
    record = {"name": "features", "path": path, "classes": {"train": ["1"]}, "seen": []}
    config = load_config("features", {"data.path": "features.npz"})
    dataset = make_feature_dataset(np.eye(2), ["1", "2"])
    assert find_seen_test_classes(config, dataset, record) == expected
