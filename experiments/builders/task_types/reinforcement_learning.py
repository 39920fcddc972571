"""Meta-reinforcement learning."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import optax
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.environments import get_family
from experiments.builders.episode_size import EpisodeSize
from experiments.builders.models import make_policy
from experiments.builders.task_types.base import EpisodeMetrics, TaskType, check_ways_are_unset
from experiments.utils.scoring import format_interval
from metacurv_jax import rl
from metacurv_jax.core.types import Metrics, PyTree


class ReinforcementLearning(TaskType):
    """Tasks that are environments, in which a policy collects its own support set."""

    selection_metric = "return"
    training_metric = "return"

    def make_learner(
        self,
        config: ConfigDict,
        method: mc.Method,
        optimizer: optax.GradientTransformation,
        execution: mc.Execution,
    ) -> rl.PolicyLearner:
        """Builds a policy learner with `data.shots` rollouts for each inner step."""
        check_ways_are_unset(config)
        for key in ("data.queries", "train.shots", "train.queries"):
            if config[key] not in (None, config.data.shots):
                raise ValueError(
                    f"data.shots={config.data.shots} is the number of rollouts both before and "
                    f"after adaptation, got {key}={config[key]}. Remove {key}."
                )
        family = get_family(config.data.name, config.data.options)
        policy = make_policy(config, family)
        settings = rl.Settings(rollouts=config.data.shots, **config.rl.to_dict())
        return rl.build(policy, family, method, optimizer, settings=settings, execution=execution)

    def get_updates_per_step(self, config: ConfigDict) -> int:
        """Returns the number of epochs over one step's rollouts."""
        return config.rl.epochs

    def make_example_task(self, config: ConfigDict) -> PyTree:
        """Returns one environment of the family."""
        return get_family(config.data.name, config.data.options)(jax.random.key(0))

    def make_test_learner(
        self, learner: rl.PolicyLearner, size: EpisodeSize, sampler: Any
    ) -> rl.PolicyLearner:
        """Returns `learner` with `size.shots` rollouts in `sampler`, the test family."""
        settings = dataclasses.replace(learner.settings, rollouts=size.shots)
        return dataclasses.replace(learner, family=sampler, settings=settings)

    def run_episode(self, learner: rl.PolicyLearner, meta: mc.MetaParams, task: PyTree) -> Metrics:
        """Returns the mean returns before and after adaptation, and the loss."""
        return learner.evaluate(meta, task)

    def compute_metrics(
        self, learner: rl.PolicyLearner, outcomes: EpisodeMetrics
    ) -> EpisodeMetrics:
        """Returns `outcomes`, which are the learner's metrics."""
        return outcomes

    def format_metrics(self, intervals: Mapping[str, Any]) -> str:
        """Returns a line such as "return -9.10 ± 0.20, before adapting -41.00 ± 1.30"."""
        after = format_interval(intervals["return"], ".2f")
        before = format_interval(intervals["return_before"], ".2f")
        return f"return {after}, before adapting {before}"

    def require_supervised(self) -> NoReturn:
        """Raises ValueError."""
        raise ValueError(
            "A policy adapts to its own rollouts, not to a support set of examples. "
            "Use run.learner.adapt(run.meta, task)."
        )
