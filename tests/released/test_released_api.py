"""Tests that programs written from the documentation of release 0.1.0 keep working.

snippets/ holds the Python blocks of that release's README and manual, one file per page. Never edit
those files, and never remove a name from the lists below.
"""

import importlib
import pkgutil
import typing
from pathlib import Path

import pytest

from tests.snippets import SNIPPETS, assert_snippet_passes_check

RELEASED_SNIPPETS = {
    page_name: (Path(__file__).parent / "snippets" / f"{page_name}.txt").read_text("utf-8")
    for page_name in ("README", "api", "reinforcement-learning")
}
# The names that the release documented or listed in an `__all__`, by module.
RELEASED_NAMES = {
    "metacurv_jax": """
        METHODS Batch Execution Factors Learner MetaParams Method Network Rule Shot ShotPretraining
        State Task accelerate adapt build by_part cross_entropy diagnostics evaluator from_flax
        init_curvature method named rules scale_by_curvature squared_error trainer with_average
        Learner.adapt Learner.diagnose Learner.evaluate Learner.init Learner.predict Learner.step
        State.deployed
    """,
    "metacurv_jax.rules": "per_step with_optimizer",
    "metacurv_jax.diagnostics": """
        factor_distances factor_spectra hessian_norms step_cosines trajectory
    """,
    "metacurv_jax.data": """
        BENCHMARKS Cache Classes ImageFormat Sinusoids Splits augmentation episodes from_arrays
        load_benchmark read_features read_folder read_tfds split_by_seed
    """,
    "metacurv_jax.models": "LEO MLP Conv4 ResNet12 WideResNet",
    "metacurv_jax.rl": """
        FAMILIES Family Gaussian Policy PolicyLearner Settings Task build cartpole navigation
        policy_for
    """,
    "experiments.recipes": "configure",
    "experiments.runs": "Run Run.adapt",
}
RELEASED_COMMANDS = [
    *(f"experiments.{x}" for x in ("main", "evaluate", "predict", "pretrain", "sweep", "report")),
    *(f"benchmarks.{x}" for x in ("accelerator", "commands", "compare", "costs", "reinforcement")),
]


@pytest.mark.parametrize("module_name", RELEASED_NAMES)
def test_released_names_import(module_name):
    for name in RELEASED_NAMES[module_name].split():
        assert pkgutil.resolve_name(f"{module_name}:{name}") is not None


@pytest.mark.parametrize("module_name", RELEASED_COMMANDS)
def test_released_command_imports_and_has_an_entry_point(module_name):
    source = Path(importlib.import_module(module_name).__file__).read_text("utf-8")
    assert 'if __name__ == "__main__":' in source


def test_run_adapt_returns_a_type_with_a_label_method():
    adapt = pkgutil.resolve_name("experiments.runs:Run.adapt")
    assert callable(typing.get_type_hints(adapt)["return"].label)


@pytest.mark.slow
@pytest.mark.parametrize("page_name", RELEASED_SNIPPETS)
def test_released_snippets_compute_expected_results(page_name):
    if RELEASED_SNIPPETS[page_name] == SNIPPETS.get(page_name):
        pytest.skip("tests/test_docs.py runs the identical snippets of the current page.")
    assert_snippet_passes_check(page_name, RELEASED_SNIPPETS[page_name])
