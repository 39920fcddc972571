"""Training and evaluation on every visible device of every process.

A task's key depends only on the seed, the step and the task's index, so the number of devices
changes only the rounding.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.core.backends import get_policy
from metacurv_jax.core.types import Metrics, PyTree, Sampler
from metacurv_jax.execution.chunking import choose_chunk_size, map_in_chunks
from metacurv_jax.training.devices import (
    AXIS_NAME,
    commit_to_device,
    compile_for_devices,
    get_shard_indices,
)
from metacurv_jax.training.outer_loop import OuterLoop, State
from metacurv_jax.training.task_iterators import TaskIteratorError
from metacurv_jax.training.task_sources import TaskShard, as_pytree, make_task_source

_EVALUATION_BLOCK_BYTES = 2**24  # The size of the tasks of one device between progress reports.


def trainer(
    learner: OuterLoop | Callable[..., OuterLoop],
    sampler: Sampler | Iterable[Any],
    tasks: int,
    *,
    batched: bool | None = None,
) -> Callable[..., tuple[State, Metrics]]:
    """Builds a function that trains on all devices.

    One compiled program samples the tasks and trains, for any number of steps.

    Args:
        learner: A learner, or a function that builds one from the `settings` of `train`, such as
            learning rates. Runs that differ only in `settings` share one compilation.
        sampler: `sampler(key)` returns one task. It may also be an iterable of tasks on the host,
            which each call of `train` reads from where the previous call stopped.
        tasks: The number of tasks in each outer step, over all devices.
        batched: Whether each item of an iterable stacks several tasks along a leading axis. None
            infers it, and raises an error if the shapes allow both.

    Returns:
        `train(state, key, steps, *settings)`, which takes `steps` >= 1 outer steps. It returns the
        new state, on the device, and the mean of each metric over the steps that were not skipped.
        The argument `state` remains valid. Pass the same `key` to every call: the tasks also
        depend on `state.step`. It raises `TaskIteratorError` if an iterable is exhausted, or yields
        an invalid task.

    Raises:
        ValueError: If `tasks` < 1, or the sampler's task is not a function of its key.
    """
    if tasks < 1:
        raise ValueError(f"tasks (the number in each outer step) must be >= 1, got {tasks}.")
    source = make_task_source(sampler, batched)
    block_size = source.get_max_block_steps(tasks)

    # Several devices always loop inside the program, because pmap is slow to dispatch.
    is_host_loop = jax.device_count() == 1 and get_policy().step_loop == "host"

    @functools.partial(compile_for_devices, donate_first=is_host_loop)
    def run_steps(
        sampler: Sampler | TaskShard, state: State, settings: PyTree, key: jax.Array, steps: Any
    ) -> PyTree:
        outer_loop = learner if isinstance(learner, OuterLoop) else learner(*settings)
        steps = 1 if is_host_loop else steps
        return take_steps(outer_loop, sampler, state, key, steps, tasks=tasks, sharded=True)

    def run_block(
        block: PyTree, state: State, settings: PyTree, key: jax.Array, steps: int, sums: PyTree
    ) -> PyTree:
        for call_steps in itertools.repeat(None, steps) if is_host_loop else [steps]:
            state, metrics = run_steps(block, state, settings, key, call_steps)
            sums = metrics if sums is None else _add_trees(sums, metrics)
        return state, sums

    def train(state: State, key: jax.Array, steps: int, *settings: PyTree) -> tuple[State, Metrics]:
        if steps < 1:
            raise ValueError(f"steps (the number of outer steps) must be >= 1, got {steps}.")
        initial_state, offsets, metric_sums = state, range(0, steps, block_size), None

        def derive_sampler_keys(offset: int) -> jax.Array:
            step_indices = int(initial_state.step) + offset + np.arange(block_size)
            return _derive_task_keys(key, step_indices, np.arange(tasks))[..., 0]

        keys = map(derive_sampler_keys, offsets)
        state = commit_to_device(state)
        if is_host_loop:  # Each step overwrites the copy, and the caller keeps the original.
            state, settings = _copy_tree((state, settings))
        try:
            with closing(source.load_blocks(keys, steps * tasks, block_size * tasks)) as blocks:
                for offset, block in zip(offsets, blocks, strict=False):
                    previous_sums, step_count = metric_sums, min(block_size, steps - offset)
                    state, metric_sums = run_block(
                        block, state, settings, key, step_count, metric_sums
                    )
                    jax.block_until_ready(previous_sums)  # Bounds the blocks in device memory.
        except TaskIteratorError as error:
            error.state = state
            raise
        metric_sums, skipped_before, skipped_after = jax.device_get(
            (metric_sums, initial_state.skipped, state.skipped)
        )
        update_count = float(steps + skipped_before - skipped_after) or math.nan
        return state, jax.tree.map(lambda metric_sum: metric_sum[()] / update_count, metric_sums)

    return train


_copy_tree = jax.jit(functools.partial(jax.tree.map, jnp.copy))
_add_trees = jax.jit(functools.partial(jax.tree.map, jnp.add))


def take_steps(
    learner: OuterLoop,
    sampler: Sampler | TaskShard,
    state: State,
    key: jax.Array,
    steps: jax.Array | int,
    *,
    tasks: int,
    sharded: bool = False,
) -> tuple[State, Metrics]:
    """Runs the pure loop of `trainer`, for use under the caller's `jit` or `vmap`.

    Args:
        learner: The learner to train.
        sampler: `sampler(key)` returns one task. A `TaskShard` has the tasks of a single step.
        state: The state before the first step.
        key: The random key, which is combined with `state.step` and each task's index.
        steps: The number of outer steps. It may be a traced scalar.
        tasks: The number of tasks in each outer step, over all devices.
        sharded: Whether the call is inside the `pmap` of `trainer`, and divides the tasks among
            the devices.

    Returns:
        The state after the last step, and each metric's sum over the steps that were not skipped.
    """
    sharded = sharded and jax.device_count() > 1
    task_indices = get_shard_indices(tasks) if sharded else jnp.arange(tasks)
    weights = jnp.where(task_indices < tasks, 1 / tasks, 0)
    # Padding repeats the last task. A new task could give NaN, which a zero weight does not mask.
    task_indices = jnp.minimum(task_indices, tasks - 1)

    def all_reduce(shard_sums: PyTree) -> PyTree:
        return jax.lax.psum(shard_sums, AXIS_NAME) if sharded else shard_sums

    @jax.jit  # The shapes of the metrics and the loop then share one trace.
    def take_step(state: State) -> tuple[State, Metrics]:
        task_keys = _derive_task_keys(key, state.step[None], task_indices)[0]
        if isinstance(sampler, TaskShard):
            task_inputs = sampler.tasks, task_keys[:, 1]
            return learner.step_on_shard(state, task_inputs, weights, lambda x: x, all_reduce)
        sample_task_fn = jax.tree_util.Partial(_sample_task, as_pytree(sampler))
        return learner.step_on_shard(state, task_keys, weights, sample_task_fn, all_reduce)

    def accumulate_step(_: jax.Array, carry: PyTree) -> PyTree:
        state, metric_sums = carry
        state, metrics = take_step(state)
        was_applied = state.skipped_in_a_row == 0
        return state, jax.tree.map(
            lambda metric_sum, x: metric_sum + jnp.where(was_applied, x, 0), metric_sums, metrics
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(take_step, state)[1])
    return jax.lax.fori_loop(0, steps, accumulate_step, (state, zeros))


def _sample_task(sampler: Sampler, key_pair: jax.Array) -> tuple[PyTree, jax.Array]:
    return sampler(key_pair[0]), key_pair[1]


def evaluator(
    function: Callable[[PyTree, PyTree], PyTree],
    sampler: Sampler | Iterable[Any],
    episodes: int,
    *,
    batched: bool | None = None,
) -> Callable[..., PyTree]:
    """Builds a function that evaluates many tasks on all devices.

    Args:
        function: `function(meta, task)` returns the results of one task. It is usually a
            learner's `evaluate` or `diagnose`.
        sampler: `sampler(key)` returns one task. It may also be an iterable of tasks on the host.
            Each call of `evaluate` starts a list or a dataset again, and continues an iterator.
        episodes: The number of tasks.
        batched: As in `trainer`.

    Returns:
        `evaluate(meta, key, progress=...)`, which returns the results as NumPy arrays of shape
        (episodes, ...). The same `key` gives the same tasks. The optional `progress` is called
        every few seconds with the number of completed episodes. It raises `TaskIteratorError` if
        an iterable is exhausted, or yields an invalid task.

    Raises:
        ValueError: If `episodes` < 1, or the sampler's task is not a function of its key.
    """
    if episodes < 1:
        raise ValueError(f"episodes must be >= 1, got {episodes}.")
    source = make_task_source(sampler, batched)

    @compile_for_devices
    def evaluate_block(sampler: Sampler | TaskShard, meta: PyTree, keys: jax.Array) -> PyTree:
        block_size, is_sharded = len(keys), jax.device_count() > 1
        if is_sharded:
            keys = keys[jnp.minimum(get_shard_indices(block_size), block_size - 1)]
        inputs: PyTree = keys
        if isinstance(sampler, TaskShard):
            inputs, sampler = sampler.tasks, lambda task: task
        evaluate_task = jax.jit(lambda task_input: function(meta, sampler(task_input)))
        results = map_in_chunks(evaluate_task, inputs, choose_chunk_size(evaluate_task, inputs))
        if not is_sharded:
            return results
        padded_results = jax.lax.all_gather(results, AXIS_NAME, tiled=True)
        return jax.tree.map(lambda x: x[:block_size], padded_results)

    def evaluate(
        meta: PyTree, key: jax.Array, progress: Callable[[int], None] = lambda count: None
    ) -> PyTree:
        source.restart()
        # A task's size in bytes is an estimate of its running time.
        max_block_size = jax.device_count() * max(1, _EVALUATION_BLOCK_BYTES // source.task_bytes)
        block_count = math.ceil(episodes / max_block_size)
        block_size = math.ceil(episodes / block_count)
        episode_indices = np.arange(block_count * block_size).reshape(block_count, -1)
        keys = [_fold_in_each(key, block_indices) for block_indices in episode_indices]
        results: list[PyTree] = []
        meta = commit_to_device(meta)
        with closing(source.load_blocks(keys, episodes, block_size)) as blocks:
            for block_keys, block in zip(keys, blocks, strict=False):
                results[-1:] = jax.device_get(results[-1:])  # Waits for the previous block, if any.
                progress(len(results) * block_size)
                results.append(evaluate_block(block, meta, block_keys))
        return jax.tree.map(lambda *x: np.concatenate(x)[:episodes], *jax.device_get(results))

    return evaluate


_fold_in_each = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


@jax.jit
def _derive_task_keys(
    key: jax.Array, step_indices: jax.Array, task_indices: jax.Array
) -> jax.Array:
    """Returns keys of shape (steps, tasks, 2): one for the sampler and one for the loss."""
    key_indices = (2 * task_indices[:, None] + jnp.arange(2)[None]).ravel()
    keys = jax.vmap(_fold_in_each, (0, None))(_fold_in_each(key, step_indices), key_indices)
    return keys.reshape(len(step_indices), len(task_indices), 2)
