"""The interface of a baseline."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from metacurv_jax.core.types import AnyBatch, PyTree


class Baseline(NamedTuple):
    """A predictor without meta-training, and the settings to choose from on validation tasks.

    Attributes:
        predict: `predict(settings, support, query_inputs)` returns the outputs for the queries.
            It is pure, and safe under `jit` and `vmap`.
        candidates: Values of `settings`, which all have the same shapes.
    """

    predict: Callable[[PyTree, AnyBatch, jax.Array], jax.Array]
    candidates: Sequence[PyTree]
