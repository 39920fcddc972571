import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.ode import odeint

from metacurv_jax.core.interpreter import (
    bind_equation,
    requires_producers,
    rewrite_primitives,
    stage_function,
)

SINE_FUNCTIONS = {
    "top_level": jax.lax.sin,
    "jit": jax.jit(lambda x: jax.lax.sin(x)),
    "checkpoint": jax.checkpoint(jax.lax.sin),
    "scan": lambda x: jax.lax.map(jax.lax.sin, x[None])[0],
    "cond": lambda x: jax.lax.cond(x > 0, jax.lax.sin, jax.lax.neg, x),
}


@pytest.mark.parametrize("name", SINE_FUNCTIONS)
def test_primitive_is_replaced_at_any_nesting_level(name):
    rewritten = rewrite_primitives(SINE_FUNCTIONS[name], {"sin": lambda _, x: x * x})
    assert rewritten(jnp.float32(3)) == 9


def test_argument_independent_equations_are_evaluated_once():
    evaluated_operands, offset = [], jnp.float32(0)

    def record_operand(eqn, x):
        evaluated_operands.append(float(x))
        return bind_equation(eqn, x)

    staged = stage_function(
        lambda x: jax.lax.cos(x) + jax.lax.cos(offset), offset, replacements={"cos": record_operand}
    )
    staged(jnp.float32(1))
    staged(jnp.float32(2))
    assert evaluated_operands == [0, 1, 2]


def test_get_uses_lists_outputs_and_each_operand():
    staged = stage_function(lambda x, unused: (jax.lax.mul(x, x), x), 1.0, 2.0, replacements={})
    assert [eqn and eqn.primitive.name for eqn in staged.get_uses(0)] == [None, "mul", "mul"]
    assert staged.get_uses(1) == []


def test_replacement_can_look_up_producer_of_operand():
    @requires_producers
    def cancel_exponential(get_producer, eqn, _):
        producer, operands = get_producer(eqn.invars[0])
        assert producer.primitive.name == "exp"
        return operands[0]

    rewritten = rewrite_primitives(
        lambda x: jax.lax.log(jax.lax.exp(x)), {"log": cancel_exponential}
    )
    assert rewritten(jnp.float32(1000)) == 1000  # Without the replacement, exp overflows.


def test_custom_vjp_can_index_a_constant_operand_with_a_tracer():
    def compute_loss(rate):
        solution = odeint(lambda y, t, rate: rate * y, jnp.ones(1), jnp.array([0.0, 0.5]), rate)
        return solution[-1, 0]

    # A replacement makes the interpreter enter the `jit` around `odeint`'s `custom_vjp`.
    rewritten = rewrite_primitives(compute_loss, {"mul": bind_equation})
    assert jax.jit(jax.grad(rewritten))(2.0) == pytest.approx(0.5 * math.e, rel=1e-4)
