"""Assigns a Meta-Curvature role to each axis of a parameter.

The roles of a parameter are a string with one letter per axis: `o` for output, `i` for input, `f`
for filter position and `l` for stacked layers. Axes with the same letter share one factor, and each
stacked layer has its own factors. The empty string selects an element-wise multiplier instead.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from metacurv_jax.core.tree_utils import get_leaf_shapes
from metacurv_jax.core.types import Path, PyTree, Shape


class ModelLayout(NamedTuple):
    """The facts about a model that its parameter tree does not show, computed on demand.

    Attributes:
        get_roles: Returns the result of `Network.get_roles`.
        get_head_paths: Returns the paths of the head's leaves.
    """

    get_roles: Callable[[], Mapping[str, str]]
    get_head_paths: Callable[[], set[Path]]


# A context reaches any `Rule.init(params, rate)` that calls `init_curvature`, a user's included.
_model_layout = contextvars.ContextVar[ModelLayout | None]("model_layout", default=None)


@contextlib.contextmanager
def use_model_layout(layout: ModelLayout) -> Iterator[None]:
    """Returns a context in which `get_leaf_roles` and `get_head_paths` consult `layout`."""
    token = _model_layout.set(layout)
    try:
        yield
    finally:
        _model_layout.reset(token)


def get_head_paths(params: PyTree) -> set[Path]:
    """Returns the leaf paths of the active layout's head, or else of the module named `head`."""
    if layout := _model_layout.get():
        return layout.get_head_paths()
    return {path for path in get_leaf_shapes(params) if path[:1] == ("head",)}


def get_leaf_roles(params: PyTree, overrides: Mapping[str, str]) -> list[str]:
    """Returns the axis roles of each leaf.

    Args:
        params: A pytree of arrays.
        overrides: Roles by leaf name, such as `{"Dense_0/kernel": "oi"}`. The roles of all other
            leaves come from the active `ModelLayout`, or else from Flax's parameter layouts.

    Returns:
        One string of roles for each leaf, in the order of `jax.tree.leaves(params)`.

    Raises:
        ValueError: If an override names no leaf, or its roles are invalid for the leaf's shape.
    """
    shapes = get_leaf_shapes(params)
    _validate_overrides(overrides, {"/".join(path): shape for path, shape in shapes.items()})
    layout = _model_layout.get()
    known_roles = {**(layout.get_roles() if layout else {}), **overrides}
    patterns = {path: known_roles.get("/".join(path), "." * len(shapes[path])) for path in shapes}
    layer_shapes = {
        path: tuple(size for axis, size in enumerate(shape) if patterns[path][axis:][:1] != "l")
        for path, shape in shapes.items()
    }

    def complete_pattern(path: Path, pattern: str) -> str:
        if "." not in pattern and set(pattern) != {"l"}:
            return pattern
        layer_roles = list(_infer_flax_roles(path, layer_shapes))
        if not layer_roles:
            return ""
        return "".join(role if role == "l" else layer_roles.pop(0) for role in pattern)

    return [complete_pattern(path, pattern) for path, pattern in patterns.items()]


def _validate_overrides(overrides: Mapping[str, str], shapes_by_name: Mapping[str, Shape]) -> None:
    for name, roles in overrides.items():
        if name not in shapes_by_name:
            raise ValueError(
                f"No parameter is named {name!r}. "
                f"The keys of roles must be in {list(shapes_by_name)}."
            )
        shape = shapes_by_name[name]
        if set(roles) - set("filo") or len(roles) not in (0, len(shape)):
            raise ValueError(
                f"roles[{name!r}]={roles!r} is invalid for a parameter of shape {shape}. "
                "Use one of f, i, l and o for each axis, or '' for an element-wise multiplier."
            )


def _infer_flax_roles(path: Path, shapes: Mapping[Path, Shape]) -> str:
    """Infers the roles of the leaf at `path` from its name, its shape and its sibling leaves."""
    shape, layer_path = shapes[path], path[:-1]
    if len(shape) < 2 or path[-1:] in (("bias",), ("scale",)):
        return ""
    if len(shape) == 3 and _is_attention(layer_path[:-1], shapes):
        return "iio" if layer_path[-1] == "out" else "ioo"
    # The bias has the shape of the output axes, which identifies the two nonstandard layouts.
    bias_shape = shapes.get((*layer_path, "bias"), ())
    bias_rank = len(bias_shape)
    if 1 < bias_rank < len(shape) and bias_shape == shape[-bias_rank:]:
        return "i" * (len(shape) - bias_rank) + "o" * bias_rank  # DenseGeneral
    if len(shape) > 2 and bias_shape == shape[-2:-1] != shape[-1:]:
        return "f" * (len(shape) - 2) + "oi"  # ConvTranspose(transpose_kernel=True)
    return "f" * (len(shape) - 2) + "io"


def _is_attention(module_path: Path, shapes: Mapping[Path, Shape]) -> bool:
    """Returns whether the module has the `value` and `out` kernels of `nn.MultiHeadAttention`."""
    value_shape = shapes.get((*module_path, "value", "kernel"), ())
    out_shape = shapes.get((*module_path, "out", "kernel"), ())
    return len(value_shape) == len(out_shape) == 3 and value_shape[1:] == out_shape[:2]
