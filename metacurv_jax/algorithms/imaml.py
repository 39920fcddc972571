"""iMAML (Rajeswaran et al., 2019): a proximal inner problem, and its implicit outer gradient.

The inner loop minimizes L(φ) + λ/2·‖φ − θ‖². At a minimum, φ = θ − ∇L(φ)/λ, so the outer gradient
is (I + H/λ)⁻¹ ∇L_query(φ), with H the Hessian of L at φ. No inner step is stored or differentiated.

The proximal term is in the rule, which evaluation runs too. Only training uses the strategy.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from metacurv_jax.adaptation.inner_loop import run_inner_loop
from metacurv_jax.algorithms.episode import Episode, EpisodeResult
from metacurv_jax.algorithms.objective import MethodSpec, OuterGradient
from metacurv_jax.core.array_utils import conjugate_leaves
from metacurv_jax.core.losses import Loss, compute_metrics
from metacurv_jax.core.types import PyTree
from metacurv_jax.rules import Rule

# The default of α·λ. The proximal term then shrinks φ − θ by 20% in each step, for any α.
_DEFAULT_WEIGHT_TIMES_RATE = 0.2
# I + H/λ has eigenvalues >= 1 for a convex loss. A direction whose curvature is below this bound
# ends the solve, so a step of the solver is at most 10 times as long as its residual.
_MIN_CURVATURE = 0.1
# An inner step may increase the objective by this fraction, which rounding and dropout can cause.
_OBJECTIVE_TOLERANCE = 0.01


class _AcceptedPoint(NamedTuple):
    """The last iterate that did not increase the objective, with α times its value and gradient."""

    params: PyTree
    objective: jax.Array | float
    direction: PyTree


@dataclasses.dataclass(frozen=True)
class _ProximalDescent:
    """The `transform` of the proximal rule. `ImplicitGradient` reads λ from it."""

    weight: float | None

    def get_inverse_weight(self, rate: float) -> float:
        return rate / _DEFAULT_WEIGHT_TIMES_RATE if self.weight is None else 1 / self.weight

    def __call__(self, _: PyTree, rate: float) -> optax.GradientTransformation:
        decay = _DEFAULT_WEIGHT_TIMES_RATE if self.weight is None else rate * self.weight

        def init(params: PyTree) -> PyTree:
            return params, _AcceptedPoint(params, math.inf, optax.tree.zeros_like(params)), 1.0

        # The implicit gradient does not penalize a Hessian for which steps of size α diverge, and
        # meta-training produces one. A step that increases the objective is redone at half size.
        def update(
            grads: PyTree, state: PyTree, params: PyTree = None, *, value: Any = None, **_: Any
        ) -> PyTree:
            initial_params, accepted, scale = state
            offsets = optax.tree.sub(params, initial_params)
            direction = jax.tree.map(lambda g, x: rate * g + decay * x, grads, offsets)
            penalty = decay / 2 * _compute_inner_product(offsets, offsets)
            objective = 0.0 if value is None else rate * value + penalty
            limit = accepted.objective + _OBJECTIVE_TOLERANCE * abs(accepted.objective)
            is_accepted = objective <= limit
            point = _AcceptedPoint(params, objective, direction)
            accepted = optax.tree.where(is_accepted, point, accepted)
            scale = jnp.where(is_accepted, scale, scale / 2)
            updates = jax.tree.map(
                lambda x, start, step: start - x - scale * step,
                params,
                accepted.params,
                accepted.direction,
            )
            return updates, (initial_params, accepted, scale)

        return optax.GradientTransformationExtraArgs(init, update)


def make_proximal_rule(*, proximal_weight: float | None = None) -> Rule:
    """Creates the rule φ ← φ − α·(∇L + λ·(φ − θ)), with backtracking.

    A step that increases the proximal objective is taken again, and α is halved for the task.

    Args:
        proximal_weight: λ. The default is 0.2 / α.

    Returns:
        A rule with no learned values.

    Raises:
        ValueError: If `proximal_weight` is not a positive, finite number.
    """
    is_valid = isinstance(proximal_weight, numbers.Real) and 0 < proximal_weight < math.inf
    if not (is_valid or proximal_weight is None):
        raise ValueError(f"proximal_weight must be a number > 0 or None, got {proximal_weight!r}.")
    return Rule(lambda params, rate: None, _ProximalDescent(proximal_weight))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImplicitGradient(OuterGradient):
    """The strategy that differentiates the inner problem's optimality condition.

    Attributes:
        cg_steps: The number of conjugate-gradient steps, each of which costs one product with H.
            With 0 the outer gradient is of first order.

    Raises:
        ValueError: If `cg_steps` is not an integer >= 0.
    """

    first_order: bool = dataclasses.field(default=False, init=False)
    cg_steps: int = 5

    def __post_init__(self) -> None:
        if not isinstance(self.cg_steps, numbers.Integral) or self.cg_steps < 0:
            raise ValueError(f"cg_steps must be an integer >= 0, got {self.cg_steps!r}.")

    def validate(self, method: MethodSpec) -> None:
        """Raises `ValueError` unless `method` scores only the proximal problem's solution."""
        if not isinstance(method.rule.transform, _ProximalDescent):
            raise ValueError(
                "The implicit gradient holds only at a minimum of iMAML's proximal problem, which "
                "the method's rule does not approach, and it cannot train a learned rule. Use the "
                "method imaml with its own rule (no inner optimizer and no per_step), or "
                "outer_gradient='second_order'."
            )
        if method.shot or method.loss_each_step:
            raise ValueError(
                "The implicit gradient does not pass through the inner steps, so it supports "
                f"neither shot nor loss_each_step, got shot={method.shot} and loss_each_step="
                f"{method.loss_each_step}. Use outer_gradient='second_order' instead."
            )
        if not method.steps:
            raise ValueError(
                "The implicit gradient is taken at the inner problem's solution, so steps must be "
                f">= 1, got {method.steps}."
            )

    def run_episode(
        self, episode: Episode, method: MethodSpec, task_loss: Loss, targets: PyTree, *, remat: bool
    ) -> EpisodeResult:
        """Returns a result whose loss is the query loss, with the implicit gradient."""
        problem = episode.problem
        inverse_weight = cast(_ProximalDescent, method.rule.transform).get_inverse_weight(
            method.rate
        )

        def compute_scaled_gradient(params: PyTree) -> PyTree:
            grads = conjugate_leaves(problem.value_and_grad(params, method.steps)[1])
            return optax.tree.scale(inverse_weight, grads)

        def solve_for_adjoint(params: PyTree) -> PyTree:
            # H is symmetric, so reverse mode gives Hv. It also supports a model's `custom_vjp`.
            _, pull_back = jax.vjp(compute_scaled_gradient, params)

            def multiply(vector: PyTree) -> PyTree:
                (product,) = conjugate_leaves(pull_back(conjugate_leaves(vector)))
                return optax.tree.add(vector, product)

            grads = jax.grad(lambda params: task_loss(episode.predict(params), targets))(params)
            return solve_by_conjugate_gradients(multiply, conjugate_leaves(grads), self.cg_steps)

        trajectory = _evaluate_as_constant(lambda: run_inner_loop(problem, method.steps))
        params = trajectory.final_params
        adjoint = _evaluate_as_constant(lambda: solve_for_adjoint(params))
        # Parameters that do not adapt have a gradient through both the queries and ∇L.
        outputs = episode.predict(params)
        fixed_point = optax.tree.sub(problem.initial_iterate, compute_scaled_gradient(params))
        surrogate = _compute_inner_product(adjoint, fixed_point)
        loss = task_loss(outputs, targets) + (surrogate - jax.lax.stop_gradient(surrogate))
        return EpisodeResult(
            trajectory, outputs, loss, compute_metrics(task_loss, outputs, targets)
        )


class _SolverState(NamedTuple):
    solution: PyTree
    residual: PyTree
    direction: PyTree
    squared_residual: jax.Array


def solve_by_conjugate_gradients(
    multiply: Callable[[PyTree], PyTree], rhs: PyTree, steps: int
) -> PyTree:
    """Approximates A⁻¹b for a symmetric matrix A, which need not be positive definite.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at the first direction of low or negative
    curvature. The result therefore is bounded and has a positive inner product with b.

    Args:
        multiply: `multiply(v)` returns Av.
        rhs: The pytree b.
        steps: The number of products with A. It is fixed, so that tasks under `vmap` are
            independent; steps after convergence or after the stop change nothing.

    Returns:
        The last iterate, starting from 0, or b if no step was taken.
    """

    def run_step(_: jax.Array, state: _SolverState) -> _SolverState:
        solution, residual, direction, squared_residual = state
        product = multiply(direction)
        curvature = _compute_inner_product(direction, product)
        min_curvature = _MIN_CURVATURE * _compute_inner_product(direction, direction)
        step_size = squared_residual / curvature
        solution = optax.tree.add_scale(solution, step_size, direction)
        residual = optax.tree.add_scale(residual, -step_size, product)
        new_squared_residual = _compute_inner_product(residual, residual)
        direction = optax.tree.add_scale(
            residual, new_squared_residual / squared_residual, direction
        )
        new_state = _SolverState(solution, residual, direction, new_squared_residual)
        # An unchanged state fails this test again in each later step.
        is_valid = (curvature > min_curvature) & (squared_residual > 0)
        return optax.tree.where(is_valid, new_state, state)

    state = _SolverState(optax.tree.zeros_like(rhs), rhs, rhs, _compute_inner_product(rhs, rhs))
    solution = jax.lax.fori_loop(0, steps, run_step, state).solution
    return optax.tree.where(_compute_inner_product(solution, solution) > 0, solution, rhs)


def _compute_inner_product(lhs: PyTree, rhs: PyTree) -> jax.Array:
    """Returns the real inner product, in which a complex number is a pair of real numbers."""
    return jnp.real(optax.tree.vdot(lhs, rhs))


def _evaluate_as_constant(function: Callable[[], PyTree]) -> PyTree:
    """Calls `function` with `stop_gradient` on every array that it closes over.

    `stop_gradient` on the result would discard the derivative only after JAX had traced it.
    """
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    constants = jax.lax.stop_gradient(list(closed_jaxpr.consts))
    results = core.jaxpr_as_fun(core.ClosedJaxpr(closed_jaxpr.jaxpr, constants))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
