"""The contract of `data.name=module:function`."""

import jax
import numpy as np
import pytest

from experiments.builders.datasets import load_dataset
from experiments.builders.evaluation_data import load_test_dataset
from experiments.configuration.loading import load_config
from tests.experiments.plugin_modules import write_module as write_module
from tests.helpers import KEY

SOURCE = """
import jax, numpy as np
import metacurv_jax as mc
from experiments.builders.datasets import RegressionData
from metacurv_jax import data

def make_classes(first=0, count=15, width=4):
    labels = np.repeat(np.arange(first, first + count), 4)
    noise = np.random.default_rng(first).uniform(0, 0.5, (len(labels), width))
    return data.from_arrays(labels[:, None] + noise, [f"class {{label}}" for label in labels])

def sample_rows(rows, key, size):
    inputs = jax.random.choice(key, rows, (size.shots + size.queries,))
    return mc.Task(*(mc.Batch(x, x[:, :3]) for x in (inputs[:size.shots], inputs[size.shots:])))

def for_each_split(sampler):
    return dict.fromkeys(("train", "val", "test"), sampler)

def load(options=None):
    return {}
"""


@pytest.fixture
def load_plugin(write_module):
    """Returns the config and the dataset of a plug-in that returns `expression`."""

    def load_expression(expression, overrides=None):
        name = f"{write_module(SOURCE.format(expression))}:load"
        config = load_config("sinusoid", {"data.name": name, "data.shots": 2} | (overrides or {}))
        return config, load_dataset(config)

    return load_expression


def test_separate_splits_keep_their_classes(load_plugin):
    config, dataset = load_plugin("data.Splits(*(make_classes(first, 5) for first in (0, 5, 10)))")
    assert (dataset.input_spec.kind, dataset.input_spec.shape) == ("features", (4,))
    for split, first_class in (("train", 0), ("val", 5), ("test", 10)):
        inputs = dataset.make_sampler(config, split)(KEY).support.inputs
        assert set(np.floor(inputs).ravel().tolist()) == set(range(first_class, first_class + 5))


def test_stored_regression_has_its_targets_in_the_last_columns(load_plugin):
    config, dataset = load_plugin("RegressionData(make_classes(width=5), 2)")
    assert (dataset.input_spec.shape, dataset.input_spec.output_count) == ((3,), 2)
    support, splits = dataset.make_sampler(config, "test")(KEY).support, dataset.splits
    test_rows = splits.test.examples[splits.test.get_all_rows()].tolist()
    assert all(row in test_rows for row in np.hstack([support.inputs, support.targets]).tolist())


def test_sampler_gets_the_size_of_its_split_and_keeps_its_arrays_as_leaves(load_plugin):
    expression = "for_each_split(jax.tree_util.Partial(sample_rows, np.ones((9, 4), np.float32)))"
    config, dataset = load_plugin(expression, {"eval.shots": 7})
    assert (dataset.input_spec.kind, dataset.input_spec.output_count) == ("regression", 3)
    samplers = [dataset.make_sampler(config, split) for split in ("train", "test")]
    assert [jax.eval_shape(sampler, KEY).support.inputs.shape[0] for sampler in samplers] == [2, 7]
    assert [leaf.shape for leaf in jax.tree.leaves(samplers[0])] == [(9, 4)]


def test_library_sampler_must_have_the_size_of_the_config(load_plugin):
    expression = "for_each_split(data.episodes(make_classes(), 5, 2, 2))"
    config, dataset = load_plugin(expression, {"eval.shots": 1})
    assert dataset.input_spec.kind == "features"
    dataset.make_sampler(config, "val")
    with pytest.raises(ValueError, match=r"test tasks .* have \[10, 10\] .* give \[5, 10\]"):
        dataset.make_sampler(config, "test")


def test_other_dataset_gets_its_own_options_and_loses_the_seen_classes(load_plugin):
    config, dataset = load_plugin("make_classes(**options)", {"data.options.count": 15})
    overrides = {"eval.data.name": config.data.name, "eval.data.options.count": 18}
    config = load_config("sinusoid", {"data.name": config.data.name, "data.shots": 2} | overrides)
    test_names = set(load_test_dataset(config, dataset.make_record()).splits.test.rows)
    assert test_names == {*dataset.splits.test.rows, "class 15", "class 16", "class 17"}


@pytest.mark.parametrize(
    ("expression", "overrides", "message"),
    [
        ("[1]", {}, "returned a list. Return data.Classes"),
        ("{'train': None}", {}, r"a dict with the keys \['train'\]"),
        ("data.Splits(*[make_classes()] * 3)", {}, "'class 0' in both train and val"),
        ("RegressionData(make_classes(), 4)", {}, "with target_count=4"),
        ("for_each_split(lambda key: np.zeros(3))", {}, r"must return an mc.Task.*float32\[3\]"),
        ("for_each_split(data.Sinusoids())", {"train.min_shots": 1}, "min_shots has no effect"),
    ],
)
def test_invalid_result_is_rejected(load_plugin, expression, overrides, message):
    with pytest.raises(ValueError, match=message):
        load_plugin(expression, overrides)
