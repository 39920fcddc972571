"""The custom primitives work with sharded operands."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from tests.helpers import assert_close, sample_normal
from tests.metacurv_jax.execution.helpers import convolve


@pytest.mark.parametrize("sharding_mode", ["shard_map", "explicit"])
def test_rewritten_layers_accept_sharded_types(float64, sharding_mode):
    def compute_loss(kernel, x):
        y = convolve(x, kernel)
        return jnp.sin(nn.max_pool(y, (2, 2), (2, 2))).sum() + (y**2).sum((0, 1, 2))[0]

    def sum_shard_losses(kernel, x):
        return jax.lax.psum(mc.accelerate(compute_loss)(kernel, x), "batch")

    kernel, x = sample_normal(2, 2, 1, 8, seed=1), sample_normal(2, 6, 6, 1)
    expected = jax.grad(compute_loss)(kernel, x)
    partition_specs = jax.P(), jax.P("batch")
    if sharding_mode == "shard_map":
        loss_fn = jax.shard_map(sum_shard_losses, in_specs=partition_specs, out_specs=jax.P())
    else:
        loss_fn = mc.accelerate(compute_loss)
    with jax.set_mesh(jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        sharded_args = jax.device_put((kernel, x), partition_specs)
        assert_close(jax.jit(jax.grad(loss_fn))(*sharded_args), expected)
