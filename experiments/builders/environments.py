"""Builds the family of environments that `data.name` selects."""

import functools
from collections.abc import Callable

from experiments.configuration.registry import IMPORT_PATH, Options, call_factory_once, resolve_name
from metacurv_jax import rl

USER_PREFIX = "env:"


@functools.cache
def _get_built_in_family(name: str) -> rl.Family:
    return rl.FAMILIES[name]()


def _get_user_family(name: str, options: Options) -> rl.Family:
    family = call_factory_once("data.name", name.removeprefix(USER_PREFIX), options)
    if not isinstance(family, rl.Family):
        raise ValueError(
            f"data.name={name} returned a {type(family).__name__}. Return a metacurv_jax.rl.Family."
        )
    return family


# Each function takes the values of `data.name` and `data.options`.
ENVIRONMENTS: dict[str, Callable[[str, Options], rl.Family]] = {
    **dict.fromkeys(rl.FAMILIES, lambda name, _: _get_built_in_family(name)),
    USER_PREFIX + IMPORT_PATH: _get_user_family,
}


def get_family(name: str, options: Options = None) -> rl.Family:
    """Returns a family of environments, which is built once for each name and options.

    Args:
        name: A built-in name, or `env:module:function` for a function that returns the family.
        options: The options of that function.

    Raises:
        ValueError: If `name` is unknown, or its function does not return an `rl.Family`.
    """
    return resolve_name("data.name", name, ENVIRONMENTS)(name, options)
