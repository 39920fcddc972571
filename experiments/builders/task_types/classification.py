"""Few-shot classification."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy  # It imports `scipy.special`, which is slow, on first access.
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

import metacurv_jax as mc
from experiments.builders.episode_size import EpisodeSize
from experiments.builders.losses import CLASSIFICATION_LOSSES
from experiments.builders.task_types.base import EpisodeMetrics, QueryOutcomes, SupervisedTaskType
from metacurv_jax.data.classes import to_label_names


class Prediction(NamedTuple):
    """An example's file path or row number, its most probable class, and that probability."""

    file: str
    label: str
    probability: float


class Classification(SupervisedTaskType):
    """Tasks with integer labels, for models that return logits."""

    loss_fn = staticmethod(mc.cross_entropy)
    losses = CLASSIFICATION_LOSSES
    selection_metric = "accuracy"

    def check_config(self, config: ConfigDict, method: mc.Method) -> None:
        """Raises ValueError if SHOT's distance is unknown."""
        if method.shot:
            method.shot.get_distance_fn(classification=True)

    def get_output_count(self, config: ConfigDict) -> int:
        """Returns the number of classes."""
        return config.data.ways

    def make_example_task(self, config: ConfigDict) -> mc.Task:
        """Returns a task with one example of zeros for each class."""
        labels = jnp.arange(config.data.ways)
        batch = mc.Batch(jnp.zeros((len(labels), *self.input_spec.shape)), labels)
        return mc.Task(batch, batch)

    def with_ways(self, learner: mc.Learner, ways: int | None) -> mc.Learner:
        """Returns `learner` for episodes of `ways` classes. None keeps its number of classes.

        Raises:
            ValueError: If the learner's head has another, fixed number of classes.
        """
        if ways in (None, learner.ways):
            return learner
        if not learner.method.supports_any_ways:
            raise ValueError(
                f"The model's head has exactly {learner.ways} classes, and got {ways}. Use "
                f"{learner.ways} classes, or train with model.head=prototypes for any number."
            )
        return dataclasses.replace(learner, ways=ways)

    def describe_episode_size(self, size: EpisodeSize) -> dict[str, int]:
        """Returns the ways, the shots and the queries."""
        return size._asdict()

    def compute_metrics(self, learner: mc.Learner, outcomes: QueryOutcomes) -> EpisodeMetrics:
        """Returns each episode's loss and accuracy. A query with a NaN logit is misclassified."""
        logits, labels, mask = outcomes
        # argmax returns the index of a NaN, which may equal the label.
        is_correct = (logits.argmax(-1) == labels) & np.isfinite(logits.max(-1))
        accuracy = is_correct.mean(axis=1, where=True if mask is None else mask)
        return super().compute_metrics(learner, outcomes) | {"accuracy": accuracy}

    def ensemble_outputs(self, member_outputs: np.ndarray) -> np.ndarray:
        """Returns logits of the members' mean probabilities."""
        return scipy.special.logsumexp(scipy.special.log_softmax(member_outputs, axis=-1), axis=0)

    def encode_targets(self, targets: ArrayLike, count: int) -> tuple[np.ndarray, list[str]]:
        """Returns the class indices, of shape (count,), and the sorted class names."""
        names, indices = np.unique(to_label_names(targets, count), return_inverse=True)
        labels = names.tolist()
        if len(labels) < 2:
            raise ValueError(
                f"The support set has only the class {labels[0]!r}. Add examples of another class."
            )
        return indices, labels

    def decode_outputs(self, outputs: Any) -> Any:
        """Returns the softmax of the logits."""
        weights = outputs.__array_namespace__().exp(outputs - outputs.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def make_prediction(self, name: str, outputs: np.ndarray, labels: list[str]) -> Prediction:
        """Returns the most probable class."""
        return Prediction(name, labels[outputs.argmax()], float(outputs.max()))
