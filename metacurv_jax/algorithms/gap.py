"""GAP (Kang et al., 2023): a learned scale for each singular value of a kernel's gradient."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from metacurv_jax.adaptation.axis_roles import get_leaf_roles
from metacurv_jax.adaptation.curvature import Factors, precondition
from metacurv_jax.core.tree_utils import get_coefficient_dtype
from metacurv_jax.core.types import PyTree
from metacurv_jax.rules import Rule

_INITIAL_RAW_SCALE = 0.928  # The authors' value, for which softplus(2m) / 2 is 1.0006.


class SpectrumScales(struct.PyTreeNode):
    """The learned values of one kernel.

    Attributes:
        roles: One letter per axis of the kernel, as in `Factors`.
        raw_scales: The unconstrained vector m, after one axis for each axis of stacked layers.
    """

    roles: str = struct.field(pytree_node=False)
    raw_scales: jax.Array

    @property
    def scales(self) -> jax.Array:
        """The positive scales d = softplus(2m) / 2."""
        return jax.nn.softplus(2 * self.raw_scales) / 2


def make_gap_rule(
    approximate: bool = False, *, dense: bool | None = None, roles: Mapping[str, str] | None = None
) -> Rule:
    """Creates the rule θ ← θ − α·U diag(d) Uᵀ G.

    G is a kernel's gradient as a matrix with one row for each output channel. U holds its left
    singular vectors by decreasing singular value, and is a constant for the outer gradient. Every
    other parameter takes the step −α∇L.

    Args:
        approximate: Whether to replace U by the identity, which needs no decomposition.
        dense: Whether to precondition dense kernels too. None does so only if no convolution
            kernel adapts, because the rule would otherwise be MAML's.
        roles: Axis roles by leaf name, as in `init_curvature`.

    Returns:
        A rule whose values are `SpectrumScales` for each preconditioned kernel and None for any
        other leaf. Its `init` raises `ValueError` if it would precondition no kernel.

    Raises:
        ValueError: If `dense` is not a boolean or None.

    Reference:
        Kang, Hwang, Eo, Kim and Rhee, Meta-Learning with a Geometry-Adaptive Preconditioner,
        CVPR 2023.
    """
    if dense not in (None, False, True):
        raise ValueError(f"dense must be True, False or None, got {dense!r}.")

    def init_leaf(leaf: jax.Array, leaf_roles: str) -> SpectrumScales:
        *layer_shape, fan_in, fan_out = _get_matrix_shape(leaf, leaf_roles)
        shape = *layer_shape, fan_out if approximate else min(fan_in, fan_out)
        raw_scales = jnp.full(shape, _INITIAL_RAW_SCALE, get_coefficient_dtype(leaf))
        return SpectrumScales(leaf_roles, raw_scales)

    def init(params: PyTree, _: float) -> PyTree:
        leaves, structure = jax.tree.flatten(params)
        roles_by_leaf = get_leaf_roles(params, roles or {})
        is_selected = _select_kernels(roles_by_leaf, dense)
        rows = zip(leaves, roles_by_leaf, is_selected, strict=True)
        values = [init_leaf(leaf, leaf_roles) if flag else None for leaf, leaf_roles, flag in rows]
        return jax.tree.unflatten(structure, values)

    def scale_leaf(gradient: jax.Array, values: SpectrumScales | None) -> jax.Array:
        if values is None:
            return gradient
        if approximate:
            return precondition(gradient, Factors(values.roles, {"o": values.scales}))
        return _scale_singular_values(gradient, values)

    def transform(values: PyTree, rate: float) -> optax.GradientTransformation:
        scale_kernels = optax.stateless(lambda grads, _: jax.tree.map(scale_leaf, grads, values))
        return optax.chain(scale_kernels, optax.scale(-rate))

    return Rule(init, transform, keeps_rank=approximate and not roles)


def _select_kernels(roles_by_leaf: list[str], dense: bool | None) -> list[bool]:
    """Returns whether each leaf is preconditioned. A convolution kernel has a filter axis."""
    is_kernel = ["o" in roles and not set(roles).isdisjoint("if") for roles in roles_by_leaf]
    is_convolution = ["o" in roles and "f" in roles for roles in roles_by_leaf]
    includes_dense = not any(is_convolution) if dense is None else dense
    is_selected = is_kernel if includes_dense else is_convolution
    if not any(is_selected):
        remedy = "Set dense=True to precondition dense kernels" if any(is_kernel) else "Use maml"
        raise ValueError(
            f"GAP with dense={dense} preconditions none of the parameters that adapt, whose axis "
            f"roles are {roles_by_leaf}. {remedy}."
        )
    return is_selected


def _scale_singular_values(gradient: jax.Array, values: SpectrumScales) -> jax.Array:
    """Computes U diag(d) Uᵀ G for one kernel, in the shape and dtype of `gradient`."""
    axes = sorted(range(gradient.ndim), key=lambda axis: "lfio".index(values.roles[axis]))
    tensor = gradient.transpose(axes)  # The identity for Flax's layouts.
    matrix = tensor.reshape(_get_matrix_shape(gradient, values.roles)).mT
    basis = _compute_left_singular_vectors(jax.lax.stop_gradient(matrix))
    # With more rows than columns, U is not square. This form has the scale 1 on the complement of
    # U, where G has no component but its derivative does.
    scaled_basis = basis * (values.scales - 1)[..., None, :]
    matrix += jnp.einsum("...ok,...pk,...pi->...oi", scaled_basis, basis.conj(), matrix)
    return matrix.mT.reshape(tensor.shape).transpose(np.argsort(axes)).astype(gradient.dtype)


def _compute_left_singular_vectors(matrix: jax.Array) -> jax.Array:
    """Returns U of the reduced SVD, from the eigenvectors of the smaller Gram matrix."""
    matrix = matrix.astype(jnp.promote_types(matrix.dtype, jnp.float32))
    # The Gram matrix squares the entries, which could otherwise underflow or overflow.
    largest = jnp.max(jnp.abs(matrix), axis=(-2, -1), keepdims=True)
    matrix /= jnp.where(largest > 0, largest, 1)
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.conj().mT if is_tall else matrix
    gram_matrix = jnp.matmul(wide, wide.conj().mT, precision="highest")
    vectors = jnp.linalg.eigh(gram_matrix, symmetrize_input=False).eigenvectors[..., ::-1]
    if not is_tall:
        return vectors
    # GV = UΣ. Unlike a division by Σ, QR gives orthonormal columns at any rank.
    return jnp.linalg.qr(jnp.matmul(matrix, vectors, precision="highest")).Q


def _get_matrix_shape(kernel: jax.Array, roles: str) -> tuple[int, ...]:
    """Returns `(*stacked_layers, fan_in, fan_out)`."""
    layer_shape, input_shape, output_shape = (
        [size for size, role in zip(kernel.shape, roles, strict=True) if role in letters]
        for letters in ("l", "fi", "o")
    )
    return *layer_shape, math.prod(input_shape), math.prod(output_shape)
