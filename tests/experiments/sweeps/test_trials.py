"""The expansion of grids and random searches into trials."""

import re

import numpy as np
import pytest
from scipy import stats

from experiments.sweeps.trials import SearchSpace, drop_unused_options, generate_trials
from tests.experiments.plugin_modules import write_module as write_module


def test_grid_and_random_search_expand_to_distinct_reproducible_trials():
    def generate_settings(sample_count):
        grid = {"seed": "0,1,1", "data.augment": "crop+flip"}
        distributions = {
            "train.rate": "log:1e-4:1e-2",
            "inner.steps": "int:1:3",
            "method": "maml,mc2",
        }
        trials = generate_trials("omniglot", {}, SearchSpace(grid, distributions, sample_count))
        return [trial.settings for trial in trials]

    all_settings = generate_settings(20)
    assert len(all_settings) == 40 and all_settings[:6] == generate_settings(3)
    assert {settings["data.augment"] for settings in all_settings} == {("crop", "flip")}
    assert {settings["inner.steps"] for settings in all_settings} == {1, 2, 3}
    log_rates = np.log10([settings["train.rate"] for settings in all_settings[::2]])
    assert stats.kstest(log_rates, "uniform", (-4, 2)).pvalue > 0.01


def test_overrides_apply_to_every_swept_variant():
    search_space = SearchSpace({"variant": ",paper,paper_20way"})
    configs = [x.config for x in generate_trials("omniglot", {"train.steps": 7}, search_space)]
    assert [(x.data.ways, x.train.steps) for x in configs] == [(5, 7), (5, 7), (20, 7)]


def test_plugin_options_are_swept_only_for_the_method_that_takes_them(write_module):
    plugin = write_module("def make(options): ...") + ":make"
    grid = {"method": f"{plugin},mc2", "method_options.shape": "[8,8],../a+b"}
    search_space = SearchSpace(grid, {"method_options.decay": "uniform:0:1"}, 2)
    trials = drop_unused_options(generate_trials("sinusoid", {}, search_space))
    options = [x.config.method_options for x in trials if x.config.method == plugin]
    assert [x.shape for x in options] == [(8, 8), "../a+b"] * 2
    assert len({x.decay for x in options}) == 2 and all(0 < x.decay < 1 for x in options)
    assert [x.name for x in trials if x.config.method == "mc2"] == ["method=mc2"]
    assert all(re.fullmatch(r"method[\w.,=-]+", trial.name) for trial in trials)


@pytest.mark.parametrize(
    ("config_name", "search_space", "message"),
    [
        ("omniglot:paper", SearchSpace({"variant": ",paper"}), "omniglot:paper names a variant"),
        ("sinusoid", SearchSpace({"seed": "0"}, {"seed": "int:0:9"}), "seed is in both"),
        ("sinusoid", SearchSpace({}, {"seed": "int:0:9"}, 0), "1 to 10000 trials, got 0"),
        ("sinusoid", SearchSpace({}, {"seed": "int:0:9"}, 10**12), "1 to 10000 trials"),
        ("sinusoid", SearchSpace({}, {"seed": "int:0:inf"}), "seed must be int:LOW:HIGH"),
        ("sinusoid", SearchSpace({"seed": "0,1"}, {}, 4), "--samples has no effect"),
        ("sinusoid", SearchSpace({"train.steps": "1,2"}), "steps is in both --config and --grid"),
        ("sinusoid", SearchSpace({}, {"train.rate": "log:0:1"}), "train.rate .* got 'log:0:1'"),
    ],
)
def test_invalid_search_space_is_rejected(config_name, search_space, message):
    with pytest.raises(ValueError, match=message):
        generate_trials(config_name, {"train.steps": 3}, search_space)
