"""Locates a config file, applies overrides to it, and validates the values."""

import difflib
import inspect
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from experiments.configuration import limits
from experiments.configuration.defaults import MISSING_KEY_VALUES, make_default_config
from experiments.configuration.options import (
    OPTION_GROUPS,
    is_option_key,
    normalize_options,
    parse_option,
)
from experiments.configuration.registry import is_import_path
from experiments.utils import file_io

# A wheel installs the configs inside the `experiments` package; a checkout has them next to it.
SHIPPED_DIRECTORY = Path(__file__).parents[1] / "configs"
if not SHIPPED_DIRECTORY.is_dir():
    SHIPPED_DIRECTORY = Path(__file__).parents[2] / "configs"

_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false"}


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config from the `get_config` function of a Python file, or from a stored run.

    Args:
        name: The path of a Python file, or the name of a shipped config. Either may end in
            `:variant`. Also the path of a run's `config.json`.
        overrides: Values by dotted key, as for `override_config`.

    Returns:
        The validated config, with defaults for the keys that the file does not set.

    Raises:
        ValueError: If the file or the variant does not exist, the file fails to run, or a key or
            value is invalid.
    """
    if name.endswith(".json"):
        return override_config(read_config(file_io.to_path(name)), overrides or {})
    path, variant = _resolve_name(name)
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise ValueError(f"The config {path} has no variants. Remove :{variant}.")
        config = get_config(variant) if variant else get_config()
        values = flatten_config(config) | dict(overrides or {})
        return override_config(make_default_config(), values)
    except (AttributeError, ImportError, KeyError, TypeError, SyntaxError, NameError) as error:
        cause = " ".join(str(error).split()[:30])
        raise ValueError(
            f"Cannot run get_config() in {path}: {cause}. Correct the file."
        ) from error


def override_config(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Applies overrides to a copy of a config.

    Args:
        config: The config to copy.
        values: Values by dotted key, such as `train.steps`. Each is converted to its key's type, so
            it may be the text of a flag. None removes an option such as `method_options.rank`, and
            a mapping replaces a group of options.

    Returns:
        The validated copy.

    Raises:
        ValueError: If a key is unknown, or a value has the wrong type or is out of range.
    """
    result = make_default_config()
    defaults = flatten_config(result)
    for key, value in (flatten_config(config) | dict(values)).items():
        if is_option_key(key):
            key, _, option_name = key.rpartition(".")
            option = parse_option(value) if isinstance(value, str) else value
            value = result[key].to_dict() | {option_name: option}
        if key not in defaults:
            raise ValueError(f"There is no config key {key}. {_suggest_key(key, list(defaults))}")
        group, _, name = key.rpartition(".")
        parent = result[group] if group else result
        if key in OPTION_GROUPS:
            parent[name] = ConfigDict(normalize_options(key, value))
            continue
        value = _convert_value(key, value, parent.get_type(name), is_optional=defaults[key] is None)
        limits.validate_value(key, value)
        parent[name] = value
    limits.validate_activation_size(result)
    return result


def read_config(path: Any) -> ConfigDict:
    """Reads the `config.json` of a run.

    Args:
        path: The file, as a local or remote path object.

    Returns:
        The validated config. A key that the file predates gets the value that describes its run.

    Raises:
        ValueError: If the file is not a JSON object, or has an invalid key or value.
    """
    stored = file_io.read_json(path)
    if not isinstance(stored, dict):
        raise ValueError(f"{path} is not a config: it has no JSON object. Use a run's config.json.")
    try:
        return override_config(make_default_config(), MISSING_KEY_VALUES | _flatten(stored))
    except ValueError as error:
        raise ValueError(f"{path} is not a valid config: {error}") from error


def flatten_config(config: ConfigDict) -> dict[str, Any]:
    """Flattens a config.

    Args:
        config: A nested config.

    Returns:
        Its values by dotted key, such as `train.steps`. Each group of options is one dictionary, so
        all configs have the same keys.
    """
    return _flatten(config.to_dict())


def list_shipped_configs() -> list[str]:
    """Returns the sorted names of the shipped configs."""
    return sorted(file.stem for file in SHIPPED_DIRECTORY.glob("*.py"))


def is_user_file(name: str) -> bool:
    """Returns whether `name`, an argument of `load_config`, is a user's own Python file."""
    if name.endswith(".json"):
        return False
    return _resolve_name(name)[0].resolve().parent != SHIPPED_DIRECTORY.resolve()


def is_built_in(name: str, config: ConfigDict) -> bool:
    """Tests whether the training step of a config runs only this project's code.

    Args:
        name: The argument of `load_config`.
        config: Its result.

    Returns:
        True unless the config is a user's Python file, or has a method, loss, model or data
        plug-in.
    """
    names = config.method, config.loss, config.model.name, config.data.name.removeprefix("tfds:")
    return not is_user_file(name) and not any(map(is_import_path, names))


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    return flatten_dict(values, is_leaf=lambda path, _: ".".join(path) in OPTION_GROUPS, sep=".")


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    matches = difflib.get_close_matches(key, valid_keys, 1)
    matches = matches or [valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}")]
    return f"Did you mean {matches[0]}?" if matches else "docs/configuration.md lists the keys."


def _resolve_name(name: str) -> tuple[Path, str]:
    """Returns the file and the variant that `name` refers to."""
    location, _, variant = name.rpartition(":")
    if not location or not variant.isidentifier():  # Such as the colon in C:\configs\custom.py.
        location, variant = name, ""
    return _find_config_file(location), variant


def _find_config_file(location: str) -> Path:
    path = Path(location).expanduser()
    if path.is_file():
        return path
    shipped_path = SHIPPED_DIRECTORY / f"{path.stem}.py"
    if path.parent in (Path(), Path("configs")) and shipped_path.is_file():
        return shipped_path
    names = ", ".join(list_shipped_configs())
    raise ValueError(f"--config={location} does not exist. Pass a file, or one of: {names}.")


def _convert_value(key: str, value: Any, expected_type: type, *, is_optional: bool) -> Any:
    # For a string key, "none" is a value, as in model.norm=none.
    none_values = (None, "None") if expected_type is str else (None, "None", "none")
    if is_optional and value in none_values:
        return None
    if value in (None, "None") and expected_type in (str, tuple):
        return expected_type()
    try:
        return _cast_value(value, expected_type)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        description = _TYPE_DESCRIPTIONS.get(expected_type, "a comma-separated list of names")
        raise ValueError(f"{key} must be {description}, got {value!r}.") from None


def _cast_value(value: Any, expected_type: type) -> Any:
    if expected_type is tuple:
        if isinstance(value, str) and value[:1] + value[-1:] in ("()", "[]"):
            value = value[1:-1]
        items = value.split(",") if isinstance(value, str) else value
        return tuple(name for item in items if (name := item.strip(" '\"")))
    if expected_type is bool:
        return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
    if expected_type is int:
        if not float(value).is_integer():  # Parsing as a float accepts 1e3.
            raise ValueError(f"{value!r} is not an integer.")
        return int(float(value))
    return expected_type(value)
