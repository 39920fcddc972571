"""Expands a grid and a random search into trials."""

import functools
import hashlib
import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from experiments.builders import key_effects
from experiments.configuration.loading import load_config, override_config
from experiments.configuration.options import is_option_key
from experiments.storage import schema, work_directory
from experiments.utils.file_io import AnyPath

MAX_TRIALS = 10_000
DEFAULT_SAMPLE_COUNT = 10


class SearchSpace(NamedTuple):
    """The values that vary between trials. A key is a dotted config key, or `variant`.

    Attributes:
        grid: Comma-separated values by key. Plus signs separate the names within one value, and a
            plug-in's option can be a list in brackets.
        distributions: By key, `log:LOW:HIGH`, `uniform:LOW:HIGH`, `int:LOW:HIGH`, or
            comma-separated values to choose from.
        sample_count: The number of random samples, or None for `DEFAULT_SAMPLE_COUNT`.
    """

    grid: Mapping[str, str]
    distributions: Mapping[str, str] = {}
    sample_count: int | None = None


class Trial(NamedTuple):
    """One run of a sweep.

    Attributes:
        name: The name of its work directory, within the sweep's directory.
        settings: The values of the swept keys.
        config: Its complete config.
    """

    name: str
    settings: dict[str, Any]
    config: ConfigDict


def generate_trials(
    config_name: str, overrides: Mapping[str, Any], search_space: SearchSpace
) -> list[Trial]:
    """Combines each random sample with every combination of the grid.

    Args:
        config_name: The base config, as for `load_config`.
        overrides: Values for every trial, by dotted key.
        search_space: The values that vary between trials.

    Returns:
        The distinct trials. Raising `search_space.sample_count` only appends to them.

    Raises:
        ValueError: If a key is set twice, a distribution or a config value is invalid, or the trial
            count is not between 1 and `MAX_TRIALS`.
    """
    _check_flags(config_name, overrides, search_space)
    load_base_config = functools.cache(lambda name: load_config(name, overrides))
    trials = {}
    for values in _iterate_values(search_space):
        variant = values.pop("variant", None)
        base_config = load_base_config(f"{config_name}:{variant}" if variant else config_name)
        config = override_config(base_config, values)
        settings = {} if variant is None else {"variant": variant}
        settings |= {key: config.get(key) for key in values}
        name = _format_trial_name(settings)
        trials[name] = Trial(name, settings, config)
    return list(trials.values())


def drop_unused_options(trials: list[Trial]) -> list[Trial]:
    """Removes the options that a trial's method, model or loss does not take. It imports plug-ins.

    Args:
        trials: The result of `generate_trials`.

    Returns:
        The trials that are still distinct. A method is not repeated for another method's options.
    """
    distinct_trials = {}
    for trial in trials:
        config = key_effects.clear_unused_options(trial.config)
        settings = {
            key: value
            for key, value in trial.settings.items()
            if not is_option_key(key) or config.get(key) is not None
        }
        name = _format_trial_name(settings)
        distinct_trials[name] = Trial(name, settings, config)
    return list(distinct_trials.values())


def is_finished(trial: Trial, sweep_directory: AnyPath) -> bool:
    """Tests whether a trial needs no further work.

    Args:
        trial: The trial.
        sweep_directory: The parent of its work directory.

    Returns:
        True if it has current test results for exactly its `train.steps`, or has stopped early.
    """
    results = work_directory.read_current_results(sweep_directory / trial.name)
    if results and results.get("stopped_early") and results["step"] < trial.config.train.steps:
        stored_config, _ = work_directory.read_run(sweep_directory / trial.name)
        return stored_config.train.early_stopping == trial.config.train.early_stopping
    return results is not None and results["step"] == trial.config.train.steps


def get_error_path(trial: Trial, sweep_directory: AnyPath) -> AnyPath:
    """Returns the file that describes a failure of `trial` in `sweep_directory`."""
    return sweep_directory / trial.name / schema.TRIAL_ERROR_FILE


def has_failed(trial: Trial, sweep_directory: AnyPath) -> bool:
    """Returns whether `trial` has failed since the sweep in `sweep_directory` last started it."""
    return get_error_path(trial, sweep_directory).exists()


def _check_flags(config_name: str, overrides: Mapping[str, Any], search_space: SearchSpace) -> None:
    """Raises for a flag that would have no effect."""
    groups = {"config": overrides, "grid": search_space.grid, "random": search_space.distributions}
    for first, second in itertools.combinations(groups, 2):
        if keys := groups[first].keys() & groups[second].keys():
            raise ValueError(f"{min(keys)} is in both --{first} and --{second}. Remove one.")
    is_variant_swept = "variant" in {*search_space.grid, *search_space.distributions}
    if is_variant_swept and re.search(r":\w+$", config_name):
        raise ValueError(
            f"--config={config_name} names a variant, and the sweep also sets variant. Remove one."
        )
    if search_space.sample_count is not None and not search_space.distributions:
        raise ValueError("--samples has no effect without a --random.KEY flag. Remove it.")


def _iterate_values(search_space: SearchSpace) -> Iterator[dict[str, Any]]:
    """Yields each trial's swept values, before their conversion to the keys' types."""
    choices = {key: _split_values(key, text) for key, text in search_space.grid.items()}
    if (sample_count := search_space.sample_count) is None:
        sample_count = DEFAULT_SAMPLE_COUNT if search_space.distributions else 1
    trial_count = sample_count * math.prod(map(len, choices.values()))
    if not 0 < trial_count <= MAX_TRIALS:
        raise ValueError(
            f"--grid and --samples must give 1 to {MAX_TRIALS} trials, got {trial_count}."
        )
    for sample_index in range(sample_count):
        # A sample depends only on its key and index, so raising --samples keeps the earlier ones.
        sample = {
            key: _sample_value(random.Random(f"{key} {sample_index}"), key, distribution)
            for key, distribution in search_space.distributions.items()
        }
        for combination in itertools.product(*choices.values()):
            yield sample | dict(zip(choices, combination, strict=True))


def _split_values(key: str, text: str) -> list[str]:
    if is_option_key(key):
        return _split_outside_brackets(text)
    return [re.sub(r"\+(?=[A-Za-z])", ",", value.strip()) for value in text.split(",")]


def _split_outside_brackets(text: str) -> list[str]:
    values, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def _sample_value(generator: random.Random, key: str, distribution: str) -> Any:
    kind, *bounds = distribution.split(":")
    if kind not in ("log", "uniform", "int"):
        return generator.choice(_split_values(key, distribution))
    try:
        low, high = map(float, bounds)
        if kind == "int":
            return generator.randint(int(low), int(high))
        if kind == "log":
            return float(f"{math.exp(generator.uniform(math.log(low), math.log(high))):.3g}")
        return float(f"{generator.uniform(low, high):.3g}")
    except (ValueError, OverflowError):
        raise ValueError(
            f"--random.{key} must be {kind}:LOW:HIGH with valid bounds, as in log:1e-4:1e-2, got "
            f"{distribution!r}."
        ) from None


def _format_trial_name(settings: Mapping[str, Any]) -> str:
    """Returns a valid directory name, with a hash if sanitizing could make it ambiguous."""
    name = ",".join(f"{key}={value}" for key, value in sorted(settings.items())) or "trial"
    sanitized = re.sub(r"[^A-Za-z0-9_.,=-]+", "_", name)[:150]
    if sanitized == name:
        return name
    return f"{sanitized}-{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()[:8]}"
