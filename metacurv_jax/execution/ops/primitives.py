"""Registers multilinear JAX primitives that are closed under differentiation.

JAX differentiates a primitive by its rules and never traces its implementation for that. The
implementation may therefore use loops and special cases, and derivatives of every order are as
fast as the first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metacurv_jax.core.backends import POLICIES
from metacurv_jax.core.types import Shape


def define_linear_primitive(
    primitive: Primitive,
    *,
    compute_fn: Callable[..., jax.Array],
    shape_fn: Callable[..., Shape],
    transpose_fns: tuple[Callable[..., jax.Array], ...],
    batch_fn: Callable[..., jax.Array],
    integer_operand_count: int = 0,
) -> None:
    """Registers the evaluation, differentiation, batching and lowering rules of `primitive`.

    Every callback also receives the primitive's parameters as keyword arguments.

    Args:
        primitive: A primitive with one result, linear in each of its floating-point operands.
        compute_fn: `compute_fn(*operands, platform=)` returns the result, in the first operand's
            dtype. `platform` is the lowering platform, or None for JAX's default.
        shape_fn: `shape_fn(*operands)` returns the shape of the result.
        transpose_fns: One function for each linear operand. `transpose_fn(cotangent,
            *other_operands)` returns the cotangent of that operand.
        batch_fn: `batch_fn(*operands, is_mapped)` returns the results stacked on axis 0. Operand
            `i` has the mapped axis at position 0 if `is_mapped[i]` is true.
        integer_operand_count: The number of trailing operands that have no derivative.
    """

    def evaluate_abstractly(first_operand: Any, *other_operands: Any, **params: Any) -> Any:
        # `update` preserves the mesh axes over which the operand varies under `shard_map`.
        sharding = first_operand.sharding.update(spec=jax.P())
        shape = shape_fn(first_operand, *other_operands, **params)
        return first_operand.update(shape=shape, sharding=sharding, weak_type=False)

    def jvp_rule(index: int, tangent: Any, *operands: Any, **params: Any) -> Any:
        return primitive.bind(*operands[:index], tangent, *operands[index + 1 :], **params)

    def transpose_rule(cotangent: Any, *operands: Any, **params: Any) -> Any:
        cotangents: list[Any] = [None] * len(operands)
        if not isinstance(cotangent, ad.Zero):
            index = list(map(ad.is_undefined_primal, operands)).index(True)
            other_operands = *operands[:index], *operands[index + 1 :]
            cotangents[index] = transpose_fns[index](cotangent, *other_operands, **params)
        return cotangents

    def batch_rule(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
        pairs = zip(operands, axes, strict=True)
        operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return batch_fn(*operands, [axis is not None for axis in axes], **params), 0

    primitive.def_impl(functools.partial(compute_fn, platform=None))
    primitive.def_abstract_eval(evaluate_abstractly)
    jvp_rules = (functools.partial(jvp_rule, index) for index in range(len(transpose_fns)))
    ad.defjvp(primitive, *jvp_rules, *[None] * integer_operand_count)
    ad.primitive_transposes[primitive] = transpose_rule
    batching.primitive_batchers[primitive] = batch_rule
    for platform in (None, *POLICIES):
        lowering = mlir.lower_fun(
            functools.partial(compute_fn, platform=platform), multiple_results=False
        )
        mlir.register_lowering(primitive, lowering, platform=platform)


def broadcast_unmapped(operands: list[jax.Array], is_mapped: list[bool]) -> list[jax.Array]:
    """Broadcasts the unmapped operands of a batching rule along the mapped axis.

    Args:
        operands: Arrays of shape `(axis_size, ...)` if they are mapped, else of any shape.
        is_mapped: One flag for each operand. At least one is true.

    Returns:
        The operands, each of shape `(axis_size, ...)`.
    """
    axis_size = operands[is_mapped.index(True)].shape[0]
    return [
        operand if has_axis else jax.lax.broadcast(operand, (axis_size,))
        for operand, has_axis in zip(operands, is_mapped, strict=True)
    ]
