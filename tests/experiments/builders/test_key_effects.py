"""A user's setting without an effect is refused. Shipped and stored values are not."""

import json

import pytest

from experiments.builders import key_effects
from experiments.configuration.defaults import make_default_config
from experiments.configuration.loading import load_config
from tests.experiments.plugin_modules import write_module as write_module


def parse_settings(text):
    return dict(item.split("=") for item in text.split())


def load_checked_config(name, text="", workdir=None, program="main"):
    overrides = parse_settings(text)
    config = load_config(name, overrides)
    return key_effects.check_config_effects(name, overrides, config, workdir, program=program)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("features:leo", "model.width=8", "model.width has no effect with method=leo"),
        ("features:leo", "shot.partner_scale=0.1", "needs LEO, and shot.weight above 0"),
        ("cars:maml_shot", "shot.partner_scale=0.1", "no effect with method=maml"),
        ("table", "data.crop_cars=true", "data.crop_cars has no effect"),
        ("sinusoid", "data.path=x", "data.path has no effect with data.name=sinusoid"),
        ("sinusoid", "rl.epochs=3", "rl.epochs .* needs an environment"),
        ("sinusoid", "shot.distance=mse", "shot.distance has no effect: it needs shot.weight"),
        ("sinusoid", "data.ways=3", "data.ways .* needs classification"),
        ("sinusoid", "model.normalization=transductive", "needs a model with batch normalization"),
        ("sinusoid", "method=maml train.rule_rate=1", "train.rule_rate .* method=maml"),
        ("sinusoid", "model.name=math:sin model.width=3", "a plug-in reads model.options"),
        ("sinusoid", "method_options.rnak=2", "method=mc2, whose options are: .*max_full_size"),
        ("sinusoid", "method_options.steps=2", "method_options.steps has no effect"),
        ("sinusoid", "loss_options.delta=2", "no effect unless loss is set"),
        ("sinusoid", "model.options.width=2", "model.name=mlp, whose options are: none"),
        ("sinusoid", "loss=math:pow loss_options.delta=2", "no parameter `options`"),
        ("sinusoid", "data.name=sine data.task=x", "Unknown data.name 'sine'"),
        ("folder:scratch", "data.task=store", "data.task .* needs a table"),
        ("folder:scratch", "model.stddev=1", "needs an MLP or a learned head"),
        ("table", "data.size=8", "data.size has no effect"),
        ("omniglot", "data.split_seed=1", "data.split_seed has no effect"),
        ("omniglot", "method=protonet inner.steps=3", "inner.steps .* method=protonet"),
        ("omniglot", "inner.steps=0 inner.rate=1", "inner.rate .* inner.steps=0"),
        ("navigation", "loss=huber", "loss has no effect with data.name=navigation"),
        ("navigation", "eval.ensemble=false", "eval.ensemble has no effect"),
    ],
)
def test_setting_without_effect_is_refused(name, text, message):
    with pytest.raises(ValueError, match=message):
        load_checked_config(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("omniglot", "method=protonet"),
        ("omniglot", "method=protonet eval.inner_steps=3 inner.rate=0.1"),
        ("omniglot:quick", "data.ways=20 shot.weight=1e-6 shot.distance=kl"),
        ("features", "method=leo model.width=None model.dropout=0.1"),
        ("sinusoid", "loss=huber loss_options.delta=2 method_options.max_full_size=8"),
        ("sinusoid", "shot.weight=0 data.resplit=false method_options.rank=None"),
        ("navigation", "rl.epochs=1 data.shots=4"),
        ("folder:scratch", "data.name=tfds:cifar100 data.size=8 data.split_seed=1"),
    ],
)
def test_effective_or_unset_settings_are_accepted(name, text):
    assert load_checked_config(name, text) == load_config(name, parse_settings(text))


@pytest.mark.parametrize(
    ("program", "text"), [("evaluate", "eval.every=5"), ("pretrain", "inner.steps=2")]
)
def test_key_that_a_command_never_reads_is_refused(program, text):
    load_checked_config("folder:scratch", text)
    with pytest.raises(ValueError, match=f"no effect in experiments.{program}"):
        load_checked_config("folder:scratch", text, program=program)


def test_sweep_needs_an_effect_in_one_trial():
    settings = {"shot.distance": "kl"}
    configs = [load_config("omniglot", settings | {"shot.weight": value}) for value in (0, 0.1)]
    key_effects.check_settings(settings, configs)
    with pytest.raises(ValueError, match=r"shot\.distance"):
        key_effects.check_settings(settings, configs[:1])


def test_stored_run_resumes_with_its_own_values(tmp_path):
    stored_config = load_config("features:leo", {"model.width": 8})
    (tmp_path / "config.json").write_text(json.dumps(stored_config.to_dict()))
    load_checked_config("features:leo", "model.width=8", tmp_path)
    assert load_checked_config(str(tmp_path / "config.json")) == stored_config
    with pytest.raises(ValueError, match=r"model\.width"):
        load_checked_config("features:leo", "model.width=9", tmp_path)


def test_user_file_is_checked_against_its_own_method(write_module):
    template = "from experiments.recipes import configure\nget_config = lambda: configure({})"
    path = write_module(template.format({"method_options.max_full_size": 8})) + ".py"
    assert load_checked_config(path).method_options.max_full_size == 8
    assert not load_checked_config(path, "method=maml").method_options

    path = write_module(template.format({"shot.distance": "mse"})) + ".py"
    load_checked_config(path, "shot.weight=1")
    with pytest.raises(ValueError, match=r"shot\.distance has no effect"):
        load_checked_config(path)


def test_table_names_only_existing_keys():
    listed_keys = [requirement.keys for requirement in key_effects._REQUIREMENTS]
    listed_keys += key_effects._UNUSED_KEYS_BY_PROGRAM.values()
    config, missing = make_default_config(), object()
    assert [
        key for key in " ".join(listed_keys).split() if config.get(key, missing) is missing
    ] == []
