"""Selects the adapter for a model of any supported library."""

import sys
from typing import Any

import flax.linen as nn

from metacurv_jax.core.types import PyTree
from metacurv_jax.networks import linen
from metacurv_jax.networks.base import Normalization


def to_network(model: Any, normalization: Normalization = "support") -> Any:
    """Converts a module to pure functions.

    Args:
        model: A Linen, NNX or Equinox module, or a pair of an Equinox module and its state.
        normalization: The statistics with which batch normalization normalizes queries: those of
            the support set (`"support"`) or those of the queries (`"transductive"`).

    Returns:
        A `Network`, or `model` itself if it is of any other type.

    Raises:
        ValueError: If `normalization` is unknown.
    """
    module, state = _split_state(model)
    if isinstance(module, nn.Module):
        return linen.from_flax(module, normalization)
    if _is_module_of("flax.nnx", module):
        from metacurv_jax.networks import nnx

        return nnx.from_nnx(module, normalization)
    if _is_module_of("equinox", module):
        from metacurv_jax.networks import equinox

        return equinox.from_equinox(module, normalization, state)
    return model


def to_module(model: Any, params: PyTree) -> Any:
    """Creates a module of the model's own library that has trained parameters.

    Args:
        model: The Linen, NNX or Equinox model that the learner was built from.
        params: Its parameters, such as `state.deployed.params`.

    Returns:
        A copy of `model` with `params`. A Linen module is bound to its variables, and the state in
        a pair of an Equinox module and its state is unchanged.

    Raises:
        TypeError: If `model` is not a module of one of these libraries.
        ValueError: If `params` lacks a parameter of an NNX or Equinox module.
    """
    module, state = _split_state(model)
    if isinstance(module, nn.Module):
        return linen.to_module(module, params)
    if _is_module_of("flax.nnx", module):
        from metacurv_jax.networks import nnx

        return nnx.to_module(module, params)
    if _is_module_of("equinox", module):
        from metacurv_jax.networks import equinox

        module = equinox.to_module(module, params)
        return module if state is None else (module, state)
    raise TypeError(f"model must be a Linen, NNX or Equinox module, got {type(model).__name__}.")


def _split_state(model: Any) -> tuple[Any, Any]:
    """Returns `model` if it is a pair of an Equinox module and its state, else `(model, None)`."""
    is_pair = type(model) is tuple and len(model) == 2 and _is_module_of("equinox", model[0])
    return model if is_pair else (model, None)


def _is_module_of(package_name: str, model: Any) -> bool:
    """Checks for the package's `Module` class. A package that is not imported has no instances."""
    return package_name in sys.modules and isinstance(model, sys.modules[package_name].Module)
