"""Few-shot regression."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

import metacurv_jax as mc
from experiments.builders.losses import REGRESSION_LOSSES
from experiments.builders.task_types.base import (
    EpisodeMetrics,
    QueryOutcomes,
    SupervisedTaskType,
    check_ways_are_unset,
    compute_episode_losses,
)


class Estimate(NamedTuple):
    """An example's row number, and its predicted target in the data's units."""

    row: str
    prediction: float


class Regression(SupervisedTaskType):
    """Tasks with real targets, which the model predicts in standardized units.

    The target's mean and scale are the last entries of those in `input_spec`.
    """

    loss_fn = staticmethod(mc.squared_error)
    losses = REGRESSION_LOSSES
    selection_metric = "loss"

    def check_config(self, config: ConfigDict, method: mc.Method) -> None:
        """Raises ValueError if a key, the head or SHOT's distance needs classes."""
        check_ways_are_unset(config)
        if method.head.endswith("prototypes"):
            raise ValueError(
                f"Prototypes need classes, but data.name={config.data.name} is regression. "
                f"Change method={config.method} or model.head={config.model.head}."
            )
        if method.shot:
            method.shot.get_distance_fn(classification=False)

    def get_output_count(self, config: ConfigDict) -> int:
        """Returns the number of targets of an example."""
        return self.input_spec.output_count

    def make_example_task(self, config: ConfigDict) -> mc.Task:
        """Returns a task with one example of zeros."""
        targets = jnp.zeros((1, self.input_spec.output_count))
        batch = mc.Batch(jnp.zeros((1, *self.input_spec.shape)), targets)
        return mc.Task(batch, batch)

    def compute_metrics(self, learner: mc.Learner, outcomes: QueryOutcomes) -> EpisodeMetrics:
        """Returns each episode's loss. The squared error is in the data's units.

        Any other loss has no known conversion, so it stays in the standardized units of training,
        and `squared_error` accompanies it if the model has one output for each target.
        """
        is_default = learner.loss is mc.squared_error
        metrics = {} if is_default else super().compute_metrics(learner, outcomes)
        if is_default or outcomes.outputs.shape == outcomes.targets.shape:
            # The squared error is proportional to the scale squared. Converting the outputs instead
            # would lose float32 precision for a large mean, and overflow for a large scale.
            errors = compute_episode_losses(mc.squared_error, outcomes)
            name = "loss" if is_default else "squared_error"
            metrics[name] = errors * self.input_spec.scale[-1] ** 2
        return metrics

    def list_result_notes(self, results: Mapping[str, Any]) -> list[str]:
        """Adds the units of a loss that is not in the data's units."""
        is_standardized = "squared_error" in results["test"] and self.input_spec.scale[-1] != 1
        return super().list_result_notes(results) + ["loss in standardized units"] * is_standardized

    def ensemble_outputs(self, member_outputs: np.ndarray) -> np.ndarray:
        """Returns the members' mean prediction."""
        return member_outputs.mean(axis=0)

    def encode_targets(self, targets: ArrayLike, count: int) -> tuple[np.ndarray, list[str]]:
        """Returns the standardized targets, of shape (count, outputs), and no class names."""
        values, output_count = np.asarray(targets, float), self.input_spec.output_count
        has_valid_shape = output_count == 1 or values.shape == (count, output_count)
        if (
            values.size != count * output_count
            or not has_valid_shape
            or not np.isfinite(values).all()
        ):
            expected = "one finite value" if output_count == 1 else f"{output_count} finite values"
            raise ValueError(
                f"targets must have {expected} for each of the {count} examples, got "
                f"{values.size} values of shape {values.shape}, of which "
                f"{np.isfinite(values).sum()} are finite."
            )
        standardized = (values - self.input_spec.mean[-1]) / self.input_spec.scale[-1]
        return standardized.astype(np.float32).reshape(count, output_count), []

    def decode_outputs(self, outputs: Any) -> Any:
        """Returns the predictions in the data's units."""
        return outputs * self.input_spec.scale[-1] + self.input_spec.mean[-1]

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Returns the targets in the data's units."""
        return self.decode_outputs(targets.astype(np.float64))

    def make_prediction(self, name: str, outputs: np.ndarray, labels: list[str]) -> Any:
        """Returns an `Estimate`, or for several outputs a record with `prediction_0` and so on."""
        record_type = Estimate if len(outputs) == 1 else _make_estimate_type(len(outputs))
        return record_type(name, *outputs.tolist())


@functools.cache
def _make_estimate_type(output_count: int) -> Any:
    fields = ["row", *(f"prediction_{index}" for index in range(output_count))]
    return collections.namedtuple("Estimates", fields)
