"""Compares results under `jax.shard_map` with those on one device. It needs four devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import metacurv_jax as mc
from tests.helpers import (
    KEY,
    assert_close,
    make_classification_task,
    perturb_leaves,
    sample_normal,
    stack_trees,
)


def shard_function(function, in_specs, out_specs):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("tasks", "examples"))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def check_adapt():
    """Each task has its own gradient, and the shards of its examples share it if reduced."""

    def adapt_to_task(theta, x, reduce_loss=lambda loss: loss):
        def compute_loss(params):
            return reduce_loss(jnp.mean(jnp.tanh(x @ params["weights"]) ** 2))

        params = {"weights": theta, "count": jnp.int32(1)}
        return mc.adapt(compute_loss, params, optax.adam(0.1), steps=3)["weights"]

    def adapt_with_reduction(theta, x):
        return adapt_to_task(theta, x[0], lambda loss: jax.lax.pmean(loss, "examples"))[None]

    def adapt_to_shard(theta, x):
        return adapt_to_task(theta, x[0])[None, None]

    def compute_results(adapt_fn):
        def compute_outer_loss(theta):
            adapted = adapt_fn(theta, sample_normal(2, 6, 3))
            return jnp.sum(jnp.sin(adapted)), adapted

        return jax.jit(jax.grad(compute_outer_loss, has_aux=True))(sample_normal(3, seed=1))

    in_specs = jax.P(), jax.P("tasks", "examples")
    adapt_to_tasks = jax.vmap(adapt_to_task, (None, 0))
    assert_close(
        compute_results(shard_function(adapt_with_reduction, in_specs, jax.P("tasks"))),
        compute_results(adapt_to_tasks),
    )
    assert_close(
        compute_results(shard_function(adapt_to_shard, in_specs, jax.P("tasks", "examples"))),
        compute_results(
            lambda theta, x: adapt_to_tasks(theta, x.reshape(4, 3, 3)).reshape(2, 2, 3)
        ),
    )


class Classifier(nn.Module):
    """Takes the first-layer, pooling and convolution paths, and the low-rank path for `Dense_0`."""

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.BatchNorm()(nn.Conv(8, (2,))(x))), (2,), (2,))
        return nn.Dense(3)(jnp.tanh(nn.Dense(32)(x.reshape(len(x), -1))))


def check_learner():
    """`predict` adapts to each device's task, and `step` averages over all devices' tasks."""
    method, execution = mc.method("mc2", steps=2, rate=0.1), mc.Execution(chunk=1)
    learner = mc.build(Classifier(), mc.cross_entropy, method, optax.sgd(1), execution=execution)
    tasks = [make_classification_task((8, 1), seed=seed) for seed in range(4)]
    state = jax.jit(learner.init)(KEY, tasks[0])
    state, tasks = state._replace(meta=perturb_leaves(state.meta)), stack_trees(tasks)

    def predict_and_step(state, tasks):
        predict = jax.vmap(
            lambda task: learner.predict(state.meta, task.support, task.query.inputs)
        )
        new_state, metrics = learner.step(state, tasks, KEY)
        return predict(tasks), optax.tree.sub(new_state.meta, state.meta), metrics

    specs = (jax.P(), jax.P("tasks")), (jax.P("tasks"), jax.P(), jax.P())
    actual = jax.jit(shard_function(predict_and_step, *specs))(state, tasks)
    for pair in zip(actual, jax.jit(predict_and_step)(state, tasks), strict=True):
        assert_close(*pair)


def check_learner_with_reduced_loss():
    """A task whose examples are divided among devices adapts as it does on one device."""

    def predict(loss, meta, task):
        learner = mc.build(nn.Dense(3), loss, mc.method("maml", steps=2, rate=0.3))
        return learner.predict(meta, task.support, task.query.inputs)

    def compute_reduced_loss(outputs, targets):
        return jax.lax.pmean(mc.cross_entropy(outputs, targets), "examples")

    task = make_classification_task(shots=2)
    meta = mc.MetaParams({"kernel": sample_normal(4, 3), "bias": sample_normal(3)})
    predict_on_shards = shard_function(
        lambda *args: predict(compute_reduced_loss, *args),
        (jax.P(), jax.P("examples")),
        jax.P("examples"),
    )
    assert_close(jax.jit(predict_on_shards)(meta, task), predict(mc.cross_entropy, meta, task))


if __name__ == "__main__":
    with jax.enable_x64():
        check_adapt()
        check_learner_with_reduced_loss()
        check_learner()
