"""Meta-Curvature (Park and Oliva, 2019): a learned, Kronecker-factored preconditioner."""

import functools
import math
from collections.abc import Mapping
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from metacurv_jax.adaptation.axis_roles import get_head_paths, get_leaf_roles
from metacurv_jax.core.tree_utils import get_coefficient_dtype, get_leaf_paths
from metacurv_jax.core.types import Path, PyTree, Shape

Variant = Literal["mc1", "mc2"]

# By default, a factor is full if it has at most `_SMALL_FULL_SIZE` rows, or at most
# `_MAX_FULL_SIZE` rows and `_MAX_ENTRY_RATIO` times as many entries as its parameter.
_SMALL_FULL_SIZE = 128
_MAX_FULL_SIZE = 4096
_MAX_ENTRY_RATIO = 16

_SHAPE_MISMATCH_MESSAGE = (
    "The curvature does not match the shape of the gradient. "
    "Call init_curvature with the parameters that are being updated."
)


class Factors(struct.PyTreeNode):
    """The Kronecker factors of one parameter's curvature.

    Attributes:
        roles: One letter per axis of the parameter: `o` (output), `i` (input), `f` (filter) or `l`
            (stacked layers).
        by_role: M_o, M_i and M_f, keyed by role. Each has shape `(size, size)`, or `(size,)` if it
            is diagonal, where `size` is the product of the role's axis sizes. The `l` axes precede
            that shape. A missing factor is the identity.
    """

    roles: str = struct.field(pytree_node=False)
    by_role: dict[str, jax.Array]


def init_curvature(
    params: PyTree,
    variant: Variant = "mc2",
    *,
    roles: Mapping[str, str] | None = None,
    max_full_size: int | None = None,
) -> PyTree:
    """Creates the identity curvature for `params`.

    Args:
        params: A pytree of arrays.
        variant: `"mc2"` learns M_o, M_i and M_f. `"mc1"` fixes M_o at the identity.
        roles: Axis roles for leaves that do not follow Flax's layouts, such as
            `{"decoder/weight": "oi"}`. A learner supplies those of its model's library.
        max_full_size: A factor with more rows than this is diagonal. With None, the limit keeps
            each factor within 16 times the entries of its parameter, and is between 128 and 4096.
            For the inputs of the head it is 4096, as the paper's networks require.

    Returns:
        A pytree with the structure of `params`. It has `Factors` for each kernel, and an
        element-wise multiplier of the leaf's shape for each vector, scalar and bias. The arrays
        are float32, or float64 for a double-precision parameter.

    Raises:
        ValueError: If `variant` is unknown, `roles` does not match `params`, or `max_full_size` is
            not an integer >= 0.

    Example:
        >>> curvature = init_curvature({"kernel": jnp.zeros((3, 3, 8, 16))})
        >>> jax.tree.map(jnp.shape, curvature["kernel"].by_role)
        {'f': (9, 9), 'i': (8, 8), 'o': (16, 16)}
    """
    if variant not in ("mc1", "mc2"):
        raise ValueError(f"Unknown variant {variant!r}. Use 'mc1' or 'mc2'.")
    if max_full_size is not None and not (isinstance(max_full_size, int) and max_full_size >= 0):
        raise ValueError(f"max_full_size must be None or an integer >= 0, got {max_full_size!r}.")
    leaves, structure = jax.tree.flatten(params)
    roles_by_path = dict(
        zip(get_leaf_paths(params), get_leaf_roles(params, roles or {}), strict=True)
    )

    @functools.cache
    def get_head_kernel_paths() -> list[Path]:
        return [path for path in get_head_paths(params) if roles_by_path.get(path)]

    def is_full(path: Path, role: str, size: int, entry_count: int) -> bool:
        if max_full_size is not None:
            return size <= max_full_size
        if size > _MAX_FULL_SIZE:
            return False
        is_proportionate = size <= _SMALL_FULL_SIZE or size**2 <= _MAX_ENTRY_RATIO * entry_count
        # A head with several kernels, such as a low-rank adapter, has no exemption.
        return is_proportionate or (role == "i" and get_head_kernel_paths() == [path])

    def init_leaf(leaf: jax.Array, path: Path) -> Factors | jax.Array:
        dtype, leaf_roles = get_coefficient_dtype(leaf), roles_by_path[path]
        if not leaf_roles:
            return jnp.ones(jnp.shape(leaf), dtype)
        stack_shape = _get_role_shape(leaf.shape, leaf_roles, "l")
        by_role = {}
        # Set order differs between processes, which would change the compilation cache key.
        for role in sorted(set(leaf_roles) - set("lo" if variant == "mc1" else "l")):
            size = math.prod(_get_role_shape(leaf.shape, leaf_roles, role))
            if is_full(path, role, size, leaf.size // math.prod(stack_shape)):
                by_role[role] = jax.lax.broadcast(jnp.eye(size, dtype=dtype), stack_shape)
            else:
                by_role[role] = jnp.ones((*stack_shape, size), dtype)
        return Factors(leaf_roles, by_role)

    return jax.tree.unflatten(structure, map(init_leaf, leaves, roles_by_path))


def scale_by_curvature(curvature: PyTree) -> optax.GradientTransformation:
    """Preconditions each gradient G as MC(G) = G ×₃ M_f ×₂ M_i ×₁ M_o.

    Like Optax's `scale_by_*` transformations, it does not negate the gradient, so chain it with an
    optimizer.

    Args:
        curvature: A pytree with the structure and shapes of the result of `init_curvature`.

    Returns:
        A stateless transformation that is differentiable with respect to `curvature`. Its `update`
        raises `AssertionError` if the shape of a gradient does not match `curvature`.

    Example:
        >>> params = {"kernel": jnp.ones((2, 1))}
        >>> rule = optax.chain(scale_by_curvature(init_curvature(params)), optax.sgd(0.5))
        >>> rule.update(params, rule.init(params))[0]["kernel"].tolist()
        [[-0.5], [-0.5]]

    Reference:
        Park and Oliva, Meta-Curvature, NeurIPS 2019, equation 3.
    """

    def is_masked(node: PyTree) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    def scale_leaf(gradient: PyTree, factors: PyTree) -> PyTree:
        return gradient if is_masked(gradient) else precondition(gradient, factors)

    return optax.stateless(
        lambda updates, _: jax.tree.map(scale_leaf, updates, curvature, is_leaf=is_masked)
    )


@functools.singledispatch
def precondition(gradient: PyTree, factors: Factors | jax.Array) -> PyTree:
    """Computes MC(G) for one leaf.

    Other gradient representations, such as the low-rank one, register their implementations with
    `precondition.register`.

    Args:
        gradient: The gradient G of one parameter.
        factors: The parameter's `Factors`, or an element-wise multiplier of the same rank as
            `gradient` that broadcasts to it.

    Returns:
        The preconditioned gradient, with the shape and dtype of `gradient`.

    Raises:
        AssertionError: If `factors` does not match the shape of `gradient`.
    """
    dtype = jnp.result_type(gradient)
    if not isinstance(factors, Factors):
        allowed_sizes = tuple({1, size} for size in jnp.shape(gradient))
        chex.assert_shape(factors, allowed_sizes, custom_message=_SHAPE_MISMATCH_MESSAGE)
        return (gradient * factors).astype(dtype)
    chex.assert_rank(gradient, len(factors.roles), custom_message=_SHAPE_MISMATCH_MESSAGE)
    if "l" in factors.roles:
        axis, layer_roles = factors.roles.index("l"), factors.roles.replace("l", "", 1)
        return jax.vmap(precondition, (axis, 0), axis)(gradient, factors.replace(roles=layer_roles))
    for role, factor in sorted(factors.by_role.items()):
        gradient = _compute_mode_product(gradient, factor, factors.roles, role)
    return gradient.astype(dtype)


def _compute_mode_product(tensor: jax.Array, factor: jax.Array, roles: str, role: str) -> jax.Array:
    """Multiplies every fiber of `tensor` along the axes of `role` by `factor`."""
    if factor.size == 1:  # A multiple of the identity applies to axes of any size.
        return tensor * factor.reshape(())
    role_shape = _get_role_shape(tensor.shape, roles, role)
    chex.assert_axis_dimension(
        factor, 0, math.prod(role_shape), custom_message=_SHAPE_MISMATCH_MESSAGE
    )
    axes = list(range(len(roles)))
    role_axes = [axis for axis in axes if roles[axis] == role]
    if factor.ndim == 1:
        return jnp.einsum(tensor, axes, factor.reshape(role_shape), role_axes, axes)
    is_contiguous = role_axes == list(range(role_axes[0], role_axes[-1] + 1))
    # Under this size bound, one copy of the factor per matrix is no larger than the tensor.
    if is_contiguous and len(factor) <= math.prod(tensor.shape[role_axes[-1] + 1 :]):
        return _multiply_slices(factor, tensor, role_axes[0])
    row_axes = [axis + len(axes) for axis in role_axes]
    output_axes = [axis + len(axes) if axis in role_axes else axis for axis in axes]
    operands = [(factor.reshape(role_shape + role_shape), row_axes + role_axes), (tensor, axes)]
    # This operand order keeps the last axis last, which avoids XLA's slowest transposes.
    lhs, rhs = operands[::-1] if roles[-1] == role else operands
    return jnp.einsum(*lhs, *rhs, output_axes)


def _multiply_slices(factor: jax.Array, tensor: jax.Array, axis: int) -> jax.Array:
    """Left-multiplies each matrix whose row axes start at `axis` by `factor`, with no transpose."""
    matrices = tensor.reshape(math.prod(tensor.shape[:axis]), len(factor), -1)
    # Both branches are equal. The condition only broadcasts `factor` to the batch axes of
    # `matrices`, including those of an enclosing vmap, which XLA would transpose into the columns.
    batched_factor = jnp.where(matrices[:, :1, :1].real > 0, factor[None], factor[None])
    return (batched_factor @ matrices).reshape(tensor.shape)


def _get_role_shape(shape: Shape, roles: str, role: str) -> Shape:
    """Returns the sizes of the axes that have `role`."""
    return tuple(size for size, axis_role in zip(shape, roles, strict=True) if axis_role == role)
