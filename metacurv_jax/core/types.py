"""Type aliases and data containers that all packages share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, jax.Array]
Shape: TypeAlias = tuple[int, ...]

# The keys from the root of a pytree to a node, such as `("Dense_0", "kernel")`.
Path: TypeAlias = tuple[str, ...]

Sampler: TypeAlias = Callable[[jax.Array], PyTree]
"""Any JAX function from a random key to one task, such as the result of `data.episodes`.

The arrays of a sampler that is a pytree are copied to each device only once.
"""


class Batch(NamedTuple):
    """A batch of examples.

    Attributes:
        inputs: A pytree of arrays of shape `(examples, ...)`.
        targets: A pytree of arrays of shape `(examples, ...)`.
    """

    inputs: PyTree
    targets: PyTree


class MaskedBatch(NamedTuple):
    """A batch that is padded to a fixed size. The padding does not affect any result.

    Attributes:
        inputs: A pytree of arrays of shape `(examples, ...)`.
        targets: A pytree of arrays of shape `(examples, ...)`.
        mask: Booleans of shape `(examples,)`, which are False for padding.
    """

    inputs: PyTree
    targets: PyTree
    mask: jax.Array


AnyBatch: TypeAlias = Batch | MaskedBatch


class Task(NamedTuple):
    """One few-shot learning problem.

    Attributes:
        support: The examples on which the inner loop adapts the model.
        query: The examples on which the adapted model is evaluated.
    """

    support: AnyBatch
    query: AnyBatch


class MetaParams(NamedTuple):
    """The values that the outer loop learns.

    Attributes:
        params: The model parameters θ from which the inner loop starts.
        rule: The learned values of the inner rule, such as a curvature, or None if it has none.
    """

    params: PyTree
    rule: PyTree = None


@dataclasses.dataclass(frozen=True)
class Stream:
    """A sampler whose dataset stays in host memory.

    For each block of tasks, only the examples that the block reads are copied to the device.

    Attributes:
        get_indices: `get_indices(key)` returns the dataset indices that the task for `key` reads.
        load: `load(indices)` returns a `Sampler` that contains the examples at `indices`.
        task_bytes: The size of one task in bytes, with float32 inputs.
    """

    get_indices: Callable[[jax.Array], jax.Array]
    load: Callable[[np.ndarray], Sampler]
    task_bytes: int

    def __call__(self, key: jax.Array) -> Task:
        """Loads and returns the task for the random key `key`."""
        indices = self.get_indices(key)
        if not isinstance(indices, jax.core.Tracer):
            return self.load(np.asarray(indices))(key)
        sampler_types = jax.eval_shape(lambda x: x, self.load(np.zeros(indices.shape, int)))
        sampler = jax.pure_callback(
            lambda x: self.load(np.asarray(x)), sampler_types, indices, vmap_method="sequential"
        )
        return sampler(key)
