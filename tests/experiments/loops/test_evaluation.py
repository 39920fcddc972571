"""The curvature that validation reports, and the printed results."""

import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_method
from experiments.builders.task_types import get_task_type
from experiments.configuration.loading import load_config
from experiments.loops.evaluation import format_results, get_curvature


@pytest.mark.parametrize(
    ("overrides", "expected_shapes"),
    [
        ({"method": "mc1"}, [(2, 2)]),
        ({"method": "mc2", "inner.per_step": True, "inner.steps": 4}, [(2, 2), (3, 3)]),
        ({"method": "meta_sgd"}, []),
    ],
)
def test_curvature_is_reported_only_for_rules_with_factors(overrides, expected_shapes):
    config, params = load_config("sinusoid", overrides), {"kernel": jnp.zeros((2, 3))}
    rule = make_method(config, TracedHyperparameters.from_config(config)).rule
    curvature = get_curvature(config, mc.MetaParams(params, rule.init(params, 0.1)))
    assert [factor.shape for factor in jax.tree.leaves(curvature)] == expected_shapes


@pytest.mark.parametrize(
    ("kind", "expected_metrics", "expected_note"),
    [
        ("images", "accuracy 50.00% ± 25.00%, loss 0.5000 ± 0.2500", "; support normalization"),
        ("table", "loss 0.5000 ± 0.2500", "; support normalization"),
        ("environment", "return 0.50 ± 0.25, before adapting 0.50 ± 0.25", ""),
    ],
)
def test_results_are_formatted_for_their_task_type(kind, expected_metrics, expected_note):
    extra_names = {"images": ["accuracy"], "environment": ["return", "return_before"]}
    names = "loss", *extra_names.get(kind, ())
    intervals = {name: {"mean": 0.5, "ci95": 0.25} for name in names}
    results = {
        "normalization": "support",
        "best_step": 7,
        "test": intervals,
        "test_episodes": {"count": 9},
        "ensemble": {"steps": [7, 3], **intervals},
    }
    assert format_results(results, get_task_type(InputSpec(kind, (1,)))).splitlines() == [
        f"Test {expected_metrics} (95% intervals over 9 episodes; step 7{expected_note})",
        f"Ensemble of 2: {expected_metrics}",
    ]
