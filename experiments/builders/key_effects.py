"""Refuses the settings of a user that would have no effect.

Shipped configs and stored runs may hold such values, because one flag can select another method or
model. So the commands check only flags and the user's own config file, and builders check nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from experiments.builders.datasets.loaders import DATASET_LOADERS
from experiments.builders.environments import ENVIRONMENTS, USER_PREFIX
from experiments.builders.learners import count_inner_steps, get_base_method, get_head
from experiments.builders.losses import LOSS_OPTION_NAMES
from experiments.configuration import loading
from experiments.configuration.defaults import make_default_config
from experiments.configuration.options import OPTION_GROUPS, is_option_key
from experiments.configuration.registry import import_plugin, is_import_path, resolve_name
from experiments.storage import schema
from metacurv_jax.algorithms.leo import LeoObjective
from metacurv_jax.algorithms.methods import get_option_names

_METHODS_WITHOUT_RULE_VALUES = (
    "maml",
    "fomaml",
    "reptile",
    "anil",
    "boil",
    "protonet",
    "cosine_protonet",
    "ridge",
    "imaml",
)


class _Requirement(NamedTuple):
    """A condition without which some keys have no effect.

    Attributes:
        keys: The keys, separated by spaces. A group such as `rl` stands for all of its keys.
        is_met: The condition on the config.
        description: The condition, for the error message.
        context_keys: The keys that the condition reads, whose values the message shows.
    """

    keys: str
    is_met: Callable[[ConfigDict], Any]
    description: str
    context_keys: str = ""


def _get_data_kind(name: str) -> str:
    """Returns "environment", "tfds", "plugin", or else the built-in `name`."""
    if name in ENVIRONMENTS or name.startswith(USER_PREFIX):
        return "environment"
    if name.startswith("tfds:"):
        return "tfds"
    return "plugin" if is_import_path(name) else name


def _require_data(keys: str, description: str, *, only: str = "", unless: str = "") -> _Requirement:
    """Returns a requirement that the kind of data is among `only`, or is not among `unless`."""

    def is_met(config: ConfigDict) -> bool:
        kind = _get_data_kind(config.data.name)
        return kind in only.split() if only else kind not in unless.split()

    return _Requirement(keys, is_met, description, "data.name")


def _has_batch_norm(config: ConfigDict) -> bool:
    is_dense = config.model.name in ("mlp", "projection", "wide_deep")
    norm = config.model.norm or ("none" if is_dense else "batch")
    return is_import_path(config.model.name) or norm.startswith("batch")


def _has_random_head(config: ConfigDict) -> bool:
    return get_head(config) == "learned"


def _has_baselines(config: ConfigDict) -> bool:
    kinds = ("features", "leo_embeddings", "table", "plugin")
    return bool(config.model.backbone) or _get_data_kind(config.data.name) in kinds


def _reads_test_files(config: ConfigDict) -> bool:
    kind = _get_data_kind(config.eval.data.name or config.data.name)
    return kind not in ("sinusoid", "environment", "plugin")


_REQUIREMENTS = (
    _Requirement(
        "inner.steps inner.gradient inner.loss_each_step",
        lambda config: get_base_method(config).steps,
        "a method with an inner loop",
        "method",
    ),
    _Requirement(
        "inner.rate inner.adapts inner.optimizer inner.per_step",
        lambda config: count_inner_steps(config) or config.eval.inner_steps,
        "at least one inner step",
        "method inner.steps",
    ),
    _Requirement(
        "inner.per_step train.rule_rate",
        lambda config: config.method not in _METHODS_WITHOUT_RULE_VALUES,
        "a method that learns its inner rule",
        "method",
    ),
    _Requirement(
        "shot.distance shot.partner_steps",
        lambda config: config.shot.weight or config.shot.pretrain_steps,
        "shot.weight or shot.pretrain_steps above 0",
    ),
    _Requirement(
        "shot.partner_scale",
        lambda config: (
            config.shot.weight and issubclass(get_base_method(config).objective, LeoObjective)
        ),
        "LEO, and shot.weight above 0",
        "method shot.weight",
    ),
    _Requirement(
        "model.name model.options model.width model.depth model.norm model.stddev "
        "model.initializer model.normalization",
        lambda config: get_base_method(config).model_class is None,
        "a method that does not define its own model",
        "method",
    ),
    _Requirement(
        "model.width model.depth model.norm model.dropout model.stddev",
        lambda config: not is_import_path(config.model.name),
        "a built-in model; a plug-in reads model.options",
        "model.name",
    ),
    _Requirement(
        "model.dropout",
        lambda config: config.model.name != "wide_deep",
        "a model with dropout",
        "model.name",
    ),
    _Requirement(
        "model.norm model.stddev",
        lambda config: config.model.name not in ("projection", "wide_deep"),
        "an MLP or a convolutional model",
        "model.name",
    ),
    _Requirement(
        "model.initializer",
        lambda config: config.model.name in ("conv4", "conv4_strided", "resnet12", "wrn"),
        "a built-in convolutional model",
        "model.name",
    ),
    _Requirement(
        "model.width model.depth",
        lambda config: config.model.name != "projection",
        "a model with hidden layers",
        "model.name",
    ),
    _Requirement(
        "model.head",
        lambda config: config.model.head in (None, get_head(config)),
        "a method that does not define its own head",
        "method",
    ),
    _Requirement("model.lora_rank", lambda config: config.model.backbone, "model.backbone"),
    _Requirement("model.lora_blocks", lambda config: config.model.lora_rank, "model.lora_rank"),
    _Requirement(
        "train.early_stopping",
        lambda config: not config.data.train_on_val,
        "validation classes that are not trained on",
        "data.train_on_val",
    ),
    _Requirement("eval.baselines", _has_baselines, "features, a backbone or a table", "data.name"),
    _Requirement(
        "model.stddev",
        lambda config: config.model.name == "mlp" or _has_random_head(config),
        "an MLP or a learned head",
        "model.name model.head",
    ),
    _Requirement(
        "model.stddev",
        lambda config: config.data.name != "cartpole",
        "a policy with continuous actions",
        "data.name",
    ),
    _Requirement(
        "model.normalization",
        _has_batch_norm,
        "a model with batch normalization",
        "model.name model.norm",
    ),
    _Requirement(
        "eval.data.path", _reads_test_files, "a built-in dataset of files", "eval.data.name"
    ),
    _require_data("rl", "an environment", only="environment"),
    _require_data(
        "loss loss_options model.normalization eval.ensemble eval.metrics execution.low_rank",
        "classification or regression",
        unless="environment",
    ),
    _require_data("data.task data.target data.features", "a table", only="table"),
    _require_data(
        "data.ways train.min_ways", "classification", unless="sinusoid table environment"
    ),
    _require_data(
        "data.path",
        "a built-in dataset of files; a plug-in reads data.options",
        unless="sinusoid environment plugin",
    ),
    _require_data("data.stream train.min_shots", "stored examples", unless="sinusoid environment"),
    _require_data(
        "data.size data.crop data.crop_cars",  # Any run on images may be tested on Cars.
        "images that a built-in loader reads",
        unless="sinusoid environment plugin table leo_embeddings",
    ),
    _require_data("data.crop", "images that are not always cropped", unless="cub"),
    _require_data("data.resplit", "files that may define a split", only="folder features tfds"),
    _require_data(
        "data.split_seed",
        "a dataset without a published split",
        only="folder features tfds table plugin",
    ),
)
# The keys that a command never reads.
_UNUSED_KEYS_BY_PROGRAM = {
    "main": "",
    "evaluate": "eval.every eval.val_episodes",
    "pretrain": """method method_options loss loss_options inner shot model.head model.normalization
        train.ways train.shots train.queries train.min_ways train.min_shots train.rule_rate
        eval.episodes eval.ways eval.shots eval.inner_steps eval.data eval.ensemble eval.diagnostics
        eval.metrics eval.baselines""",
}


def check_config_effects(
    config_name: str,
    overrides: Mapping[str, Any],
    config: ConfigDict,
    workdir: Any = None,
    *,
    program: str = "main",
) -> ConfigDict:
    """Applies `check_settings` to the settings of a command that runs one config.

    Args:
        config_name: The first argument of `load_config`.
        overrides: Its second argument.
        config: Its result.
        workdir: The run's work directory, which need not exist, or None.
        program: As for `check_settings`.

    Returns:
        The result of `clear_unused_options`.
    """
    settings = list_user_settings(config_name, overrides)
    check_settings(settings, [config], [workdir] if workdir else [], program=program)
    return clear_unused_options(config)


def list_user_settings(config_name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that must have an effect, by dotted key.

    Args:
        config_name: As for `load_config`. The values of a user's own file count if they have no
            effect in that file's config either, so a flag may still select another method.
        overrides: Values by dotted key, which all count.
    """
    file_settings = {}
    with contextlib.suppress(ValueError):  # The file may be complete only with its flags.
        if loading.is_user_file(config_name):
            config = loading.load_config(config_name)
            defaults = loading.flatten_config(make_default_config())
            file_settings = {
                key: value
                for key, value in _expand_option_groups(loading.flatten_config(config)).items()
                if value != defaults.get(key) and find_unmet_requirement(key, config)
            }
    return file_settings | _expand_option_groups(overrides)


def check_settings(
    settings: Mapping[str, Any],
    configs: Sequence[ConfigDict],
    workdirs: Iterable[Any] = (),
    *,
    program: str = "main",
) -> None:
    """Checks that each setting has an effect in at least one config.

    Args:
        settings: The user's values or flag texts, by dotted key. Unsetting a key is always valid.
        configs: The config of the run, or of each trial of a sweep.
        workdirs: Their work directories. A run that is stored there may resume with its values.
        program: The command: "main", which includes sweeps, "evaluate" or "pretrain".

    Raises:
        ValueError: If a setting has no effect, or a config names an unknown method or dataset.
    """
    defaults, workdirs = make_default_config(), list(workdirs)
    for key, setting in settings.items():
        is_reset = not is_option_key(key) and all(
            not config[key] and config[key] == defaults[key] for config in configs
        )
        if is_reset or setting in (None, "None"):
            continue
        if not all(find_unmet_requirement(key, config, program) for config in configs):
            continue
        paths = (workdir / schema.CONFIG_FILE for workdir in workdirs)
        stored_values = (loading.read_config(path).get(key) for path in paths if path.exists())
        if (value := configs[0].get(key)) is None or value not in stored_values:
            reason = find_unmet_requirement(key, configs[0], program)
            raise ValueError(f"{key} has no effect{reason}. Remove it.")


def clear_unused_options(config: ConfigDict) -> ConfigDict:
    """Returns `config` without the options that their consumers, such as `method`, do not take."""
    keys = filter(is_option_key, _expand_option_groups(loading.flatten_config(config)))
    unused_keys = [key for key in keys if _explain_unused_option(key, config)]
    return loading.override_config(config, dict.fromkeys(unused_keys)) if unused_keys else config


def find_unmet_requirement(key: str, config: ConfigDict, program: str = "main") -> str | None:
    """Explains why a key has no effect.

    Args:
        key: A dotted config key, or one option.
        config: The config.
        program: As for `check_settings`.

    Returns:
        The end of a sentence that starts with "KEY has no effect", or None if `key` has an effect.

    Raises:
        ValueError: If `config` names an unknown method or dataset.
    """
    if _is_listed(key, _UNUSED_KEYS_BY_PROGRAM[program]):
        return f" in experiments.{program}"
    resolve_name("data.name", config.data.name, DATASET_LOADERS)  # A typo is the better message.
    for requirement in _REQUIREMENTS:
        if _is_listed(key, requirement.keys) and not requirement.is_met(
            clear_unused_options(config)
        ):
            context = _describe_values(config, requirement.context_keys.split())
            return f"{context}: it needs {requirement.description}"
    return _explain_unused_option(key, config) if is_option_key(key) else None


def _explain_unused_option(key: str, config: ConfigDict) -> str | None:
    group, _, option_name = key.rpartition(".")
    consumer_key = OPTION_GROUPS[group]
    name, context = config[consumer_key], _describe_values(config, [consumer_key])
    if is_import_path(name) and _get_data_kind(name) != "tfds":
        function = import_plugin(consumer_key, name.removeprefix(USER_PREFIX))
        try:
            inspect.signature(function).bind_partial(options={})
        except (TypeError, ValueError):
            return f"{context}: that function has no parameter `options`"
        return None
    if not name:
        return f" unless {consumer_key} is set"
    valid_names = {"method": get_option_names(name), "loss": LOSS_OPTION_NAMES.get(name)}
    names = valid_names.get(consumer_key) or ()
    description = f"{context}, whose options are: {', '.join(names) or 'none'}"
    return None if option_name in names else description


def _describe_values(config: ConfigDict, keys: Iterable[str]) -> str:
    values = [f"{key}={config[key]}" for key in keys if config[key] not in (None, "")]
    return f" with {' and '.join(values)}" if values else ""


def _is_listed(key: str, keys: str) -> bool:
    return any(f"{key}.".startswith(f"{listed_key}.") for listed_key in keys.split())


def _expand_option_groups(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each group of options in `values` by one dotted key for each option."""
    expanded = {}
    for key, value in values.items():
        if key not in OPTION_GROUPS:
            expanded[key] = value
        elif isinstance(value, Mapping):
            expanded |= {f"{key}.{name}": option for name, option in value.items()}
    return expanded
