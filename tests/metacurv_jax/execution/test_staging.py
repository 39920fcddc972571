"""The staged passes of a training step share their common operations."""

import metacurv_jax as mc
from metacurv_jax.core.interpreter import iterate_equations
from tests.metacurv_jax.execution.helpers import trace_mlp_step


def test_one_step_shot_adds_one_query_pass_and_its_derivative():
    def count_products(**method_options):
        jaxpr = trace_mlp_step(mc.method("maml", **method_options), low_rank=False).jaxpr.jaxpr
        return sum(eqn.primitive.name == "dot_general" for eqn in iterate_equations(jaxpr))

    added_product_count = count_products(steps=3, shot=mc.Shot()) - count_products(steps=3)
    assert added_product_count == count_products(steps=0)
