"""The differentiable inner loop, which every method runs with different arguments."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.core.array_utils import conjugate_leaves, safe_sqrt
from metacurv_jax.core.backends import get_policy
from metacurv_jax.core.interpreter import Replacements, rewrite_primitives
from metacurv_jax.core.manual_axes import vary_like_output
from metacurv_jax.core.tree_utils import is_float
from metacurv_jax.core.types import PyTree

StepIndex = jax.Array | int

# Adam, RMSProp and norm clipping compute √(g²). At g = 0 the chain rule yields 0 · ∞ = NaN,
# although the complete update is differentiable and this term contributes 0 to its derivative.
_RULE_REPLACEMENTS: Replacements = {"sqrt": lambda _, x: safe_sqrt(x)}


def adapt(
    loss: Callable[..., jax.Array],
    params: PyTree,
    rule: optax.GradientTransformation,
    steps: int = 1,
    *,
    first_order: bool = False,
    remat: bool = False,
    key: jax.Array | None = None,
) -> PyTree:
    """Applies `steps` differentiable updates θ ← θ + rule(∇loss(θ)).

    For complex parameters, ∇loss is the conjugate of `jax.grad`, so that the updates descend. Under
    `jax.shard_map`, each device has its own ∇loss on the mesh axes over which the loss varies. On
    an axis over which `loss` has already reduced, the devices share the gradient.

    Args:
        loss: `loss(params)` returns a scalar. If `key` is set, it is called as
            `loss(params, step, key)`, with the step index and a different key at each step.
        params: The initial parameters θ, a pytree of arrays.
        rule: Any Optax transformation. Outer gradients flow to the values that it closes over.
        steps: The number of updates. Above 5, compile time does not depend on it.
        first_order: Whether to treat each ∇loss as a constant in the outer gradient. The values
            that `rule` closes over still receive gradients.
        remat: Whether to recompute steps in the outer backward pass, so that memory grows as
            √steps.
        key: A random key for `loss`.

    Returns:
        The adapted parameters, with the structure, shapes and dtypes of `params`. Integer leaves
        are unchanged.

    Raises:
        ValueError: If `steps` is negative.

    Example:
        >>> adapt(lambda x: x**2, jnp.float32(1), optax.sgd(0.25), steps=2).item()
        0.25
    """
    problem = make_inner_problem(loss, params, rule, first_order=first_order, key=key)
    return run_inner_loop(problem, steps, remat=remat).final_params


def apply_scaled_updates(params: PyTree, updates: PyTree, scale: float) -> PyTree:
    """Computes `params + scale * updates`.

    Args:
        params: A pytree of arrays.
        updates: A pytree with the structure and shapes of `params`.
        scale: A Python scalar that multiplies every update.

    Returns:
        The updated parameters, with the dtypes of `params`. Integer leaves are unchanged.
    """

    def update_leaf(leaf: jax.Array, update: jax.Array) -> jax.Array:
        if not is_float(leaf):
            return leaf
        return (leaf + (update if scale == 1 else scale * update)).astype(jnp.result_type(leaf))

    return jax.tree.map(update_leaf, params, updates)


class InnerProblem(NamedTuple):
    """The inner optimization problem of one task.

    An iterate is usually a pytree of parameters. The low-rank path uses a factored representation.

    Attributes:
        initial_iterate: The initial iterate.
        value_and_grad: `value_and_grad(iterate, step)` returns the loss and its gradient, as
            `jax.value_and_grad` does. The inner loop conjugates the gradient of a complex leaf.
        rule: The transformation from gradients to updates.
        first_order: Whether the outer gradient treats the loss and its gradient as constants.
        apply_updates: `apply_updates(iterate, updates, scale)` returns the next iterate.
    """

    initial_iterate: PyTree
    value_and_grad: Callable[[PyTree, StepIndex], tuple[jax.Array, PyTree]]
    rule: optax.GradientTransformation
    first_order: bool = False
    apply_updates: Callable[[PyTree, PyTree, float], PyTree] = apply_scaled_updates


class Trajectory(NamedTuple):
    """The result of the inner loop.

    Attributes:
        final_params: The iterate after the last update.
        first_update: The `(updates, rule_state)` of step 0, or None if there were no steps.
        records: The outputs of `record_fn`, with leaves of shape `(steps, ...)`, or None if there
            were no steps.
    """

    final_params: PyTree
    first_update: tuple[PyTree, optax.OptState] | None = None
    records: PyTree = None


def make_inner_problem(
    loss: Callable[..., jax.Array],
    params: PyTree,
    rule: optax.GradientTransformation,
    *,
    first_order: bool = False,
    key: jax.Array | None = None,
) -> InnerProblem:
    """Creates the problem of minimizing `loss`, starting from `params`.

    Args:
        loss: The scalar loss, called as in `adapt`.
        params: The initial parameters, a pytree of arrays.
        rule: The transformation from gradients to updates.
        first_order: Whether to treat each ∇loss as a constant in the outer gradient.
        key: A random key for `loss`, into which the step index is folded.

    Returns:
        The problem, whose gradient is zero for integer leaves.
    """

    def value_and_grad(params: PyTree, step: StepIndex) -> tuple[jax.Array, PyTree]:
        extra_args = () if key is None else (step, jax.random.fold_in(key, step))
        params = vary_like_output(lambda params: loss(params, *extra_args), params)
        value, grads = jax.value_and_grad(loss, allow_int=True)(params, *extra_args)
        # Optax cannot compute with the float0 gradient of an integer leaf.
        grads = jax.tree.map(lambda leaf: leaf if is_float(leaf) else jnp.zeros(leaf.shape), grads)
        return value, grads

    return InnerProblem(params, value_and_grad, rule, first_order)


def run_inner_loop(
    problem: InnerProblem,
    steps: int,
    *,
    scale: float = 1,
    first_update: tuple[PyTree, optax.OptState] | None = None,
    record_fn: Callable[[PyTree], PyTree] = lambda iterate: None,
    remat: bool = False,
) -> Trajectory:
    """Runs the inner loop.

    Args:
        problem: The loss, the initial iterate and the rule.
        steps: The number of updates.
        scale: A Python scalar that multiplies every update.
        first_update: The `first_update` of another trajectory of `problem`, which is reused
            instead of recomputed.
        record_fn: A function that is applied to the iterate after each update.
        remat: Whether to recompute steps in the outer backward pass, as in `adapt`.

    Returns:
        The final iterate, the first update and the stacked outputs of `record_fn`.

    Raises:
        ValueError: If `steps` is negative.
    """
    if steps < 0:
        raise ValueError(f"steps, the number of inner updates, must be >= 0, got {steps}.")
    if steps == 0:
        return Trajectory(problem.initial_iterate)
    rule = optax.with_extra_args_support(problem.rule)
    apply_rule = rewrite_primitives(rule.update, _RULE_REPLACEMENTS)

    def compute_update(iterate: PyTree, rule_state: optax.OptState, step: StepIndex) -> PyTree:
        value, grads = problem.value_and_grad(iterate, step)
        grads = conjugate_leaves(grads)
        if problem.first_order:
            value, grads = jax.lax.stop_gradient((value, grads))
        return apply_rule(grads, rule_state, iterate, value=value)

    def run_step(carry: PyTree, step: StepIndex) -> PyTree:
        iterate, rule_state = carry
        updates, rule_state = compute_update(iterate, rule_state, step)
        iterate = problem.apply_updates(iterate, updates, scale)
        return (iterate, rule_state), record_fn(iterate)

    # Step 0 runs outside the loop. All tasks still have the same parameters there, so under vmap
    # each of its matrix products covers all tasks at once.
    if first_update is None:
        compute_first_update = jax.checkpoint(compute_update) if remat else compute_update
        first_update = compute_first_update(
            problem.initial_iterate, rule.init(problem.initial_iterate), 0
        )
    updates, rule_state = first_update
    iterate = problem.apply_updates(problem.initial_iterate, updates, scale)
    records = jax.tree.map(lambda leaf: leaf[None], record_fn(iterate))
    if steps > 1:
        scan = _select_scan(steps, remat)
        (iterate, _), loop_records = scan(run_step, (iterate, rule_state), jnp.arange(1, steps))
        records = _concatenate_trees(records, loop_records)
    return Trajectory(iterate, first_update, records)


def compute_iterates(problem: InnerProblem, steps: int) -> PyTree:
    """Computes every iterate of the inner loop, including the initial one.

    Args:
        problem: The loss, the initial iterate and the rule.
        steps: The number of updates.

    Returns:
        The iterates as one pytree, with leaves of shape `(steps + 1, ...)`.

    Raises:
        ValueError: If `steps` is negative.
    """
    initial_iterate = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], problem.initial_iterate)
    if steps == 0:
        return initial_iterate
    updated_iterates = run_inner_loop(problem, steps, record_fn=lambda iterate: iterate).records
    return _concatenate_trees(initial_iterate, updated_iterates)


def _select_scan(steps: int, remat: bool) -> Callable[..., PyTree]:
    """Returns the implementation of `lax.scan` for an inner loop of `steps` updates."""
    if remat:
        return _scan_with_remat
    return _scan_unrolled if steps <= get_policy().max_unrolled_steps else jax.lax.scan


def _scan_unrolled(step_fn: Callable[..., PyTree], carry: PyTree, indices: jax.Array) -> PyTree:
    """Scans with a Python loop, because `lax.scan` stacks its residuals even with `unroll=True`."""
    records = []
    for index in indices:
        carry, record = step_fn(carry, index)
        records.append(record)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *records)


def _scan_with_remat(step_fn: Callable[..., PyTree], carry: PyTree, indices: jax.Array) -> PyTree:
    """Scans n steps in blocks of √n, storing about 2√n carries and one step's activations."""

    def run_block(carry: PyTree, block_indices: jax.Array) -> PyTree:
        return jax.lax.scan(jax.checkpoint(step_fn), carry, block_indices)

    block_size = math.isqrt(len(indices))
    remainder_start = len(indices) // block_size * block_size
    blocks = indices[:remainder_start].reshape(-1, block_size)
    carry, records = jax.lax.scan(jax.checkpoint(run_block), carry, blocks)
    records = jax.tree.map(lambda leaf: leaf.reshape(remainder_start, *leaf.shape[2:]), records)
    if remainder_start < len(indices):
        carry, remainder_records = run_block(carry, indices[remainder_start:])
        records = _concatenate_trees(records, remainder_records)
    return carry, records


def _concatenate_trees(*trees: PyTree) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)
