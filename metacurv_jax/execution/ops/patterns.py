"""Recognizes operations in a traced program by the primitives that compute them.

The name of a jitted function is never read. A function with a custom derivative matches only if its
derivatives match too.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from metacurv_jax.core.interpreter import ProducerLookup, bind_equation

# An `_Operand`, a constant `float`, or a tuple of a primitive's name and the expressions of its
# operands (and, for a broadcast, its shape and dimensions). None is any other computation.
Expression: TypeAlias = Any

# A meta-gradient is a second derivative. One more order covers its own derivatives.
_COMPARED_DERIVATIVE_ORDER = 3
_ARITHMETIC_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}
_BODY_PARAMS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Operand(NamedTuple):
    """An operand of the equation that is being matched."""

    position: int


class View(NamedTuple):
    """A variable whose axes correspond to those of another array, the *target*.

    Attributes:
        variable: A variable of the jaxpr that is being evaluated.
        value: Its value.
        axes: For each axis of the target, the corresponding axis of `variable`, or None if the
            target's axis has size 1. Any other axis of `variable` has size 1.
    """

    variable: Any
    value: jax.Array
    axes: tuple[int | None, ...]

    @classmethod
    def from_operand(cls, eqn: JaxprEqn, value: jax.Array) -> "View":
        """Returns the view whose variable and target are the first operand of `eqn`."""
        return cls(eqn.invars[0], value, tuple(range(jnp.ndim(value))))

    def select_operand(self, eqn: JaxprEqn, operands: Sequence[Any], index: int) -> "View":
        """Returns the view of an operand of `eqn`, the element-wise producer of `variable`."""
        return View(eqn.invars[index], operands[index], self.axes)

    def skip_layout_changes(self, get_producer: ProducerLookup) -> "View":
        """Follows the producers that only permute axes, or add or remove axes of size 1."""
        eqn, operands = get_producer(self.variable)
        if eqn is None or (source_axes := _get_source_axes(eqn)) is None:
            return self
        axes = tuple(None if axis is None else source_axes.get(axis) for axis in self.axes)
        return View(eqn.invars[0], operands[0], axes).skip_layout_changes(get_producer)


def arrange_axes(array: jax.Array, axes: Sequence[int | None]) -> jax.Array:
    """Converts an array from the layout of a `View`'s variable to that of its target.

    Args:
        array: A scalar, which is unchanged, or an array with the rank of the variable.
        axes: The view's `axes`.

    Returns:
        The array, with one axis for each entry of `axes`.
    """
    if not jnp.ndim(array) or tuple(axes) == tuple(range(array.ndim)):
        return array
    order = [axis for axis in axes if axis is not None]
    order += [axis for axis in range(array.ndim) if axis not in order]
    shape = [1 if axis is None else array.shape[axis] for axis in axes]
    return jnp.transpose(array, order).reshape(shape)


class AffineMap(NamedTuple):
    """An equation that computes `x ∘ coefficient` for a sequence of arithmetic operations ∘.

    Attributes:
        operand_index: The index of `x`, which has the result's shape, among the operands.
        operations: `"add"`, `"sub"`, `"mul"` or `"div"` for each operation, in order.
        coefficients: The right operand of each operation: a scalar, or an array that broadcasts.
    """

    operand_index: int
    operations: tuple[str, ...]
    coefficients: tuple[Any, ...]


def match_affine_map(
    eqn: JaxprEqn, operands: Sequence[Any], is_coefficient: Callable[[Any], bool]
) -> AffineMap | None:
    """Matches an equation, which may be a `jit` call, against an element-wise affine map.

    Args:
        eqn: Any equation.
        operands: The values of its operands.
        is_coefficient: Returns whether a value is acceptable as a coefficient.

    Returns:
        The map, or None if the equation computes anything else or has a custom derivative.
    """

    def read_coefficient(expression: Expression) -> Any:
        match expression:
            case _Operand(index):
                return operands[index]
            case float():
                return expression
            case ("broadcast_in_dim", _Operand(index), shape, dimensions):
                return jax.lax.broadcast_in_dim(operands[index], shape, dimensions)
        return None

    def match_expression(expression: Expression) -> AffineMap | None:
        match expression:
            case _Operand(index):
                x, result = eqn.invars[index].aval, eqn.outvars[0].aval
                is_elementwise = (x.shape, x.dtype) == (result.shape, result.dtype)
                return AffineMap(index, (), ()) if is_elementwise else None
            case ("add" | "sub" | "mul" | "div" as name, lhs, rhs):
                for x, other in [(lhs, rhs), (rhs, lhs)][: 2 if name in ("add", "mul") else 1]:
                    value = read_coefficient(other)
                    if (
                        value is not None
                        and is_coefficient(value)
                        and (inner := match_expression(x))
                    ):
                        index, operations, coefficients = inner
                        return AffineMap(index, (*operations, name), (*coefficients, value))
        return None

    results = _inline_equation(eqn, list(map(_Operand, range(len(operands)))), inlined=("jit",))
    return match_expression(results[0]) if len(results) == 1 else None


@functools.partial(jax.jit, static_argnums=0)
def apply_affine_map(operations: tuple[str, ...], x: jax.Array, *coefficients: Any) -> jax.Array:
    """Applies the `operations` and `coefficients` of an `AffineMap` to an array of any shape."""
    for name, coefficient in zip(operations, coefficients, strict=True):
        x = _ARITHMETIC_OPERATORS[name](x, coefficient)
    return x


def is_relu(eqn: JaxprEqn, operands: Sequence[Any]) -> bool:
    """Checks whether an equation computes the value and the derivatives of `jax.nn.relu`.

    `jnp.maximum(x, 0)` does not, because its derivative at 0 is ½.

    Args:
        eqn: Any equation.
        operands: The values of its operands.

    Returns:
        True if the equation has one operand, and consists of the same primitives as `jax.nn.relu`.
    """
    x = _Operand(0)
    if len(operands) != 1 or _inline_equation(eqn, [x], _BODY_PARAMS) != [("max", x, 0.0)]:
        return False
    derivatives = _trace_derivatives(lambda x: bind_equation(eqn, x)[0], operands[0])
    return derivatives == _trace_relu_derivatives()


@functools.cache
def _trace_relu_derivatives() -> list[Expression]:
    return _trace_derivatives(jax.nn.relu, np.zeros(1, np.float32))


def _trace_derivatives(function: Callable[[Any], Any], x: Any) -> list[Expression]:
    """Returns the expressions of `function` and its derivatives. They contain no shapes."""

    def differentiate(x: jax.Array, tangent: jax.Array, order: int) -> Any:
        if order == 0:
            return function(x)
        return jax.jvp(lambda x: differentiate(x, tangent, order - 1), (x,), (tangent,))

    traced_fn = functools.partial(differentiate, order=_COMPARED_DERIVATIVE_ORDER)
    jaxpr = jax.make_jaxpr(traced_fn)(x, x).jaxpr
    return _inline_jaxpr(jaxpr, [_Operand(0), _Operand(1)], _BODY_PARAMS)


def _inline_jaxpr(
    jaxpr: Jaxpr, arguments: Sequence[Expression], inlined: Collection[str]
) -> list[Expression]:
    """Returns the expression of each output of `jaxpr`."""
    environment = dict(zip(jaxpr.invars, arguments, strict=True))

    def read_expression(atom: Any) -> Expression:
        if not isinstance(atom, Literal):
            return environment.get(atom)
        is_real_scalar = not atom.aval.shape and jnp.issubdtype(atom.aval.dtype, jnp.floating)
        return float(atom.val) if is_real_scalar else None

    for eqn in jaxpr.eqns:
        results = _inline_equation(eqn, list(map(read_expression, eqn.invars)), inlined)
        environment.update(zip(eqn.outvars, results, strict=True))
    return list(map(read_expression, jaxpr.outvars))


def _inline_equation(
    eqn: JaxprEqn, operands: Sequence[Expression], inlined: Collection[str]
) -> list[Expression]:
    """Returns the expression of each result, and enters the calls of the primitives `inlined`."""
    name = eqn.primitive.name
    if name in inlined:
        return _inline_jaxpr(eqn.params[_BODY_PARAMS[name]].jaxpr, operands, inlined)
    if eqn.primitive.multiple_results:
        return [None] * len(eqn.outvars)
    if name == "pvary":  # It changes only the type of a value under `shard_map`.
        return [operands[0]]
    if name == "broadcast_in_dim":
        broadcast = name, operands[0], eqn.params["shape"], eqn.params["broadcast_dimensions"]
        return [operands[0] if isinstance(operands[0], float) else broadcast]
    return [(name, *operands)]


def _get_source_axes(eqn: JaxprEqn) -> dict[int, int] | None:
    """Maps the result's axes to the operand's, or returns None if `eqn` is not a layout change."""
    name = eqn.primitive.name
    if name == "transpose":
        return dict(enumerate(eqn.params["permutation"]))
    if name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return None
    dimensions = list(eqn.params.get("broadcast_dimensions", ()))
    if dimensions != sorted(dimensions) or (name == "reshape" and eqn.params["dimensions"]):
        return None  # These forms also transpose.
    source_sizes, result_sizes = (
        {axis: size for axis, size in enumerate(atom.aval.shape) if size != 1}
        for atom in (eqn.invars[0], eqn.outvars[0])
    )
    if list(source_sizes.values()) != list(result_sizes.values()):
        return None
    return dict(zip(result_sizes, source_sizes, strict=True))
