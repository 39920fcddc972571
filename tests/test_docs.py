"""Tests the examples, and the snippets and links of the manual."""

import re

import pytest

from tests.helpers import ROOT, run_python
from tests.snippets import CHECKS, PAGES, SNIPPETS, assert_snippet_passes_check

EXAMPLE_NAMES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
# Every example meta-trains with Adam, so it cannot learn if Adam's updates are zero.
RUN_WITHOUT_LEARNING = """
import runpy, sys, optax
optax.adam = lambda *args, **kwargs: optax.set_to_zero()
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_passes_its_assertions(name):
    output, _ = run_python(f"examples/{name}")
    assert output


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_fails_its_assertions_without_learning(name):
    _, errors = run_python("-c", RUN_WITHOUT_LEARNING, f"examples/{name}", status=1)
    last_frame = errors.rpartition('  File "')[2]
    assert last_frame.startswith(f"examples/{name}") and "AssertionError" in last_frame


@pytest.mark.slow
@pytest.mark.parametrize("page_name", SNIPPETS)
def test_snippets_compute_expected_results(page_name):
    assert_snippet_passes_check(page_name, SNIPPETS[page_name])


def test_every_page_with_snippets_has_a_check():
    assert set(SNIPPETS) == set(CHECKS)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "BUILD.md"], ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
