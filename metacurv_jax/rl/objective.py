"""The losses of ProMP (Rothfuss et al., 2019), on rollouts that were collected before."""

import dataclasses

import jax
import jax.numpy as jnp

from metacurv_jax.adaptation.inner_loop import StepIndex
from metacurv_jax.adaptation.shot import Distance, Shot
from metacurv_jax.algorithms.episode import Episode
from metacurv_jax.algorithms.imaml import ImplicitGradient
from metacurv_jax.algorithms.maml import MamlObjective
from metacurv_jax.algorithms.objective import MethodSpec
from metacurv_jax.core.types import AnyBatch, Batch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.rl.policies import Distribution, compute_kl_divergence, compute_log_probability
from metacurv_jax.rl.rollouts import RolloutData, compute_discounted_sums


def compute_policy_gradient_loss(
    policy: Distribution, rollouts: RolloutData, credit: float
) -> jax.Array:
    """Computes the inner loss, a surrogate whose gradient is the negative policy gradient.

    Its second derivative accounts for the effect of the policy on the sampled rollouts.

    Args:
        policy: The current action distributions, with time * rollouts rows.
        rollouts: The actions and their advantages.
        credit: The discount of an action's effect on later time steps. 1 is DiCE, which is
            unbiased, and 0 is ProMP's low-variance curvature. The values in between are Loaded
            DiCE (Farquhar et al., 2019).

    Returns:
        A scalar.
    """
    log_ratios = _compute_log_ratios(policy, rollouts)
    cumulative = compute_discounted_sums(log_ratios, credit) if credit else log_ratios
    ratio_changes = jnp.exp(cumulative) - (jnp.exp(cumulative - log_ratios) if credit else 1)
    return -jnp.sum(rollouts.weights * rollouts.advantages * ratio_changes)


def compute_ppo_loss(policy: Distribution, rollouts: RolloutData, clip: float) -> jax.Array:
    """Computes the outer loss, PPO's clipped surrogate.

    Args:
        policy: The current action distributions, with time * rollouts rows.
        rollouts: The actions and their advantages.
        clip: A probability ratio outside [1 − clip, 1 + clip] does not reduce the loss further.

    Returns:
        A scalar.
    """
    ratios = jnp.exp(_compute_log_ratios(policy, rollouts))
    clipped_ratios = ratios.clip(1 - clip, 1 + clip)
    surrogates = jnp.minimum(ratios * rollouts.advantages, clipped_ratios * rollouts.advantages)
    return -jnp.sum(rollouts.weights * surrogates)


@dataclasses.dataclass(frozen=True)
class PolicyObjective(MamlObjective):
    """ProMP's objective, for a task whose support set stacks one batch for each inner step.

    Attributes:
        batch_objective: The objective that builds the inner problem for one of those batches.
        kl_weight: The weight of the KL divergence from the policy that collected the first batch
            to the current policy before adaptation.
    """

    batch_objective: MamlObjective
    kl_weight: float

    @classmethod
    def validate(cls, method: MethodSpec) -> None:
        """Raises `ValueError` if the steps, loss or SHOT distance of `method` do not apply."""
        if method.loss_each_step or not method.steps:
            raise ValueError(
                "A policy adapts by inner steps and is evaluated after the last one, so steps must "
                f"be >= 1 and loss_each_step False, got steps={method.steps} and "
                f"loss_each_step={method.loss_each_step}. Use a method such as mc2."
            )
        if isinstance(method.gradient_strategy, ImplicitGradient):
            raise ValueError(
                "The implicit gradient (imaml) needs the minimum of one fixed support loss, but a "
                "policy collects new rollouts for each inner step. Use a method such as mc2."
            )
        if method.shot and method.shot.distance in ("cross_entropy", "mse"):
            raise ValueError(
                "shot.distance must be 'kl' or 'parameter_l2' for a policy, "
                f"got {method.shot.distance!r}."
            )

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the learnable parameters from the query batch, which has no step axis."""
        return super().get_learnable_mask(params, Task(task.query, task.query))

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the outer loss plus the KL penalty, and adds the returns to the metrics."""
        first_batch = _get_step_batch(task.support, 0)
        loss, metrics = super().loss(meta, task, key)
        episode = self.batch_objective.make_episode(meta, first_batch, first_batch.inputs, None)
        initial_policy, rollouts = (
            episode.predict(episode.problem.initial_iterate),
            first_batch.targets,
        )
        kl_penalty = _compute_mean_kl(rollouts.policy, initial_policy, rollouts)
        loss += self.kl_weight * kl_penalty
        return loss, metrics | compute_return_metrics(rollouts, task.query.targets)

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds an episode in which inner step i computes its gradient on batch i of `support`."""

        def make_step_episode(step: StepIndex) -> Episode:
            batch = _get_step_batch(support, step)
            return self.batch_objective.make_episode(meta, batch, query_inputs, None, query_mask)

        def value_and_grad(params: PyTree, step: StepIndex) -> tuple[jax.Array, PyTree]:
            return make_step_episode(step).problem.value_and_grad(params, step)

        episode = make_step_episode(0)
        return episode._replace(problem=episode.problem._replace(value_and_grad=value_and_grad))

    def _get_shot_distance_fn(self, shot: Shot, outputs: PyTree, targets: PyTree) -> Distance:
        if shot.distance in (None, "kl"):
            return lambda target, reference: _compute_mean_kl(reference, target, targets)
        return super()._get_shot_distance_fn(shot, outputs, targets)


def compute_return_metrics(before: RolloutData, after: RolloutData) -> Metrics:
    """Computes the mean undiscounted returns of one task.

    Args:
        before: The rollouts before adaptation.
        after: The rollouts after adaptation.

    Returns:
        The scalars `return_before`, `return` and `loss`, which is the negative of `return`.
    """
    mean_return = after.compute_mean_return()
    return {
        "return_before": before.compute_mean_return(),
        "return": mean_return,
        "loss": -mean_return,
    }


def _get_step_batch(batches: AnyBatch, step: StepIndex) -> Batch:
    """Returns batch `step`, or the last batch if SHOT's reference takes more steps than exist."""
    last_index = len(batches.targets.weights) - 1
    index = min(step, last_index) if isinstance(step, int) else jnp.minimum(step, last_index)
    return jax.tree.map(lambda x: x[index], batches)


def _compute_log_ratios(policy: Distribution, rollouts: RolloutData) -> jax.Array:
    """Returns log(policy / rollouts.policy) of each action, of shape (time, rollouts)."""
    new, old = (compute_log_probability(p, rollouts.actions) for p in (policy, rollouts.policy))
    return jnp.where(rollouts.weights > 0, (new - old).reshape(rollouts.weights.shape), 0)


def _compute_mean_kl(p: Distribution, q: Distribution, rollouts: RolloutData) -> jax.Array:
    return rollouts.weights.ravel() @ compute_kl_divergence(p, q)
