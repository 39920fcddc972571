"""Converts the `--slurm.OPTION=VALUE` flags to the parameters of submitit's `SlurmExecutor`."""

import ast
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from experiments.utils.flag_values import parse_scalar

_DEFAULT_PARAMETERS: dict[str, Any] = {
    "job_name": "metacurv",
    "time": 24 * 60,
    "signal_delay_s": 90,
}
_ADDITIONAL = "additional_parameters"
# The formats of sbatch's --time.
_TIME_PATTERNS = (
    r"(?P<minutes>\d+)(:(?P<seconds>\d+))?",
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)",
    r"(?P<days>\d+)-(?P<hours>\d+)(:(?P<minutes>\d+)(:(?P<seconds>\d+))?)?",
)
_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def parse_slurm_options(options: Mapping[str, str]) -> dict[str, Any]:
    """Converts flag values to the types that submitit requires, and adds the defaults.

    Args:
        options: The text of each option. The values of a repeated flag are separate lines.

    Returns:
        The parameters, with `time` in minutes, `setup`, `teardown` and `srun_args` as lists, and
        `additional_parameters` as a dictionary.

    Raises:
        ValueError: If a value is invalid, or an option would have no effect.
    """
    parameters: dict[str, Any] = {}
    additional: dict[str, Any] = {}
    for name, text in options.items():
        if name == "time":
            parameters[name] = parse_minutes(text)
        elif name in ("setup", "teardown"):
            parameters[name] = [
                x for line in text.splitlines() for x in _parse_list(line) or [line]
            ]
        elif name in ("folder", "python"):
            parameters[name] = text
        elif name == "srun_args":
            parameters[name] = _parse_srun_arguments(text)
        elif name == _ADDITIONAL:
            additional |= _parse_assignments(text)
        elif name.startswith(f"{_ADDITIONAL}."):
            additional[name.partition(".")[2]] = parse_scalar(text)
        else:
            parameters[name] = parse_scalar(text)
    if parameters.get("exclusive") is False:  # submitit would write --exclusive=False.
        del parameters["exclusive"]
    _check_parameters(parameters, additional)
    return _DEFAULT_PARAMETERS | parameters | ({_ADDITIONAL: additional} if additional else {})


def parse_minutes(text: str) -> int:
    """Converts a Slurm time limit to minutes, which submitit needs in order to requeue a job.

    Args:
        text: A value of sbatch's `--time`.

    Returns:
        The minutes, rounded up as Slurm does. 0 means no limit.

    Raises:
        ValueError: If `text` has none of Slurm's formats.

    Example:
        >>> parse_minutes("1-2:30")
        1590
    """
    if text.lower() in ("infinite", "unlimited"):
        return 0
    for pattern in _TIME_PATTERNS:
        if match := re.fullmatch(pattern, text):
            counts = match.groupdict("0")
            return math.ceil(sum(int(counts[x]) * _SECONDS_PER_UNIT[x] for x in counts) / 60)
    raise ValueError(
        f"--slurm.time must be MINUTES[:SECONDS], HOURS:MINUTES:SECONDS or "
        f"DAYS-HOURS[:MINUTES[:SECONDS]], got {text!r}."
    )


def _check_parameters(parameters: dict[str, Any], additional: dict[str, Any]) -> None:
    for name in additional:
        if (option := name.replace("-", "_")) in parameters or option == "time":
            raise ValueError(f"Set {name} only as --slurm.{option}, and not in {_ADDITIONAL}.")
    for name in ("nodes", "ntasks_per_node"):
        if parameters.get(name, 1) != 1:
            raise ValueError(
                f"A trial is one process that uses all of its job's GPUs, got --slurm.{name}="
                f"{parameters[name]}. Remove it, or start experiments.main with srun."
            )
    if "srun_args" in parameters and not parameters.get("use_srun", True):
        raise ValueError("--slurm.srun_args has no effect with --slurm.use_srun=false. Remove one.")
    values = _DEFAULT_PARAMETERS | parameters
    for name in ("signal_delay_s", "array_parallelism", "max_num_timeout"):
        if not isinstance(values.get(name, 0), int):
            raise ValueError(f"--slurm.{name} must be a whole number, got {values[name]!r}.")
    if 0 < values["time"] * 60 <= values["signal_delay_s"]:
        raise ValueError(
            f"A job is requeued {values['signal_delay_s']} seconds before its time limit, so it "
            f"would never train in {values['time']} minutes. Raise --slurm.time."
        )


def _parse_srun_arguments(text: str) -> list[str]:
    try:
        return [x for line in text.splitlines() for x in _parse_list(line) or shlex.split(line)]
    except ValueError as error:
        raise ValueError(f"Cannot split --slurm.srun_args={text!r}: {error}.") from None


def _parse_assignments(text: str) -> dict[str, Any]:
    """Parses lines that are each `NAME=VALUE`, `NAME`, or a dictionary literal."""
    assignments: dict[str, Any] = {}
    for line in text.splitlines():
        if isinstance(literal := _parse_literal(line), dict):
            assignments |= {str(name): value for name, value in literal.items()}
        elif match := re.fullmatch(r"(?:--)?(\w[\w-]*)(?:=(.*))?", line):
            assignments[match[1]] = True if match[2] is None else parse_scalar(match[2])
        else:
            raise ValueError(f"--slurm.{_ADDITIONAL} must be NAME=VALUE, got {line!r}.")
    return assignments


def _parse_list(text: str) -> list[str] | None:
    literal = _parse_literal(text)
    return list(map(str, literal)) if isinstance(literal, list) else None


def _parse_literal(text: str) -> Any:
    """Returns the value of a Python literal, as in submitit's documentation, or else None."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
