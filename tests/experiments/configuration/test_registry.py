"""Resolution of built-in names and import paths."""

import jax
import pytest

from experiments.configuration.registry import (
    IMPORT_PATH,
    call_factory,
    call_factory_once,
    resolve_name,
)
from experiments.utils.errors import format_error, is_user_error
from tests.experiments.plugin_modules import write_module as write_module

TABLE = {IMPORT_PATH: "imported", "tfds": "built-in", "tfds:NAME": "prefixed"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tfds", "built-in"), ("tfds:cifar100:3.0.2", "prefixed"), ("package.tfds:load", "imported")],
)
def test_name_selects_the_most_specific_row(name, expected):
    assert resolve_name("data.name", name, TABLE) == expected


@pytest.mark.parametrize("name", ["env", "mpl", "package:load"])
def test_unknown_name_reports_the_key_and_the_choices(name):
    with pytest.raises(ValueError) as error:
        resolve_name("data.name", name, {"mlp": 1, "env:NAME": 2})
    assert str(error.value) == f"Unknown data.name '{name}'. Use one of: mlp, env:NAME."


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {"outputs": 3}), ({"outputs": 4}, {"outputs": 3, "options": {"outputs": 4}})],
)
def test_options_arrive_as_one_argument_and_only_if_there_are_any(write_module, options, expected):
    name = write_module("def make(**arguments): return arguments")
    assert call_factory("model.name", f"{name}:make", options, outputs=3) == expected


@pytest.mark.parametrize(
    ("import_path", "message"),
    [
        ("missing_module:make", "there is no module missing_module"),
        ("missing_package.module:make", "there is no module missing_package.module"),
        ("math:missing", "has no function missing"),
        ("math:pi", "has no function pi"),
        ("mine.py:make", "must be module:function"),
        ("plugins/mine:make", "must be module:function"),
        ("math:sin", r"Cannot call math:sin\(outputs=…\)"),
    ],
)
def test_wrong_name_or_signature_is_a_user_error(import_path, message):
    with pytest.raises(ValueError, match=message) as error:
        call_factory("model.name", import_path, outputs=3)
    assert "model.name" in str(error.value)
    assert is_user_error(error.value.with_traceback(error.tb.tb_next))  # Without this frame.


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("import missing_dependency", ModuleNotFoundError),
        ("raise ValueError('at import')", ValueError),
        ("def make(): return int('x')", ValueError),
        ("def make(): return len(1)", TypeError),
        ("def make(): return None.kernel", AttributeError),
    ],
)
def test_bug_in_a_plugin_keeps_its_traceback(write_module, source, error_type):
    name = write_module(source)
    with pytest.raises(error_type) as error:
        call_factory("method", f"{name}:make")
    assert f'{name}.py", line 1' in format_error(error.value)


def test_cached_result_depends_on_the_option_types_and_holds_no_tracer(write_module):
    name = write_module("import jax.numpy as jnp\ndef make(options): return jnp.ones(1), options")

    def get_result(value):
        return call_factory_once("method", f"{name}:make", {"value": value})

    jax.eval_shape(lambda: get_result(1)[0])
    assert get_result(1) is get_result(1) and get_result(1)[0].tolist() == [1]
    assert get_result(True)[1]["value"] is True
