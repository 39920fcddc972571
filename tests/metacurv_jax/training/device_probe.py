"""Prints a gradient and metrics that were computed on all devices, for test_parallel.py."""

import itertools
import json

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import metacurv_jax as mc
from metacurv_jax import data, models
from metacurv_jax.core.host_tasks import pad_task


def make_sampler(stream=None):
    features = np.random.default_rng(0).normal(size=(60, 6))
    return data.episodes(data.from_arrays(features, np.arange(60) % 10), 3, 2, 2, stream=stream)


def run_on_host_tasks():
    """Trains and evaluates on a list of padded tasks, with a loss that is checked while tracing."""
    key, rng = jax.random.key(0), np.random.default_rng(0)
    batches = [(rng.normal(size=(1 + i % 3, 2)), rng.normal(size=(1 + i % 3, 1))) for i in range(7)]
    tasks = [pad_task(pair, 3, 3) for pair in itertools.pairwise(batches)]
    learner = mc.build(
        models.MLP(1, ()), lambda x, y: ((x - y) ** 2).mean(), "maml", optax.sgd(0.1)
    )
    state, _ = mc.trainer(learner, tasks, 3)(jax.jit(learner.init)(key, tasks[0]), key, 2)
    losses = mc.evaluator(learner.evaluate, tasks, 5)(state.meta, key)["loss"]
    return {"host_params": ravel_pytree(state.meta)[0].tolist(), "host_episodes": losses.tolist()}


def train_and_evaluate():
    """Takes one SGD step at rate 1, so that the change of the parameters is the gradient."""
    key, sampler = jax.random.key(0), make_sampler()
    model = models.MLP(3, (8,), norm="batch", dropout=0.2)
    learner = mc.build(model, mc.cross_entropy, mc.method("mc2", rate=0.3), optax.sgd(1.0))
    initial_state = jax.jit(lambda: learner.init(key, sampler(key)))()
    state, metrics = mc.trainer(learner, sampler, 25)(initial_state, key, 1)
    return run_on_host_tasks() | {
        "gradient": ravel_pytree(optax.tree.sub(initial_state.meta, state.meta))[0].tolist(),
        "metrics": [float(metrics["loss"]), float(metrics["accuracy"])],
        "episodes": mc.evaluator(learner.evaluate, sampler, 11)(state.meta, key)["loss"].tolist(),
    }


if __name__ == "__main__":
    print(json.dumps([jax.device_count(), train_and_evaluate()]))
