"""The adapter from a Flax Linen module to a `Network`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from metacurv_jax.core.tree_utils import get_leaf_shapes
from metacurv_jax.core.types import Path, PyTree, Shape
from metacurv_jax.networks import adapter
from metacurv_jax.networks.adapter import ForwardPass
from metacurv_jax.networks.base import Network, Normalization
from metacurv_jax.networks.batch_norm import apply_flax_batch_norm

_STATISTICS_COLLECTION = "batch_stats"
# These collections describe one call, and are not state.
_TRANSIENT_COLLECTIONS = ("intermediates", "perturbations")
_INTERCEPTED_LAYERS = (nn.BatchNorm, nn.Dropout, nn.MultiHeadDotProductAttention)


def from_flax(
    module: nn.Module,
    normalization: Normalization = "support",
    *,
    variables: Mapping[str, Any] | None = None,
    running_statistics: bool = True,
) -> Network:
    """Converts a Linen module to pure functions.

    Dropout receives random keys in training and is disabled in evaluation. Collections other than
    `params` are frozen state, as are the running statistics of each `nn.BatchNorm` that uses them
    in training. Any other `nn.BatchNorm` follows `normalization`.

    Args:
        module: A module whose `__call__` takes a batch of inputs. If `__call__` has a parameter
            named `train`, `training`, `is_training`, `deterministic` or `inference`, it is set to
            match the mode.
        normalization: The statistics with which `nn.BatchNorm` normalizes queries: those of the
            support set (`"support"`) or those of the queries (`"transductive"`).
        variables: Pretrained variables by collection, as `module.init` returns them. They may
            cover a part of the model, and the rest is initialized randomly.
        running_statistics: If False, every `nn.BatchNorm` follows `normalization`, even one that
            asks for its running statistics.

    Returns:
        The network. Its `init` raises `ValueError` if `variables` does not match `module`.

    Raises:
        ValueError: If `normalization` is unknown.
    """

    call_module = functools.partial(_call_module, module, running_statistics=running_statistics)

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        running_layers: set[Path] = set()
        batch_norm_layers: set[Path] = set()

        def record_batch_norm(layer: nn.Module) -> None:
            if isinstance(layer, nn.BatchNorm):
                batch_norm_layers.add(layer.path)

        with nn.intercept_methods(_make_observer(record_batch_norm)):
            forward_pass = ForwardPass(key, running_layers=running_layers)
            _, initial_variables = call_module(None, inputs, forward_pass)
        arrays = _load_pretrained(traverse_util.flatten_dict(initial_variables), variables or {})
        for path, name in itertools.product(batch_norm_layers - running_layers, ("mean", "var")):
            arrays.pop((_STATISTICS_COLLECTION, *path, name), None)
        collections = traverse_util.unflatten_dict(arrays)
        return adapter.add_frozen_state(collections.pop("params", {}), collections)

    def run_module(params: PyTree, inputs: PyTree, forward_pass: ForwardPass) -> PyTree:
        return call_module(_to_variables(params), inputs, forward_pass)[0]

    def get_roles(params: PyTree, inputs: PyTree) -> dict[str, str]:
        # Inside `nn.scan` and `nn.vmap`, a module sees its parameters without the stacked axes.
        layer_shapes = get_leaf_shapes(params)

        def record_shapes(layer: nn.Module) -> None:
            for path, shape in get_leaf_shapes(layer.variables.get("params", {})).items():
                if len(shape) < len(layer_shapes.get(layer.path + path, ())):
                    layer_shapes[layer.path + path] = shape

        with nn.intercept_methods(_make_observer(record_shapes)):
            jax.eval_shape(lambda: run_module(params, inputs, ForwardPass(None)))
        return {
            "/".join(path): _mark_stacked_axes(shape, layer_shapes[path])
            for path, shape in get_leaf_shapes(params).items()
        }

    return adapter.make_network(init, run_module, get_roles, normalization)


def to_module(module: nn.Module, params: PyTree) -> nn.Module:
    """Returns `module` bound to the parameters and the frozen state in `params`."""
    return module.bind(_to_variables(params))


def _to_variables(params: PyTree) -> dict[str, Any]:
    trainable, frozen_state = adapter.split_frozen_state(params)
    return {"params": trainable, **frozen_state}


def _call_module(
    module: nn.Module,
    variables: PyTree,
    inputs: PyTree,
    forward_pass: ForwardPass,
    *,
    running_statistics: bool,
) -> tuple[PyTree, PyTree]:
    """Returns the outputs and the mutable variables. If `variables` is None, it creates them."""

    def call_in_scope(scope: flax.core.Scope) -> PyTree:
        bound_module: Any = module.clone(parent=scope, _deep_clone=True)
        return bound_module(inputs, **forward_pass.get_mode_kwargs(module))

    # Flax derives every other stream from `params`, but a lifted transform may pass only `dropout`.
    stream_names = ("params", "dropout") if forward_pass.is_training else ("params",)
    rngs = dict.fromkeys(stream_names, forward_pass.get_key())
    # The cache key of `nn.jit` includes the scope's flags, but not the interceptors. `Module.apply`
    # cannot set flags, so this calls the functions that it wraps.
    flags = {"forward_pass": object()}
    with nn.intercept_methods(_make_interceptor(module, forward_pass, running_statistics)):
        if variables is None:
            mutable = nn.DenyList(_TRANSIENT_COLLECTIONS)
            return flax.core.init(call_in_scope, mutable, flags)(rngs)
        mutable = nn.DenyList(("params", *_TRANSIENT_COLLECTIONS))
        return flax.core.apply(call_in_scope, mutable, flags)(variables, rngs=rngs)


def _load_pretrained(arrays: dict[Path, Any], variables: Mapping[str, Any]) -> dict[Path, Any]:
    """Returns `arrays`, the flattened initial variables, with copies of those in `variables`."""
    pretrained = traverse_util.flatten_dict(flax.core.unfreeze(dict(variables)))
    for path, value in pretrained.items():
        if path not in arrays:
            raise ValueError(
                f"variables has {'/'.join(path)!r}, which the model lacks. Remove it, or nest it "
                f"under the model's names: {sorted({'/'.join(path[:2]) for path in arrays})}."
            )
        shapes = [list(get_leaf_shapes(tree).values()) for tree in (value, arrays[path])]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"variables has the shapes {shapes[0]} at {'/'.join(path)!r}, but the model "
                f"requires {shapes[1]}. Remove that layer from variables to initialize it randomly."
            )
    return arrays | {path: jax.tree.map(jnp.array, value) for path, value in pretrained.items()}


def _mark_stacked_axes(shape: Shape, layer_shape: Shape) -> str:
    """Returns `l` for each axis of `shape` that `layer_shape` lacks, and `.` for the others."""
    axes = range(len(shape))
    for stacked_axes in itertools.combinations(axes, len(shape) - len(layer_shape)):
        if tuple(shape[axis] for axis in axes if axis not in stacked_axes) == layer_shape:
            return "".join("l" if axis in stacked_axes else "." for axis in axes)
    return "." * len(shape)


def _make_observer(observe_fn: Callable[[nn.Module], None]) -> Callable[..., Any]:
    """Returns a method interceptor that passes each bound module to `observe_fn`."""

    def intercept(next_fn: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None:
            observe_fn(context.module)
        return next_fn(*args, **kwargs)

    return intercept


def _make_interceptor(
    module: nn.Module, forward_pass: ForwardPass, running_statistics: bool
) -> Callable[..., Any]:
    """Returns a method interceptor that sets the mode of batch normalization and dropout."""

    def call_batch_norm(layer: nn.BatchNorm, next_fn: Callable[..., Any], arguments: Any) -> Any:
        is_running = (
            running_statistics
            and (layer.use_running_average or arguments.get("use_running_average"))
            and forward_pass.uses_running_statistics(
                module, layer.path, layer.has_variable(_STATISTICS_COLLECTION, "mean")
            )
        )
        if is_running or layer.is_initializing():
            return next_fn(**_add_default_flag(arguments, layer, "use_running_average"))
        scale, bias = (nn.unbox(layer.get_variable("params", name)) for name in ("scale", "bias"))
        x, mask = arguments["x"], arguments.get("mask")
        return apply_flax_batch_norm(layer, x, scale, bias, mask, forward_pass)

    def intercept(next_fn: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if not _is_intercepted(context):
            return next_fn(*args, **kwargs)
        layer = context.module
        arguments = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
        if isinstance(layer, nn.BatchNorm):
            return call_batch_norm(layer, next_fn, arguments)
        if not forward_pass.is_training:
            if isinstance(layer, nn.Dropout):
                return arguments["inputs"]
            object.__setattr__(layer, "dropout_rate", 0.0)  # `layer` is this pass's own clone.
        return next_fn(**_add_default_flag(arguments, layer, "deterministic"))

    return intercept


def _is_intercepted(context: Any) -> bool:
    """Returns whether the call is Flax's `__call__` of a layer, and not a subclass's override."""
    # `orig_method` is a `functools.partial` of the unbound function.
    method_name = getattr(context.orig_method, "func", context.orig_method).__qualname__
    return any(
        isinstance(context.module, cls) and method_name == f"{cls.__name__}.__call__"
        for cls in _INTERCEPTED_LAYERS
    )


def _add_default_flag(arguments: dict[str, Any], module: nn.Module, flag: str) -> dict[str, Any]:
    """Adds `flag=False` if unset. Flax requires it from exactly one of constructor and call."""
    is_unset = getattr(module, flag) is None and arguments.get(flag) is None
    return arguments | {flag: False} if is_unset else arguments
