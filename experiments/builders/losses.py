"""Builds the task loss that a config's `loss` key names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.configuration.options import check_option_names
from experiments.configuration.registry import (
    IMPORT_PATH,
    BoundFunction,
    bind_plugin,
    list_parameters,
    resolve_name,
)
from metacurv_jax.core.losses import Loss


def compute_absolute_error(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the mean absolute difference of `predictions` and `targets`, of equal shapes."""
    chex.assert_equal_shape([predictions, targets])
    return jnp.abs(predictions - targets).mean()


def compute_huber_loss(
    predictions: jax.Array, targets: jax.Array, options: Mapping[str, Any] | None = None
) -> jax.Array:
    """Returns the mean Huber loss of `predictions` and `targets`, with `options["delta"]` or 1."""
    chex.assert_equal_shape([predictions, targets])
    delta = (options or {}).get("delta", 1.0)
    if not isinstance(delta, int | float) or delta <= 0:
        raise ValueError(f"loss_options.delta must be a positive number, got {delta!r}.")
    return optax.huber_loss(predictions, targets, delta=delta).mean()


# The first loss of each table is the default.
CLASSIFICATION_LOSSES: dict[str, Loss] = {"cross_entropy": mc.cross_entropy}
REGRESSION_LOSSES: dict[str, Loss] = {
    "squared_error": mc.squared_error,
    "absolute_error": compute_absolute_error,
    "huber": compute_huber_loss,
}
LOSS_OPTION_NAMES = {"huber": ("delta",)}


@dataclasses.dataclass(frozen=True)
class _MeanLoss:
    """The mean of a loss that may return one value per example. Equal instances share a `jit`."""

    function: Loss

    def __call__(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean(self.function(outputs, targets))


@dataclasses.dataclass(frozen=True)
class _MaskableLoss(_MeanLoss):
    """A `_MeanLoss` of a function that has a parameter `mask`."""

    function: Callable[..., jax.Array]

    def __call__(self, outputs: jax.Array, targets: jax.Array, mask: Any = None) -> jax.Array:
        values = jnp.asarray(self.function(outputs, targets, mask=mask))
        return mc.masked_mean(values, mask if values.ndim else None)


def make_loss(config: ConfigDict, built_in_losses: Mapping[str, Loss]) -> Loss:
    """Builds the loss of the support set and of the queries.

    Args:
        config: The source of `loss` and `loss_options`.
        built_in_losses: The losses of the task type, of which the first is the default.

    Raises:
        ValueError: If `loss` is unknown for the task type, or does not take the options.
    """
    name = config.loss or next(iter(built_in_losses))
    loss = resolve_name("loss", name, {**built_in_losses, IMPORT_PATH: None})
    if loss is None:
        plugin = bind_plugin("loss", name, config.loss_options, "outputs", "targets")
        takes_mask = "mask" in list_parameters(plugin.function)
        return _MaskableLoss(plugin) if takes_mask else _MeanLoss(plugin)
    check_option_names("loss_options", config.loss_options, name, LOSS_OPTION_NAMES.get(name, ()))
    return BoundFunction.create(loss, config.loss_options) if config.loss_options else loss
