import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY, assert_close, make_classification_task, perturb_leaves, sample_normal
from tests.metacurv_jax.adaptation.problems import make_curvature_rule
from tests.metacurv_jax.networks.classifier import Classifier

pytestmark = pytest.mark.usefixtures("float64")


def apply_curvature(curvature, gradient):
    return mc.scale_by_curvature(curvature).update(gradient, optax.EmptyState())[0]


@pytest.mark.parametrize("variant", ["mc1", "mc2"])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (3, 2, 4, 5), (2, 2, 2, 3, 2), (3, 3, 1, 2)])
def test_preconditioner_matches_kronecker_product(variant, shape):
    gradient = sample_normal(*shape)
    curvature = perturb_leaves(mc.init_curvature(gradient, variant))
    factors = curvature.by_role
    assert ("o" in factors) == (variant == "mc2")
    output_factor = factors.get("o", np.eye(shape[-1]))
    kronecker_product = np.kron(output_factor, np.kron(factors["i"], factors.get("f", 1)))

    def vectorize(kernel):
        """Flattens in the paper's axis order: output, input, filter."""
        return np.reshape(kernel, (-1, *shape[-2:])).T.ravel()

    actual = vectorize(apply_curvature(curvature, gradient))
    assert_close(actual, kronecker_product @ vectorize(gradient))


def test_vectors_and_scalars_use_elementwise_multipliers():
    gradient = {"bias": sample_normal(3), "temperature": jnp.array(2.0)}
    curvature = perturb_leaves(mc.init_curvature(gradient))
    expected = jax.tree.map(jnp.multiply, curvature, gradient)
    assert_close(apply_curvature(curvature, gradient), expected)


def test_factor_above_max_full_size_is_diagonal():
    gradient = sample_normal(9, 2)
    curvature = perturb_leaves(mc.init_curvature(gradient, max_full_size=8))
    expected = np.diag(curvature.by_role["i"]) @ gradient @ curvature.by_role["o"].T
    assert_close(apply_curvature(curvature, gradient), expected)


def test_role_override_selects_factor_axes():
    gradient = {"weight": sample_normal(2, 3)}
    curvature = perturb_leaves(mc.init_curvature(gradient, "mc1", roles={"weight": "oi"}))
    expected = gradient["weight"] @ curvature["weight"].by_role["i"].T
    assert_close(apply_curvature(curvature, gradient)["weight"], expected)


@pytest.mark.parametrize("first_order", [False, True])
def test_curvature_gradient_matches_paper_equation_6(first_order):
    """For one step and a full matrix, ∇_M L_query = −α ∇L_query(θ′) ∇L_support(θ)ᵀ."""
    theta, rate = sample_normal(4, 1), 0.3
    curvature = perturb_leaves(mc.init_curvature(theta, "mc1"))

    def compute_support_loss(theta):
        return jnp.sum(jnp.sin(sample_normal(5, 4, seed=1) @ theta))

    def compute_query_loss(theta):
        return jnp.sum(jnp.cos(sample_normal(5, 4, seed=2) @ theta))

    def adapt_params(curvature, first_order):
        rule = make_curvature_rule(curvature, optax.sgd(rate))
        return mc.adapt(compute_support_loss, theta, rule, first_order=first_order)

    def compute_outer_loss(curvature):
        return compute_query_loss(adapt_params(curvature, first_order))

    query_gradient = jax.grad(compute_query_loss)(adapt_params(curvature, first_order=False))
    expected = -rate * query_gradient @ jax.grad(compute_support_loss)(theta).T
    assert_close(jax.grad(compute_outer_loss)(curvature).by_role["i"], expected)


def test_transformation_composes_with_masks_clipping_and_schedules():
    params = {"scaled": sample_normal(2, 3), "unscaled": sample_normal(3, 2, seed=1)}
    curvature = perturb_leaves(mc.init_curvature(params))
    rule = optax.chain(
        optax.clip(0.5),
        optax.masked(mc.scale_by_curvature(curvature), {"scaled": True, "unscaled": False}),
        optax.sgd(lambda step: 0.1 / (step + 1.0)),
    )
    factors = curvature["scaled"].by_role
    scaled, unscaled = np.array(params["scaled"]), np.array(params["unscaled"])
    for rate in (0.1, 0.05):
        scaled -= rate * factors["i"] @ scaled.clip(-0.5, 0.5) @ factors["o"].T
        unscaled -= rate * unscaled.clip(-0.5, 0.5)
    adapted = mc.adapt(lambda tree: optax.tree.norm(tree, squared=True) / 2, params, rule, steps=2)
    # Optax computes the schedule in float32.
    assert_close(adapted, {"scaled": scaled, "unscaled": unscaled}, 1e-7)


def test_params_keep_their_dtype_and_factors_are_float32():
    params = {"kernel": jnp.ones((2, 2), jnp.bfloat16), "count": jnp.int32(3)}
    curvature = mc.init_curvature(params)
    rule = make_curvature_rule(curvature, optax.sgd(0.25))
    adapted = mc.adapt(lambda tree: tree["kernel"].sum() * tree["count"], params, rule, steps=2)
    assert {leaf.dtype for leaf in jax.tree.leaves(curvature)} == {np.dtype("float32")}
    assert (adapted["kernel"].dtype, adapted["count"].dtype) == (jnp.bfloat16, jnp.int32)
    assert (adapted["kernel"][0, 0], adapted["count"]) == (-0.5, 3)


def test_gradient_with_mismatched_shape_is_rejected():
    with pytest.raises(AssertionError, match="does not match the shape of the gradient"):
        apply_curvature(mc.init_curvature(sample_normal(2, 3)), sample_normal(3, 2))


def get_factor_shapes(model, input_shape, **options):
    """Returns the shapes of the curvature of MC2 for `model`."""
    learner = mc.build(model, mc.cross_entropy, mc.method("mc2", **options))
    meta = jax.eval_shape(learner.objective.init, KEY, make_classification_task(input_shape))
    return jax.tree.map(jnp.shape, meta.rule)


@pytest.mark.parametrize(
    ("model", "input_shape"),
    [
        (models.MLP(1), (1,)),
        (models.MLP(5, (1024,)), (640,)),
        (models.Conv4(5, 64), (84, 84, 3)),
        (models.Conv4(5, 128), (84, 84, 3)),
        (Classifier(lambda _, x: x), (1600,)),
    ],
)
def test_published_networks_have_full_factors(model, input_shape):
    full_shapes = get_factor_shapes(model, input_shape, max_full_size=10**6)
    assert get_factor_shapes(model, input_shape) == full_shapes


def test_low_rank_adapters_have_diagonal_wide_factors_even_in_the_head():
    def apply_adapter(params, x, key):
        return x + x @ params["head"]["a"] @ params["head"]["b"]

    params = {"head": {"a": np.ones((4096, 8)), "b": np.ones((8, 4096))}}
    shapes = get_factor_shapes(mc.Network(lambda *_: params, apply_adapter), (4096,))["head"]
    assert shapes["a"].by_role == {"i": (4096,), "o": (8, 8)}
    assert shapes["b"].by_role == {"i": (8, 8), "o": (4096,)}


def test_method_options_set_roles_and_factor_sizes():
    options = {"roles": {"head/kernel": "oi"}, "max_full_size": 3}
    factors = get_factor_shapes(models.MLP(3, ()), (4,), **options)["head"]["kernel"]
    assert factors.by_role == {"i": (3, 3), "o": (4,)}


def test_stacked_layers_are_preconditioned_separately():
    gradient = {"kernel": sample_normal(3, 2, 4)}
    curvature = perturb_leaves(mc.init_curvature(gradient, roles={"kernel": "ilo"}))
    factors = curvature["kernel"].by_role
    expected = np.einsum("lai,ilo,lbo->alb", factors["i"], gradient["kernel"], factors["o"])
    assert_close(apply_curvature(curvature, gradient)["kernel"], expected)
