"""The interface of a task type, and the part that classification and regression share."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

import metacurv_jax as mc
from experiments.builders.episode_size import EpisodeSize, get_episode_size
from experiments.builders.input_spec import InputSpec
from experiments.builders.losses import make_loss
from experiments.builders.metrics import Metric
from experiments.builders.models import make_model
from experiments.utils.scoring import format_interval
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.losses import Loss
from metacurv_jax.core.padding import get_mask
from metacurv_jax.core.types import PyTree, Sampler

AnyLearner: TypeAlias = Any  # An `mc.Learner` or an `rl.PolicyLearner`.
EpisodeMetrics: TypeAlias = dict[str, np.ndarray]  # Each value has shape (episodes,).


@dataclasses.dataclass(frozen=True)
class TaskType(abc.ABC):
    """The construction, evaluation and reporting of learners for one type of task.

    An *outcome* is what `run_episode` returns. Only the task type reads it.

    Attributes:
        input_spec: The inputs of the tasks.
        selection_metric: The validation metric that ranks checkpoints.
        training_metric: The training metric that a report plots.
        supports_ensembles: Whether `ensemble_outcomes` is implemented.
        supports_program_cache: Whether `program_cache` can wrap the learner.
    """

    input_spec: InputSpec

    selection_metric: ClassVar[str]
    training_metric: ClassVar[str] = "loss"
    supports_ensembles: ClassVar[bool] = False
    supports_program_cache: ClassVar[bool] = False

    @abc.abstractmethod
    def make_learner(
        self,
        config: ConfigDict,
        method: mc.Method,
        optimizer: optax.GradientTransformation,
        execution: mc.Execution,
    ) -> AnyLearner:
        """Builds the model of `config`, and a learner with this task type's loss.

        Args:
            config: The experiment's config.
            method: The meta-learning method.
            optimizer: The outer optimizer.
            execution: The execution options.

        Raises:
            ValueError: If `config` or `method` does not apply to this task type.
        """

    @abc.abstractmethod
    def make_example_task(self, config: ConfigDict) -> PyTree:
        """Returns a task with the input shapes of `config`, for the learner's `init`."""

    @abc.abstractmethod
    def run_episode(self, learner: AnyLearner, meta: mc.MetaParams, task: PyTree) -> PyTree:
        """Adapts to one task and evaluates it. It runs under `jit` and `vmap`.

        Args:
            learner: The learner to evaluate.
            meta: The meta-parameters to adapt from.
            task: One result of the sampler.

        Returns:
            The outcome, a pytree of arrays that `compute_metrics` takes.
        """

    @abc.abstractmethod
    def compute_metrics(self, learner: AnyLearner, outcomes: PyTree) -> EpisodeMetrics:
        """Computes the metrics of each episode.

        Args:
            learner: The learner that produced the outcomes, and whose loss is reported.
            outcomes: The results of `run_episode`, as NumPy arrays of shape (episodes, ...).

        Returns:
            Arrays of shape (episodes,), including `loss` and `selection_metric`.
        """

    @abc.abstractmethod
    def format_metrics(self, intervals: Mapping[str, Any]) -> str:
        """Formats `intervals`, the `scoring.compute_intervals` of the metrics, as one line."""

    def ensemble_outcomes(self, member_outcomes: Sequence[PyTree]) -> PyTree:
        """Combines `member_outcomes`, those of several models on the same episodes."""
        raise NotImplementedError(f"{type(self).__name__} does not support ensembles.")

    def get_updates_per_step(self, config: ConfigDict) -> int:
        """Returns the number of optimizer updates in one outer step of `config`."""
        return 1

    def with_ways(self, learner: AnyLearner, ways: int | None) -> AnyLearner:
        """Returns `learner` for `ways` classes, or unchanged if tasks have no classes."""
        return learner

    def make_test_learner(
        self, learner: AnyLearner, size: EpisodeSize, sampler: Sampler
    ) -> AnyLearner:
        """Returns `learner` for test episodes of `size`, which come from `sampler`."""
        return self.with_ways(learner, size.ways)

    def describe_episode_size(self, size: EpisodeSize) -> dict[str, int]:
        """Returns the fields of `size` that apply to this task type, for results.json."""
        return {"shots": size.shots, "queries": size.queries}

    def list_result_notes(self, results: Mapping[str, Any]) -> list[str]:
        """Returns the settings in the test `results` that must be printed with the metrics."""
        return []

    @abc.abstractmethod
    def require_supervised(self) -> "SupervisedTaskType":
        """Returns this task type, for adaptation to labeled examples.

        Raises:
            ValueError: If its learner does not adapt to labeled examples.
        """


class QueryOutcomes(NamedTuple):
    """The queries of supervised episodes.

    Attributes:
        outputs: The model's outputs, of shape (episodes, queries, outputs).
        targets: The targets, of shape (episodes, queries, ...).
        mask: Booleans of shape (episodes, queries) that are False for padding, or None.
    """

    outputs: Any
    targets: Any
    mask: Any = None


class SupervisedTaskType(TaskType):
    """A task type whose learner adapts to labeled examples and predicts the queries' targets.

    Attributes:
        loss_fn: `loss_fn(outputs, targets)`, the default loss of the support set and the queries.
        losses: The built-in values of the config key `loss`, starting with that of `loss_fn`.
    """

    loss_fn: ClassVar["staticmethod[..., jax.Array]"]
    losses: ClassVar[Mapping[str, Loss]]
    supports_ensembles = True
    supports_program_cache = True

    def make_learner(
        self,
        config: ConfigDict,
        method: mc.Method,
        optimizer: optax.GradientTransformation,
        execution: mc.Execution,
    ) -> mc.Learner:
        """Builds a learner that minimizes the loss of `config`."""
        _check_variable_episode_size(config)
        self.check_config(config, method)
        output_count = self.get_output_count(config) if method.head == "learned" else None
        return mc.build(
            make_model(config, self.input_spec, output_count, method.model_class),
            make_loss(config, self.losses),
            method,
            optimizer,
            normalization=config.model.normalization,
            execution=execution,
            ways=config.data.ways,
        )

    def run_episode(self, learner: mc.Learner, meta: mc.MetaParams, task: mc.Task) -> QueryOutcomes:
        """Returns the outputs for the queries after adaptation, and their targets."""
        mask = get_mask(task.query)
        outputs = learner.predict(meta, task.support, task.query.inputs, mask)
        return QueryOutcomes(outputs, task.query.targets, mask)

    def compute_metrics(self, learner: mc.Learner, outcomes: QueryOutcomes) -> EpisodeMetrics:
        """Returns each episode's query loss, by the loss function that `learner` trains with."""
        return {"loss": compute_episode_losses(learner.loss, outcomes)}

    def apply_metrics(
        self, metrics: Mapping[str, Metric], outcomes: QueryOutcomes
    ) -> EpisodeMetrics:
        """Calls each of a user's `metrics` on each episode of `outcomes`.

        A metric gets float64 NumPy arrays in the user's units, without padding, so it may use any
        library and need not be a mean over examples.
        """
        values: dict[str, list[float]] = {name: [] for name in metrics}
        for index, outputs in enumerate(outcomes.outputs):
            rows = slice(None) if outcomes.mask is None else outcomes.mask[index]
            for name, metric in metrics.items():
                predictions = self.decode_outputs(outputs[rows].astype(np.float64))
                value = metric(predictions, self.decode_targets(outcomes.targets[index][rows]))
                if np.shape(value) != () or value is None:
                    raise ValueError(
                        f"The function {name} of eval.metrics must return one number, got "
                        f"{type(value).__name__} of shape {np.shape(value)}."
                    )
                values[name].append(float(value))
        return {name: np.array(episode_values) for name, episode_values in values.items()}

    def format_metrics(self, intervals: Mapping[str, Any]) -> str:
        """Returns a line such as "accuracy 97.70% ± 0.30%, loss 0.0712 ± 0.0081"."""
        names = dict.fromkeys([self.selection_metric, "loss", *intervals])
        return ", ".join(
            f"{name} {format_interval(intervals[name], '.2%' if name == 'accuracy' else '.4f')}"
            for name in names
            if name != "steps"  # An ensemble's entry also lists its members.
        )

    def ensemble_outcomes(self, member_outcomes: Sequence[QueryOutcomes]) -> QueryOutcomes:
        """Returns the members' combined outputs, with the targets and mask that they share."""
        member_outputs = np.array([outcomes.outputs for outcomes in member_outcomes])
        return member_outcomes[0]._replace(outputs=self.ensemble_outputs(member_outputs))

    def list_result_notes(self, results: Mapping[str, Any]) -> list[str]:
        """Returns the normalization mode, because scores are comparable only within one mode."""
        return [f"{results['normalization']} normalization"]

    def require_supervised(self) -> "SupervisedTaskType":
        """Returns this task type."""
        return self

    @abc.abstractmethod
    def check_config(self, config: ConfigDict, method: mc.Method) -> None:
        """Raises ValueError if `config` or its `method` does not apply to this task type."""

    @abc.abstractmethod
    def get_output_count(self, config: ConfigDict) -> int:
        """Returns the width of the learned head of the model in `config`."""

    @abc.abstractmethod
    def ensemble_outputs(self, member_outputs: np.ndarray) -> np.ndarray:
        """Reduces `member_outputs`, of shape (members, ..., outputs), over the first axis."""

    @abc.abstractmethod
    def encode_targets(self, targets: ArrayLike, count: int) -> tuple[np.ndarray, list[str]]:
        """Converts the targets of a user's support set to those of the learner's loss.

        Args:
            targets: One label or number for each example, of shape (count,) or (count, 1).
            count: The number of examples.

        Returns:
            The encoded targets, and the class names in the order of the model's outputs. The
            list is empty if tasks have no classes.

        Raises:
            ValueError: If `targets` is not valid for this task type.
        """

    @abc.abstractmethod
    def decode_outputs(self, outputs: Any) -> Any:
        """Converts `outputs`, a NumPy or JAX array (count, outputs), to the user's units."""

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Returns a copy of one episode's `targets`, in the user's units."""
        return targets.copy()

    @abc.abstractmethod
    def make_prediction(self, name: str, outputs: np.ndarray, labels: list[str]) -> Any:
        """Builds the record of one prediction.

        Args:
            name: The example's file path or row number.
            outputs: Its decoded outputs, of shape (outputs,).
            labels: The class names from `encode_targets`.

        Returns:
            A named tuple, whose fields are the CSV columns of `experiments.predict`.
        """


def check_ways_are_unset(config: ConfigDict) -> None:
    """Raises ValueError if `config` sets a number of classes for tasks that have none."""
    for key in ("train.ways", "train.min_ways", "eval.ways"):
        if config[key]:
            raise ValueError(
                f"The tasks of data.name={config.data.name} have no classes, got "
                f"{key}={config[key]}. Remove {key}."
            )


def compute_episode_losses(loss_fn: Loss, outcomes: QueryOutcomes) -> np.ndarray:
    """Returns `loss_fn` of the valid queries of each episode in `outcomes`, in float64."""
    return np.asarray(_map_loss_over_episodes(loss_fn, outcomes), np.float64)


@functools.partial(jax.jit, static_argnames="loss_fn")
def _map_loss_over_episodes(loss_fn: Loss, outcomes: QueryOutcomes) -> jax.Array:
    def compute_loss(episode: QueryOutcomes) -> jax.Array:
        return mask_loss(loss_fn, episode.mask)(episode.outputs, episode.targets)

    return jax.vmap(compute_loss)(outcomes)


def _check_variable_episode_size(config: ConfigDict) -> None:
    size = get_episode_size(config, "train")
    for name, maximum in (("ways", size.ways), ("shots", size.shots)):
        if (minimum := config.train[f"min_{name}"]) and minimum > maximum:
            raise ValueError(
                f"train.min_{name}={minimum} exceeds the {maximum} {name} of a training episode. "
                f"Lower it, or raise train.{name}."
            )
