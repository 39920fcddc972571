"""The training loop: blocks of compiled steps, with validation and checkpoints between them."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils

import metacurv_jax as mc
from experiments.storage import checkpoints, schema
from experiments.storage.metrics_log import MetricsWriter
from experiments.storage.run_state import RunState
from experiments.utils.file_io import AnyPath
from experiments.utils.progress_bar import ProgressBar
from experiments.utils.runtime import handle_signals
from experiments.utils.scoring import to_higher_is_better
from metacurv_jax.core.types import Metrics, PyTree

log = logging.getLogger(__name__)

# The names of the phases, which metrics.jsonl stores.
PRETRAINING = "pretraining"
TRAINING = "training"

CHECKPOINT_INTERVAL_BOUNDS = 3, 60  # In seconds.
_CHECKPOINTS_PER_PHASE = 20  # If the interval is within those bounds.
_MAX_CONSECUTIVE_SKIPS = 20
_BLOCK_SECONDS = 3.0  # It amortizes the dispatch, and bounds the latency of signal handling.

# Receives the name of the phase, the step within it, and metrics by name, such as `train.loss`.
MetricsCallback: TypeAlias = Callable[[str, int, dict[str, float]], None]


class Phase(NamedTuple):
    """One stage of training. The next phase starts from this one's best parameters.

    Attributes:
        name: `PRETRAINING` or `TRAINING`.
        step_count: The number of outer steps.
        validation_interval: The number of steps between validations.
        init_state: `init_state(meta)` returns the initial state, with random parameters if
            `meta` is None.
        train: `train(state, step_count)` returns the new state and the mean metrics.
        validate: `validate(meta, on_progress)` returns the mean metrics as `val.<name>`, and
            calls `on_progress` every few seconds.
        selection_metric: The validation metric that ranks checkpoints. With None, the latest
            checkpoints rank highest.
        max_stale_validations: The number of validations without improvement after which the
            phase ends early, or 0 for no limit.
    """

    name: str
    step_count: int
    validation_interval: int
    init_state: Callable[[mc.MetaParams | None], mc.State]
    train: Callable[[mc.State, int], tuple[mc.State, Metrics]]
    validate: Callable[[mc.MetaParams, Callable[[int], None]], dict[str, float]]
    selection_metric: str | None
    max_stale_validations: int = 0


def run_phases(
    phases: Sequence[Phase], workdir: AnyPath | None, on_metrics: MetricsCallback | None = None
) -> RunState:
    """Runs the phases to completion, from the latest checkpoint if there is one.

    Args:
        phases: The phases, in order.
        workdir: The directory for checkpoints and metrics, or None. Only the first process has
            one, and it broadcasts the restored state to the others.
        on_metrics: Called after each block of steps and each validation.

    Returns:
        The state at the end of the last phase.

    Raises:
        ValueError: If the checkpoint is past the last step, or the gradient stays non-finite.
        SystemExit: After SIGINT or SIGTERM, when the state has been saved.
    """
    run_state = _broadcast_run_state(_restore_or_initialize(phases, workdir))
    if run_state.step > (step_count := phases[run_state.phase].step_count):
        raise ValueError(
            f"The run is at step {run_state.step}, past train.steps={step_count}. "
            "Raise train.steps."
        )
    for index in range(run_state.phase, len(phases)):
        if index > run_state.phase:
            state = phases[index].init_state(run_state.best.get_ranked_params()[0])
            run_state = RunState.create(state, index, run_state.seconds)
        run_state = _PhaseLoop(phases[index], run_state, workdir, on_metrics).run()
    return run_state


class _PhaseLoop:
    """The mutable state of one phase while it runs."""

    def __init__(
        self,
        phase: Phase,
        run_state: RunState,
        workdir: AnyPath | None,
        on_metrics: MetricsCallback | None,
    ) -> None:
        self.phase, self.workdir, self.on_metrics = phase, workdir, on_metrics
        self.run_state = self.last_saved_state = run_state
        self.writer = MetricsWriter(workdir, phase.name, run_state.step, run_state.validated)
        self.progress_bar = ProgressBar(phase.name.capitalize(), run_state.step, phase.step_count)
        self.last_save_time = time.monotonic()
        self.start_time = self.last_save_time - run_state.seconds
        self.seconds_per_step = math.inf
        self.last_loss = math.nan
        self.signal_number = 0

    def run(self) -> RunState:
        """Trains until `_is_finished`, and returns the final state."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.writer.close)
            stack.callback(self.progress_bar.close)
            # The first validation and the first block compile. A handler would defer signals until
            # they have finished.
            if self.run_state.step == 0 and self._is_validation_due():
                self._validate()
            if not self._is_validation_due() and not self._is_finished():
                self._train_block()
            stack.enter_context(handle_signals(self._record_signal))
            stack.callback(self._save_checkpoint)
            while not self._is_finished():
                self._exit_if_signaled()
                if self._is_validation_due():
                    self._validate()
                else:
                    self._train_block()
                self._show_progress()
                if self._is_checkpoint_due():
                    self._save_checkpoint()
        self._exit_if_signaled()
        if self.run_state.step < self.phase.step_count:
            log.info(
                "Stopped at step %d, because validation no longer improves.", self.run_state.step
            )
        if self.run_state.step and self.run_state.best.steps[0] == 0:
            log.warning(
                "No %s step validated better than the start, which is kept.", self.phase.name
            )
        return self.run_state

    def _is_finished(self) -> bool:
        phase, (_, _, best, validated_step, _) = self.phase, self.run_state
        if validated_step >= phase.step_count:
            return True
        if not (phase.max_stale_validations and phase.selection_metric):
            return False
        # Later steps win ties, so a saturated score appears as equal entries, not as an old one.
        is_saturated = best.steps.min() >= 0 and best.scores[0] == best.scores[-1]
        stale_count = (validated_step - best.steps[0]) // phase.validation_interval
        is_stale = is_saturated or stale_count >= phase.max_stale_validations
        return is_stale and validated_step == self.run_state.step

    def _is_validation_due(self) -> bool:
        step, phase = self.run_state.step, self.phase
        # The untrained start is a candidate too, unless there is no metric to rank it by.
        is_periodic = step % phase.validation_interval == 0 and bool(step or phase.selection_metric)
        return (is_periodic or step == phase.step_count) and self.run_state.validated < step

    def _is_checkpoint_due(self) -> bool:
        phase_seconds = self.seconds_per_step * self.phase.step_count
        interval = np.clip(phase_seconds / _CHECKPOINTS_PER_PHASE, *CHECKPOINT_INTERVAL_BOUNDS)
        return time.monotonic() - self.last_save_time > interval

    def _choose_block_length(self) -> int:
        """Returns the steps that take `_BLOCK_SECONDS`, or those until the next validation."""
        step, interval = self.run_state.step, self.phase.validation_interval
        max_step_count = min(self.phase.step_count - step, interval - step % interval)
        step_count = min(int(_BLOCK_SECONDS / self.seconds_per_step) + 1, max_step_count)
        return _broadcast_from_first_process(step_count)

    def _train_block(self) -> None:
        step_count = self._choose_block_length()
        block_start_time = time.monotonic()
        state, metrics = self.phase.train(self.run_state.state, step_count)
        self.seconds_per_step = (time.monotonic() - block_start_time) / step_count
        if int(state.skipped_in_a_row) >= min(_MAX_CONSECUTIVE_SKIPS, self.phase.step_count):
            first_skipped_step = int(state.step - state.skipped_in_a_row)
            raise ValueError(
                f"No gradient has been finite since step {first_skipped_step}. "
                "Lower inner.rate or train.rate, or set train.clip_norm, in a new --workdir."
            )
        self.run_state = self.run_state._replace(state=state, seconds=self._get_elapsed_seconds())
        values = {f"train.{name}": float(value) for name, value in metrics.items()}
        self.last_loss = values.get("train.loss", values.get("train.shot", math.nan))
        self._write_metrics(values | {"train.skipped": int(state.skipped)})

    def _validate(self) -> None:
        step, meta = self.run_state.step, self.run_state.state.deployed
        metrics = self.phase.validate(meta, lambda _: self._exit_if_signaled())
        name = self.phase.selection_metric
        score = to_higher_is_better(name, metrics[f"val.{name}"]) if name else 0
        self._write_metrics(metrics)  # If this fails, the resumed run validates again.
        self.run_state = self.run_state._replace(
            best=self.run_state.best.add(meta, step, score),
            validated=step,
            seconds=self._get_elapsed_seconds(),
        )

    def _save_checkpoint(self) -> None:
        # The state is marked as saved first, so that a failed save is not repeated on exit.
        has_changed = self.run_state is not self.last_saved_state
        self.last_saved_state = self.run_state
        if self.workdir and has_changed:
            # A checkpoint must never be ahead of the stored metrics. This also verifies the lease.
            self.writer.flush()
            checkpoints.save_checkpoint(self.workdir / schema.CHECKPOINT_DIRECTORY, self.run_state)
        self.last_save_time = time.monotonic()

    def _write_metrics(self, values: dict[str, float]) -> None:
        self.writer.write(self.run_state.step, self._get_elapsed_seconds(), values)
        if self.on_metrics:
            self.on_metrics(self.phase.name, self.run_state.step, values)

    def _show_progress(self) -> None:
        if self._is_validation_due():
            return
        status = f"loss {self.last_loss:.4f}"
        name, best_score = self.phase.selection_metric, self.run_state.best.scores[0]
        if name and math.isfinite(best_score):
            # The conversion is its own inverse.
            status += f", best validation {name} {to_higher_is_better(name, best_score):.4f}"
        self.progress_bar.update(self.run_state.step, status)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        self.signal_number = signal_number

    def _exit_if_signaled(self) -> None:
        signal_number = self.signal_number
        if jax.process_count() > 1:
            signal_number = int(multihost_utils.process_allgather(np.int32(signal_number)).max())
        if signal_number:
            hint = " Run the same command to resume." if self.workdir else ""
            log.warning("Stopping at step %d.%s", self.run_state.step, hint)
            raise SystemExit(128 + signal_number)


def _restore_or_initialize(phases: Sequence[Phase], workdir: AnyPath | None) -> RunState:
    initial_state = RunState.create(phases[0].init_state(None))
    if workdir is None:
        return initial_state
    directory = workdir / schema.CHECKPOINT_DIRECTORY
    restored_state = checkpoints.restore_checkpoint(directory, initial_state, rename_corrupt=True)
    if restored_state is None:
        return initial_state
    log.info("Resuming %s at step %d.", phases[restored_state.phase].name, restored_state.step)
    return restored_state


def _broadcast_run_state(run_state: RunState) -> RunState:
    """Sends each frozen leaf once, without its copies in `best`."""
    if jax.process_count() == 1:
        return run_state
    is_redundant = _broadcast_from_first_process(run_state.find_redundant_leaves())
    received = _broadcast_from_first_process(run_state.drop_best_leaves(is_redundant))
    return received.fill_best_leaves()


def _broadcast_from_first_process(tree: PyTree) -> PyTree:
    if jax.process_count() == 1:
        return tree

    # JAX would round a float64 score to float32, which could change the ranking of checkpoints.
    def encode_leaf(leaf: PyTree) -> np.ndarray:
        return np.frombuffer(np.asarray(leaf).tobytes(), np.uint8)

    def decode_leaf(template: PyTree, received: np.ndarray) -> PyTree:
        dtype, shape = np.asarray(template).dtype, np.shape(template)
        array = np.asarray(received, np.uint8).view(dtype).reshape(shape)
        return array.item() if np.isscalar(template) else array

    received = multihost_utils.broadcast_one_to_all(jax.tree.map(encode_leaf, tree))
    return jax.tree.map(decode_leaf, tree, received)
