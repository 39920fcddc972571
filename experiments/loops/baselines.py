"""Tunes the simple baselines on validation episodes, and scores them on a run's test episodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy  # It imports `scipy.special`, which is slow, on first access.
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets import Dataset
from experiments.builders.episode_size import get_episode_size
from experiments.builders.task_types.base import EpisodeMetrics, QueryOutcomes
from experiments.loops.evaluation import Evaluation, make_split_key
from experiments.utils.scoring import compute_intervals
from metacurv_jax import baselines
from metacurv_jax.core.padding import get_mask
from metacurv_jax.core.types import PyTree
from metacurv_jax.data import Classes

WHITENED_CENTROID = "whitened_centroid"
EMPIRICAL_BAYES_RIDGE = "empirical_bayes_ridge"

_CLASSIFIERS = {
    "nearest_centroid": baselines.make_nearest_centroid,
    "logistic_regression": baselines.make_logistic_regression,
    WHITENED_CENTROID: baselines.make_whitened_centroid,
}
_REGRESSORS = {
    "pooled_ridge": baselines.make_pooled_ridge,
    "per_task_ridge": baselines.make_per_task_ridge,
    EMPIRICAL_BAYES_RIDGE: baselines.make_empirical_bayes_ridge,
}
_LOGIT_SCALES = 2.0 ** np.arange(-2, 8.5, 0.5)
_MAX_CALIBRATION_QUERIES = 5000


class TunedBaseline(NamedTuple):
    """The candidate that validates best.

    Attributes:
        settings: One of `Baseline.candidates`.
        logit_scale: The multiplier of a classifier's outputs that minimizes its loss, or else 1.
    """

    settings: PyTree
    logit_scale: float


class Baselines:
    """The baselines of a dataset. They do not depend on the seed, so a sweep computes them once."""

    def __init__(self, config: ConfigDict, dataset: Dataset) -> None:
        """Stores the config of a run and its training data, and computes nothing."""
        self._config, self._dataset = config, dataset.with_examples(dataset.features)
        self._has_classes = dataset.input_spec.kind != "table"
        self._make_baseline = functools.cache(self._fit_baseline)
        self._get_validator = functools.cache(
            lambda names: self._make_evaluator(names, self._dataset, "val")
        )
        self._tuned: dict[str, TunedBaseline] = {}
        self._test_metrics: dict[Evaluation, dict[str, EpisodeMetrics]] = {}

    def tune(self, name: str) -> TunedBaseline:
        """Fits the baseline `name` to the training split, and chooses its settings."""
        if name not in self._tuned:
            baseline = self._make_baseline(name, self._config.data.ways)
            names = list_baseline_names(self._config, self._dataset) or [name]
            evaluate = functools.partial(self._get_validator(tuple(names)), name)
            best = max(baseline.candidates, key=lambda settings: self._score(evaluate(settings)))
            scale = _choose_logit_scale(evaluate(best)) if self._has_classes else 1.0
            self._tuned[name] = TunedBaseline(best, scale)
        return self._tuned[name]

    def compare(self, testing: Evaluation, run_metrics: EpisodeMetrics) -> dict[str, Any]:
        """Scores the baselines that apply to the data.

        Args:
            testing: The evaluation whose episodes and metrics to use.
            run_metrics: The run's metrics on each of those episodes.

        Returns:
            The entries of results.json: `baselines`, and `baseline_differences`, which has the
            paired intervals of the run's metrics minus each baseline's. It is empty if there are
            no baselines.
        """
        if testing not in self._test_metrics:
            self._test_metrics[testing] = self._test(testing)
        scores, differences = {}, {}
        for name, metrics in self._test_metrics[testing].items():
            scores[name] = compute_intervals(metrics)
            differences[name] = compute_intervals({k: run_metrics[k] - metrics[k] for k in metrics})
        return {"baselines": scores, "baseline_differences": differences} if scores else {}

    def _test(self, testing: Evaluation) -> dict[str, EpisodeMetrics]:
        if not (names := list_baseline_names(self._config, self._dataset)):
            return {}
        dataset = testing.dataset.with_examples(testing.dataset.features)
        evaluate, metrics = self._make_evaluator(names, dataset, "test"), {}
        for name in names:
            settings, logit_scale = self.tune(name)
            outcomes = evaluate(name, settings)
            metrics[name] = testing.score(outcomes._replace(outputs=outcomes.outputs * logit_scale))
        return metrics

    def _fit_baseline(self, name: str, ways: int) -> baselines.Baseline:
        classes: Classes = self._dataset.get_classes(self._config, "train")
        return (
            _CLASSIFIERS[name](classes, ways) if self._has_classes else _REGRESSORS[name](classes)
        )

    def _make_evaluator(
        self, names: Sequence[str], dataset: Dataset, split: str
    ) -> Callable[[str, PyTree], QueryOutcomes]:
        """Returns `evaluate(name, settings)`, which runs one baseline on the episodes of `split`.

        All of `names` are branches of one program, because the sampler dominates its compile time.
        """
        config = self._config
        fitted = [self._make_baseline(name, get_episode_size(config, split).ways) for name in names]

        def run_episode(arguments: PyTree, task: mc.Task) -> QueryOutcomes:
            index, all_settings = arguments
            branches = [
                functools.partial(baseline.predict, settings)
                for baseline, settings in zip(fitted, all_settings, strict=True)
            ]
            outputs = jax.lax.switch(index, branches, task.support, task.query.inputs)
            return QueryOutcomes(outputs, task.query.targets, get_mask(task.query))

        episode_count = config.eval.episodes if split == "test" else config.eval.val_episodes
        run_episodes = mc.evaluator(run_episode, dataset.make_sampler(config, split), episode_count)

        def evaluate(name: str, settings: PyTree) -> QueryOutcomes:
            index, all_settings = names.index(name), [baseline.candidates[0] for baseline in fitted]
            all_settings[index] = settings
            return run_episodes((index, all_settings), make_split_key(config.eval.seed, split))

        return evaluate

    def _score(self, outcomes: QueryOutcomes) -> float:
        """Returns the accuracy, or the negated mean squared error."""
        outputs, targets, mask = outcomes
        if self._has_classes:
            return float(np.mean(outputs.argmax(-1) == targets))
        errors = np.mean((outputs - targets)[..., 0] ** 2, 1, where=True if mask is None else mask)
        return -float(np.nan_to_num(errors.mean(), nan=np.inf))


def list_baseline_names(config: ConfigDict, dataset: Dataset) -> list[str]:
    """Returns the baselines of a run on fixed features, a backbone or a table."""
    input_spec = dataset.input_spec
    if not (config.eval.baselines and dataset.splits):
        return []
    if input_spec.kind == "table":
        return list(_REGRESSORS)
    if not input_spec.has_features:
        return []
    # Whitening takes cubic time in the width, so it is scored only where it is the run's start.
    is_start = config.model.name == "projection"
    return [name for name in _CLASSIFIERS if name != WHITENED_CENTROID or is_start]


def _choose_logit_scale(outcomes: QueryOutcomes) -> float:
    labels = outcomes.targets.ravel()[:_MAX_CALIBRATION_QUERIES]
    logits = outcomes.outputs.reshape(outcomes.targets.size, -1)[: len(labels)]

    def compute_loss(scale: float) -> float:
        log_probabilities = scipy.special.log_softmax(scale * logits, axis=1)
        # Platt's smoothing. Without it, separable classes would saturate the softmax, and a model
        # that starts there would have no gradient.
        smoothed_loss = -log_probabilities.mean()
        return smoothed_loss - log_probabilities[np.arange(len(labels)), labels].sum()

    return float(min(_LOGIT_SCALES, key=compute_loss))
