"""Queries use the support set's statistics inside Flax's lifted transforms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from tests.helpers import KEY, assert_close, perturb_leaves, sample_normal

DEPTH = 3


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))), None


class Tower(nn.Module):
    transform: str

    @nn.compact
    def __call__(self, x):
        if self.transform == "stacked_scan":
            axes = {"params": 0, "batch_stats": 0}
            scan = nn.scan(nn.remat(Cell), axes, split_rngs={"params": True}, length=DEPTH)
            return scan(name="cell")(x, None)[0]
        cell = {"jit": nn.jit(Cell), "remat": nn.remat(Cell)}.get(self.transform, Cell)(name="cell")
        x, _ = cell(x, None)
        if self.transform == "tied_scan":
            options = {"variable_broadcast": "params", "variable_carry": "batch_stats"}
            scan = nn.scan(Cell.__call__, split_rngs={"params": False}, length=DEPTH - 1, **options)
            return scan(cell, x, None)[0]
        for _ in range(DEPTH - 1):
            x, _ = cell(x, None)
        return x


def apply_unrolled(params, support, queries, is_stacked):
    """Computes the outputs of `Tower` for the queries in plain JAX."""
    x = jnp.concatenate([support, queries])
    for depth in range(DEPTH):
        cell = jax.tree.map(lambda p, i=depth: p[i] if is_stacked else p, params["cell"])
        dense, norm = cell["Dense_0"], cell["BatchNorm_0"]
        x = x @ dense["kernel"] + dense["bias"][None]
        source = x[: len(support)]
        x = (x - source.mean(0)[None]) / jnp.sqrt(source.var(0)[None] + 1e-5)
        x = jnp.tanh(x * norm["scale"][None] + norm["bias"][None])
    return x[len(support) :]


@pytest.mark.parametrize("transform", ["tied_scan", "stacked_scan", "jit", "remat"])
def test_masked_outputs_and_gradient_match_unrolled_loop(float64, transform):
    network = mc.from_flax(Tower(transform))
    support, queries = sample_normal(6, 4), sample_normal(6, 4, seed=1)
    params = perturb_leaves(jax.jit(network.init)(KEY, support))
    mask = np.arange(6) != 2

    def compute_with_gradient(apply_fn):
        outputs, vjp_fn = jax.vjp(apply_fn, params)
        return outputs, vjp_fn(outputs)

    @jax.jit
    def compute_results(traced_mask):
        masked_network = network.with_masks(traced_mask, None)
        return (
            compute_with_gradient(
                lambda p: masked_network.apply_to_queries(p, support, queries, None)
            ),
            compute_with_gradient(
                lambda p: apply_unrolled(p, support[mask], queries, transform == "stacked_scan")
            ),
        )

    assert_close(*compute_results(mask))


def test_different_layer_calls_for_support_and_queries_are_rejected():
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = nn.BatchNorm()
            return sum(norm(x[:, step]) for step in range(x.shape[1]))

    network, support = mc.from_flax(Recurrent()), jnp.ones((4, 2, 3))
    params = jax.eval_shape(network.init, KEY, support)
    with pytest.raises(ValueError, match="same sequence of BatchNorm calls"):
        jax.eval_shape(network.apply_to_queries, params, support, jnp.ones((4, 3, 3)), None)


def test_batch_norm_in_a_branch_is_rejected():
    class Branching(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = nn.BatchNorm()
            return nn.cond(x.sum() > 0, lambda m: m(x), lambda m: -m(x), norm)

    network, inputs = mc.from_flax(Branching()), jnp.ones((4, 3))
    params = jax.eval_shape(network.init, KEY, inputs)
    with pytest.raises(ValueError, match="does not support BatchNorm inside cond"):
        jax.eval_shape(network.apply_to_queries, params, inputs, inputs, None)
