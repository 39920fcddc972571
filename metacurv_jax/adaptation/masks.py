"""Boolean masks that select the parameters to adapt or to freeze."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

from metacurv_jax.adaptation.head import find_head_paths
from metacurv_jax.core.tree_utils import (
    FROZEN_STATE_KEY,
    get_layer_path,
    get_leaf_paths,
    is_float,
    is_frozen_state,
)
from metacurv_jax.core.types import Path, PyTree

Mask: TypeAlias = str | Callable[[PyTree], PyTree] | PyTree
"""A selection of parameters, for `Method.adapts` and `Method.frozen`.

It is `"all"`, `"head"` or `"body"`; a pytree of booleans whose structure is that of the parameters
or a prefix of it; or a function from the parameters to such a pytree, as `named` returns.
"""

NAMED_MASKS = ("all", "head", "body")


class ForwardMask(NamedTuple):
    """A `Mask` that inspects the model: `select(params, forward)` returns a boolean per leaf."""

    select: Callable[[PyTree, Callable[[PyTree], PyTree]], PyTree]


def named(*names: str) -> Callable[[PyTree], PyTree]:
    """Creates a mask that selects modules or leaves by name, for a method's `adapts` or `frozen`.

    Args:
        *names: Slash-separated paths of modules or leaves, such as `"encoder"` or `"Dense_2/bias"`.

    Returns:
        A function from the parameters to a pytree of booleans with the same structure. It raises
        `ValueError` if a name matches no parameter.
    """

    def compute_mask(params: PyTree) -> PyTree:
        paths = get_leaf_paths(params)
        prefixes = [tuple(name.split("/")) for name in names]
        for name, prefix in zip(names, prefixes, strict=True):
            if not any(_has_prefix(path, prefix) for path in paths):
                layer_names = sorted({"/".join(get_layer_path(path)) for path in paths})
                raise ValueError(f"No parameter is under {name!r}. The layers are {layer_names}.")
        is_selected = [any(_has_prefix(path, prefix) for prefix in prefixes) for path in paths]
        return jax.tree.unflatten(jax.tree.structure(params), is_selected)

    return compute_mask


def resolve_mask(mask: Mask, params: PyTree, forward: Callable[[PyTree], PyTree]) -> PyTree:
    """Converts any kind of mask to one boolean per leaf.

    Args:
        mask: The mask. `"head"` selects the leaves that `find_head_paths` finds, and `"body"`
            selects all other leaves.
        params: A pytree of arrays.
        forward: The forward pass, as a function of `params`. It is traced to find the head.

    Returns:
        A pytree of booleans with the structure of `params`.

    Raises:
        ValueError: If `mask` is a string that is not in `NAMED_MASKS`, does not match `params`, or
            requires a head that cannot be identified.
    """
    if isinstance(mask, ForwardMask):
        return mask.select(params, forward)
    if not isinstance(mask, str):
        tree = mask(params) if callable(mask) else mask
        if isinstance(tree, dict) and FROZEN_STATE_KEY in params:
            tree = {FROZEN_STATE_KEY: False} | tree  # A user's mask need not mention this entry.
        return jax.tree.broadcast(tree, params)
    if mask not in NAMED_MASKS:
        raise ValueError(f"Unknown mask {mask!r}. Use one of {NAMED_MASKS}, or named({mask!r}).")
    if mask == "all":
        return jax.tree.map(lambda _: True, params)
    head_paths = find_head_paths(params, forward)
    is_head = [path in head_paths for path in get_leaf_paths(params)]
    is_selected = is_head if mask == "head" else [not flag for flag in is_head]
    return jax.tree.unflatten(jax.tree.structure(params), is_selected)


def select_leaves(mask: PyTree, params: PyTree) -> PyTree:
    """Keeps only the leaves that a mask selects.

    Args:
        mask: A pytree of booleans with the structure of `params`.
        params: A pytree of arrays.

    Returns:
        `params`, with None for each leaf whose mask is False.
    """
    return jax.tree.map(lambda is_selected, leaf: leaf if is_selected else None, mask, params)


def merge_leaves(selected: PyTree, params: PyTree) -> PyTree:
    """Restores the leaves that `select_leaves` removed.

    Args:
        selected: A pytree with the structure of `params`, in which any leaf may be None.
        params: A pytree of arrays.

    Returns:
        `selected`, with each None replaced by the corresponding leaf of `params`.
    """
    return jax.tree.map(lambda default, leaf: default if leaf is None else leaf, params, selected)


def get_learnable_mask(frozen: Mask, params: PyTree, forward: Callable[[PyTree], PyTree]) -> PyTree:
    """Returns the mask of the floating-point leaves that are neither frozen nor frozen state.

    Args:
        frozen: The mask of the frozen leaves.
        params: A pytree of arrays.
        forward: The forward pass, as in `resolve_mask`.

    Returns:
        A pytree of booleans with the structure of `params`.

    Raises:
        ValueError: If `frozen` is invalid, as in `resolve_mask`.
    """
    is_state = map(is_frozen_state, get_leaf_paths(params))
    return jax.tree.map(
        lambda leaf, is_frozen, is_state: is_float(leaf) and not (is_frozen or is_state),
        params,
        resolve_mask(frozen, params, forward),
        jax.tree.unflatten(jax.tree.structure(params), is_state),
    )


def _has_prefix(path: Path, prefix: Path) -> bool:
    return path[: len(prefix)] == prefix
