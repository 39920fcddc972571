"""Utilities for the paths and dtypes of pytree leaves."""

from typing import Any

import jax
import jax.numpy as jnp

from metacurv_jax.core.types import Path, PyTree, Shape

# The entry of a parameter tree that holds a model's non-trainable variables. Checkpoints store it.
FROZEN_STATE_KEY = "frozen_state"


def get_leaf_paths(tree: PyTree) -> list[Path]:
    """Returns the path of each leaf.

    Args:
        tree: Any pytree.

    Returns:
        Paths such as `("Dense_0", "kernel")`, in the order of `jax.tree.leaves(tree)`.
    """
    paths = []
    for keys, _ in jax.tree.leaves_with_path(tree):
        # NNX and `nn.Partitioned` box an array in a `value` attribute, which the path omits.
        if len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value"):
            keys = keys[:-1]
        paths.append(get_key_names(keys))
    return paths


def get_key_names(keys: jax.tree_util.KeyPath) -> Path:
    """Returns the dict key, attribute name or index of each entry of a JAX key path."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def get_leaf_shapes(tree: PyTree) -> dict[Path, Shape]:
    """Returns the shape of each leaf by path, in the order of `jax.tree.leaves(tree)`."""
    return dict(zip(get_leaf_paths(tree), map(jnp.shape, jax.tree.leaves(tree)), strict=True))


def get_layer_path(path: Path) -> Path:
    """Returns the path of the module that contains a leaf.

    Args:
        path: The path of the leaf.

    Returns:
        `path` without its last key. A top-level leaf counts as a layer, so its path is unchanged.
    """
    return path[:-1] or path


def is_frozen_state(path: Path) -> bool:
    """Returns whether the leaf at `path` is a non-trainable variable of the model."""
    return path[:1] == (FROZEN_STATE_KEY,)


def drop_frozen_state(params: PyTree) -> PyTree:
    """Returns `params` without the model's non-trainable variables."""
    if not isinstance(params, dict):
        return params
    return {name: value for name, value in params.items() if name != FROZEN_STATE_KEY}


def is_float(leaf: Any) -> bool:
    """Returns whether `leaf`, an array or a Python scalar, has a floating or complex dtype."""
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def get_coefficient_dtype(param: Any) -> Any:
    """Returns the dtype of a rule's learned values for `param`: real, and at least float32."""
    return jnp.finfo(jnp.promote_types(jnp.result_type(param), jnp.float32)).dtype
