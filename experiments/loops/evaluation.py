"""Validation and testing, on episodes that `eval.seed` fixes for every method and seed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets import Dataset
from experiments.builders.episode_size import get_episode_size
from experiments.builders.learners import TracedHyperparameters, make_learner, with_steps
from experiments.builders.metrics import load_metrics
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import AnyLearner, EpisodeMetrics, TaskType
from experiments.storage.run_state import BestCheckpoints
from experiments.utils.progress_bar import ProgressBar
from experiments.utils.scoring import compute_intervals, format_interval
from metacurv_jax import diagnostics
from metacurv_jax.core.types import PyTree
from metacurv_jax.data.splits import SPLITS

ProgressCallback: TypeAlias = Callable[[int], None]  # Takes the number of completed episodes.

_MAX_DIAGNOSTIC_EPISODES = 16


class Evaluation:
    """The compiled evaluation of one split.

    Runs that differ only in their seeds and `TracedHyperparameters` can share it.

    Attributes:
        config: The experiment's config.
        dataset: The source of the episodes.
        split: "val" or "test".
        task_type: The task type of the dataset.
        sampler: The sampler of the split's episodes.
        episode_count: The number of episodes in one evaluation.
    """

    def __init__(self, config: ConfigDict, dataset: Dataset, split: str) -> None:
        """Builds the sampler of `split` in `dataset`, and compiles nothing.

        Raises:
            ValueError: If `config` cannot be evaluated on this split.
        """
        self.config, self.dataset, self.split = config, dataset, split
        self.task_type = get_task_type(dataset.input_spec)
        self.sampler = dataset.make_sampler(config, split)
        self.episode_count = config.eval.episodes if split == "test" else config.eval.val_episodes
        self._user_metrics = load_metrics(config)
        # An invalid config must fail before training, not after it.
        self.make_learner(TracedHyperparameters.from_config(config))

    @property
    def key(self) -> jax.Array:
        """The random key that determines the episodes."""
        return make_split_key(self.config.eval.seed, self.split)

    def make_learner(self, hyperparameters: TracedHyperparameters) -> AnyLearner:
        """Builds the learner with `hyperparameters`. For testing, the `eval` keys apply to it."""
        learner = make_learner(self.config, self.task_type.input_spec, hyperparameters)
        if self.split != "test":
            return learner
        learner = with_steps(learner, self.config.eval.inner_steps)
        size = get_episode_size(self.config, "test")
        return self.task_type.make_test_learner(learner, size, self.sampler)

    def validate(
        self,
        meta: mc.MetaParams,
        on_progress: ProgressCallback,
        *,
        hyperparameters: TracedHyperparameters,
    ) -> dict[str, float]:
        """Computes one validation record of metrics.jsonl.

        Args:
            meta: The meta-parameters to validate.
            on_progress: Called every few seconds with the number of completed episodes.
            hyperparameters: Those of the run.

        Returns:
            The mean of each metric as `val.<name>`. With `eval.diagnostics`, also statistics of
            the inner loop and of the curvature.
        """
        outcomes = self._run_episodes((meta, hyperparameters), self.key, on_progress)
        learner = self.make_learner(hyperparameters)
        metrics = average_validation_metrics(self._compute_metrics(learner, outcomes))
        if self.config.eval.diagnostics:
            metrics |= _flatten_diagnostics(self.diagnose(meta, hyperparameters))
            metrics |= _summarize_curvature(get_curvature(self.config, meta))
        return metrics

    def test(
        self, best: BestCheckpoints, hyperparameters: TracedHyperparameters
    ) -> tuple[dict[str, Any], EpisodeMetrics]:
        """Tests the best checkpoint and, with `eval.ensemble`, the ensemble of the best ones.

        Args:
            best: The best-validated checkpoints.
            hyperparameters: Those of the run.

        Returns:
            The test entries of results.json, and the best checkpoint's metrics for each episode.
        """
        config, task_type = self.config, self.task_type
        use_ensemble = config.eval.ensemble and task_type.supports_ensembles
        members = best.get_ranked_params()[: None if use_ensemble else 1]
        member_outcomes = self._run_members(members, hyperparameters)
        learner = self.make_learner(hyperparameters)
        episode_metrics = self._compute_metrics(learner, member_outcomes[0])
        results = {
            "method": config.method,
            "normalization": config.model.normalization,
            "best_step": int(best.steps[0]),
            "test": compute_intervals(episode_metrics),
            "test_episodes": {
                "data": config.eval.data.name or config.data.name,
                "count": self.episode_count,
                **task_type.describe_episode_size(get_episode_size(config, "test")),
                "inner_steps": learner.method.steps,
            },
        }
        if len(members) > 1:
            ensemble_outcomes = task_type.ensemble_outcomes(member_outcomes)
            intervals = compute_intervals(self._compute_metrics(learner, ensemble_outcomes))
            results["ensemble"] = {"steps": best.steps[: len(members)].tolist(), **intervals}
        if config.eval.diagnostics:
            results["diagnostics"] = self.diagnose(members[0], hyperparameters)
        return results, episode_metrics

    def diagnose(
        self, meta: mc.MetaParams, hyperparameters: TracedHyperparameters
    ) -> dict[str, list[float]]:
        """Returns the learner's `diagnose` for `meta`, averaged over a few episodes."""
        statistics = self._diagnose_episodes((meta, hyperparameters), self.key)
        return {name: values.mean(axis=0).tolist() for name, values in statistics.items()}

    def score(self, outcomes: PyTree) -> EpisodeMetrics:
        """Returns the run's metrics for another predictor's `outcomes` on this split."""
        learner = self.make_learner(TracedHyperparameters.from_config(self.config))
        return self._compute_metrics(learner, outcomes)

    def _compute_metrics(self, learner: AnyLearner, outcomes: PyTree) -> EpisodeMetrics:
        metrics = self.task_type.compute_metrics(learner, outcomes)
        if not self._user_metrics:
            return metrics
        supervised_task_type = self.task_type.require_supervised()
        return metrics | supervised_task_type.apply_metrics(self._user_metrics, outcomes)

    def _run_members(
        self, members: Sequence[mc.MetaParams], hyperparameters: TracedHyperparameters
    ) -> list[PyTree]:
        """Returns the outcomes of each member, under one progress bar."""
        progress_bar = ProgressBar("Testing", 0, self.episode_count * len(members), "episode")
        outcomes: list[PyTree] = []

        def show_progress(completed_count: int) -> None:
            progress_bar.update(len(outcomes) * self.episode_count + completed_count)

        for meta in members:
            outcomes.append(self._run_episodes((meta, hyperparameters), self.key, show_progress))
        show_progress(0)
        progress_bar.close()
        return outcomes

    @functools.cached_property
    def _run_episodes(self) -> Callable[..., PyTree]:
        return self._make_evaluator(self.task_type.run_episode, self.episode_count)

    @functools.cached_property
    def _diagnose_episodes(self) -> Callable[..., PyTree]:
        return self._make_evaluator(
            lambda learner, meta, task: learner.diagnose(meta, task),
            min(self.episode_count, _MAX_DIAGNOSTIC_EPISODES),
        )

    def _make_evaluator(
        self, episode_fn: Callable[[AnyLearner, mc.MetaParams, PyTree], PyTree], episode_count: int
    ) -> Callable[..., PyTree]:
        """Returns an `mc.evaluator` whose first argument is `(meta, hyperparameters)`."""

        def run_episode(arguments: PyTree, task: PyTree) -> PyTree:
            meta, hyperparameters = arguments
            return episode_fn(self.make_learner(hyperparameters), meta, task)

        return mc.evaluator(run_episode, self.sampler, episode_count)


def make_split_key(seed: int, split: str) -> jax.Array:
    """Returns the random key of `split`. Two splits get different keys from an equal `seed`."""
    return jax.random.fold_in(jax.random.key(seed), SPLITS.index(split))


def average_validation_metrics(metrics: EpisodeMetrics) -> dict[str, float]:
    """Returns the mean over episodes of each of `metrics`, under the key `val.<name>`."""
    return {f"val.{name}": float(values.mean()) for name, values in metrics.items()}


def get_curvature(config: ConfigDict, meta: mc.MetaParams) -> PyTree:
    """Returns the learned curvature, or None if the rule's values contain no `Factors`.

    Args:
        config: With `inner.per_step`, the result is the curvature of the first step.
        meta: The meta-parameters.
    """
    nodes = jax.tree.leaves(meta.rule, is_leaf=lambda node: isinstance(node, mc.Factors))
    if not any(isinstance(node, mc.Factors) for node in nodes):
        return None
    return jax.tree.map(lambda leaf: leaf[0], meta.rule) if config.inner.per_step else meta.rule


def format_results(results: Mapping[str, Any], task_type: TaskType) -> str:
    """Formats test results for printing.

    Args:
        results: The first result of `Evaluation.test`.
        task_type: The task type of the run.

    Returns:
        A line for the best checkpoint, one for the ensemble if it was tested, and one for each
        baseline with its paired difference.
    """
    notes = [
        f"95% intervals over {results['test_episodes']['count']} episodes",
        f"step {results['best_step']}",
        *task_type.list_result_notes(results),
    ]
    lines = [f"Test {task_type.format_metrics(results['test'])} ({'; '.join(notes)})"]
    if ensemble := results.get("ensemble"):
        lines.append(f"Ensemble of {len(ensemble['steps'])}: {task_type.format_metrics(ensemble)}")
    for name, scores in results.get("baselines", {}).items():
        difference = format_difference(results["baseline_differences"][name], task_type)
        lines.append(f"Baseline {name}: {task_type.format_metrics(scores)} (run: {difference})")
    return "\n".join(lines)


def format_difference(intervals: Mapping[str, Any], task_type: TaskType) -> str:
    """Formats the selection metric of an entry of `baseline_differences`, with its sign."""
    name = task_type.selection_metric
    text = format_interval(intervals[name], ".2%" if name == "accuracy" else ".4f")
    return f"{name} {text if text.startswith('-') else '+' + text}"


def _flatten_diagnostics(statistics: Mapping[str, list[float]]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, values in statistics.items():
        metrics |= {f"inner.{name}.{step}": value for step, value in enumerate(values)}
        if name == "cosine" and values:
            metrics["inner.cosine"] = float(np.mean(values))
    return metrics


def _summarize_curvature(curvature: PyTree) -> dict[str, float]:
    """Returns each factor's distance from the identity, and its extreme singular values."""
    if curvature is None:
        return {}
    distances, spectra = jax.device_get(_compute_factor_statistics(curvature))
    return {
        **{f"distance.{name}": float(distance) for name, distance in distances.items()},
        **{f"largest.{name}": float(spectrum[0]) for name, spectrum in spectra.items()},
        **{f"smallest.{name}": float(spectrum[-1]) for name, spectrum in spectra.items()},
    }


@jax.jit
def _compute_factor_statistics(curvature: PyTree) -> PyTree:
    return diagnostics.factor_distances(curvature), diagnostics.factor_spectra(curvature)
