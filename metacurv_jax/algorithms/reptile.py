"""Reptile (Nichol et al., 2018): the outer step moves θ toward the adapted parameters θ′."""

import dataclasses
from typing import ClassVar

import jax
import optax

from metacurv_jax.algorithms.episode import Episode, EpisodeResult
from metacurv_jax.algorithms.objective import MethodSpec, OuterGradient
from metacurv_jax.core.losses import Loss, promote_to_float32
from metacurv_jax.core.types import PyTree

_HINT = "Use outer_gradient='first_order' instead."


@dataclasses.dataclass(frozen=True)
class ReptileGradient(OuterGradient):
    """The strategy whose outer gradient is θ − θ′. It uses the queries only for metrics."""

    first_order: bool = True
    uses_query_loss: ClassVar[bool] = False

    def validate(self, method: MethodSpec) -> None:
        """Raises `ValueError` if `method` sets `shot` or `loss_each_step`, or has no steps."""
        if method.shot or method.loss_each_step:
            raise ValueError(
                "Reptile has no outer loss, so it supports neither shot nor loss_each_step, "
                f"got shot={method.shot} and loss_each_step={method.loss_each_step}. {_HINT}"
            )
        if not method.steps:
            raise ValueError(
                "Reptile moves toward the adapted parameters, so steps must be >= 1, "
                f"got {method.steps}. {_HINT}"
            )

    def validate_rule_values(self, rule_values: PyTree) -> None:
        """Raises `ValueError` if `rule_values` contains any array."""
        if arrays := jax.tree.leaves(rule_values):
            raise ValueError(
                "Reptile has no outer loss, so it cannot train a learned rule, but the method's "
                f"rule has {len(arrays)} learned arrays. {_HINT}"
            )

    def run_episode(
        self, episode: Episode, method: MethodSpec, task_loss: Loss, targets: PyTree, *, remat: bool
    ) -> EpisodeResult:
        """Returns a result whose loss is ½‖θ − θ′‖², in which θ′ is a constant."""
        result = super().run_episode(episode, method, task_loss, targets, remat=remat)
        initial_params = episode.get_params(episode.problem.initial_iterate)
        adapted_params = episode.get_params(result.trajectory.final_params)
        difference = optax.tree.sub(
            promote_to_float32(initial_params),
            promote_to_float32(jax.lax.stop_gradient(adapted_params)),
        )
        return result._replace(
            loss=optax.tree.norm(difference, squared=True) / 2,
            metrics=jax.lax.stop_gradient(result.metrics),
        )
