"""The adapter from a Flax NNX module to a `Network`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from metacurv_jax.core.types import Path, PyTree
from metacurv_jax.networks import adapter
from metacurv_jax.networks.adapter import ForwardPass
from metacurv_jax.networks.base import Network, Normalization
from metacurv_jax.networks.batch_norm import apply_flax_batch_norm


def from_nnx(module: nnx.Module, normalization: Normalization = "support") -> Network:
    """Converts an NNX module to pure functions, which never modify it.

    The parameters are nested dicts of the module's `nnx.Param` arrays. Its other variables are
    frozen state, except for random number streams and the running statistics of each
    `nnx.BatchNorm` that does not use them in training.

    Args:
        module: A module whose `__call__` takes a batch of inputs. It receives the mode flags that
            `from_flax` lists, and `rngs` if it has a parameter of that name.
        normalization: The statistics with which `nnx.BatchNorm` normalizes queries.

    Returns:
        The network. Its `init` ignores its key, and returns the module's weights.

    Raises:
        ValueError: If `normalization` is unknown.
    """
    module = nnx.clone(module)
    trainable, frozen = _get_arrays(module)

    def run_module(params: PyTree, inputs: PyTree, forward_pass: ForwardPass) -> PyTree:
        arrays = adapter.unpack_arrays(params, set(trainable))
        key = forward_pass.get_key()
        pass_module = _replace_arrays(module, arrays, key)
        for path, layer in _get_layers(pass_module).items():
            if isinstance(layer, nnx.BatchNorm):
                uses_running_statistics = functools.partial(
                    forward_pass.uses_running_statistics, module, path, (*path, "mean") in arrays
                )
                _override_call(layer, _BatchNorm, forward_pass, uses_running_statistics)
            elif isinstance(layer, nnx.Dropout):
                _override_call(layer, _Dropout, forward_pass)
            elif isinstance(layer, nnx.MultiHeadAttention) and not forward_pass.is_training:
                layer.dropout_rate = 0.0
            # `Module.eval` sets this attribute too, so that users' own layers can follow it.
            if isinstance(getattr(layer, "deterministic", 0), bool | None):
                layer.deterministic = bool(layer.deterministic) or not forward_pass.is_training
        kwargs = forward_pass.get_mode_kwargs(module)
        if "rngs" in adapter.get_parameter_names(module):
            kwargs["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        return pass_module(inputs, **kwargs)

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        running_layers: set[Path] = set()
        params = adapter.pack_arrays(trainable, {})
        forward_pass = ForwardPass(key, running_layers=running_layers)
        jax.eval_shape(lambda: run_module(params, inputs, forward_pass))
        unused_paths = {
            (*path, name)
            for path, layer in _get_layers(module).items()
            if isinstance(layer, nnx.BatchNorm) and path not in running_layers
            for name in ("mean", "var")
        }
        used_state = {path: array for path, array in frozen.items() if path not in unused_paths}
        return adapter.pack_arrays(trainable, used_state)

    def get_roles(params: PyTree, inputs: PyTree) -> dict[str, str]:
        layers, roles = _get_layers(module), {}
        for path, array in trainable.items():
            if layer_rank := _get_layer_rank(layers.get(path[:-1]), path[-1]):
                roles["/".join(path)] = ("." * layer_rank).rjust(array.ndim, "l")
        return roles

    return adapter.make_network(init, run_module, get_roles, normalization)


def to_module(module: nnx.Module, params: PyTree) -> nnx.Module:
    """Returns a copy of `module` with the parameters and the frozen state in `params`."""
    return _replace_arrays(module, adapter.unpack_arrays(params, set(_get_arrays(module)[0])))


class _BatchNorm(nnx.BatchNorm):
    """Replaces batch statistics with per-episode statistics, and updates no running average."""

    pass_settings: tuple[ForwardPass, Callable[[], bool]]

    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        forward_pass, uses_running_statistics = self.pass_settings
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average and uses_running_statistics():
            return super().__call__(x, use_running_average=True)
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        return apply_flax_batch_norm(self, x, scale, bias, mask, forward_pass)


class _Dropout(nnx.Dropout):
    """Disables dropout in evaluation, regardless of the arguments of its call."""

    pass_settings: tuple[ForwardPass]

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        (forward_pass,) = self.pass_settings
        return super().__call__(inputs, **kwargs) if forward_pass.is_training else inputs


def _override_call(layer: nnx.Module, override: type, *settings: Any) -> None:
    """Makes `layer` call `override` in place of the Flax class that `override` extends."""
    object.__setattr__(layer, "__class__", _insert_base_class(type(layer), override))
    layer.pass_settings = nnx.static(settings)  # type: ignore[attr-defined]


@functools.cache
def _insert_base_class(cls: type, override: type) -> type:
    """Returns a subclass of `cls` in which `override` directly precedes its own base class."""
    return override if issubclass(override, cls) else type(cls.__name__, (cls, override), {})


def _get_layers(module: nnx.Module) -> dict[Path, Any]:
    return {tuple(map(str, path)): layer for path, layer in nnx.iter_modules(module)}


def _get_arrays(module: nnx.Module) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """Returns the trainable and the frozen arrays by path, without the random number streams."""
    trainable: dict[Path, Any] = {}
    frozen: dict[Path, Any] = {}
    for path, leaf in nnx.to_flat_state(nnx.state(module)):
        value = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        if adapter.is_numeric_array(value) and not isinstance(leaf, nnx.RngState):
            (trainable if isinstance(leaf, nnx.Param) else frozen)[tuple(map(str, path))] = value
    return trainable, frozen


def _replace_arrays(
    module: nnx.Module, arrays: dict[Path, Any], key: jax.Array | None = None
) -> Any:
    """Returns a copy of `module` with `arrays`, and with random number streams from `key`."""
    graph, state = nnx.split(module)
    leaves = []
    for index, (path, leaf) in enumerate(nnx.to_flat_state(state), start=1):
        value = arrays.get(tuple(map(str, path)))
        if key is not None and isinstance(leaf, nnx.RngKey):
            # Stacked layers have one key for each layer.
            value = jax.random.split(jax.random.fold_in(key, index), jnp.shape(leaf.get_value()))
        if value is not None:
            leaf = leaf.replace(value) if isinstance(leaf, nnx.Variable) else value
        leaves.append((path, leaf))
    return nnx.merge(graph, nnx.from_flat_state(leaves), copy=True)


def _get_layer_rank(layer: Any, name: str) -> int | None:
    """Returns the rank of the matrix or kernel `name` in one unstacked layer, if that is known."""
    if isinstance(layer, nnx.Linear | nnx.Embed | nnx.LoRA):
        return 1 if name == "bias" else 2
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return 1 if name == "bias" else len(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        input_rank = 0 if name == "bias" else len(layer.in_features)
        return input_rank + len(layer.out_features)
    if isinstance(layer, nnx.Einsum):
        return len(layer.bias_shape or ()) if name == "bias" else len(layer.kernel_shape)
    return None
