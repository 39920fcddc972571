"""The outer step: tasks → outer loss → mean over tasks and devices → Optax."""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from metacurv_jax.adaptation import masks
from metacurv_jax.algorithms.methods import Method
from metacurv_jax.algorithms.objective import Objective
from metacurv_jax.core.backends import get_policy
from metacurv_jax.core.manual_axes import average_over_shards
from metacurv_jax.core.tree_utils import FROZEN_STATE_KEY
from metacurv_jax.core.types import MetaParams, Metrics, PyTree, Task
from metacurv_jax.execution.chunking import choose_chunk_size, sum_in_chunks
from metacurv_jax.execution.options import Execution
from metacurv_jax.training.optimizers import AverageState

# Maps one row of `task_inputs` to a task and the random key for its loss.
SampleTaskFn: TypeAlias = Callable[[PyTree], tuple[PyTree, jax.Array]]
# Sums a pytree over all devices.
AllReduceFn: TypeAlias = Callable[[PyTree], PyTree]

_MAX_PACKED_CPU_SIZE = 2**14  # Copying so few values costs less than a reduction for each leaf.


class State(NamedTuple):
    """The training state between two outer steps. Checkpoints store its field names.

    Attributes:
        step: The number of outer steps so far, including skipped steps.
        meta: The meta-parameters.
        optimizer: The state of the outer optimizer.
        skipped: The number of steps that were skipped because their gradient was not finite.
        skipped_in_a_row: The number of consecutive skipped steps, up to the latest step.
    """

    step: jax.Array
    meta: MetaParams
    optimizer: optax.OptState
    skipped: jax.Array
    skipped_in_a_row: jax.Array

    @property
    def deployed(self) -> MetaParams:
        """The meta-parameters for evaluation: `meta`, or its moving average with `with_average`.

        Raises:
            ValueError: If `with_average` is nested in another transformation.
        """
        if isinstance(self.optimizer, AverageState):
            return masks.merge_leaves(self.optimizer.average, self.meta)
        if optax.tree.get_all_with_path(self.optimizer, AverageState.__name__):
            raise ValueError(
                "with_average is nested in another transformation, so it does not receive the "
                "final updates. Make it the outermost transformation of the optimizer."
            )
        return self.meta

    def advance_step(
        self, meta: MetaParams, optimizer: optax.OptState, skip_update: jax.Array
    ) -> "State":
        """Increments `step`, and either applies or skips an update.

        Args:
            meta: The updated meta-parameters.
            optimizer: The updated state of the outer optimizer.
            skip_update: A boolean scalar. If true, `meta` and `optimizer` are discarded, and the
                step is counted as skipped.

        Returns:
            The state after the step.
        """
        meta, optimizer = optax.tree.where(
            skip_update, (self.meta, self.optimizer), (meta, optimizer)
        )
        skipped_in_a_row = (self.skipped_in_a_row + 1) * skip_update
        return State(self.step + 1, meta, optimizer, self.skipped + skip_update, skipped_in_a_row)


def _identity(tree: PyTree) -> PyTree:
    return tree


def _has_frozen_state(params: PyTree) -> bool:
    return isinstance(params, Mapping) and FROZEN_STATE_KEY in params


@dataclasses.dataclass(frozen=True, eq=False)
class OuterLoop(abc.ABC):
    """The training functions of a learner, which are the same for every objective.

    Attributes:
        method: The meta-learning method.
        optimizer: The outer optimizer for θ and the rule's values.
        execution: The options for speed and memory.
    """

    method: Method
    optimizer: optax.GradientTransformation
    execution: Execution

    @property
    @abc.abstractmethod
    def objective(self) -> Objective:
        """The objective that computes the outer loss of one task."""

    def init(self, key: jax.Array, task: PyTree, meta: MetaParams | None = None) -> State:
        """Initializes the training state.

        Args:
            key: The random key for the model's initializers.
            task: One example task, which determines the shapes.
            meta: Meta-parameters to use instead of a random initialization. If they lack the
                rule's values or the model's frozen state, those are initialized.

        Returns:
            The state at step 0.

        Raises:
            ValueError: If the method's masks or rule are invalid for the model.
        """
        meta = self.objective.init(key, task) if meta is None else self._complete(meta, key, task)
        zero = jnp.zeros((), jnp.int32)
        optimizer_state = self.optimizer.init(self._select_learnable(meta, task))
        return State(zero, meta, optimizer_state, zero, zero)

    def step(self, state: State, tasks: PyTree, key: jax.Array) -> tuple[State, Metrics]:
        """Takes one outer step on a batch of tasks.

        Under `jax.shard_map`, the batch is that of all devices on which `state` is replicated.

        Args:
            state: The state before the step.
            tasks: Stacked tasks, with leaves of shape (tasks, ...).
            key: The random key for the losses.

        Returns:
            The state after the step, and the mean of each metric over the tasks.
        """
        task_count = len(jax.tree.leaves(tasks)[0])
        chex.assert_tree_shape_prefix(tasks, (task_count,))
        task_inputs = tasks, jax.random.split(key, task_count)
        weights = jnp.ones(task_count) / task_count
        return self.step_on_shard(state, task_inputs, weights, _identity, average_over_shards)

    def step_on_shard(
        self,
        state: State,
        task_inputs: PyTree,
        weights: jax.Array,
        sample_task_fn: SampleTaskFn,
        all_reduce_fn: AllReduceFn,
    ) -> tuple[State, Metrics]:
        """Takes one outer step, of which this device computes one shard of the tasks.

        Args:
            state: The state before the step.
            task_inputs: The arguments of `sample_task_fn`, with leaves of shape (tasks, ...).
            weights: The weight of each task, of shape (tasks,). They sum to 1 over all devices.
            sample_task_fn: Maps one row of `task_inputs` to a task and its random key.
            all_reduce_fn: Sums a pytree over all devices.

        Returns:
            The state after the step, and the weighted sum of each metric over all devices' tasks.
        """
        shard_sums = self.gradient(state.meta, task_inputs, weights, sample_task_fn)
        grads, metrics = all_reduce_fn(shard_sums)
        return self.apply_gradients(state, grads), metrics

    def gradient(
        self,
        meta: MetaParams,
        task_inputs: PyTree,
        weights: jax.Array,
        sample_task_fn: SampleTaskFn = _identity,
    ) -> tuple[MetaParams, Metrics]:
        """Computes the weighted sums of the outer gradient and of the metrics over tasks.

        Args:
            meta: The meta-parameters.
            task_inputs: The arguments of `sample_task_fn`, with leaves of shape (tasks, ...). By
                default, a pair of stacked tasks and their random keys.
            weights: The weight of each task, of shape (tasks,).
            sample_task_fn: Maps one row of `task_inputs` to a task and its random key.

        Returns:
            The gradient, which is None at each frozen leaf of `meta`, and the scalar metrics.
        """
        objective = self.objective
        example_task, _ = sample_task_fn(jax.tree.map(lambda x: x[0], task_inputs))
        learnable = self._select_learnable(meta, example_task)

        @jax.jit  # Choosing the chunk size and running the chunks then share one trace.
        def compute_task_loss(learnable: MetaParams, task_input: PyTree) -> PyTree:
            return objective.loss(masks.merge_leaves(learnable, meta), *sample_task_fn(task_input))

        def compute_chunk_loss(learnable: MetaParams, chunk: PyTree, weights: jax.Array) -> PyTree:
            losses_and_metrics = jax.vmap(compute_task_loss, (None, 0))(learnable, chunk)
            return jax.tree.map(lambda x: jnp.sum(x * weights), losses_and_metrics)

        def compute_chunk_gradient(chunk: PyTree, weights: jax.Array) -> PyTree:
            return jax.grad(compute_chunk_loss, has_aux=True)(learnable, chunk, weights)

        with self.execution.activate():
            chunk_size = self.execution.chunk or choose_chunk_size(
                lambda task_input: compute_task_loss(learnable, task_input), task_inputs
            )
            return sum_in_chunks(compute_chunk_gradient, task_inputs, weights, chunk_size)

    def apply_gradients(self, state: State, grads: MetaParams) -> State:
        """Applies the outer optimizer, or skips the step if the gradient is not finite.

        Args:
            state: The state before the step.
            grads: The outer gradient as `jax.grad` defines it, which is None at each frozen leaf.

        Returns:
            The state after the step.
        """
        learnable = jax.tree.map(lambda x, g: None if g is None else x, state.meta, grads)
        # For a complex leaf, the direction of steepest ascent is the conjugate of `jax.grad`.
        grads = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)
        packed_grads: PyTree = grads
        is_small = optax.tree.size(grads) <= _MAX_PACKED_CPU_SIZE
        if is_small or get_policy(self.execution.backend).is_launch_bound:
            # One kernel packs the leaves and one checks them. The leaves' updates then all read
            # one buffer, so XLA merges those of equal shape into one kernel, for any optimizer.
            packed_grads, unpack = ravel_pytree(grads)
            packed_grads = jax.lax.optimization_barrier(packed_grads)
            grads = unpack(packed_grads)
        updates, optimizer_state = self.optimizer.update(grads, state.optimizer, learnable)
        meta = masks.merge_leaves(optax.apply_updates(learnable, updates), state.meta)
        is_finite = jnp.isfinite(optax.tree.norm(packed_grads, squared=True))
        return state.advance_step(meta, optimizer_state, skip_update=~is_finite)

    def _complete(self, meta: MetaParams, key: jax.Array, task: PyTree) -> MetaParams:
        """Adds the initial rule values and frozen state to `meta` if it lacks them."""
        shapes = jax.eval_shape(self.objective.init, key, task)
        lacks_rule = meta.rule is None and shapes.rule is not None
        lacks_state = _has_frozen_state(shapes.params) and not _has_frozen_state(meta.params)
        if not (lacks_rule or lacks_state):
            return meta
        initial_meta = self.objective.init(key, task)
        if lacks_state:
            frozen_state = initial_meta.params[FROZEN_STATE_KEY]
            warnings.warn(
                f"meta.params has no frozen state, so {sorted(frozen_state)} have their initial "
                "values. To load pretrained ones, use from_flax(module, variables=variables).",
                stacklevel=3,
            )
            meta = meta._replace(params={**meta.params, FROZEN_STATE_KEY: frozen_state})
        return meta._replace(rule=initial_meta.rule) if lacks_rule else meta

    def _select_learnable(self, meta: MetaParams, task: Task) -> MetaParams:
        """Returns `meta` with None at each leaf that the outer loop does not change."""
        mask = self.objective.get_learnable_mask(meta.params, task)
        return MetaParams(masks.select_leaves(mask, meta.params), meta.rule)
