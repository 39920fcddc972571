"""Adapts a kernel without materializing its gradient.

For inputs X (n × in) and output gradients Δ (n × out), a kernel's gradient is XᵀΔ, and
M_i (XᵀΔ) M_oᵀ = (X M_iᵀ)ᵀ (Δ M_oᵀ). The adapted kernel is therefore W + UᵀV, where U and V gain n
rows at each step, and the layer computes xW + (xUᵀ)V. No task has a separate weight matrix, and the
large products are shared by all tasks. For a convolution, X is the patch matrix.

A first layer has the same X at every step. If the rule is stateless, U is then constant, the
updates accumulate in V, and XW and XUᵀ are computed once.

`layers` views a layer in any layout as a matrix product, and `kernels` has the factored
representation. `inner_problem` selects the kernels to factor and expresses the inner loop in their
factors.
"""

from metacurv_jax.execution.low_rank.inner_problem import (
    build_low_rank_problem,
    select_low_rank_kernels,
)
from metacurv_jax.execution.low_rank.kernels import densify_kernels, extend_replacements

__all__ = [
    "build_low_rank_problem",
    "densify_kernels",
    "extend_replacements",
    "select_low_rank_kernels",
]
