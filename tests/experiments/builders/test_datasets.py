"""Loading of datasets, and their samplers."""

import jax
import numpy as np
import pytest

from experiments.builders.datasets import load_dataset
from experiments.builders.datasets.base import Dataset
from experiments.builders.datasets.splitting import split_classes
from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import load_config
from metacurv_jax import data
from tests.helpers import KEY, make_images, write_class_directories


def load_image_dataset(image_directory):
    config = load_config(
        "folder:scratch", {"data.path": str(image_directory / "dataset"), "data.size": 16}
    )
    return config, load_dataset(config)


def test_small_classes_are_dropped_with_a_warning(image_directory, caplog):
    _, dataset = load_image_dataset(image_directory)
    assert "Dropped 1 classes with fewer than 5 examples: <i>$\\x$15" in caplog.text
    assert [len(names) for names in dataset.make_record()["classes"].values()] == [5, 5, 5]


def test_only_training_episodes_are_augmented(image_directory):
    config, dataset = load_image_dataset(image_directory)
    samplers = [dataset.make_sampler(config, split) for split in ("train", "val", "test")]
    assert [sampler.augment is not None for sampler in samplers] == [True, False, False]


def test_train_keys_resize_only_training_episodes(tmp_path):
    path = tmp_path / "features.npz"
    np.savez(path, x=np.random.default_rng(0).normal(size=(600, 3)), y=[*range(60)] * 10)
    overrides = {"train.ways": 7, "train.shots": 3, "train.queries": 4}
    config = load_config("features", overrides | {"data.path": str(path), "data.queries": 2})
    dataset = load_dataset(config)
    for split, expected_sizes in {"train": (21, 28), "val": (5, 10), "test": (5, 10)}.items():
        task = dataset.make_sampler(config, split)(KEY)
        assert (len(task.support.inputs), len(task.query.inputs)) == expected_sizes


def test_copies_do_not_count_toward_the_size_of_a_class(tmp_path, caplog):
    images = [*make_images(15, 5)[:, [*range(5)] * 2], make_images(1, 3, seed=1)[0, [0, 1, 2] * 2]]
    write_class_directories(tmp_path / "dataset", map(str, range(16)), images)
    _, dataset = load_image_dataset(tmp_path)
    assert [len(rows) for classes in dataset.splits for rows in classes.rows.values()] == [5] * 15
    assert caplog.text.count("exact copies") == 1 and "Dropped 78 of 156" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "is_cropped"),
    [({}, False), ({"data.crop": True}, True), ({"data.revision": 1}, True)],
)
def test_edges_of_wide_images_are_kept_unless_cropped(tmp_path, overrides, is_cropped):
    images = np.zeros((15, 5, 32, 96, 3), np.uint8)
    images[..., 32:64, :], images[..., :12, :] = make_images(15, 5, size=32) // 2, 255
    write_class_directories(tmp_path, map(str, range(15)), images)
    dataset = load_dataset(load_config("folder:scratch", {"data.path": str(tmp_path)} | overrides))
    is_edge_visible = dataset.splits.train.examples[:, :, 0] == 255
    assert not is_edge_visible.any() if is_cropped else is_edge_visible.all()


def make_table_dataset(config, task_sizes):
    rows = np.random.default_rng(0).normal(size=(sum(task_sizes), 2))
    classes = data.from_arrays(rows, np.arange(len(task_sizes)).repeat(task_sizes))
    splits = split_classes(config, None, classes, {}, ways=1, allow_small_classes=True)
    input_spec = InputSpec("table", (1,))
    return Dataset(input_spec, splits, fixed_ways=1, target_count=1, allow_small_classes=True)


def test_tasks_with_two_rows_give_masked_episodes(caplog):
    config = load_config("table", {"data.path": "sales.csv"})
    dataset = make_table_dataset(config, [2, 2, 2, 1])
    assert "Dropped 1 tasks with fewer than 2 rows: 3" in caplog.text
    for split in ("train", "val", "test"):
        task = dataset.make_sampler(config, split)(KEY)
        assert (task.support.mask.sum(), task.query.mask.sum()) == (1, 1)


@pytest.mark.parametrize(
    ("task_sizes", "message"),
    [([1, 1, 1], "too few tasks with the 2 rows"), ([9, 9], "2 usable tasks to split")],
)
def test_errors_for_a_table_refer_to_tasks_and_rows(task_sizes, message):
    with pytest.raises(ValueError, match=message) as error:
        make_table_dataset(load_config("table", {"data.path": "sales.csv"}), task_sizes)
    assert "ways" not in str(error.value) and "class" not in str(error.value)


def test_minimum_sizes_vary_only_training_episodes(image_directory):
    overrides = {"data.path": str(image_directory / "dataset"), "data.size": 16, "data.augment": ()}
    config = load_config("folder:scratch", overrides | {"train.min_ways": 2, "train.min_shots": 1})
    dataset = load_dataset(config)
    keys = jax.random.split(KEY, 200)
    support_sizes = jax.jit(jax.vmap(dataset.make_sampler(config, "train")))(keys).support.mask.sum(
        1
    )
    assert (support_sizes.min(), support_sizes.max()) == (2, 10)
    assert not hasattr(jax.eval_shape(dataset.make_sampler(config, "val"), KEY).support, "mask")
