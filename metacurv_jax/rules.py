"""Inner rules: transformations from gradients to updates, and their learned values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.adaptation.curvature import Variant, init_curvature, scale_by_curvature
from metacurv_jax.core.tree_utils import get_coefficient_dtype, get_layer_path, get_leaf_paths
from metacurv_jax.core.types import PyTree, Shape


class Rule(NamedTuple):
    """An Optax transformation that is parameterized by values that the outer loop learns.

    Attributes:
        init: `init(params, rate)` returns the initial values, given the parameters that adapt and
            the inner learning rate α.
        transform: `transform(values, rate)` returns the transformation from gradients to updates.
        keeps_rank: Whether the transformation only multiplies each gradient by scalars and applies
            `scale_by_curvature`. The low-rank path requires this. False is always correct, but
            may be slower.
    """

    init: Callable[[PyTree, float], PyTree]
    transform: Callable[[PyTree, float], optax.GradientTransformation]
    keeps_rank: bool = False


def fixed() -> Rule:
    """Creates MAML's rule, θ ← θ − α·∇L.

    Returns:
        A rule with no learned values.
    """
    return Rule(lambda params, rate: None, lambda _, rate: optax.scale(-rate), keeps_rank=True)


def layer_rates() -> Rule:
    """Creates a rule with one learned rate per layer (LayerLR).

    Returns:
        A rule whose values map each layer's name to a scalar rate, initially α. A kernel and its
        bias share one rate.
    """

    def init(params: PyTree, rate: float) -> PyTree:
        named_leaves = zip(_get_layer_names(params), jax.tree.leaves(params), strict=True)
        return {name: _init_rates((), rate, leaf) for name, leaf in named_leaves}

    def transform(rates: PyTree, _: float) -> optax.GradientTransformation:
        def update(grads: PyTree, _: PyTree) -> PyTree:
            leaf_rates = [rates[name] for name in _get_layer_names(grads)]
            return _apply_rates(jax.tree.unflatten(jax.tree.structure(grads), leaf_rates), grads)

        return optax.stateless(update)

    return Rule(init, transform, keeps_rank=True)


def weight_rates() -> Rule:
    """Creates a rule with one learned rate per weight, θ ← θ − α ∘ ∇L (Meta-SGD; Li et al., 2017).

    Returns:
        A rule whose values have the structure and shapes of the parameters, and are initially α.
    """

    def init(params: PyTree, rate: float) -> PyTree:
        return jax.tree.map(lambda leaf: _init_rates(leaf.shape, rate, leaf), params)

    def transform(rates: PyTree, _: float) -> optax.GradientTransformation:
        return optax.stateless(lambda grads, _: _apply_rates(rates, grads))

    return Rule(init, transform)


def meta_curvature(variant: Variant = "mc2", **options: Any) -> Rule:
    """Creates the Meta-Curvature rule, θ ← θ − α·MC(∇L).

    Args:
        variant: `"mc1"` or `"mc2"`, as in `init_curvature`.
        **options: `roles` and `max_full_size`, as in `init_curvature`.

    Returns:
        A rule whose values are the curvature, initially the identity.
    """
    return Rule(
        lambda params, _: init_curvature(params, variant, **options),
        lambda curvature, rate: optax.chain(scale_by_curvature(curvature), optax.scale(-rate)),
        keeps_rank=not options.get("roles"),  # The low-rank path assumes the model's own roles.
    )


def per_step(rule: Rule, steps: int) -> Rule:
    """Wraps a rule so that each inner step has separate learned values.

    Args:
        rule: The rule to wrap.
        steps: The number of copies of the values. Any further steps reuse the last copy.

    Returns:
        A rule whose values are those of `rule`, with leaves of shape `(steps, ...)`.
    """

    def init(params: PyTree, rate: float) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * steps), rule.init(params, rate))

    def transform(values: PyTree, rate: float) -> optax.GradientTransformation:
        def make_step_transform(step: jax.Array | int) -> optax.GradientTransformation:
            step_values = jax.tree.map(lambda leaf: leaf[jnp.minimum(step, len(leaf) - 1)], values)
            return rule.transform(step_values, rate)

        def init_state(params: PyTree) -> PyTree:
            return jnp.int32(0), make_step_transform(0).init(params)

        def update(grads: PyTree, state: PyTree, params: PyTree = None) -> PyTree:
            step, inner_state = state
            updates, inner_state = make_step_transform(step).update(grads, inner_state, params)
            return updates, (step + 1, inner_state)

        return optax.GradientTransformation(init_state, update)

    return Rule(init, transform, rule.keeps_rank)


def with_optimizer(rule: Rule, optimizer: Callable[[float], optax.GradientTransformation]) -> Rule:
    """Wraps a rule so that it transforms the update direction of an Optax optimizer.

    The optimizer runs first, with a learning rate of 1. In the opposite order, Adam's normalization
    would cancel a learned rate.

    Args:
        rule: The rule to wrap.
        optimizer: A function from a learning rate to an optimizer, such as `optax.adam`.

    Returns:
        A rule with the same learned values as `rule`.
    """

    def transform(values: PyTree, rate: float) -> optax.GradientTransformation:
        return optax.chain(optimizer(1.0), optax.scale(-1), rule.transform(values, rate))

    return Rule(rule.init, transform)


def _get_layer_names(tree: PyTree) -> list[str]:
    """Returns the name of each leaf's layer, in leaf order."""
    return ["/".join(get_layer_path(path)) for path in get_leaf_paths(tree)]


def _init_rates(shape: Shape, rate: float, param: jax.Array) -> jax.Array:
    """Returns an array filled with `rate`, in the dtype of the learned values for `param`."""
    return jnp.full(shape, rate, get_coefficient_dtype(param))


def _apply_rates(rates: PyTree, grads: PyTree) -> PyTree:
    """Returns the updates `-rates * grads`."""
    return jax.tree.map(lambda gradient, rate: gradient * -rate, grads, rates)
