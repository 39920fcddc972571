"""Optax transformations for the outer loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.core.types import MetaParams, PyTree


class AverageState(NamedTuple):
    """The state of `with_average`. Checkpoints store its field names.

    Attributes:
        inner: The state of the wrapped optimizer.
        average: The exponential moving average of the meta-parameters.
        updates: The number of updates so far, a scalar.
    """

    inner: optax.OptState
    average: MetaParams
    updates: jax.Array


def make_default_optimizer() -> optax.GradientTransformation:
    """Returns the default outer optimizer: Adam with a learning rate of 1e-3."""
    return optax.adam(1e-3)


def by_part(
    params: optax.GradientTransformation, rule: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Combines separate outer optimizers for θ and for the rule's values.

    Args:
        params: The optimizer for `MetaParams.params`.
        rule: The optimizer for `MetaParams.rule`, such as the curvature at its own learning rate.

    Returns:
        An optimizer for `MetaParams`.
    """
    # Checkpoints store these labels.
    return optax.partition({"params": params, "rule": rule}, MetaParams("params", "rule"))


def with_average(
    optimizer: optax.GradientTransformation, decay: float
) -> optax.GradientTransformation:
    """Adds an exponential moving average of the meta-parameters to an outer optimizer.

    `State.deployed` returns the average. This must be the outermost transformation.

    Args:
        optimizer: The optimizer to wrap.
        decay: The weight of one update's parameters, relative to those of the next update.

    Returns:
        An optimizer with the same updates, whose state is an `AverageState`.

    Raises:
        ValueError: If `decay` is not in (0, 1).
    """
    if not 0 < decay < 1:
        raise ValueError(f"The decay of a moving average must be in (0, 1), got {decay}.")

    def init(meta: MetaParams) -> AverageState:
        return AverageState(optimizer.init(meta), meta, jnp.zeros((), jnp.int32))

    def update(grads: PyTree, state: PyTree, meta: PyTree = None) -> tuple[PyTree, AverageState]:
        updates, inner_state = optimizer.update(grads, state.inner, meta)
        update_count = state.updates + 1
        # The bias correction gives the random initialization zero weight.
        step_size = (1 - decay) / (1 - decay**update_count)
        new_meta = optax.apply_updates(meta, updates)
        average = optax.incremental_update(new_meta, state.average, step_size)
        return updates, AverageState(inner_state, optax.tree.cast_like(average, meta), update_count)

    return optax.GradientTransformation(init, update)
