"""Loading of configs, and the conversion and validation of overrides."""

import json

import pytest

from experiments.configuration.defaults import make_default_config
from experiments.configuration.limits import INTEGER_RANGES
from experiments.configuration.loading import (
    flatten_config,
    is_built_in,
    load_config,
    override_config,
)
from experiments.recipes import IMAGE_VARIANTS
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "names", [flatten_config(make_default_config()), IMAGE_VARIANTS], ids=["keys", "variants"]
)
def test_manual_lists_all_keys_and_variants(names):
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in page] == []


def test_overrides_are_converted_to_the_type_of_their_key():
    overrides = {
        "train.steps": "1e3",
        "inner.rate": "None",
        "data.augment": "crop,flip",
        "model.norm": "none",
    }
    config = load_config("configs/omniglot.py", overrides)
    assert [config[key] for key in overrides] == [1000, None, ("crop", "flip"), "none"]
    config = load_config(
        "folder:scratch", {"data.augment": "None", "data.features": "age,mass (kg)"}
    )
    assert (config.data.augment, config.data.features) == ((), ("age", "mass (kg)"))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("sinusoid", {"train.stpes": 3}, "Did you mean train.steps"),
        ("sinusoid", {"train.steps": "many"}, "whole number"),
        ("sinusoid", {"train.rate": "nan"}, "at least 0"),
        ("sinusoid", {"train.average": 1}, "train.average"),
        ("cars", {"model.initializer": "he"}, "Use one of: glorot, pytorch, kaiming"),
        ("folder", {"data.size": 100_000}, "data.size must be at least 1 and at most 4,096"),
        ("sinusoid", {"train.tasks": "1000000000"}, "train.tasks .* at most 100,000"),
        ("sinusoid", {"eval.episodes": "2000000000"}, "eval.episodes .* at most 10,000,000"),
        ("sinusoid", {"model.width": 2**20, "data.shots": 2**20}, "model.width .* at most"),
        ("sinusoid", {"model.width": 2**15, "data.shots": 2**20}, "data.shots × model.width"),
        ("sinusoid", {"train.min_ways": 1}, "train.min_ways must be at least 2"),
        ("sinusoid", {"method_options": "3"}, "Set method_options.NAME=VALUE"),
        ("sinusoid", {"method_options.a-b": 1}, "must be Python identifiers"),
        ("sinusoid", {"method_options.rank": len}, "method_options.rank must be a finite number"),
        ("sinusoid", {"method_options.rank": "1e999"}, "must be a finite number"),
        ("navigation:big", {}, "no variants"),
        ("omniglot:big", {}, "Use one of: quick"),
        ("omniglo", {}, "one of: .*omniglot"),
    ],
)
def test_invalid_name_or_override_is_rejected(name, overrides, message):
    with pytest.raises(ValueError, match=message):
        load_config(name, overrides)


def test_user_models_and_config_files_are_not_built_in(tmp_path):
    path = tmp_path / "sinusoid.py"
    path.write_text(
        "from experiments.configuration.defaults import make_default_config as get_config"
    )
    assert is_built_in("omniglot:quick", load_config("omniglot:quick"))
    assert not is_built_in(str(path), load_config(str(path)))
    assert is_built_in(
        "folder:scratch", load_config("folder:scratch", {"data.name": "tfds:cifar100"})
    )
    for key in ("method", "loss", "model.name", "data.name"):
        assert not is_built_in("omniglot", load_config("omniglot", {key: "mine:make"}))


def test_manual_states_every_limit():
    page = (ROOT / "docs/configuration.md").read_text("utf-8").partition("## Limits")[2]
    for key, (_, maximum) in INTEGER_RANGES.items():
        if key != "eval.every":
            assert any(f"`{key}`" in row and f"| {maximum:,} |" in row for row in page.split("\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", 3),
        ("-3.0", -3.0),
        ("1e-3", 0.001),
        ("false", False),
        ("64,32", (64, 32)),
        ("[relu, 2]", ("relu", 2)),
        ("'3'", "3"),
        ("'None'", "None"),
        ('{"head/kernel": "io", "sizes": [1]}', {"head/kernel": "io", "sizes": (1,)}),
        ("{seed}", "{seed}"),
        ("007", "007"),
        ("2024_01", "2024_01"),
        ("nan", "nan"),
        ("first run, no dropout", "first run, no dropout"),
        ("", ""),
    ],
)
def test_option_is_typed_once_and_survives_storage(tmp_path, text, expected):
    config = load_config("sinusoid", {"model.options.value": text, "data.revision": 2})
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    for copy in (config, override_config(config, {}), load_config(str(tmp_path / "config.json"))):
        assert repr(copy.model.options.to_dict()["value"]) == repr(expected)


def test_options_are_overridden_and_removed_one_at_a_time():
    config = load_config("sinusoid", {"method_options": {"rank": 1, "keys": 2, "scale": 3}})
    config = override_config(
        config, {"method_options.rank": "full", "method_options.scale": "None"}
    )
    assert config.method_options.to_dict() == {"keys": 2, "rank": "full"}


def test_stored_config_repeats_a_run(completed_workdir, sinusoid_config, tmp_path):
    config = load_config(str(completed_workdir / "config.json"), {"seed": "1"})
    recorded_values = {"execution.precision": config.execution.precision, "data.revision": 2}
    assert config == override_config(sinusoid_config, recorded_values | {"seed": 1})
    with pytest.raises(ValueError, match=r"results\.json is not a valid config"):
        load_config(str(completed_workdir / "results.json"))
    (tmp_path / "config.json").write_text('{"method": "maml"}')
    assert load_config(str(tmp_path / "config.json")).data.revision == 1
