"""Resolution of the names in a config: built-in names and `module:function` import paths."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
from ml_collections import ConfigDict

from experiments.utils import errors

Entry = TypeVar("Entry")
Options: TypeAlias = ConfigDict | Mapping[str, Any] | None

IMPORT_PATH = "module:function"

_MAX_CACHED_RESULTS = 8


@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """A function with its options. Equal instances share cached results and compilations.

    The function gets the options as the one keyword argument `options`, and only if there are any.
    A stored config therefore cannot choose the arguments of an arbitrary function.

    Attributes:
        function: The function.
        options: The options by name.
        options_key: Their `repr`, which unlike `==` distinguishes 1, 1.0 and True.
    """

    function: Callable[..., Any]
    options: Mapping[str, Any] = dataclasses.field(compare=False)
    options_key: str

    @classmethod
    def create(cls, function: Callable[..., Any], options: Options) -> "BoundFunction":
        """Binds `options`, a group of options of a config, to `function`."""
        values = options.to_dict() if isinstance(options, ConfigDict) else dict(options or {})
        return cls(function, values, repr(values))

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that each call adds."""
        return {"options": dict(self.options)} if self.options else {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function with `args`, `kwargs` and the options."""
        return self.function(*args, **kwargs, **self.keywords)


def resolve_name(config_key: str, name: str, table: Mapping[str, Entry]) -> Entry:
    """Returns the entry of `table` that `name` selects.

    Args:
        config_key: The config key whose value is `name`, for the error message.
        name: A built-in name, `prefix:argument` or `module:function`.
        table: Entries by name. A row such as `"tfds:NAME"` matches every name with its prefix.
            The row `IMPORT_PATH`, if there is one, matches every other name with a colon; its
            entry usually passes the name to `call_factory`.

    Raises:
        ValueError: If no row matches. The message lists the rows.

    Example:
        >>> resolve_name("data.name", "tfds:cifar100", {"folder": 1, "tfds:NAME": 2})
        2
    """
    prefix, colon, _ = name.partition(":")
    candidates = [name]
    if colon:
        candidates += [*(row for row in table if row.startswith(f"{prefix}:")), IMPORT_PATH]
    for candidate in candidates:
        if candidate in table:
            return table[candidate]
    raise ValueError(f"Unknown {config_key} {name!r}. Use one of: {', '.join(table)}.")


def is_import_path(name: str) -> bool:
    """Returns whether the config value `name` has the form `module:function`."""
    return ":" in name


def import_plugin(config_key: str, import_path: str) -> Callable[..., Any]:
    """Imports a user's function. An exception in its module propagates unchanged.

    Args:
        config_key: The config key that names the function, for error messages.
        import_path: The function, as `module:function`. The module is installed, on `PYTHONPATH`,
            or in the current directory.

    Raises:
        ValueError: If the module or the function does not exist.
    """
    module_name, _, function_name = import_path.partition(":")
    parts = *module_name.split("."), *function_name.split(".")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in parts):
        raise ValueError(
            f"{config_key} must be {IMPORT_PATH}, got {import_path!r}. For the function `make` in "
            "the file plugins/mine.py, use plugins.mine:make."
        )
    if (directory := str(Path.cwd())) not in sys.path:  # Only `python -m` adds it.
        sys.path.append(directory)
    errors.register_plugin_module(module_name)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # An import of the plug-in failed.
            raise
        raise ValueError(
            f"{config_key}={import_path}: there is no module {module_name}. Correct the name, run "
            "the command in the module's directory, or add that directory to PYTHONPATH."
        ) from None
    function: Any = module
    for name in function_name.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        location = getattr(module, "__file__", None) or module_name
        raise ValueError(f"{config_key}={import_path}: {location} has no function {function_name}.")
    return function


def list_parameters(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters of `function`, or none if it has no signature."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []


def bind_plugin(
    config_key: str, import_path: str, options: Options, *args: Any, **kwargs: Any
) -> BoundFunction:
    """Imports a user's function, checks its signature, and binds its options.

    Args:
        config_key: The config key that names the function, for error messages.
        import_path: As for `import_plugin`.
        options: A group of options of the config; see `BoundFunction`.
        *args: The names of the positional arguments that the caller will pass.
        **kwargs: The keyword arguments that the caller will pass.

    Raises:
        ValueError: If the function does not exist, or does not accept the arguments.
    """
    plugin = BoundFunction.create(import_plugin(config_key, import_path), options)
    try:
        with contextlib.suppress(ValueError):  # A function in C may have no signature.
            inspect.signature(plugin.function).bind(*args, **kwargs, **plugin.keywords)
    except TypeError as error:
        arguments = ", ".join([*args, *(f"{name}=…" for name in kwargs | plugin.keywords)])
        raise ValueError(
            f"Cannot call {import_path}({arguments}): {error}. Correct {config_key}, its options "
            "or the function."
        ) from None
    return plugin


def call_factory(config_key: str, import_path: str, options: Options = None, **kwargs: Any) -> Any:
    """Calls a user's function. An exception in the function propagates unchanged.

    Args:
        config_key: The config key that names the function, for error messages.
        import_path: As for `import_plugin`.
        options: As for `bind_plugin`.
        **kwargs: Its other keyword arguments.

    Returns:
        The function's result.

    Raises:
        ValueError: If the function does not exist, or does not accept the arguments.
    """
    return bind_plugin(config_key, import_path, options, **kwargs)(**kwargs)


def call_factory_once(config_key: str, import_path: str, options: Options, **kwargs: Any) -> Any:
    """Returns the result of `call_factory` for hashable `kwargs`, from a cache.

    Learners are rebuilt for each validation and under `jit`, whereas a factory may load weights.
    """
    return _call_cached(bind_plugin(config_key, import_path, options, **kwargs), **kwargs)


@functools.lru_cache(_MAX_CACHED_RESULTS)
def _call_cached(function: BoundFunction, **kwargs: Any) -> Any:
    with jax.ensure_compile_time_eval():  # The cache must not hold the caller's tracers.
        return function(**kwargs)
