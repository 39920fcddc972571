"""Flag parsing and error reporting for the commands."""

import difflib
import fnmatch
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, TypeAlias

from absl import app, flags

from experiments.configuration import defaults
from experiments.configuration.loading import flatten_config, list_shipped_configs
from experiments.utils import errors
from experiments.utils.runtime import configure_logging

# Flags with free-form names, such as {"config": {"data.ways": "5"}} for --config.data.ways=5.
FlagGroups: TypeAlias = dict[str, dict[str, str]]

# The free-form flags that can be repeated, and the separator that joins their values.
_SEPARATORS = {
    "grid.*": ",",
    "slurm.setup": "\n",
    "slurm.teardown": "\n",
    "slurm.srun_args": "\n",
    "slurm.additional_parameters": "\n",
}
# The free-form flags that need no value, other than boolean config keys.
_BOOLEAN_FLAGS = (
    "slurm.exclusive",
    "slurm.stderr_to_stdout",
    "slurm.use_srun",
    "slurm.additional_parameters.*",
)


def define_config_flag() -> None:
    """Defines `--config`, whose help lists the shipped configs and locates the keys."""
    names = ", ".join(list_shipped_configs())
    help_text = (
        "A Python config file, a run's config.json, or a shipped config as NAME or NAME:VARIANT. "
        f"The shipped configs are: {names}.\n"
        "--config.KEY=VALUE overrides a key. docs/configuration.md describes the keys and the "
        f"variants, and all keys are listed in {defaults.__file__}"
    )
    flags.DEFINE_string("config", None, help_text, required=True, module_name=sys.argv[0])


def define_overwrite_flag() -> None:
    """Defines `--overwrite`."""
    help_text = "Replace output files that metacurv-jax did not write. Inputs are never replaced."
    flags.DEFINE_bool("overwrite", False, help_text, module_name=sys.argv[0])


def run_command(command: Callable[[FlagGroups], None], *group_names: str) -> NoReturn:
    """Parses the command line, calls `command`, and exits.

    An error for which `errors.is_user_error` holds exits with a one-line message, or with a
    traceback under `--verbosity=1`. Ctrl-C exits with status 130.

    Args:
        command: Receives the free-form flags, and reads the declared ones from `flags.FLAGS`.
        *group_names: The prefixes of free-form flags, such as `"config"` for `--config.KEY=VALUE`.
    """

    def parse_or_exit(argv: list[str]) -> FlagGroups:
        try:
            return parse_flags(argv, group_names, flags.FLAGS)
        except (flags.Error, ValueError) as error:
            sys.exit(f"Error: {str(error).rstrip('.')}. See --help.")

    def main(groups: FlagGroups) -> None:
        configure_logging()
        try:
            command(groups)
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            if flags.FLAGS.verbosity > 0 or not errors.is_user_error(error):
                raise
            sys.exit(f"Error: {errors.format_error(error)}")

    app.run(main, flags_parser=parse_or_exit)
    sys.exit()


def parse_flags(
    argv: list[str], group_names: Collection[str], declared_flags: flags.FlagValues
) -> FlagGroups:
    """Parses a command line.

    Args:
        argv: The program's name and its arguments.
        group_names: The prefixes of the free-form flags.
        declared_flags: Receives the values of the other flags.

    Returns:
        The free-form flags.

    Raises:
        flags.Error: If a flag is unknown, lacks its value, or is repeated with different values.
    """
    groups: FlagGroups = {name: {} for name in group_names}
    declared_arguments, first_values = argv[:1], dict[str, Any]()
    arguments = declared_flags.read_flags_from_files(argv[1:])
    for name, value in _iterate_flags(arguments, group_names, declared_flags):
        group_name, _, key = name.partition(".")
        if key and group_name in groups:
            separator = next((s for x, s in _SEPARATORS.items() if fnmatch.fnmatch(name, x)), None)
            if separator and key in groups[group_name]:
                groups[group_name][key] += separator + value
                continue
            groups[group_name][key] = value
        elif value:
            declared_arguments.append(f"--{name}={value}")
        else:  # It is usually an unset shell variable, as in --workdir=$RUN.
            raise flags.Error(f"--{name} is empty. Give it a value, or remove it")
        is_list = name in declared_flags and isinstance(declared_flags[name], flags.MultiFlag)
        if not is_list and first_values.setdefault(name, value) != value:
            raise flags.Error(
                f"--{name} is set to both {first_values[name]!r} and {value!r}. Remove one"
            )
    declared_flags(declared_arguments)
    return groups


def _iterate_flags(
    arguments: list[str], group_names: Collection[str], declared_flags: flags.FlagValues
) -> Iterator[tuple[str, str]]:
    """Yields the name and value of each `--NAME=VALUE`, `--NAME VALUE`, `--NAME` and `--noNAME`."""

    def is_known(name: str) -> bool:
        return name in declared_flags or ("." in name and name.partition(".")[0] in group_names)

    def is_boolean(name: str) -> bool:
        return declared_flags[name].boolean if name in declared_flags else _may_be_boolean(name)

    remaining = deque(arguments)
    while remaining:
        argument = remaining.popleft()
        if not _is_flag(argument):
            raise flags.Error(f"Unexpected argument {argument!r}")
        name, separator, value = argument.lstrip("-").partition("=")
        if not is_known(name):
            if not (name.startswith("no") and is_known(name[2:])):
                suggestions = difflib.get_close_matches(name, list(declared_flags), 1)
                raise flags.UnrecognizedFlagError(name, value, suggestions)
            if separator or not is_boolean(name[2:]):
                raise flags.Error(f"{argument} is invalid. Only a bare boolean flag can be negated")
            yield name[2:], "false"
        elif separator:
            yield name, value
        elif remaining and not _is_flag(remaining[0]):
            yield name, remaining.popleft()
        elif is_boolean(name):
            yield name, "true"
        else:
            raise flags.Error(f"--{name} needs a value, as in --{name}=VALUE")


def _is_flag(argument: str) -> bool:
    """Distinguishes a flag from a value, which may be a negative number."""
    return bool(re.match(r"--.|-[A-Za-z?]", argument))


def _may_be_boolean(name: str) -> bool:
    """Returns whether a free-form flag is boolean, or is a plug-in's option of unknown type."""
    if not name.startswith("config."):
        return any(fnmatch.fnmatch(name, pattern) for pattern in _BOOLEAN_FLAGS)
    config, key = defaults.make_default_config(), name.removeprefix("config.")
    if key not in flatten_config(config):
        return True
    group_name, _, field_name = key.rpartition(".")
    return (config[group_name] if group_name else config).get_type(field_name) is bool
