"""Every method improves on tasks whose informative features only meta-training can identify."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY


def sample_noisy_task(key):
    """Samples 3 classes that differ in 2 of 8 features. The other 6 are high-variance noise."""
    permutation_key, noise_key = jax.random.split(key)
    order = jax.random.permutation(permutation_key, 3)
    angles = 2 * jnp.pi * (order / 3 + jax.random.uniform(key))
    centers = jnp.pad(jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1), ((0, 0), (0, 6)))
    labels = jnp.arange(18) % 3
    x = centers[labels] + jax.random.normal(noise_key, (18, 8)) * np.array([[0.1] * 2 + [1.5] * 6])
    return mc.Task(mc.Batch(x[:9], labels[:9]), mc.Batch(x[9:], labels[9:]))


METHODS = {name: mc.method(name, rate=0.3) for name in mc.METHODS} | {
    "mc2 with SHOT": mc.method("mc2", rate=0.3, steps=2, shot=mc.Shot()),
    "leo": mc.method("leo", steps=2),
}


@pytest.mark.parametrize("name", METHODS)
def test_training_improves_loss_and_accuracy(name):
    method = METHODS[name]
    model = models.MLP(3 if method.head == "learned" else None, (16,))
    if method.model_class is models.LEO:
        model = models.LEO(8, latents=8, dropout=0.0, tuning_steps=1)
    learner = mc.build(model, mc.cross_entropy, method, optax.adam(0.01), ways=3)
    state = jax.jit(lambda: learner.init(KEY, sample_noisy_task(KEY)))()
    evaluate = mc.evaluator(learner.evaluate, sample_noisy_task, 300)
    before = evaluate(state.meta, jax.random.key(1))
    state, _ = mc.trainer(learner, sample_noisy_task, 8)(state, KEY, 500)
    after = evaluate(state.meta, jax.random.key(1))
    loss_reductions = before["loss"] - after["loss"]
    assert loss_reductions.mean() > 5 * loss_reductions.std() / len(loss_reductions) ** 0.5
    assert after["accuracy"].mean() > before["accuracy"].mean() + 0.1
