"""Separates invalid input, which gets a one-line message, from bugs, which get a traceback."""

import errno
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType

import jax

_USER_ERROR_TYPES = (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError)
# Their errors, such as those for missing credentials, are not OSErrors.
_STORAGE_CLIENT_MODULES = ("gcsfs.", "google.auth.")
_PROJECT_PACKAGES = ("__main__", "__mp_main__", "experiments", "metacurv_jax")
# TensorStore reports the operating system's error only as text, in a ValueError.
_DISK_FULL_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))

_plugin_packages: set[str] = set()


def register_plugin_module(module_name: str) -> None:
    """Marks the top-level package of `module_name` as a plug-in, whose errors get a traceback."""
    _plugin_packages.add(module_name.partition(".")[0])


def is_user_error(error: BaseException) -> bool:
    """Returns whether a one-line message describes `error` better than its traceback.

    Args:
        error: A caught exception.

    Returns:
        True for exhausted memory or disk space, and for invalid input or an I/O error whose
        traceback does not pass through a plug-in.
    """
    if is_disk_full(error) or _is_out_of_memory(error):
        return True
    frames = (
        frame
        for cause in _iterate_causes(error)
        for frame, _ in traceback.walk_tb(cause.__traceback__)
    )
    is_storage_error = type(error).__module__.startswith(_STORAGE_CLIENT_MODULES)
    is_expected = is_storage_error or isinstance(error, _USER_ERROR_TYPES)
    return is_expected and not any(map(_is_plugin_frame, frames))


def is_disk_full(error: BaseException) -> bool:
    """Returns whether a full disk or an exceeded quota caused `error`."""
    return any(
        message in str(cause) for cause in _iterate_causes(error) for message in _DISK_FULL_MESSAGES
    )


def format_error(error: BaseException) -> str:
    """Formats an exception for a user.

    Args:
        error: A caught exception.

    Returns:
        One line if `is_user_error`, with the remedy for exhausted memory or disk space. Otherwise
        the traceback.
    """
    if not is_user_error(error):
        return "".join(traceback.format_exception(error)).rstrip()
    message = " ".join(str(error).split())
    if is_disk_full(error):
        cause = message.rstrip(".") if isinstance(error, OSError) else "The disk is full"
        return f"{cause}. Free some space, and run the command again."
    if isinstance(error, MemoryError):
        return "The host ran out of memory. Set data.stream=true, or lower data.size."
    if _is_out_of_memory(error):
        return (
            "The device ran out of memory. Set execution.chunk=1, then execution.remat=true, then "
            "data.stream=true; on a CPU, also execution.cpu_devices=1."
        )
    return message


def _is_out_of_memory(error: BaseException) -> bool:
    is_xla_error = isinstance(error, ValueError | jax.errors.JaxRuntimeError)
    has_marker = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (is_xla_error and has_marker)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error` and the exceptions that Python would print with it."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _is_plugin_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if not _plugin_packages or package in _PROJECT_PACKAGES:
        return False
    # A plug-in may return a model that another of the user's uninstalled modules defines.
    source_path = PurePath(frame.f_globals.get("__file__") or "")
    is_user_module = (
        source_path.suffix == ".py"
        and package in sys.modules  # A config file is executed, but not imported.
        and package not in sys.stdlib_module_names
        and {"site-packages", "dist-packages"}.isdisjoint(source_path.parts)
    )
    return package in _plugin_packages or is_user_module
