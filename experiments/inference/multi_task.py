"""Prediction for many tasks of a table at once, each adapted to its own support rows.

Support sets are padded to a power of 4 and masked, so any number of tasks takes a few compilations.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import metacurv_jax as mc
from experiments.inference.input_readers import Query
from experiments.inference.predictor import Predictor
from experiments.utils import file_io

_MIN_PADDED_SIZE = 16
# The support rows of one call. This bounds the number of adapted copies of the weights.
_ROWS_PER_CALL = 1024


class TaskEstimate(NamedTuple):
    """A query's row number, its predicted target in the data's units, and its task."""

    row: str
    prediction: float
    task: str | None


class _Block(NamedTuple):
    """The row indices of one task's support set, and of at most a padded size of its queries."""

    support_rows: list[int]
    query_rows: list[int]


@dataclasses.dataclass(frozen=True)
class MultiTaskPredictor(Predictor):
    """A model that adapts to the support rows of each query's task.

    Attributes:
        predict_fn: `Learner.predict(support, inputs)` with a leading axis of tasks.
        support: The model inputs and the encoded targets of all support rows.
        row_tasks: The task of each support row.
    """

    predict_fn: Callable[[mc.MaskedBatch, np.ndarray], jax.Array]
    support: mc.Batch
    row_tasks: Sequence[str]

    def export(self, path: file_io.PathLike, *, overwrite: bool = False) -> None:
        """Raises ValueError, because an export is the model of one task."""
        raise ValueError(
            f"An export is the model of one task, but the support set has {len(self.tasks.names)} "
            f"tasks in the column {self.tasks.column!r}. Pass the rows of one task."
        )

    def _make_record(self, query: Query, outputs: np.ndarray) -> TaskEstimate:
        return TaskEstimate(query.name, float(outputs[0]), query.task)

    def _compute_outputs(self, queries: Iterator[Query]) -> Iterator[tuple[list[Query], Any]]:
        all_queries = list(queries)
        inputs = np.array([query.example for query in all_queries])
        outputs = np.empty((len(inputs), 1))
        for size, blocks in self._group_blocks_by_size(all_queries).items():
            block_count = max(1, _ROWS_PER_CALL // size)
            for start in range(0, len(blocks), block_count):
                support_rows, query_rows = zip(*blocks[start : start + block_count], strict=True)
                support_indices, support_mask = _pad_rows(support_rows, block_count, size)
                query_indices, query_mask = _pad_rows(query_rows, block_count, size)
                support_inputs, support_targets = (x[support_indices] for x in self.support)
                support = mc.MaskedBatch(support_inputs, support_targets, support_mask)
                block_outputs = np.asarray(self.predict_fn(support, inputs[query_indices]))
                query_mask[len(query_rows) :] = False
                outputs[query_indices[query_mask]] = block_outputs[query_mask]
        yield all_queries, outputs

    def _group_blocks_by_size(self, queries: Sequence[Query]) -> dict[int, list[_Block]]:
        """Each block adapts again, which costs a constant factor, as it has as many queries."""
        support_rows_by_task, blocks_by_size = _group_indices(self.row_tasks), defaultdict(list)
        for task, query_rows in _group_indices(query.task for query in queries).items():
            support_rows, size = support_rows_by_task[task], _MIN_PADDED_SIZE
            while size < len(support_rows):
                size *= 4
            for start in range(0, len(query_rows), size):
                blocks_by_size[size].append(_Block(support_rows, query_rows[start : start + size]))
        return blocks_by_size


def _group_indices(tasks: Iterable[str | None]) -> dict[str | None, list[int]]:
    indices_by_task = defaultdict(list)
    for index, task in enumerate(tasks):
        indices_by_task[task].append(index)
    return indices_by_task


def _pad_rows(row_lists: Sequence[list[int]], count: int, size: int) -> tuple[Any, Any]:
    """Returns indices and their mask, (count, size). The last list repeats to fill `count`."""
    indices, mask = np.zeros((count, size), int), np.zeros((count, size), bool)
    for list_index in range(count):
        rows = row_lists[min(list_index, len(row_lists) - 1)]
        indices[list_index], mask[list_index, : len(rows)] = np.resize(rows, size), True
    return indices, mask
