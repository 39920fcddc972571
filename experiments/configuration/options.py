"""The free-form options of plug-ins, such as `method_options.rank`."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# The config key of each group of options, and the key that names the consumer of the group.
OPTION_GROUPS = {
    "method_options": "method",
    "loss_options": "loss",
    "model.options": "model.name",
    "data.options": "data.name",
    "train.writer_options": "train.writer",
    "eval.data.options": "eval.data.name",
}

_KEYWORDS = {"true": True, "True": True, "false": False, "False": False, "None": None}
# A leading zero, as in 007, marks an identifier.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(rf"({_INTEGER.pattern}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?")


def is_option_key(key: str) -> bool:
    """Returns whether the dotted `key` is one option, such as `model.options.width`."""
    return key.rpartition(".")[0] in OPTION_GROUPS


def parse_option(text: str) -> Any:
    """Converts the text of a flag to a boolean, None, a number, a tuple, a dict or a string.

    Quotes force a string. Brackets force a tuple, and are optional for numbers. A dict is JSON.

    Example:
        >>> [parse_option(text) for text in ("3", "1e-3", "true", "64,32", "[a]", "a,b", "'3'")]
        [3, 0.001, True, (64, 32), ('a',), 'a,b', '3']
    """
    delimiters = text[:1] + text[1:][-1:]
    if delimiters in ('""', "''"):
        return text[1:-1]
    if delimiters in ("[]", "()"):
        return tuple(parse_option(item.strip()) for item in text[1:-1].split(",") if item.strip())
    if delimiters == "{}":
        with contextlib.suppress(ValueError):  # Such as the template "{seed}".
            return json.loads(text)
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if all(_FLOAT.fullmatch(item.strip()) for item in text.split(",")):
        return parse_option(f"[{text}]")
    return _KEYWORDS.get(text, text)


def normalize_options(group: str, options: Any) -> dict[str, Any]:
    """Converts options to the values that a round trip through `config.json` preserves.

    Args:
        group: A key of `OPTION_GROUPS`, for error messages.
        options: Values by name, or None for no options. Strings are not parsed.

    Returns:
        The options that are not None, sorted by name, with tuples for lists.

    Raises:
        ValueError: If `options` is not a mapping, or has a value that JSON cannot store.
    """
    if options in (None, "None"):
        return {}
    if not isinstance(options, Mapping):
        raise ValueError(f"{group} is a group of options, got {options!r}. Set {group}.NAME=VALUE.")
    for name in options:
        if not str(name).isidentifier():
            raise ValueError(f"The names in {group} must be Python identifiers, got {name!r}.")
    return {
        name: _normalize_value(f"{group}.{name}", value)
        for name, value in sorted(options.items())
        if value is not None
    }


def check_option_names(
    group: str, names: Iterable[str], consumer: str, valid_names: Collection[str]
) -> None:
    """Raises ValueError if one of `names` in `group` is not among `consumer`'s `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise ValueError(
                f"{group}.{name} has no effect with {OPTION_GROUPS[group]}={consumer}, whose "
                f"options are: {', '.join(valid_names) or 'none'}. Remove it."
            )


def _normalize_value(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_normalize_value(key, item) for item in value)
    # `ConfigDict` would read a dot in a name as a separator.
    if isinstance(value, dict) and all(isinstance(name, str) and "." not in name for name in value):
        return {name: _normalize_value(key, item) for name, item in sorted(value.items())}
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    if value is None or isinstance(value, int | str) or is_finite_float:
        return value
    raise ValueError(
        f"{key} must be a finite number, a string, a boolean, or a list or a dict of those whose "
        f"names have no dots, got {value!r}."
    )
