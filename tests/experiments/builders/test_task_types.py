"""The metrics, ensembles and targets of each task type."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_learner
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import QueryOutcomes
from experiments.configuration.loading import load_config

FEATURE_SPEC = InputSpec("features", (1,))
SINUSOID_SPEC = InputSpec("sinusoid", (1,))


def make_test_learner(input_spec, overrides=None):
    config = load_config("sinusoid", overrides)
    return make_learner(config, input_spec, TracedHyperparameters.from_config(config))


def compute_metrics(input_spec, outputs, targets, mask=None, **learner_changes):
    learner = dataclasses.replace(make_test_learner(input_spec), **learner_changes)
    outcomes = QueryOutcomes(np.array(outputs, np.float32), np.array(targets), mask)
    return get_task_type(input_spec).compute_metrics(learner, outcomes)


def test_classification_ensemble_averages_probabilities():
    first, second = np.log([[[[0.9, 0.1], [0.4, 0.6]]], [[[0.3, 0.7], [0.2, 0.8]]]])
    members = [QueryOutcomes(logits, [[0, 0]]) for logits in (first + 5, second)]
    metrics = compute_metrics(FEATURE_SPEC, *get_task_type(FEATURE_SPEC).ensemble_outcomes(members))
    assert metrics["accuracy"] == 0.5
    assert metrics["loss"][0] == pytest.approx(-np.log(0.6 * 0.3) / 2)


def test_regression_ensemble_averages_predictions():
    members = [QueryOutcomes([[[value]]], [[[0.0]]]) for value in (1.0, 2.0, 6.0)]
    outcomes = get_task_type(SINUSOID_SPEC).ensemble_outcomes(members)
    assert compute_metrics(SINUSOID_SPEC, *outcomes)["loss"].tolist() == [9]


def test_nan_logits_count_as_misclassified():
    logits = [[[np.nan, 0], [1, 0]], [[1, 0], [1, 0]]]
    metrics = compute_metrics(FEATURE_SPEC, logits, [[0, 0], [0, 0]])
    assert metrics["accuracy"].tolist() == [0.5, 1]
    assert np.isnan(metrics["loss"]).tolist() == [True, False]


@pytest.mark.parametrize("input_spec", [FEATURE_SPEC, SINUSOID_SPEC], ids=lambda spec: spec.kind)
def test_reported_loss_is_the_loss_of_the_learner(input_spec):
    def sum_outputs(outputs, targets):
        return jnp.sum(outputs)

    metrics = compute_metrics(input_spec, [[[1, 2]], [[3, 4]]], [[0], [0]], loss=sum_outputs)
    assert metrics["loss"].tolist() == [3, 7]


@pytest.mark.parametrize(("mean", "scale"), [(5, 10), (1e12, 1), (0, 1e30)])
def test_table_loss_is_in_the_units_of_the_data(mean, scale):
    input_spec = InputSpec("table", (1,), mean=(0, mean), scale=(1, scale))
    metrics = compute_metrics(input_spec, [[[1.0], [2.0]]], [[[0.0], [-1.0]]])
    assert metrics["loss"][0] == pytest.approx(np.mean(np.square([scale, 3.0 * scale])))


@pytest.mark.parametrize(
    ("input_spec", "targets", "message"),
    [
        (FEATURE_SPEC, ["cat", "cat"], "only the class 'cat'"),
        (SINUSOID_SPEC, [1.0], "each of the 2 examples, got 1 values"),
        (InputSpec("regression", (1,), output_count=3), np.zeros((3, 2)), "3 finite values"),
        (SINUSOID_SPEC, [1.0, np.inf], "of which 1 are finite"),
        (InputSpec("environment", (2,)), [1.0, 2.0], "A policy adapts to its own rollouts"),
    ],
)
def test_invalid_support_targets_are_rejected(input_spec, targets, message):
    with pytest.raises(ValueError, match=message):
        get_task_type(input_spec).require_supervised().encode_targets(targets, 2)


@pytest.mark.parametrize(
    ("input_spec", "loss"),
    [(FEATURE_SPEC, ""), (SINUSOID_SPEC, ""), (SINUSOID_SPEC, "huber")],
    ids=["cross_entropy", "squared_error", "huber"],
)
def test_padded_queries_give_the_unpadded_metrics_of_an_ensemble(input_spec, loss):
    rng, task_type = np.random.default_rng(0), get_task_type(input_spec)
    is_regression = input_spec is SINUSOID_SPEC
    member_outputs = rng.normal(size=(2, 2, 4, 1 if is_regression else 3)).astype(np.float32)
    targets = rng.normal(size=(2, 4, 1)) if is_regression else rng.integers(3, size=(2, 4))
    mask = np.array([[True, False, True, True], [False, True, False, False]])
    member_outputs[:, ~mask], targets[~mask] = 1e6, -1
    learner = make_test_learner(input_spec, {"loss": loss})

    def compute_all_metrics(member_outputs, targets, mask):
        members = [QueryOutcomes(outputs, targets, mask) for outputs in member_outputs]
        outcomes = task_type.ensemble_outcomes(members)
        user_metrics = {"peak": lambda predictions, targets: predictions.max() + targets.min()}
        metrics = task_type.compute_metrics(learner, outcomes)
        return metrics | task_type.apply_metrics(user_metrics, outcomes)

    metrics = compute_all_metrics(member_outputs, targets, mask)
    for index, rows in enumerate(mask):
        unpadded_outputs = member_outputs[:, index][:, None, rows]
        expected = compute_all_metrics(unpadded_outputs, targets[index][None, rows], None)
        assert {name: values[index] for name, values in metrics.items()} == pytest.approx(
            {name: values[0] for name, values in expected.items()}, rel=1e-6
        )


def test_other_loss_of_a_table_is_not_scaled_and_user_metrics_get_the_data_units():
    input_spec = InputSpec("table", (1,), mean=(0, 5), scale=(1, 10))
    learner = make_test_learner(input_spec, {"loss": "huber", "loss_options.delta": "2"})
    outcomes = QueryOutcomes(np.float32([[[1], [2]]]), np.float32([[[0], [-1]]]))
    task_type = get_task_type(input_spec)
    metrics = task_type.compute_metrics(learner, outcomes)
    assert metrics["loss"].tolist() == [(0.5 + 2 * (3 - 1)) / 2]
    assert metrics["squared_error"].tolist() == [(10**2 + 30**2) / 2]
    user_metrics = {"product": lambda predictions, targets: (predictions * targets).sum()}
    assert task_type.apply_metrics(user_metrics, outcomes)["product"].tolist() == [15 * 5 - 25 * 5]
    with pytest.raises(ValueError, match=r"must return one number, got ndarray of shape \(2, 1\)"):
        task_type.apply_metrics({"errors": np.subtract}, outcomes)


@pytest.mark.parametrize(
    ("input_spec", "overrides", "message"),
    [
        (FEATURE_SPEC, {"train.min_ways": 6}, "train.min_ways=6 exceeds the 5 ways"),
        (FEATURE_SPEC, {"train.min_shots": 3, "train.shots": 2}, "exceeds the 2 shots"),
        (SINUSOID_SPEC, {"train.min_ways": 2}, "have no classes"),
        (FEATURE_SPEC, {"loss": "huber"}, "Use one of: cross_entropy, module:function"),
        (SINUSOID_SPEC, {"loss_options.delta": 1}, "no effect with loss=squared_error"),
        (SINUSOID_SPEC, {"loss": "math:sin"}, r"Cannot call math:sin\(outputs, targets\)"),
    ],
)
def test_invalid_loss_or_episode_size_is_rejected(input_spec, overrides, message):
    with pytest.raises(ValueError, match=message):
        make_test_learner(input_spec, overrides)
