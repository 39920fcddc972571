"""Tests that docs/reference.md is current and complete, against the imported modules."""

import importlib
import inspect
import pkgutil
import re

import pytest

from docs import generate_reference
from tests.helpers import ROOT
from tests.snippets import PAGES

REFERENCE_TEXT = generate_reference.REFERENCE_PATH.read_text("utf-8")
HEADINGS = re.findall(r"^#+ (.*)", REFERENCE_TEXT, re.M)
DOCUMENTED_NAMES = re.findall(r"^### `(.*)`", REFERENCE_TEXT, re.M)


@pytest.fixture(scope="module")
def sections():
    return generate_reference.load_sections()


@pytest.fixture(scope="module")
def definitions(sections):
    """The exported definitions and their methods, by import path."""
    result = {}
    for section in sections.values():
        for name, definition in section.items():
            if "." in name:  # The types in signatures have no import path.
                methods = generate_reference.list_methods(definition)
                result |= {name: definition} | {f"{name}.{x.name}": x for x in methods}
    return result


def list_exported_names(module):
    """Returns the paths in `module.__all__`, or else of its public functions and classes."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    return [f"{module.__name__}.{x}" for x in names if not inspect.ismodule(getattr(module, x))]


def normalize_text(text):
    return " ".join(re.findall(r"\w+", text))


def test_reference_is_up_to_date(sections):
    # Comparing outside the assertion avoids pytest's slow diff of two long strings.
    is_current = generate_reference.render_reference(sections) == REFERENCE_TEXT
    assert is_current, "docs/reference.md is out of date. Run `make reference`."


@pytest.mark.parametrize(
    "suffix", ["", ".rules", ".diagnostics", ".data", ".models", ".rl", ".baselines"]
)
def test_reference_has_exactly_the_exported_names(suffix):
    module = importlib.import_module(f"metacurv_jax{suffix}")
    names = [name for name in DOCUMENTED_NAMES if name.rpartition(".")[0] == module.__name__]
    assert sorted(names) == sorted(list_exported_names(module))


def test_reference_has_the_names_that_the_manual_imports_from_experiments():
    paths = [*PAGES, *(ROOT / "examples").rglob("*.py")]
    text = "\n".join(path.read_text("utf-8") for path in paths)
    imported_names = {
        f"{module_name}.{name}"
        for module_name, names in re.findall(r"^from (experiments\S*) import (.*)", text, re.M)
        for name in names.split(", ")
    }
    assert imported_names and imported_names <= set(DOCUMENTED_NAMES)


def test_every_exported_name_and_method_has_a_docstring(definitions):
    names = [name for name, definition in definitions.items() if not definition.has_docstring]
    assert names == []


def test_reference_omits_no_line_of_a_docstring(definitions):
    # For example, a parser can mistake the text before a colon for a type.
    normalized_reference = normalize_text(REFERENCE_TEXT)
    lines = [line for x in definitions.values() if x.docstring for line in x.docstring.lines]
    assert [
        x for x in lines if x != "Args:" and normalize_text(x) not in normalized_reference
    ] == []


def test_signatures_match_the_imported_objects(definitions):
    for name, definition in definitions.items():
        value = pkgutil.resolve_name(name)
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            continue
        expected = [
            (x.name, x.default is not x.empty)
            for x in inspect.signature(value).parameters.values()
            # Linen adds the keyword arguments `parent` and `name` to every module.
            if x.name != "self" and not (hasattr(value, "setup") and x.name in ("parent", "name"))
        ]
        texts = [text for text in generate_reference.format_parameters(definition) if text != "*"]
        assert [(text.split(":")[0].lstrip("*"), " = " in text) for text in texts] == expected, name


def test_each_link_into_the_reference_has_one_heading():
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in HEADINGS]
    targets = re.findall(r"\]\(#(.*?)\)", REFERENCE_TEXT)
    assert len(targets) > len(DOCUMENTED_NAMES)
    for page in PAGES:
        targets += re.findall(r"reference\.md#(.*?)\)", page.read_text("utf-8"))
    assert [target for target in targets if anchors.count(target) != 1] == []
