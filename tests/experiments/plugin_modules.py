"""A fixture that writes plug-in modules."""

import sys
import textwrap
import uuid

import pytest

from experiments.utils import errors


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """`write_module(source)` creates a module in the current directory, and returns its name."""
    monkeypatch.setattr(errors, "_plugin_packages", set())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])

    def write_source(source):
        name = f"plugin_{uuid.uuid4().hex[:8]}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        return name

    return write_source
