"""SHOT (Lee, Yoo and Kwak, 2023): an outer loss that suppresses the inner loop's Hessian.

Two trajectories start at θ₀ with the same sum of step sizes. The *reference* takes many small
steps, and the *target* takes few large ones. Their final iterates are equal if the gradient is
constant along the trajectory, so the distance between them measures the effect of the Hessian.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.adaptation.inner_loop import InnerProblem, Trajectory, run_inner_loop
from metacurv_jax.core.array_utils import safe_sqrt
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.losses import masked_mean, square_magnitudes
from metacurv_jax.core.padding import get_logit_mask, get_query_mask
from metacurv_jax.core.types import PyTree, Task

# Maps `(target, reference)` to a scalar.
Distance: TypeAlias = Callable[[PyTree, PyTree], jax.Array]


def kl_divergence(
    target: jax.Array, reference: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Computes KL(reference ‖ target), the direction that the SHOT authors' code uses.

    Args:
        target: The target's logits, of shape `(..., classes)`.
        reference: The reference's logits, of the same shape.
        mask: The valid examples, as in `masked_mean`.

    Returns:
        The scalar mean over the leading axes.
    """
    log_target, log_reference = jax.nn.log_softmax(target), jax.nn.log_softmax(reference)
    divergences = jnp.sum(jnp.exp(log_reference) * (log_reference - log_target), axis=-1)
    return masked_mean(divergences, mask)


def soft_cross_entropy(
    target: jax.Array, reference: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Computes the cross-entropy of `target`, with `softmax(reference)` as soft labels.

    Args:
        target: The target's logits, of shape `(..., classes)`.
        reference: The reference's logits, of the same shape.
        mask: The valid examples, as in `masked_mean`.

    Returns:
        The scalar mean over the leading axes.
    """
    return masked_mean(optax.softmax_cross_entropy(target, jax.nn.softmax(reference)), mask)


def mean_squared_distance(
    target: PyTree, reference: PyTree, mask: jax.Array | None = None
) -> jax.Array:
    """Computes the mean squared difference between two pytrees.

    Args:
        target: A pytree of arrays.
        reference: A pytree with the same structure and shapes.
        mask: The valid rows of every leaf, as in `masked_mean`.

    Returns:
        The scalar mean over all elements of all leaves, accumulated in at least float32.
    """

    def sum_squared_differences(target_leaf: jax.Array, reference_leaf: jax.Array) -> jax.Array:
        squares = square_magnitudes(target_leaf - reference_leaf)
        dtype = jnp.promote_types(squares.dtype, jnp.float32)
        if mask is None:
            return jnp.sum(squares, dtype=dtype)
        return masked_mean(squares.astype(dtype), mask) * squares.size

    leaf_sums = jax.tree.map(sum_squared_differences, target, reference)
    return jnp.asarray(sum(jax.tree.leaves(leaf_sums)) / optax.tree.size(target))


def root_mean_squared_distance(
    target: PyTree, reference: PyTree, mask: jax.Array | None = None
) -> jax.Array:
    """Computes ‖target − reference‖ / √n for two pytrees of n elements.

    Args:
        target: A pytree of arrays.
        reference: A pytree with the same structure and shapes.
        mask: The valid rows of every leaf, as in `masked_mean`.

    Returns:
        The scalar distance. Its gradient is zero if the pytrees are equal.
    """
    return safe_sqrt(mean_squared_distance(target, reference, mask))


DISTANCES: dict[str, Distance] = {
    "kl": kl_divergence,
    "cross_entropy": soft_cross_entropy,
    "mse": mean_squared_distance,
    "parameter_l2": root_mean_squared_distance,  # The others compare predictions.
}


def mask_distance(distance: Distance, task: Task) -> Distance:
    """Restricts a distance to the valid queries and the present classes of a task.

    Args:
        distance: One of `DISTANCES`, or a distance between predictions that `mask_loss` accepts.
        task: The task whose queries are predicted.

    Returns:
        The restricted distance, or `distance` if it compares parameters or `task` has no masks.
    """
    query_mask = get_query_mask(task)
    if query_mask is None or distance is DISTANCES["parameter_l2"]:
        return distance

    def compute_distance(target: PyTree, reference: PyTree) -> jax.Array:
        class_mask = get_logit_mask(target, task.support)
        masked_distance = mask_loss(distance, query_mask, compares_logits=class_mask is not None)
        value = masked_distance(target, reference)
        if class_mask is not None and distance is mean_squared_distance:
            return value * len(class_mask) / jnp.sum(class_mask)  # Absent logits are equal.
        return value

    return compute_distance


@dataclasses.dataclass(frozen=True)
class Shot:
    """The settings of SHOT_r, which adds λ·D(target, reference) to the outer loss.

    The *deployed* trajectory is the method's inner loop, which is also used for evaluation. The
    *partner* is the second trajectory. The one with fewer steps is the target, and the other is
    the reference.

    Attributes:
        weight: λ. The paper uses 0.1 with several inner steps, and 1e-6 with one.
        distance: D: `"kl"`, `"cross_entropy"`, `"mse"`, `"parameter_l2"`, or a function of the
            target's and the reference's predictions. Defaults to `"kl"` for classification and to
            `"mse"` otherwise.
        partner_steps: The partner's number of steps. Defaults to 1, or to 2 if the deployed
            trajectory has one step.

    Raises:
        ValueError: If `distance` is an unknown name, or `weight` is negative or not finite.
    """

    weight: float = 0.1
    distance: str | Distance | None = None
    partner_steps: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.distance, str) and self.distance not in DISTANCES:
            raise ValueError(
                f"Unknown SHOT distance {self.distance!r}. Use one of: {', '.join(DISTANCES)}."
            )
        if isinstance(self.weight, int | float) and not 0 <= self.weight < math.inf:
            raise ValueError(f"The SHOT weight must be finite and >= 0, got {self.weight}.")

    def get_partner_step_count(self, steps: int) -> int:
        """Returns `partner_steps`, or its default.

        Args:
            steps: The number of steps of the deployed trajectory.

        Returns:
            The number of steps of the partner trajectory.

        Raises:
            ValueError: If the two numbers are equal, or either is less than 1.
        """
        default_steps = 2 if steps == 1 else 1
        partner_steps = default_steps if self.partner_steps is None else self.partner_steps
        if min(steps, partner_steps) < 1 or partner_steps == steps:
            raise ValueError(
                f"SHOT compares trajectories of different lengths, got steps={steps} and "
                f"partner_steps={partner_steps}. Use two different values that are both >= 1."
            )
        return partner_steps

    def get_distance_fn(self, classification: bool) -> Distance:
        """Resolves `distance` to a function.

        Args:
            classification: Whether the predictions are logits and the targets are integer labels.

        Returns:
            A function from `(target, reference)` to a scalar.

        Raises:
            ValueError: If `distance` compares logits and `classification` is False.
        """
        if callable(self.distance):
            return self.distance
        if self.distance in ("kl", "cross_entropy") and not classification:
            raise ValueError(
                f"The SHOT distance {self.distance!r} needs logits with integer labels. "
                "Use 'mse' or 'parameter_l2'."
            )
        return DISTANCES[self.distance or ("kl" if classification else "mse")]


@dataclasses.dataclass(frozen=True)
class ShotPretraining(Shot):
    """The settings of SHOT_p, whose only outer loss is L_SHOT, so it needs no query labels.

    Attributes:
        weight: λ, as in `Shot`.
        distance: D, as in `Shot`.
        view: `view(key, inputs)` returns a random augmentation of the query inputs. The target and
            the reference receive independent augmentations.
        projector_seed: Determines the initial weights of the reference's projector, which are the
            same for every task. Set it to the seed of the run.
        projector_rate: The rate of the projector's inner gradient steps. Defaults to the method's
            α. With 0, the projector is constant.
    """

    weight: float = 1.0
    distance: str | Distance | None = "cross_entropy"
    view: Callable[[jax.Array, PyTree], PyTree] = dataclasses.field(kw_only=True)
    projector_seed: int = dataclasses.field(default=0, kw_only=True)
    projector_rate: float | None = dataclasses.field(default=None, kw_only=True)


def compute_shot_loss(
    problem: InnerProblem,
    deployed: Trajectory,
    deployed_outputs: PyTree,
    *,
    output_fn: Callable[[PyTree], PyTree],
    distance: Distance,
    steps: int,
    partner_steps: int,
    partner_scale: float = 1,
    remat: bool = False,
) -> jax.Array:
    """Computes L_SHOT = D(target, reference), with no gradient through the reference.

    The partner reuses the first update of `deployed`, so a one-step partner needs no additional
    inner gradient.

    Args:
        problem: The inner problem of both trajectories.
        deployed: The result of `run_inner_loop(problem, steps)`.
        deployed_outputs: `output_fn(deployed.final_params)`, which the caller has already computed.
        output_fn: Maps an iterate to the predictions or parameters that `distance` compares.
        distance: The distance D.
        steps: The number of steps of `deployed`.
        partner_steps: The number of steps of the partner, whose updates are scaled by
            `steps / partner_steps`.
        partner_scale: A further factor of the partner's updates.
        remat: Whether to recompute the partner's steps in the outer backward pass.

    Returns:
        The scalar loss, not multiplied by λ.
    """
    partner = run_inner_loop(
        problem,
        partner_steps,
        scale=partner_scale * steps / partner_steps,
        first_update=deployed.first_update,
        remat=remat,
    )
    outputs = output_fn(partner.final_params), deployed_outputs
    target, reference = outputs if partner_steps < steps else outputs[::-1]
    return distance(target, jax.lax.stop_gradient(reference))
