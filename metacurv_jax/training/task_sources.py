"""Moves the data of tasks to the devices: from a sampler, a `Stream` or a Python iterator."""

import abc
import functools
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core

from metacurv_jax.core.dead_code import trace_live_code
from metacurv_jax.core.interpreter import iterate_equations
from metacurv_jax.core.types import PyTree, Sampler, Stream, Task
from metacurv_jax.training.devices import replicate_tree, shard_tree
from metacurv_jax.training.task_iterators import TaskReader

_BLOCK_BYTES = 2**27  # The size of the tasks that a `Stream` sends to the devices at one time.
_UNLIMITED_STEPS = 2**30
_ITERATOR_HINT = (
    "Derive the task from the key with jax.random, or pass an iterator of tasks in place of the "
    "sampler: `(sample() for _ in itertools.count())` for host code such as NumPy, or "
    "`itertools.repeat(task)` for one fixed task."
)

Blocks: TypeAlias = Generator[PyTree, None, None]


class TaskShard(NamedTuple):
    """The stacked tasks of one device, which a compiled program receives in place of a sampler."""

    tasks: Task


class TaskSource(abc.ABC):
    """Supplies the compiled program with a sampler or a `TaskShard` for each block of tasks."""

    @property
    @abc.abstractmethod
    def task_bytes(self) -> int:
        """The size of one task."""

    @abc.abstractmethod
    def get_max_block_steps(self, tasks_per_step: int) -> int:
        """Returns the number of outer steps that fit in a block."""

    @abc.abstractmethod
    def load_blocks(self, keys: Iterable[jax.Array], task_count: int, block_size: int) -> Blocks:
        """Yields the `data` of `compile_for_devices` for each block.

        Args:
            keys: The sampler keys of each block.
            task_count: The number of tasks in all blocks.
            block_size: The number of tasks in a full block.
        """

    def restart(self) -> None:  # noqa: B027
        """Returns to the first task, if the source has one."""


def make_task_source(sampler: Sampler | Iterable[Any], batched: bool | None) -> TaskSource:
    """Selects the source for the arguments `sampler` and `batched` of `trainer` and `evaluator`.

    Raises:
        ValueError: If a sampler's task is not a function of its key, or `batched` is set for it.
    """
    if not callable(sampler):
        return _IteratorSource(TaskReader(sampler, batched))
    if batched:
        raise ValueError("batched=True applies to an iterator. A sampler returns one task.")
    if isinstance(sampler, Stream):
        return _StreamSource(sampler)
    if not getattr(sampler, "depends_on_key", False):
        _check_depends_on_key(as_pytree(sampler))
    return _SamplerSource(as_pytree(sampler))


def as_pytree(sampler: Sampler) -> PyTree:
    """Wraps a plain function in a pytree, so that it can be an argument of `jit`."""
    return jax.tree_util.Partial(sampler) if jax.tree_util.all_leaves([sampler]) else sampler


class _SamplerSource(TaskSource):
    """Copies a sampler's data to the devices once."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.replicated_sampler = sampler, replicate_tree(sampler)

    @functools.cached_property
    def task_bytes(self) -> int:
        return _count_bytes(jax.eval_shape(lambda x: x(jax.random.key(0)), self.sampler))

    def get_max_block_steps(self, tasks_per_step: int) -> int:
        return _UNLIMITED_STEPS

    def load_blocks(self, keys: Iterable[jax.Array], task_count: int, block_size: int) -> Blocks:
        while True:
            yield self.replicated_sampler


class _StreamSource(TaskSource):
    """Copies the examples that each block reads."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.get_indices = jax.jit(lambda keys: jax.vmap(stream.get_indices)(keys.ravel()))

    @property
    def task_bytes(self) -> int:
        return self.stream.task_bytes

    def get_max_block_steps(self, tasks_per_step: int) -> int:
        return max(1, _BLOCK_BYTES // (tasks_per_step * self.task_bytes))

    def load_blocks(self, keys: Iterable[jax.Array], task_count: int, block_size: int) -> Blocks:
        # Dispatch is asynchronous, so the host loads a block while the previous block runs.
        for indices in jax.device_get([self.get_indices(block_keys) for block_keys in keys]):
            yield replicate_tree(as_pytree(self.stream.load(indices)))


class _IteratorSource(TaskSource):
    """Copies each task to the device that processes it."""

    def __init__(self, reader: TaskReader) -> None:
        self.reader = reader

    @functools.cached_property
    def task_bytes(self) -> int:
        return _count_bytes(self.reader.peek_task())

    def get_max_block_steps(self, tasks_per_step: int) -> int:
        return 1

    def load_blocks(self, keys: Iterable[jax.Array], task_count: int, block_size: int) -> Blocks:
        with closing(self.reader.prefetch_blocks(task_count, block_size)) as blocks:
            for tasks in blocks:
                yield shard_tree(TaskShard(tasks), block_size)

    def restart(self) -> None:
        self.reader.restart()


def _count_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _check_depends_on_key(sampler: Sampler) -> None:
    """Raises `ValueError` if compiling `sampler` would fix its task, or a random part of it."""
    key = jax.random.key(0)
    jaxpr, (_, is_key_used) = trace_live_code(lambda sampler, key: sampler(key), sampler, key)
    if not is_key_used and not jaxpr.effects:  # An `io_callback` runs again for each task.
        raise ValueError(
            "The sampler ignores its key. It is compiled once, so every task would be the same. "
            + _ITERATOR_HINT
        )
    if not all(map(_are_equal, _trace_constants(sampler, key), _trace_constants(sampler, key))):
        raise ValueError(
            "The sampler returns different tasks for the same key. It is compiled once, so the "
            f"values that it draws on the host would be the same in every task. {_ITERATOR_HINT}"
        )


def _trace_constants(sampler: Sampler, key: jax.Array) -> list[Any]:
    """Traces `sampler` anew, and returns the values that the trace fixes."""
    closed_jaxpr = jax.make_jaxpr(lambda sampler, key: sampler(key))(sampler, key)
    atoms = [atom for eqn in iterate_equations(closed_jaxpr.jaxpr) for atom in eqn.invars]
    atoms += closed_jaxpr.jaxpr.outvars
    return [*closed_jaxpr.consts, *(atom.val for atom in atoms if isinstance(atom, core.Literal))]


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if jax.dtypes.issubdtype(jax.typeof(first).dtype, jax.dtypes.prng_key):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    return np.array_equal(first, second, equal_nan=True)
