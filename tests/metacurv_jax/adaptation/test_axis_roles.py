import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from tests.helpers import KEY


def init_module_curvature(module, input_shape):
    param_shapes = jax.eval_shape(module.init, KEY, jnp.ones(input_shape))["params"]
    return mc.init_curvature(jax.tree.map(jnp.zeros_like, param_shapes))


def test_attention_roles_are_inferred():
    curvature = init_module_curvature(nn.MultiHeadAttention(2, qkv_features=6), (1, 3, 4))
    assert curvature["query"]["kernel"].roles == "ioo"
    assert curvature["out"]["kernel"].roles == "iio"
    assert curvature["query"]["bias"].shape == (2, 3)


def test_transposed_kernel_roles_are_inferred():
    curvature = init_module_curvature(nn.ConvTranspose(5, (3,), transpose_kernel=True), (1, 4, 2))
    assert curvature["kernel"].roles == "foi"


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"w": "io"}, "No parameter is named 'w'"),
        ({"kernel": "fio"}, r"'fio' is invalid for a parameter of shape \(2, 3\)"),
        ({"kernel": "ix"}, "'ix' is invalid"),
    ],
)
def test_invalid_overrides_are_rejected(roles, message):
    with pytest.raises(ValueError, match=message):
        mc.init_curvature({"kernel": jnp.ones((2, 3))}, roles=roles)
