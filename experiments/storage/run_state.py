"""The state that a checkpoint holds. `schema` maps its field names to the stored keys."""

from typing import NamedTuple

import jax
import numpy as np

import metacurv_jax as mc
from metacurv_jax.core.types import PyTree

BEST_CHECKPOINT_COUNT = 3


class BestCheckpoints(NamedTuple):
    """The meta-parameters with the best validation scores, best first.

    Attributes:
        meta: The meta-parameters, stacked on a leading axis of size `BEST_CHECKPOINT_COUNT`.
            A leaf that is the same in all used entries, such as a frozen weight, is a broadcast
            view of one array.
        steps: The step of each entry, shape `(BEST_CHECKPOINT_COUNT,)`. -1 marks an unused entry.
        scores: The validation score of each entry, of the same shape. Higher is better.
    """

    meta: mc.MetaParams
    steps: np.ndarray
    scores: np.ndarray

    def add(self, meta: mc.MetaParams, step: int, score: float) -> "BestCheckpoints":
        """Inserts a candidate by rank, and drops the worst entry.

        Args:
            meta: The candidate, without the leading axis.
            step: Its step. Among equal scores, the later step ranks higher.
            score: Its validation score. NaN ranks lowest.

        Returns:
            The updated copy.
        """
        steps = np.append(self.steps, step)
        scores = np.append(self.scores, np.nan_to_num(score, nan=-np.inf))
        if step and scores[-1] >= scores.max(where=steps == 0, initial=-np.inf):
            # The untrained start must not remain, or it would join the ensemble.
            scores[steps == 0], steps[steps == 0] = -np.inf, -1
        order = np.lexsort((-steps, -scores))[:BEST_CHECKPOINT_COUNT]

        def insert_leaf(stack: np.ndarray, leaf: jax.Array) -> np.ndarray:
            if self.has_only(stack, leaf):
                return _repeat_without_copy(np.array(leaf))
            return np.stack([*stack, leaf])[order]

        stacked = jax.tree.map(insert_leaf, self.meta, meta)
        return BestCheckpoints(stacked, steps[order], scores[order])

    def has_only(self, stack: np.ndarray, leaf: PyTree) -> bool:
        """Returns whether each used entry of `stack`, a leaf of `meta`, has the bits of `leaf`."""
        entries = [stack[index] for index in np.flatnonzero(self.steps >= 0)]
        content = np.asarray(leaf).tobytes()
        return all(entry.tobytes() == content for entry in entries)

    def get_ranked_params(self) -> list[mc.MetaParams]:
        """Returns the meta-parameters of the used entries as device arrays, best first.

        A leaf that is the same in all entries is one array.
        """
        indices = np.flatnonzero(self.steps >= 0)

        def unstack(stack: np.ndarray) -> list[jax.Array]:
            if stack.strides[0] == 0:
                return [jax.device_put(stack[0])] * len(indices)
            return [jax.device_put(stack[index]) for index in indices]

        stacks, structure = jax.tree.flatten(self.meta)
        columns = list(map(unstack, stacks))
        return [
            jax.tree.unflatten(structure, [column[rank] for column in columns])
            for rank in range(len(indices))
        ]


class RunState(NamedTuple):
    """The state that a run needs in order to resume.

    Attributes:
        phase: The index of the current training phase.
        state: The outer loop's state. `state.step` counts from the start of the phase.
        best: The phase's best meta-parameters.
        validated: The last validated step of the phase, or -1.
        seconds: The run's elapsed time, over all launches and phases.
    """

    phase: int
    state: mc.State
    best: BestCheckpoints
    validated: int
    seconds: float

    @classmethod
    def create(cls, state: mc.State, phase: int = 0, seconds: float = 0.0) -> "RunState":
        """Creates the state at the start of a phase.

        Args:
            state: The outer loop's initial state. Its leaves may be abstract.
            phase: The index of the phase.
            seconds: The elapsed time of the earlier phases.

        Returns:
            A state without any validated step.
        """
        count = BEST_CHECKPOINT_COUNT
        stacked = jax.tree.map(
            lambda x: np.broadcast_to(np.zeros((), x.dtype), (count, *x.shape)), state.meta
        )
        best = BestCheckpoints(stacked, np.full(count, -1), np.full(count, -np.inf))
        return cls(phase, state, best, -1, seconds)

    @property
    def step(self) -> int:
        """The number of completed steps of the current phase."""
        return int(self.state.step)

    def find_redundant_leaves(self) -> mc.MetaParams:
        """Returns, for each leaf of `best.meta`, whether it only repeats that of `state.meta`."""
        return jax.tree.map(self.best.has_only, self.best.meta, self.state.meta)

    def drop_best_leaves(self, mask: mc.MetaParams) -> "RunState":
        """Returns a copy in which `best.meta` has None at each leaf where `mask` is true."""
        stacked = jax.tree.map(lambda drop, stack: None if drop else stack, mask, self.best.meta)
        return self._replace(best=self.best._replace(meta=stacked))

    def fill_best_leaves(self) -> "RunState":
        """Returns a copy in which each dropped leaf of `best.meta` is a view of `state.meta`."""
        stacked = jax.tree.map(
            lambda leaf, stack: _repeat_without_copy(leaf) if stack is None else stack,
            self.state.meta,
            self.best.meta,
        )
        return self._replace(best=self.best._replace(meta=stacked))


def _repeat_without_copy(leaf: PyTree) -> np.ndarray:
    return np.broadcast_to(np.asarray(leaf), (BEST_CHECKPOINT_COUNT, *np.shape(leaf)))
