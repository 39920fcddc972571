"""The choice between a one-line message and a traceback."""

import errno
import importlib
import os
import sys

import jax
import pytest

from experiments.configuration.loading import load_config
from experiments.utils import errors

PLUGIN_SOURCES = {
    "faulty_plugin": "from faulty_layers import reshape\ndef make(): return reshape",
    "faulty_layers": "import jax.numpy as jnp\ndef reshape(x): return jnp.stack([x, x[:1]])",
}


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    for name, source in PLUGIN_SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(errors, "_plugin_packages", set())
    errors.register_plugin_module("faulty_plugin")
    yield importlib.import_module("faulty_plugin")
    for name in PLUGIN_SOURCES:
        del sys.modules[name]


def format_raised_error(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    # A command catches the error below the frames of its callers.
    return errors.format_error(caught.value.with_traceback(caught.tb.tb_next))


def test_error_under_tracing_in_a_plugins_helper_module_shows_its_traceback(plugin):
    text = format_raised_error(jax.jit(plugin.make()), jax.numpy.zeros(2))
    assert text.startswith("Traceback") and 'faulty_layers.py", line 2' in text


def test_invalid_input_stays_one_line_beside_a_plugin(plugin):
    text = format_raised_error(load_config, "omniglot:missing")
    assert "Unknown variant 'missing'" in text and "\n" not in text


def test_full_disk_is_not_reported_as_device_memory():
    error = RuntimeError("The save failed.")
    error.__cause__ = ValueError(f"RESOURCE_EXHAUSTED: Error writing: {os.strerror(errno.ENOSPC)}")
    expected = "The disk is full. Free some space, and run the command again."
    assert errors.format_error(error) == expected


def test_missing_storage_credentials_are_one_line():
    # gcsfs must not be imported before the emulator's fixture has configured it.
    error = type("HttpError", (Exception,), {"__module__": "gcsfs.retry"})("Anonymous caller, 401")
    assert errors.format_error(error) == "Anonymous caller, 401"
