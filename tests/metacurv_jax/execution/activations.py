"""Activations that resemble `jax.nn.relu` in name, value or derivative, but differ from it."""

import jax
import jax.numpy as jnp


def name_as_relu(function):
    """Returns a jitted function that a jaxpr calls `relu`."""

    def relu(x):
        return function(x)

    return jax.jit(relu)


def make_custom_relu(value_fn, tangent_fn, primal_fn=None):
    """Returns a `custom_jvp` that is built as `jax.nn.relu` is, from other functions."""
    relu = jax.custom_jvp(name_as_relu(value_fn))
    relu.defjvp(lambda xs, dxs: ((primal_fn or relu)(*xs), tangent_fn(*xs, *dxs)))
    return relu


def clip_below(x):
    return jnp.maximum(x, 0)


def mask_tangent(x, tangent):
    return jax.lax.select(x > 0, tangent, jnp.zeros_like(tangent))


@jax.custom_vjp
def double_cotangent(x):
    return x


double_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

STEEP_RELU = make_custom_relu(clip_below, lambda x, tangent: 2 * mask_tangent(x, tangent))
FALSE_RELUS = {
    "leaky": name_as_relu(lambda x: jnp.where(x > 0, x, 0.2 * x)),
    "not_monotonic": make_custom_relu(jnp.abs, mask_tangent),
    "half_slope_at_zero": name_as_relu(clip_below),
    "straight_through": make_custom_relu(clip_below, lambda x, tangent: tangent),
    "steep": STEEP_RELU,
    "steep_at_second_order": make_custom_relu(clip_below, mask_tangent, STEEP_RELU),
    "custom_vjp": name_as_relu(lambda x: double_cotangent(jax.nn.relu(x))),
}
