import jax.numpy as jnp
from flax import nnx

import metacurv_jax as mc
from tests.helpers import make_classification_task
from tests.metacurv_jax.networks.classifier import check_second_order_gradient


def test_nnx_model_gradient_matches_finite_differences(float64):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), jnp.tanh, nnx.Linear(16, 3, rngs=rngs))
    graph, initial_params = nnx.split(model)
    network = mc.Network(
        init=lambda key, inputs: initial_params,
        apply=lambda params, inputs, key: nnx.merge(graph, params)(inputs),
    )
    check_second_order_gradient(network, make_classification_task((16,)))
