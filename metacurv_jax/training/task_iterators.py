"""Reads tasks from a Python iterator, such as a generator, a Grain dataset or a `DataLoader`."""

import collections
import math
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from metacurv_jax.core.host_tasks import count_examples, to_host_task
from metacurv_jax.core.types import Task
from metacurv_jax.training.outer_loop import State


class TaskIteratorError(ValueError):
    """An iterator is exhausted, or yielded an invalid task.

    Attributes:
        state: In training, the state after the last complete step. Otherwise None.
    """

    state: State | None = None


class TaskReader:
    """Reads the tasks of an iterable in order, and checks that they all have the same shapes."""

    def __init__(self, iterable: Iterable[Any], batched: bool | None) -> None:
        """Starts to iterate.

        Args:
            iterable: Yields what `to_host_task` accepts.
            batched: Whether each item stacks several tasks along a leading axis. None infers it.
        """
        collate_name = getattr(getattr(iterable, "collate_fn", None), "__name__", None)
        if batched is None and collate_name in ("default_collate", "default_convert"):
            batched = collate_name == "default_collate"  # PyTorch's, with or without a batch size.
        self._iterable, self._iterator, self._batched = iterable, iter(iterable), batched
        self._unread_tasks = collections.deque[Task]()
        self._first_task: tuple[Any, str] | None = None  # Its types, and their description.
        self._task_count = 0

    def restart(self) -> None:
        """Returns to the first task, unless the iterable is an iterator, which continues."""
        if self._task_count and (iterator := iter(self._iterable)) is not self._iterator:
            self._iterator, self._task_count = iterator, 0
            self._unread_tasks.clear()

    def peek_task(self) -> Task:
        """Returns the next task without consuming it."""
        self._buffer_tasks(1)
        return self._unread_tasks[0]

    def prefetch_blocks(self, task_count: int, block_size: int) -> Generator[Task, None, None]:
        """Yields stacked tasks, and reads each block on a thread while the previous one is in use.

        It reads no item after the last one that it needs, so the iterator's later tasks remain.

        Args:
            task_count: The number of tasks in all blocks.
            block_size: The length of each block. The last one is padded with its last task.

        Raises:
            TaskIteratorError: If the iterator is exhausted, or a task is invalid.
        """
        with ThreadPoolExecutor(1, "prefetch_tasks") as pool:
            future = pool.submit(self._read_block, task_count, block_size)
            for index in range(1, math.ceil(task_count / block_size)):
                block = future.result()
                future = pool.submit(self._read_block, task_count - index * block_size, block_size)
                yield block
            yield future.result()

    def _read_block(self, remaining_count: int, block_size: int) -> Task:
        count = min(remaining_count, block_size)
        self._buffer_tasks(count)
        tasks = [self._unread_tasks.popleft() for _ in range(count)]
        tasks += tasks[-1:] * (block_size - count)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *tasks)

    def _buffer_tasks(self, count: int) -> None:
        while len(self._unread_tasks) < count:
            try:
                item = next(self._iterator)
            except StopIteration:
                raise TaskIteratorError(
                    f"The task iterator is exhausted after {self._task_count} tasks. Training "
                    "reads steps * tasks of them, and evaluation reads episodes. To train for "
                    "several epochs, pass itertools.chain.from_iterable(itertools.repeat(dataset))."
                ) from None
            try:
                for task in self._split_item(to_host_task(item)):
                    self._check_types(task)
                    self._unread_tasks.append(task)
                    self._task_count += 1
            except ValueError as error:
                raise TaskIteratorError(
                    f"The iterator's task at index {self._task_count} is invalid. {error}"
                ) from error

    def _split_item(self, item: Task) -> list[Task]:
        """Returns the tasks of one item."""
        if self._batched is None and _may_be_batched(item):
            raise ValueError(
                f"It may be one task or a batch of tasks, since it has {_describe_types(item)}. "
                "Pass batched=False or batched=True."
            )
        if not self._batched:
            return [item]
        leaves, structure = jax.tree.flatten(item)
        if len({len(leaf) for leaf in leaves}) != 1 or min(leaf.ndim for leaf in leaves) < 2:
            raise ValueError(
                "With batched=True, every array must have shape (tasks, examples, ...), got "
                f"{_describe_types(item)}."
            )
        return [jax.tree.unflatten(structure, rows) for rows in zip(*leaves, strict=True)]

    def _check_types(self, task: Task) -> None:
        types = [(x.shape, x.dtype) for x in jax.tree.leaves(task)], jax.tree.structure(task)
        if self._first_task is None:
            count_examples(task.support, "support")
            count_examples(task.query, "query")
            self._first_task = types, _describe_types(task)
        elif types != self._first_task[0]:
            raise ValueError(
                f"It has {_describe_types(task)}, but the first task has {self._first_task[1]}. "
                "All tasks share one compiled program, so they need the same shapes and dtypes. "
                "Pad tasks of different sizes with pad_task."
            )


def _may_be_batched(item: Task) -> bool:
    """Checks whether the arrays could have shape (tasks, examples, ...), with vectors as inputs."""
    leading_shapes = [{x.shape[:2] for x in jax.tree.leaves(batch)} for batch in item]
    return (
        all(len(shapes) == 1 for shapes in leading_shapes)
        and len({len(x) for x in jax.tree.leaves(item)}) == 1
        and any(x.ndim >= 3 for x in jax.tree.leaves(item.support.inputs))
    )


def _describe_types(task: Task) -> str:
    return ", ".join(
        f"{jax.tree_util.keystr(path)[1:]}: {leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(task)
    )
