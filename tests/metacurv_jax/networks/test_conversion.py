"""NNX and Equinox modules behave as the same Linen module does."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metacurv_jax as mc
from metacurv_jax.adaptation.inner_loop import run_inner_loop
from metacurv_jax.execution import low_rank
from metacurv_jax.networks.conversion import to_module, to_network
from tests.helpers import (
    KEY,
    REFERENCE_EXECUTION,
    assert_close,
    compute_meta_gradient,
    init_perturbed_params,
    make_classification_task,
    perturb_leaves,
    sample_normal,
    stack_trees,
)
from tests.metacurv_jax.networks.libraries import (
    IMAGE_SHAPE,
    NETWORKS,
    EquinoxNetwork,
    LinenNetwork,
    NnxNetwork,
    convert_from_linen,
)

METHOD = mc.method("mc2", rate=0.1)


@functools.cache
def compute_linen_gradient():
    """Returns a task, meta-parameters and their gradient, computed without the fast paths."""
    learner = mc.build(LinenNetwork(), mc.cross_entropy, METHOD, execution=REFERENCE_EXECUTION)
    task = make_classification_task(IMAGE_SHAPE)
    meta = init_perturbed_params(learner, task)
    return task, meta, compute_meta_gradient(learner, meta, task)


def sample_linen_params():
    """Returns random parameters of `LinenNetwork`."""
    shapes = jax.eval_shape(mc.from_flax(LinenNetwork()).init, KEY, jnp.ones((1, *IMAGE_SHAPE)))
    return perturb_leaves(jax.tree.map(lambda x: np.zeros(x.shape), shapes), scale=0.5)


@pytest.mark.parametrize("library", ["nnx", "equinox"])
@pytest.mark.slow
def test_meta_gradient_with_fast_paths_matches_linen(float64, monkeypatch, library):
    task, linen_meta, linen_gradient = compute_linen_gradient()
    selections, select_kernels = [], low_rank.select_low_rank_kernels

    def record_selection(*args):
        selections.append(select_kernels(*args))
        return selections[-1]

    monkeypatch.setattr(low_rank, "select_low_rank_kernels", record_selection)
    learner = mc.build(NETWORKS[library](), mc.cross_entropy, METHOD)
    meta = convert_from_linen(linen_meta, library)
    initial_meta = jax.eval_shape(learner.init, KEY, task).meta
    assert jax.tree.map(jnp.shape, initial_meta) == jax.tree.map(jnp.shape, meta)
    assert_close(
        compute_meta_gradient(learner, meta, task), convert_from_linen(linen_gradient, library)
    )
    assert selections[0] == {6: 3}  # The kernel of `wide`, with one row for each support example.


@pytest.mark.parametrize("normalization", ["support", "transductive"])
@pytest.mark.parametrize("library", NETWORKS)
def test_statistics_follow_normalization_and_exclude_padding(float64, library, normalization):
    support, queries = (sample_normal(5, *IMAGE_SHAPE, seed=seed) for seed in range(2))
    support_mask, query_mask = np.array([1, 0, 1, 1, 0], bool), np.array([0, 1, 1, 1, 1], bool)
    params = sample_linen_params()

    @jax.jit
    def apply_with_statistics_of(source, inputs):
        conv = nn.Conv(6, (3, 3), use_bias=False).apply({"params": params["conv"]}, source)
        statistics = {"norm": {"mean": conv.mean((0, 1, 2)), "var": conv.var((0, 1, 2))}}
        return LinenNetwork(0, True).apply({"params": params, "batch_stats": statistics}, inputs)

    @jax.jit
    def apply_masked(support_mask, query_mask):
        network = to_network(NETWORKS[library](0.5), normalization)
        network = network.with_masks(support_mask, query_mask)
        library_params = convert_from_linen(mc.MetaParams(params), library).params
        return (
            network.apply(library_params, support, None),
            network.apply_to_queries(library_params, support, queries, None),
        )

    source = support[support_mask] if normalization == "support" else queries[query_mask]
    expected = (
        apply_with_statistics_of(support[support_mask], support),
        apply_with_statistics_of(source, queries),
    )
    assert_close(apply_masked(support_mask, query_mask), expected)


@pytest.mark.parametrize("library", NETWORKS)
def test_dropout_depends_on_key_and_example_in_training(library):
    network = to_network(NETWORKS[library](0.5))
    params = convert_from_linen(mc.MetaParams(sample_linen_params()), library).params
    apply_fn = jax.jit(network.apply)
    inputs = jnp.tile(sample_normal(1, *IMAGE_SHAPE), (2, 1, 1, 1))
    outputs = apply_fn(params, inputs, KEY)
    assert not np.allclose(outputs[0], outputs[1])
    assert not np.allclose(outputs, apply_fn(params, inputs, jax.random.key(1)))
    np.testing.assert_array_equal(outputs, apply_fn(params, inputs, KEY))


def make_pretrained_model(library, mean, variance):
    """Returns a model that uses the given running statistics, and a function that applies it."""
    if library == "linen":
        module = LinenNetwork(0, True)
        statistics = {"batch_stats": {"norm": {"mean": mean, "var": variance}}}
        variables = {"params": sample_linen_params(), **statistics}
        return mc.from_flax(module, variables=variables), functools.partial(module.apply, variables)
    if library == "nnx":
        module = NnxNetwork(0, True)
        module.norm.mean.set_value(mean)
        module.norm.var.set_value(variance)
        return module, module
    module, state = eqx.nn.make_with_state(EquinoxNetwork)(0, True)
    state = state.set(module.norm.ema_state_index, (mean, variance))
    return (module, state), jax.vmap(lambda x: module(x, state, key=None)[0])


@pytest.mark.parametrize("library", NETWORKS)
@pytest.mark.slow
def test_pretrained_statistics_are_used_and_never_trained(library):
    mean, variance = sample_normal(6), 1 + sample_normal(6, seed=1) ** 2
    model, apply_pretrained = make_pretrained_model(library, mean, variance)
    method, task = mc.method("meta_sgd", steps=0), make_classification_task(IMAGE_SHAPE)
    learner = mc.build(model, mc.cross_entropy, method, optax.adamw(0.1, weight_decay=0.1))
    state = jax.jit(learner.init)(KEY, task)
    outputs = jax.jit(learner.predict)(state.meta, task.support, task.query.inputs)
    assert_close(outputs, jax.jit(lambda x: apply_pretrained(x))(task.query.inputs), 1e-5)

    next_state, _ = jax.jit(learner.step)(state, stack_trees([task]), KEY)
    frozen_leaves = jax.tree.leaves(next_state.meta.params["frozen_state"])
    np.testing.assert_array_equal(frozen_leaves[-2:], [mean, variance])
    assert not np.allclose(*(each.meta.params["norm"]["bias"] for each in (state, next_state)))
    other_paths = jax.tree.leaves_with_path((next_state.optimizer, next_state.meta.rule))
    assert "frozen_state" not in str([path for path, _ in other_paths])


def test_equinox_module_without_its_running_statistics_is_rejected():
    module, _ = eqx.nn.make_with_state(EquinoxNetwork)(0, True)
    with pytest.raises(ValueError, match=r"Pass the pair \(module, state\)"):
        to_network(module).init(KEY, jnp.ones((2, *IMAGE_SHAPE)))


@pytest.mark.parametrize("library", NETWORKS)
def test_head_named_masks_and_layer_rates_use_layer_names(library):
    def get_rate_names(adapts):
        method = mc.method("layer_lr", adapts=adapts)
        learner = mc.build(NETWORKS[library](), mc.cross_entropy, method)
        task = make_classification_task(IMAGE_SHAPE)
        return set(jax.eval_shape(learner.objective.init, KEY, task).rule)

    assert get_rate_names("head") == {"output"}
    assert get_rate_names(mc.named("conv", "norm")) == {"conv", "norm"}


@pytest.mark.parametrize("library", NETWORKS)
def test_to_module_returns_module_with_given_params(float64, library):
    model, inputs = (
        {
            "linen": lambda: nn.Dense(3),
            "nnx": lambda: nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0))),
            "equinox": lambda: eqx.nn.MLP(4, 3, 2, 1, key=KEY),
        }[library](),
        sample_normal(2, 4),
    )
    network = to_network(model)
    initial_params = network.init(KEY, inputs)
    params = perturb_leaves(initial_params)
    module = to_module(model, params)
    outputs = jax.vmap(module)(inputs) if library == "equinox" else module(inputs)
    assert_close(outputs, network.apply(params, inputs, None))
    assert_close(to_network(model).init(KEY, inputs), initial_params)


class NnxStack(nnx.Module):
    def __init__(self):
        def make_block(key):
            rngs = nnx.Rngs(key)
            layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), jnp.tanh)

        self.blocks = nnx.vmap(make_block)(jax.random.split(KEY, 2))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


class EquinoxStack(eqx.Module):
    blocks: eqx.nn.Linear

    def __init__(self):
        self.blocks = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(
            jax.random.split(KEY, 2)
        )

    def __call__(self, x):
        return jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)[0]


@pytest.mark.parametrize(("make_model", "roles"), [(NnxStack, "lio"), (EquinoxStack, "loi")])
def test_stacked_layers_have_factors_for_each_layer(make_model, roles):
    learner, task = mc.build(make_model(), mc.cross_entropy), make_classification_task()
    state = jax.eval_shape(learner.init, KEY, task)
    leaves = jax.tree.leaves(state.meta.rule, is_leaf=lambda node: isinstance(node, mc.Factors))
    (factors,) = (leaf for leaf in leaves if isinstance(leaf, mc.Factors))
    assert factors.roles == roles
    assert jax.tree.map(jnp.shape, factors.by_role) == {"i": (2, 4, 4), "o": (2, 4, 4)}
    assert jax.eval_shape(learner.step, state, stack_trees([task]), KEY)[0] == state


def test_nnx_subclass_of_batch_norm_under_jit_uses_support_statistics(float64):
    class DoubledNorm(nnx.BatchNorm):
        @nnx.jit
        def __call__(self, x):
            return 2 * super().__call__(x)

    network = to_network(DoubledNorm(3, epsilon=0, rngs=nnx.Rngs(0)))
    support, queries = sample_normal(4, 3), sample_normal(4, 3, seed=1)
    params = perturb_leaves(network.init(KEY, support), scale=0)
    expected = 2 * (np.asarray(queries) - np.mean(support, 0)[None]) / np.std(support, 0)[None]
    assert_close(network.apply_to_queries(params, support, queries, None), expected)


def test_low_rank_convolution_in_equinox_layout_matches_dense_path(float64):
    layers = [eqx.nn.Conv1d(16, 24, 2, key=KEY), eqx.nn.Lambda(lambda x: jnp.tanh(x).mean(1))]
    model, task = eqx.nn.Sequential(layers), make_classification_task((16, 3))
    learner = mc.build(model, mc.cross_entropy, METHOD)
    reference = mc.build(model, mc.cross_entropy, METHOD, execution=REFERENCE_EXECUTION)
    meta = init_perturbed_params(learner, task)

    def adapt_params(learner, meta):
        episode = learner.objective.make_episode(meta, task.support, task.query.inputs, None)
        iterate = run_inner_loop(episode.problem, 1).final_params
        assert isinstance(iterate, list) == learner.execution.low_rank
        return episode.get_params(iterate), episode.predict(iterate)

    adapt_fn = jax.jit(adapt_params, static_argnums=0)
    assert_close(adapt_fn(learner, meta), adapt_fn(reference, meta))
