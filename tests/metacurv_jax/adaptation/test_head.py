import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax.adaptation.head import find_head_paths
from tests.helpers import KEY

INPUTS = jnp.ones((2, 4))
OUTPUT_PATHS = {("output", "kernel"), ("output", "bias")}


class Perceptron(nn.Module):
    has_temperature: bool = False

    @nn.compact
    def __call__(self, x):
        gain = 1
        if self.has_temperature:
            gain = jnp.exp(self.param("temperature", nn.initializers.zeros, ()))
        features = nn.relu(nn.Dense(4, name="z")(x))
        logits = nn.Dense(3, name="output")(features) * gain
        nn.Dense(2, name="unused")(features)
        return logits


def find_module_head(module):
    network = mc.from_flax(module)
    return find_head_paths(jax.eval_shape(network.init, KEY, INPUTS), network.bind_inputs(INPUTS))


@pytest.mark.parametrize("transform", [lambda cls: cls, nn.remat, nn.jit])
def test_head_is_found_inside_lifted_transforms(transform):
    assert find_module_head(transform(Perceptron)()) == OUTPUT_PATHS


def test_head_includes_a_later_temperature():
    assert find_module_head(Perceptron(True)) == {*OUTPUT_PATHS, ("temperature",)}


def test_head_is_last_applied_kernel_even_if_it_is_transformed_first():
    def forward(params):
        output_kernel = params["a"] / jnp.linalg.norm(params["a"] @ jnp.ones(4))
        return jnp.tanh(INPUTS @ params["z"]) @ output_kernel + params["bias"]

    params = {"a": jnp.ones((4, 4)), "z": jnp.ones((4, 4)), "bias": jnp.ones((1, 4))}
    assert find_head_paths(params, forward) == {("a",), ("bias",)}


@pytest.mark.parametrize(
    "forward",
    [
        lambda params: jax.lax.scan(lambda x, kernel: (x @ kernel, None), INPUTS, params["a"])[0],
        lambda params: INPUTS @ (params["a"][0] + params["b"]),
    ],
    ids=["stacked", "merged"],
)
def test_ambiguous_head_asks_for_its_name(forward):
    with pytest.raises(ValueError, match="Name the output layer 'head'"):
        find_head_paths({"a": jnp.ones((2, 4, 4)), "b": jnp.ones((4, 4))}, forward)
