"""An episode: the inner problem of one task, with the functions that evaluate its iterates."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from metacurv_jax.adaptation.inner_loop import InnerProblem, StepIndex, Trajectory
from metacurv_jax.core.types import Metrics, PyTree


class Episode(NamedTuple):
    """A task that is ready for the inner loop.

    Attributes:
        problem: The inner optimization problem. Its iterates may be parameters, low-rank factors
            or latent codes.
        predict: `predict(iterate)` returns the outputs for the queries.
        get_params: `get_params(iterate)` returns the parameters that the iterate represents.
    """

    problem: InnerProblem
    predict: Callable[[PyTree], PyTree]
    get_params: Callable[[PyTree], PyTree] = lambda iterate: iterate


class EpisodeResult(NamedTuple):
    """The result of adapting to the support set and evaluating on the queries.

    Attributes:
        trajectory: The result of the inner loop.
        outputs: The outputs for the queries after the last inner step.
        loss: The scalar whose gradient is the outer gradient, before SHOT and other penalties.
        metrics: The query loss and, for classification, the accuracy of `outputs`.
    """

    trajectory: Trajectory
    outputs: PyTree
    loss: jax.Array
    metrics: Metrics


def get_step_key(key: jax.Array | None, step: StepIndex) -> jax.Array | None:
    """Derives the random key of one forward pass.

    Args:
        key: The episode's key, or None in evaluation.
        step: The index of an inner step, or -1 for the query passes.

    Returns:
        The derived key, or None if `key` is None.
    """
    return None if key is None else jax.random.fold_in(key, step + 1)
