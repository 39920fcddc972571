"""Meta-trains Meta-Curvature in a custom Optax loop, without Flax or `mc.build`."""

import jax
import jax.numpy as jnp
import optax

import metacurv_jax as mc
from metacurv_jax.data import Sinusoids

Params = dict[str, jax.Array]


def compute_loss(params: Params, batch: mc.Batch) -> jax.Array:
    """Returns the mean squared error on `batch` of a network with one hidden layer."""
    hidden = jnp.tanh(batch.inputs @ params["hidden_kernel"] + params["hidden_bias"])
    return mc.squared_error(hidden @ params["output_kernel"], batch.targets)


def compute_task_loss(meta: mc.MetaParams, task: mc.Task) -> jax.Array:
    """Returns the query loss of `task` after three inner steps on its support set."""
    rule = optax.chain(mc.scale_by_curvature(meta.rule), optax.sgd(0.01))
    adapted = mc.adapt(lambda p: compute_loss(p, task.support), meta.params, rule, steps=3)
    return compute_loss(adapted, task.query)


def compute_outer_loss(meta: mc.MetaParams, key: jax.Array) -> jax.Array:
    """Returns the mean query loss of 32 tasks sampled from `key`."""
    tasks = jax.vmap(Sinusoids())(jax.random.split(key, 32))
    return jax.vmap(compute_task_loss, (None, 0))(meta, tasks).mean()


@jax.jit
def take_outer_step(meta: mc.MetaParams, state: optax.OptState, key: jax.Array) -> tuple:
    """Returns `meta` and the optimizer's `state` after one update on tasks sampled from `key`."""
    updates, state = optimizer.update(jax.grad(compute_outer_loss)(meta, key), state)
    return optax.apply_updates(meta, updates), state


init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
kernel, bias = jax.random.normal(init_key, (2, 32))
params = {
    "hidden_kernel": kernel[None],
    "hidden_bias": 3 * bias,
    "output_kernel": jnp.zeros((32, 1)),
}
meta = mc.MetaParams(params, mc.init_curvature(params))
optimizer = optax.adam(3e-3)
state, initial_loss = optimizer.init(meta), compute_outer_loss(meta, test_key)
for key in jax.random.split(train_key, 1000):
    meta, state = take_outer_step(meta, state, key)
final_loss = compute_outer_loss(meta, test_key)
print(f"Query loss on test tasks: {initial_loss:.3f} before meta-training, {final_loss:.3f} after.")
assert final_loss < initial_loss / 10
