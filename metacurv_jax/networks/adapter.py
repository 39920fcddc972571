"""The parts that the adapters of all neural network libraries share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import traverse_util

from metacurv_jax.core.tree_utils import FROZEN_STATE_KEY, drop_frozen_state
from metacurv_jax.core.types import Path, PyTree
from metacurv_jax.networks.base import Network, Normalization
from metacurv_jax.networks.statistics_replay import record_statistics, replay_statistics

# The arguments of `__call__` that select the mode, and their values in training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
}


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardPass:
    """The settings of one call of a model.

    Instances compare by identity, so a jitted layer that holds one is traced for each pass.

    Attributes:
        key: The random key in training, or None in evaluation.
        mask: Booleans of shape `(examples,)` that are False for padding, or None.
        statistics_mode: Whether `statistics_replay` records or replaces the batch statistics of
            this pass, or None for neither.
        running_layers: In the pass of `init`, a set that receives the path of each `BatchNorm`
            that uses its running statistics. None in all other passes.
    """

    key: jax.Array | None
    mask: jax.Array | None = None
    statistics_mode: Literal["record", "replay"] | None = None
    running_layers: set[Path] | None = None

    @property
    def is_training(self) -> bool:
        """Whether the model runs in training mode."""
        return self.key is not None

    def get_key(self) -> jax.Array:
        """Returns `key`, or in evaluation a constant key, so that the outputs are deterministic."""
        return jax.random.key(0) if self.key is None else self.key

    def get_mode_kwargs(self, module: Any) -> dict[str, Any]:
        """Returns the keyword arguments of `module.__call__` that select the mode of this pass."""
        parameter_names = get_parameter_names(module)
        return {
            name: value == self.is_training
            for name, value in _MODE_FLAGS.items()
            if name in parameter_names
        }

    def uses_running_statistics(self, module: Any, layer_path: Path, is_stored: bool) -> bool:
        """Decides which statistics a `BatchNorm` uses when its call asks for the running ones.

        Only a layer that asks for them in training has them in the frozen state. Any other layer
        uses per-episode statistics in evaluation too.

        Args:
            module: The whole model.
            layer_path: The path of the layer.
            is_stored: Whether the frozen state has running statistics for the layer.

        Returns:
            True for the running statistics, and False for per-episode statistics.

        Raises:
            ValueError: If the layer requires running statistics that are not stored.
        """
        if self.running_layers is not None:
            self.running_layers.add(layer_path)
            return True
        if not is_stored and (self.is_training or not self.get_mode_kwargs(module)):
            raise ValueError(
                f"The layer {'/'.join(layer_path)!r} uses running statistics, which are not in "
                f"params[{FROZEN_STATE_KEY!r}]. Use the meta-parameters that Learner.init returns."
            )
        return is_stored


def make_network(
    init: Callable[[jax.Array, PyTree], PyTree],
    run_module: Callable[[PyTree, PyTree, ForwardPass], PyTree],
    get_roles: Callable[[PyTree, PyTree], Mapping[str, str]],
    normalization: Normalization,
) -> Network:
    """Builds the network of an adapter.

    Args:
        init: `Network.init`.
        run_module: `run_module(params, inputs, forward_pass)` returns the outputs.
        get_roles: `Network.get_roles`.
        normalization: The source of the batch statistics for queries.

    Returns:
        The network.

    Raises:
        ValueError: If `normalization` is unknown.
    """
    if normalization not in get_args(Normalization):
        raise ValueError(
            f"Unknown normalization {normalization!r}. Use 'support' or 'transductive'."
        )

    def make_masked(support_mask: jax.Array | None, query_mask: jax.Array | None) -> Network:
        def apply(params: PyTree, inputs: PyTree, key: jax.Array | None) -> PyTree:
            return run_module(params, inputs, ForwardPass(key, support_mask))

        def apply_with_support(
            params: PyTree, support_inputs: PyTree, inputs: PyTree, key: jax.Array | None
        ) -> PyTree:
            if normalization == "transductive":
                return run_module(params, inputs, ForwardPass(key, query_mask))
            support_key = None if key is None else jax.random.fold_in(key, 1)
            support_pass = ForwardPass(support_key, support_mask, "record")
            query_pass = ForwardPass(key, None, "replay")
            # Without batch normalization this pass is dead code, which the compiler eliminates.
            statistics = record_statistics(lambda: run_module(params, support_inputs, support_pass))
            return replay_statistics(lambda: run_module(params, inputs, query_pass), statistics)

        is_unmasked = support_mask is None and query_mask is None
        query_fn = None if is_unmasked and normalization == "transductive" else apply_with_support
        convert = functools.partial(make_network, init, run_module, get_roles)
        return Network(init, apply, query_fn, make_masked, get_roles, convert)

    return make_masked(None, None)


def get_parameter_names(module: Any) -> set[str]:
    """Returns the names of the parameters of `module.__call__`."""
    return set(inspect.signature(module.__call__).parameters)


def add_frozen_state(params: PyTree, frozen_state: PyTree) -> PyTree:
    """Returns the dict `params` with `frozen_state` as one more entry, unless that is empty.

    Raises:
        ValueError: If the model itself uses the name of that entry.
    """
    if FROZEN_STATE_KEY in params:
        raise ValueError(f"The name {FROZEN_STATE_KEY!r} is reserved. Rename that module.")
    return {**params, FROZEN_STATE_KEY: frozen_state} if frozen_state else params


def split_frozen_state(params: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the two arguments of `add_frozen_state`, given its result."""
    return drop_frozen_state(dict(params)), params.get(FROZEN_STATE_KEY, {})


def pack_arrays(trainable: Mapping[Path, Any], frozen: Mapping[Path, Any]) -> PyTree:
    """Copies a module's arrays, given by path, into a parameter tree of nested dicts."""
    # A training step that donates its state must not delete the arrays of the user's module.
    trees = (
        jax.tree.map(jnp.array, traverse_util.unflatten_dict(arrays))
        for arrays in (trainable, frozen)
    )
    return add_frozen_state(*trees)


def unpack_arrays(params: PyTree, trainable_paths: set[Path]) -> dict[Path, Any]:
    """Returns all arrays of a result of `pack_arrays`, by path.

    Raises:
        ValueError: If `params` lacks one of `trainable_paths`.
    """
    trainable, frozen = map(traverse_util.flatten_dict, split_frozen_state(params))
    if missing_names := sorted("/".join(path) for path in trainable_paths - set(trainable)):
        raise ValueError(
            f"params lacks the model's parameters {missing_names}. "
            "Use the meta-parameters that Learner.init returns for this model."
        )
    return frozen | trainable


def is_numeric_array(value: Any) -> bool:
    """Returns whether `value` is an array of numbers or booleans, which excludes random keys."""
    return hasattr(value, "dtype") and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
