"""Meta-trains a curvature, saves and restores it, and fine-tunes with it in plain Optax."""

import tempfile
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp

import metacurv_jax as mc
from metacurv_jax import data, models

key, model, sampler = jax.random.key(0), models.MLP(1), data.Sinusoids(shots=10, queries=10)
learner = mc.build(model, mc.squared_error, mc.method("mc2", steps=5, rate=0.005))
state, _ = mc.trainer(learner, sampler, tasks=16)(learner.init(key, sampler(key)), key, 2000)

with tempfile.TemporaryDirectory() as directory, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(directory) / "meta", state.meta)
    checkpointer.wait_until_finished()
    # Restoring needs only the model, which provides the shapes. It does not need the learner.
    template = model.init(key, sampler(key).support.inputs)["params"]
    initial_params, curvature = checkpointer.restore(
        Path(directory) / "meta", mc.MetaParams(template, mc.init_curvature(template))
    )


def compute_loss(params: optax.Params, batch: mc.Batch) -> jax.Array:
    """Returns the model's mean squared error on `batch`."""
    return mc.squared_error(model.apply({"params": params}, batch.inputs), batch.targets)


def fine_tune(optimizer: optax.GradientTransformation, task: mc.Task) -> jax.Array:
    """Returns the query loss of `task` after five `optimizer` steps on its support set."""
    params, optimizer_state = initial_params, optimizer.init(initial_params)
    for _ in range(5):
        gradient = jax.grad(compute_loss)(params, task.support)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        params = optax.apply_updates(params, updates)
    return compute_loss(params, task.query)


def evaluate_optimizer(optimizer: optax.GradientTransformation) -> jax.Array:
    """Returns the mean query loss after fine-tuning with `optimizer`, over 200 test tasks."""
    tasks = jax.vmap(sampler)(jax.random.split(jax.random.key(1), 200))
    return jax.jit(jax.vmap(lambda task: fine_tune(optimizer, task)))(tasks).mean()


sgd_loss = evaluate_optimizer(optax.sgd(0.005))
curvature_loss = evaluate_optimizer(optax.chain(mc.scale_by_curvature(curvature), optax.sgd(0.005)))
print(f"Loss after five steps: {sgd_loss:.3f} with SGD, {curvature_loss:.3f} with the curvature.")
assert curvature_loss < 0.75 * sgd_loss
