"""Defines an inner rule outside the library: momentum with a learned decay and learned rates."""

import jax
import jax.numpy as jnp
import optax

import metacurv_jax as mc
from metacurv_jax import data, models


def init_rule(params: optax.Params, rate: float) -> dict:
    """Returns the values to learn: a decay logit, and a rate for each leaf of `params`."""
    rates = jax.tree.map(lambda _: jnp.float32(rate), params)
    return {"logit": jnp.zeros(()), "rates": rates}


def make_transformation(values: dict, rate: float) -> optax.GradientTransformation:
    """Returns the inner optimizer for the learned `values`, whose rates replace `rate`."""

    def scale_by_rates(updates: optax.Updates, _: optax.Params) -> optax.Updates:
        return jax.tree.map(lambda update, rate: -rate * update, updates, values["rates"])

    momentum = optax.trace(jax.nn.sigmoid(values["logit"]))
    return optax.chain(momentum, optax.stateless(scale_by_rates))


key, sampler = jax.random.key(0), data.Sinusoids()
method = mc.Method(mc.Rule(init_rule, make_transformation), steps=3, rate=0.005, shot=mc.Shot(0.01))
learner = mc.build(models.MLP(1), mc.squared_error, method)
train = mc.trainer(learner, sampler, tasks=16)
state, early_metrics = train(learner.init(key, sampler(key)), key, 100)
state, late_metrics = train(state, key, 2000)
early_loss, late_loss = early_metrics["loss"], late_metrics["loss"]
decay = jax.nn.sigmoid(state.meta.rule["logit"])
print(f"The loss fell from {early_loss:.3f} to {late_loss:.3f}. The learned decay is {decay:.2f}.")
assert late_loss < early_loss / 2
assert abs(decay - 0.5) > 0.05  # The decay is initialized to 0.5.
