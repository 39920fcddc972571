"""What the heads that each task computes from its support set have in common."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from metacurv_jax.algorithms.objective import MethodSpec, ObjectiveWrapper
from metacurv_jax.core.types import PyTree
from metacurv_jax.networks.base import Network


@dataclasses.dataclass(frozen=True)
class ComputedHeadObjective(ObjectiveWrapper):
    """An objective that adds a head to a network with outputs of shape (examples, features)."""

    supports_any_ways: ClassVar[bool] = True

    @classmethod
    def validate(cls, method: MethodSpec) -> None:
        """Raises `ValueError` unless `method` trains a network on the query loss."""
        if not method.objective.takes_network:
            raise ValueError(
                f"head={method.head!r} extends a network, which {method.objective.__name__} does "
                "not adapt. Use head='learned', or a method such as maml."
            )
        if not method.gradient_strategy.uses_query_loss:
            raise ValueError(
                f"head={method.head!r} learns from the query loss, which outer_gradient="
                f"{method.outer_gradient!r} does not use. Use outer_gradient='first_order' instead."
            )


def get_features_shape(
    head: str, network: Network, params: PyTree, inputs: PyTree
) -> jax.ShapeDtypeStruct:
    """Returns the abstract outputs of `network`, and raises ValueError unless they suit `head`."""
    features = jax.eval_shape(network.bind_inputs(inputs), params)
    if "head" in params or features.ndim != 2:
        raise ValueError(
            f"head={head!r} requires a model that returns (examples, features) and has no "
            f"module named 'head', got outputs of shape {jax.tree.map(jnp.shape, features)} "
            f"and the modules {list(params)}. Give a built-in model outputs=None."
        )
    return features


def remove_head(params: PyTree) -> PyTree:
    """Returns `params` without its entry `head`."""
    return {name: value for name, value in params.items() if name != "head"}
