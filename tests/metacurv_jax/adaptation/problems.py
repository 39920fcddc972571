"""A small nonlinear inner problem, shared by the adaptation tests."""

import jax.numpy as jnp
import optax

import metacurv_jax as mc
from tests.helpers import perturb_leaves, sample_normal


def compute_nonlinear_loss(theta):
    """Returns a loss with a nonzero Hessian, for `theta` of shape `(3, 2)`."""
    return jnp.sum(jnp.tanh(sample_normal(6, 3, seed=1) @ theta) ** 2)


def make_meta_params():
    """Returns random parameters of shape `(3, 2)` with a non-identity curvature."""
    theta = sample_normal(3, 2)
    return mc.MetaParams(theta, perturb_leaves(mc.init_curvature(theta)))


def make_curvature_rule(curvature, optimizer):
    """Returns the transformation that applies `curvature` and then `optimizer`."""
    return optax.chain(mc.scale_by_curvature(curvature), optimizer)
