"""Processes tasks in chunks: `vmap` within a chunk and `scan` over the chunks.

The working set of a chunk fits the CPU cache or the accelerator's memory, and memory use does not
grow with the number of tasks.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from metacurv_jax.core import backends, hardware
from metacurv_jax.core.types import PyTree

# The limit on the intermediate values of a chunk's forward pass, for each CPU thread. Fusion
# removes most of them, so this is several times the required cache size.
_BYTES_PER_THREAD = 3 * 2**24
_MAX_THREAD_COUNT = 8
# Elementwise operations are fused into adjacent ones, so device memory holds the operands and
# results of these primitives. The backward pass and patches multiply that by <= _MEMORY_FACTOR.
_PRODUCT_PRIMITIVES = ("dot_general", "conv_general_dilated", "task_convolution")
_MEMORY_FACTOR = 3
# For a device that does not report its memory: what JAX preallocates on a 16 GiB GPU.
_DEFAULT_MEMORY_BYTES = 12 * 2**30


class _Operation(NamedTuple):
    """An equation, its task-dependent operands, and the trip count of the enclosing scans."""

    eqn: core.JaxprEqn
    task_operands: list[core.Var]
    repeat_count: int


def choose_chunk_size(task_fn: Callable[[PyTree], PyTree], tasks: PyTree) -> int:
    """Chooses the number of tasks to vectorize, from the intermediate sizes of one task.

    Args:
        task_fn: The computation for one task. It is traced, not executed.
        tasks: A pytree whose leaves have shape `(task_count, ...)`. Only shapes and dtypes are
            read.

    Returns:
        A chunk size in `[1, task_count]` that fits the policy's `chunk_limit`, if one task does,
        and needs little or no padding.
    """
    task = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tasks)
    jaxpr = jax.make_jaxpr(task_fn)(task).jaxpr
    operations = list(_iterate_operations(jaxpr, set(jaxpr.invars), 1))
    if backends.get_policy().chunk_limit == "cache":
        max_chunk_size = _compute_cache_capacity(operations)
    else:
        max_chunk_size = _compute_memory_capacity(operations)
    task_count = _count_tasks(tasks)
    min_chunk_count = math.ceil(task_count / max(1, max_chunk_size))
    # Chunks have equal sizes, so use the count that needs the fewest padding tasks.
    chunk_count = min(
        range(min_chunk_count, 2 * min_chunk_count), key=lambda count: -task_count % count
    )
    return math.ceil(task_count / chunk_count)


def sum_in_chunks(
    chunk_fn: Callable[[PyTree, jax.Array], PyTree],
    tasks: PyTree,
    weights: jax.Array,
    chunk_size: int,
) -> PyTree:
    """Sums `chunk_fn(chunk, chunk_weights)` over chunks of `tasks`.

    Args:
        chunk_fn: Returns a weighted sum over the tasks of a chunk.
        tasks: A pytree whose leaves have shape `(task_count, ...)`.
        weights: An array of shape `(task_count,)`.
        chunk_size: The number of tasks in a chunk. The last chunk is padded with copies of the
            last task, which have weight 0.

    Returns:
        The sum, with the structure and shapes of one result of `chunk_fn`.
    """
    if chunk_size >= len(weights):
        return chunk_fn(tasks, weights)
    task_chunks = _split_into_chunks(tasks, chunk_size)
    weight_chunks = jnp.pad(weights, (0, -len(weights) % chunk_size)).reshape(-1, chunk_size)
    chunks = task_chunks, weight_chunks
    chunk_fn = jax.jit(chunk_fn)  # `eval_shape` and `scan` then share one trace.
    result_types = jax.eval_shape(chunk_fn, *jax.tree.map(lambda x: x[0], chunks))

    def add_chunk(total: PyTree, chunk: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, chunk_fn(*chunk)), None

    return jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, result_types), chunks)[0]


def map_in_chunks(task_fn: Callable[[PyTree], PyTree], tasks: PyTree, chunk_size: int) -> PyTree:
    """Computes `vmap(task_fn)(tasks)`, one chunk at a time.

    Args:
        task_fn: The computation for one task.
        tasks: A pytree whose leaves have shape `(task_count, ...)`.
        chunk_size: The number of tasks in a chunk. It need not divide `task_count`.

    Returns:
        The results of `task_fn`, stacked into leaves of shape `(task_count, ...)`.
    """
    task_count = _count_tasks(tasks)
    if chunk_size >= task_count:
        return jax.vmap(task_fn)(tasks)
    results = jax.lax.map(jax.vmap(task_fn), _split_into_chunks(tasks, chunk_size))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:task_count], results)


def _compute_cache_capacity(operations: list[_Operation]) -> int:
    """Returns the number of tasks whose working set fits the caches of one CPU device."""
    task_bytes = sum(_count_bytes(op.eqn.outvars) for op in operations if op.task_operands)
    shared_bytes = sum(_count_bytes(op.eqn.outvars) for op in operations if not op.task_operands)
    cores_per_device = hardware.count_usable_cores() // jax.local_device_count()
    thread_count = max(1, min(_MAX_THREAD_COUNT, cores_per_device))
    # Task-independent values are computed again for each chunk, so large weights need large chunks.
    return max(thread_count * _BYTES_PER_THREAD, 8 * shared_bytes) // max(1, task_bytes)


def _compute_memory_capacity(operations: list[_Operation]) -> int:
    """Returns the number of tasks that fit in 3/4 of device memory; the rest is for the dataset."""
    operations = [op for op in operations if op.task_operands]
    product_bytes = sum(
        op.repeat_count * _count_bytes([*op.task_operands, *op.eqn.outvars])
        for op in operations
        if op.eqn.primitive.name in _PRODUCT_PRIMITIVES
    )
    task_bytes = max([1, product_bytes, *(_count_bytes(op.eqn.outvars) for op in operations)])
    memory_bytes = hardware.get_device_memory() or _DEFAULT_MEMORY_BYTES
    return memory_bytes * 3 // 4 // (_MEMORY_FACTOR * task_bytes)


def _iterate_operations(
    jaxpr: core.Jaxpr, task_variables: set[core.Var], repeat_count: int
) -> Iterator[_Operation]:
    """Yields all equations recursively, and adds task-dependent outputs to `task_variables`."""

    def depends_on_task(atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in task_variables

    for eqn in jaxpr.eqns:
        task_operands = list(filter(depends_on_task, eqn.invars))
        yield _Operation(eqn, task_operands, repeat_count)
        if task_operands:
            task_variables.update(eqn.outvars)
        for body in core.jaxprs_in_params(eqn.params):
            # A body's arguments are the equation's last operands. A `cond` has its index first.
            pairs = zip(reversed(body.invars), reversed(eqn.invars), strict=False)
            task_arguments = {variable for variable, atom in pairs if depends_on_task(atom)}
            trip_count = eqn.params["length"] if eqn.primitive.name == "scan" else 1
            yield from _iterate_operations(body, task_arguments, repeat_count * trip_count)


def _count_bytes(variables: list[core.Var]) -> int:
    avals = (variable.aval for variable in variables)
    return sum(aval.size * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def _split_into_chunks(tasks: PyTree, chunk_size: int) -> PyTree:
    """Reshapes the leaves to `(chunk_count, chunk_size, ...)`, padding with the last task."""
    task_count = _count_tasks(tasks)
    if padding_count := -task_count % chunk_size:
        indices = jnp.minimum(jnp.arange(task_count + padding_count), task_count - 1)
        tasks = jax.tree.map(lambda x: x[indices], tasks)
    return jax.tree.map(lambda x: x.reshape(-1, chunk_size, *x.shape[1:]), tasks)


def _count_tasks(tasks: PyTree) -> int:
    return len(jax.tree.leaves(tasks)[0])
