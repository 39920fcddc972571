"""The adapter from an Equinox module to a `Network`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from metacurv_jax.core.tree_utils import get_key_names, is_float
from metacurv_jax.core.types import Path, PyTree
from metacurv_jax.networks import adapter, batch_norm
from metacurv_jax.networks.adapter import ForwardPass
from metacurv_jax.networks.base import Network, Normalization

_EXAMPLE_AXIS = "metacurv_examples"
_STATE_HINT = "Pass the pair (module, state) that eqx.nn.make_with_state returns as the model."
_NORMALIZATION_LAYERS = (eqx.nn.BatchNorm, eqx.nn.GroupNorm, eqx.nn.LayerNorm, eqx.nn.RMSNorm)
_MATRIX_LAYERS = (eqx.nn.Linear, eqx.nn.GRUCell, eqx.nn.LSTMCell)


def from_equinox(
    module: eqx.Module, normalization: Normalization = "support", state: eqx.nn.State | None = None
) -> Network:
    """Converts an Equinox module to pure functions of a batch.

    The parameters are nested dicts of the module's floating-point arrays. Its other arrays and its
    state are frozen state, except for the running statistics of each `eqx.nn.BatchNorm` that does
    not use them in training.

    Args:
        module: A module whose `__call__` takes one example. It receives the mode flags that
            `from_flax` lists, and `key` if it has a parameter of that name. If it has stateful
            layers, it takes the state as its second argument and returns `(outputs, state)`.
        normalization: The statistics with which `eqx.nn.BatchNorm` normalizes queries.
        state: The values of the stateful layers. None selects the initial values in `module`.

    Returns:
        The network. Its `init` ignores its key, and returns the module's weights.

    Raises:
        ValueError: If `normalization` is unknown, or a subclass of `eqx.nn.BatchNorm` overrides
            `__call__`.
    """
    module = _insert_state(module, state)
    trainable, frozen = _get_arrays(module)
    batch_norms = _find_nodes(module, eqx.nn.BatchNorm)
    for path, layer in batch_norms.items():
        if next(cls for cls in type(layer).__mro__ if "__call__" in vars(cls)) != eqx.nn.BatchNorm:
            raise ValueError(
                f"The layer {'/'.join(path)!r} overrides eqx.nn.BatchNorm.__call__, so it cannot "
                "use per-episode statistics. Make the BatchNorm a field of the layer instead."
            )

    def run_module(params: PyTree, inputs: PyTree, forward_pass: ForwardPass) -> PyTree:
        arrays = adapter.unpack_arrays(params, set(trainable))
        pass_module = _replace_arrays(module, arrays)
        indices = list(_find_nodes(pass_module, eqx.nn.StateIndex).values())

        def wrap_batch_norm(path: Path, layer: eqx.nn.BatchNorm) -> _BatchNorm:
            is_stored = any(name[: len(path)] == path for name in arrays.keys() & frozen.keys())
            uses_running_statistics = functools.partial(
                forward_pass.uses_running_statistics, module, path, is_stored
            )
            outer_names = set(filter(_is_bound, _get_axis_names(layer)))
            return _BatchNorm(
                layer, layer.inference, forward_pass, uses_running_statistics, (*outer_names,)
            )

        pass_module = _map_nodes(wrap_batch_norm, pass_module, eqx.nn.BatchNorm)
        if not forward_pass.is_training:
            # A rate of zero also overrides `inference=False` in the call.
            pass_module = _map_nodes(lambda *_: eqx.nn.Dropout(0), pass_module, eqx.nn.Dropout)
            pass_module = eqx.nn.inference_mode(pass_module)

        def call_on_example(example: PyTree) -> PyTree:
            kwargs = forward_pass.get_mode_kwargs(module)
            if "key" in adapter.get_parameter_names(module):
                kwargs["key"] = forward_pass.get_key()
                if forward_pass.is_training:
                    example_index = jax.lax.axis_index(_EXAMPLE_AXIS)
                    kwargs["key"] = jax.random.fold_in(kwargs["key"], example_index)
            if not indices:
                return pass_module(example, **kwargs)
            return pass_module(example, _make_state(indices), **kwargs)[0]

        return jax.vmap(call_on_example, axis_name=_EXAMPLE_AXIS)(inputs)

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        running_layers: set[Path] = set()

        def check_state(path: Path, index: eqx.nn.StateIndex) -> None:
            is_required = path[:-1] not in batch_norms or path[:-1] in running_layers
            if is_required and not jax.tree.leaves(index):
                raise ValueError(f"The state of {'/'.join(path)!r} has no value. {_STATE_HINT}")

        _map_nodes(check_state, module, eqx.nn.StateIndex)
        params = adapter.pack_arrays(trainable, {})
        forward_pass = ForwardPass(key, running_layers=running_layers)
        jax.eval_shape(lambda: run_module(params, inputs, forward_pass))
        used_state = {
            path: array
            for path, array in frozen.items()
            if not any(path[: len(name)] == name for name in batch_norms.keys() - running_layers)
        }
        return adapter.pack_arrays(trainable, used_state)

    def get_roles(params: PyTree, inputs: PyTree) -> dict[str, str]:
        return {
            "/".join(path): _infer_roles(layer, path[-1], array.ndim)
            for path, layer, array in _list_arrays(module)
            if path in trainable
        }

    return adapter.make_network(init, run_module, get_roles, normalization)


def to_module(module: eqx.Module, params: PyTree) -> eqx.Module:
    """Returns a copy of `module` with the parameters and the frozen state in `params`."""
    return _replace_arrays(module, adapter.unpack_arrays(params, set(_get_arrays(module)[0])))


class _BatchNorm(eqx.nn.StatefulLayer):
    """Calls `layer` with its running statistics, or else applies per-episode statistics.

    Attributes:
        layer: The original layer.
        is_frozen: `layer.inference` as the user set it, which the evaluation mode does not change.
        forward_pass: The pass that calls the layer.
        uses_running_statistics: `ForwardPass.uses_running_statistics` for this layer.
        outer_axis_names: The names in `layer.axis_name` that are bound outside the model, such as
            that of a `pmap` over tasks. The statistics never span those axes.
    """

    layer: eqx.nn.BatchNorm
    is_frozen: bool = eqx.field(static=True)
    forward_pass: ForwardPass = eqx.field(static=True)
    uses_running_statistics: Callable[[], bool] = eqx.field(static=True)
    outer_axis_names: tuple[Hashable, ...] = eqx.field(static=True)

    def __call__(  # type: ignore[override]
        self, x: jax.Array, state: eqx.nn.State, *, key: Any = None, inference: bool | None = None
    ) -> tuple[jax.Array, eqx.nn.State]:
        layer = self.layer
        if (self.is_frozen if inference is None else inference) and self.uses_running_statistics():
            indices = _find_nodes(layer, eqx.nn.StateIndex).values()
            if not all(jax.tree.leaves(state.get(index)) for index in indices):
                raise ValueError(f"A BatchNorm in inference mode has no statistics. {_STATE_HINT}")
            return layer(x, state, inference=True)
        mask = self.forward_pass.mask
        inner_names = [
            name
            for name in _get_axis_names(layer)
            if _is_bound(name) and name not in self.outer_axis_names
        ]
        wide_x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        statistics = batch_norm.compute_statistics(
            wide_x,
            list(range(1, x.ndim)),
            None if mask is None else jnp.asarray(mask)[jax.lax.axis_index(_EXAMPLE_AXIS)],
            self.forward_pass,
            use_fast_variance=True,
            axis_names=(_EXAMPLE_AXIS, *inner_names),
        )
        y = batch_norm.normalize(wide_x, *statistics, layer.weight, layer.bias, layer.eps)
        return y.astype(jnp.result_type(x, *jax.tree.leaves(layer.weight))), state


def _get_axis_names(layer: eqx.nn.BatchNorm) -> list[Hashable]:
    return jax.tree.leaves(layer.axis_name)


def _is_bound(axis_name: Hashable) -> bool:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def _map_nodes(function: Callable[[Path, Any], Any], tree: PyTree, cls: type) -> Any:
    """Replaces each outermost instance of `cls` in `tree` with `function(path, instance)`."""
    return jax.tree.map_with_path(
        lambda keys, node: function(get_key_names(keys), node) if isinstance(node, cls) else node,
        tree,
        is_leaf=lambda node: isinstance(node, cls),
    )


def _find_nodes(tree: PyTree, cls: type) -> dict[Path, Any]:
    """Returns each outermost instance of `cls` in `tree`, by path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, cls))
    return {get_key_names(keys): node for keys, node in nodes if isinstance(node, cls)}


def _set_initial_value(index: eqx.nn.StateIndex, value: PyTree) -> eqx.nn.StateIndex:
    return eqx.tree_at(lambda index: index.init, index, value)


def _insert_state(module: eqx.Module, state: eqx.nn.State | None) -> eqx.Module:
    """Stores the values of `state` in the module's indices, so that they have paths."""
    if state is None:
        return module
    return _map_nodes(
        lambda _, index: _set_initial_value(index, state.get(index)), module, eqx.nn.StateIndex
    )


def _make_state(indices: list[eqx.nn.StateIndex]) -> eqx.nn.State:
    """Creates a state. An index whose value `make_with_state` removed gets an empty one."""
    return eqx.nn.State(
        [index if jax.tree.leaves(index) else _set_initial_value(index, ()) for index in indices]
    )


def _list_arrays(module: eqx.Module, module_path: Path = ()) -> list[tuple[Path, Any, Any]]:
    """Returns the path, the innermost module and the value of each array in `module`."""

    def is_submodule(node: Any) -> bool:
        return isinstance(node, eqx.Module) and node is not module

    arrays = []
    for keys, node in jax.tree.leaves_with_path(module, is_leaf=is_submodule):
        path = module_path + get_key_names(keys)
        if is_submodule(node):
            arrays += _list_arrays(node, path)
        elif adapter.is_numeric_array(node) and eqx.is_array(node):
            arrays.append((path, module, node))
    return arrays


def _get_arrays(module: eqx.Module) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """Returns the trainable and the frozen arrays by path."""
    trainable: dict[Path, Any] = {}
    frozen: dict[Path, Any] = {}
    for path, layer, array in _list_arrays(module):
        is_trainable = is_float(array) and not isinstance(layer, eqx.nn.StateIndex)
        (trainable if is_trainable else frozen)[path] = array
    return trainable, frozen


def _replace_arrays(module: eqx.Module, arrays: dict[Path, Any]) -> Any:
    return jax.tree.map_with_path(lambda keys, leaf: arrays.get(get_key_names(keys), leaf), module)


def _infer_roles(layer: eqx.Module, name: str, rank: int) -> str:
    """Returns the axis roles of the array `name` of `layer`. Extra leading axes stack layers."""
    if rank < 2 or name.startswith("bias") or isinstance(layer, _NORMALIZATION_LAYERS):
        return ""
    if isinstance(layer, eqx.nn.Embedding):
        return "io".rjust(rank, "l")
    if isinstance(layer, eqx.nn.Conv | eqx.nn.ConvTranspose):
        return ("oi" + "f" * layer.num_spatial_dims).rjust(rank, "l")
    return "oi".rjust(rank, "l") if isinstance(layer, _MATRIX_LAYERS) else "oi".ljust(rank, "f")
