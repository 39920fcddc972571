"""The meta-learner of policies. An outer step collects rollouts, and then trains on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from metacurv_jax import diagnostics
from metacurv_jax.adaptation import masks
from metacurv_jax.adaptation.inner_loop import InnerProblem, apply_scaled_updates, compute_iterates
from metacurv_jax.algorithms import methods
from metacurv_jax.algorithms.maml import MamlObjective
from metacurv_jax.algorithms.methods import Method
from metacurv_jax.core import types
from metacurv_jax.core.interpreter import rewrite_primitives
from metacurv_jax.core.losses import promote_to_float32
from metacurv_jax.core.types import Batch, MetaParams, Metrics, PyTree
from metacurv_jax.execution.chunking import choose_chunk_size, map_in_chunks
from metacurv_jax.execution.options import Execution
from metacurv_jax.networks.base import Network
from metacurv_jax.rl.environments import Family, Task
from metacurv_jax.rl.objective import (
    PolicyObjective,
    compute_policy_gradient_loss,
    compute_ppo_loss,
    compute_return_metrics,
)
from metacurv_jax.rl.policies import Distribution
from metacurv_jax.rl.rollouts import sample_rollouts
from metacurv_jax.training.optimizers import make_default_optimizer
from metacurv_jax.training.outer_loop import AllReduceFn, OuterLoop, SampleTaskFn, State


@dataclasses.dataclass(frozen=True)
class Settings:
    """The hyperparameters that reinforcement learning adds to a method.

    Attributes:
        rollouts: The number of rollouts for each inner step, and for the adapted policy.
        discount: The discount factor of the advantages. Reported returns are not discounted.
        credit: The discount of an action's effect on later time steps, in the second derivative of
            the inner loss. 0 is ProMP's low-variance estimator, and 1 is DiCE, which is unbiased.
        epochs: The number of outer optimizer updates on the rollouts of one outer step.
        clip: PPO's limit on the relative change of an action's probability.
        kl_weight: The weight of the KL penalty on a change of the policy before adaptation.

    Raises:
        ValueError: If `rollouts` < 2, `epochs` < 1, or `discount` or `credit` is not in [0, 1].
    """

    rollouts: int = 20
    discount: float = 0.99
    credit: float = 0.0
    epochs: int = 3
    clip: float = 0.3
    kl_weight: float = 5e-4

    def __post_init__(self) -> None:
        if self.rollouts < 2:
            raise ValueError(f"rollouts must be >= 2 to fit the baseline, got {self.rollouts}.")
        if self.epochs < 1:
            raise ValueError(f"epochs must be >= 1, got {self.epochs}.")
        for name, value in (("discount", self.discount), ("credit", self.credit)):
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be in [0, 1], got {value}.")


class AdaptationStep(NamedTuple):
    """An iterate of the inner loop, with the rollouts of its policy.

    Attributes:
        step: The number of inner steps before this iterate.
        params: The parameters that adapt, with None at the other leaves.
        batch: The result of `sample_rollouts` for the policy with `params`.
    """

    step: jax.Array
    params: PyTree
    batch: Batch


@dataclasses.dataclass(frozen=True, eq=False)
class PolicyLearner(OuterLoop):
    """A meta-learner of policies as pure functions. Create it with `rl.build`.

    Attributes:
        policy: The network from observations to action distributions.
        family: The family of environments.
        settings: The hyperparameters of the rollouts and the losses.
    """

    policy: Network
    family: Family
    settings: Settings

    @property
    def objective(self) -> PolicyObjective:
        """The objective on collected rollouts."""
        policy, method, execution = self.policy, self.method, self.execution
        inner_loss = functools.partial(compute_policy_gradient_loss, credit=self.settings.credit)
        outer_loss = functools.partial(compute_ppo_loss, clip=self.settings.clip)
        return PolicyObjective(
            policy,
            outer_loss,
            method,
            execution,
            ways=0,
            batch_objective=MamlObjective(policy, inner_loss, method, execution, ways=0),
            kl_weight=self.settings.kl_weight,
        )

    def init(self, key: jax.Array, task: Task, meta: MetaParams | None = None) -> State:
        """Initializes the training state as `Learner.init` does, from a task of `family`."""
        example_batch = Batch(self.family.observe(task), None)
        return super().init(key, types.Task(example_batch, example_batch), meta)

    def step_on_shard(
        self,
        state: State,
        task_inputs: PyTree,
        weights: jax.Array,
        sample_task_fn: SampleTaskFn,
        all_reduce_fn: AllReduceFn,
    ) -> tuple[State, Metrics]:
        """Collects rollouts, and applies `settings.epochs` updates as one outer step.

        The arguments are those of `Learner.step_on_shard`. The metrics are the first epoch's.
        """

        @jax.jit
        def collect_task(task_input: PyTree) -> tuple[types.Task, jax.Array]:
            task, key = sample_task_fn(task_input)
            batches = self.collect_rollouts(state.meta, task).batch
            return types.Task(_index_tree(batches, slice(-1)), _index_tree(batches, -1)), key

        chunk_size = self.execution.chunk or choose_chunk_size(collect_task, task_inputs)
        tasks_and_keys = map_in_chunks(collect_task, task_inputs, chunk_size)

        def run_epoch(state: State, _: None) -> tuple[State, Metrics]:
            return OuterLoop.step_on_shard(
                self, state, tasks_and_keys, weights, lambda pair: pair, all_reduce_fn
            )

        final_state, metrics = jax.lax.scan(run_epoch, state, length=self.settings.epochs)
        skip_update = final_state.skipped > state.skipped  # One skipped epoch discards all epochs.
        state_after = state.advance_step(final_state.meta, final_state.optimizer, skip_update)
        return state_after, _index_tree(metrics, 0)

    def collect_rollouts(self, meta: MetaParams, task: Task) -> AdaptationStep:
        """Adapts to one task, with new rollouts before the first inner step and after each step.

        Args:
            meta: The meta-parameters.
            task: A task of `family`.

        Returns:
            The stacked iterates and their rollouts, with leaves of shape (steps + 1, ...).
        """
        settings = self.settings

        def run_policy(step: jax.Array, params: PyTree) -> AdaptationStep:
            policy_fn = self._make_policy_fn(masks.merge_leaves(params, meta.params))
            step_task = Task(task.params, jax.random.fold_in(task.key, step))
            batch = sample_rollouts(
                self.family, step_task, policy_fn, settings.rollouts, settings.discount
            )
            return AdaptationStep(step, params, batch)

        def make_batch_problem(batch: Batch) -> InnerProblem:
            objective = self.objective.batch_objective
            return objective.make_episode(meta, batch, batch.inputs, None).problem

        with self.execution.activate():
            example_problem = make_batch_problem(Batch(self.family.observe(task), None))
            rule = optax.with_extra_args_support(example_problem.rule)
            problem = InnerProblem(
                initial_iterate=run_policy(jnp.int32(0), example_problem.initial_iterate),
                value_and_grad=lambda iterate, step: make_batch_problem(
                    iterate.batch
                ).value_and_grad(iterate.params, step),
                rule=optax.GradientTransformationExtraArgs(
                    lambda iterate: rule.init(iterate.params),
                    lambda grads, state, iterate, **extra_args: rule.update(
                        grads, state, iterate.params, **extra_args
                    ),
                ),
                apply_updates=lambda iterate, updates, scale: run_policy(
                    iterate.step + 1, apply_scaled_updates(iterate.params, updates, scale)
                ),
            )
            return compute_iterates(problem, self.method.steps)

    def adapt(self, meta: MetaParams, task: Task) -> Callable[[PyTree], Distribution]:
        """Adapts to one task, and returns the adapted policy.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            task: A task of `family`.

        Returns:
            A function from observations of shape (batch, ...) to logits or a `Gaussian`.
        """
        adapted_params = _index_tree(jax.jit(self.collect_rollouts)(meta, task).params, -1)
        return self._make_policy_fn(masks.merge_leaves(adapted_params, meta.params))

    def evaluate(self, meta: MetaParams, task: Task) -> Metrics:
        """Computes the mean return of one task before and after adaptation.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            task: A task of `family`.

        Returns:
            The scalars `return_before`, `return` and `loss`, which is the negative of `return`.
        """
        rollouts = self.collect_rollouts(meta, task).batch.targets
        return compute_return_metrics(_index_tree(rollouts, 0), _index_tree(rollouts, -1))

    def diagnose(self, meta: MetaParams, task: Task) -> Metrics:
        """Computes metrics along the inner trajectory of one task.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            task: A task of `family`.

        Returns:
            `return`, of shape (steps + 1,), starting before the first step, and `cosine`, of
            shape (steps,); see `diagnostics.step_cosines`.
        """
        iterates = self.collect_rollouts(meta, task)
        returns = iterates.batch.targets.compute_mean_return()
        return {"return": returns, "cosine": diagnostics.step_cosines(iterates.params)}

    def _make_policy_fn(self, params: PyTree) -> Callable[[PyTree], Distribution]:
        apply = rewrite_primitives(self.policy.apply, self.execution.get_replacements())
        return lambda observations: promote_to_float32(
            apply(*self.execution.cast((params, observations)), None)
        )


def build(
    policy: nn.Module | Network,
    family: Family,
    method: Method | str = "mc2",
    optimizer: optax.GradientTransformation | None = None,
    *,
    settings: Settings | None = None,
    execution: Execution | None = None,
) -> PolicyLearner:
    """Builds a meta-learner of policies.

    Args:
        policy: A Linen module or a `Network` that maps observations of shape (batch, ...) to
            logits or a `Gaussian`.
        family: The family of environments. It is also the sampler for `trainer` and `evaluator`.
        method: A key of `METHODS`, or any `Method`.
        optimizer: The outer optimizer for θ and the rule's values. The default is Adam at 1e-3.
        settings: The hyperparameters of the rollouts and the losses.
        execution: The options that change the speed, but not the computed function.

    Returns:
        The learner. It has no state; `PolicyLearner.init` creates that.

    Raises:
        ValueError: If `method` is unknown or does not apply to policies: LEO, a prototype head,
            iMAML, SHOT_p, `loss_each_step`, `steps=0`, or SHOT's distance `"cross_entropy"` or
            `"mse"`.
    """
    method = methods.method(method) if isinstance(method, str) else method
    objectives = [method.objective, *method.wrappers]
    if objectives != [MamlObjective]:  # `PolicyObjective` would silently replace any other.
        raise ValueError(
            "A policy adapts its weights with MamlObjective alone, but the method's objective, "
            f"shot and head select {', '.join(objective.__name__ for objective in objectives)}. "
            "Use a method such as mc2, without a prototype head or SHOT_p."
        )
    PolicyObjective.validate(method)
    network = PolicyObjective.prepare_model(policy, "transductive")
    # A batch of rollouts has far more rows than a layer has units, so low rank is never faster.
    execution = dataclasses.replace(execution or Execution(), low_rank=False)
    optimizer = make_default_optimizer() if optimizer is None else optimizer
    return PolicyLearner(method, optimizer, execution, network, family, settings or Settings())


def _index_tree(stacked: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda x: x[index], stacked)
