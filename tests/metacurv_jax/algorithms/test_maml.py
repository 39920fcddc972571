"""The methods that adapt weights, against `reference`."""

import jax
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY, assert_close, compute_meta_gradient, make_classification_task
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import (
    INNER_RATE,
    assert_outer_gradient_matches,
    make_wide_problem,
)

pytestmark = pytest.mark.usefixtures("float64")
LAYERS_BY_MASK = {"all": reference.ALL_LAYERS, "head": ("head",), "body": ("Dense_0",)}
SHOT_WEIGHT = 0.7


@pytest.mark.parametrize(
    "name", ["maml", "fomaml", "anil", "boil", "layer_lr", "meta_sgd", "mc1", "mc2"]
)
def test_named_method_matches_reference(name):
    layers = LAYERS_BY_MASK[{"anil": "head", "boil": "body"}.get(name, "all")]

    def compute_outer_loss(meta, task):
        params = reference.adapt_params(
            name, meta, task, 2, INNER_RATE, layers=layers, first_order=name == "fomaml"
        )
        return reference.compute_loss(params, task.query)

    method = mc.method(name, steps=2, rate=INNER_RATE)
    assert_outer_gradient_matches(*make_wide_problem(method), compute_outer_loss)


def assert_combination_matches_reference(
    name, *, adapts="all", first_order=False, steps, partner_steps, distance, loss_each_step=False
):
    def compute_outer_loss(meta, task):
        def adapt_params(step_count, scale=1):
            options = {"layers": LAYERS_BY_MASK[adapts], "first_order": first_order, "scale": scale}
            return reference.adapt_params(name, meta, task, step_count, INNER_RATE, **options)

        step_counts = range(1, steps + 1) if loss_each_step else [steps]
        losses = [reference.compute_loss(adapt_params(n), task.query) for n in step_counts]
        loss = sum(losses) / len(losses)
        if distance is None:
            return loss
        # Unlike the library's, these two runs do not share their first update.
        partner, deployed = adapt_params(partner_steps, steps / partner_steps), adapt_params(steps)
        target_and_reference = (partner, deployed) if partner_steps < steps else (deployed, partner)
        shot_loss = reference.compute_shot_distance(distance, *target_and_reference, task)
        return loss + SHOT_WEIGHT * shot_loss

    method = mc.method(
        name,
        adapts=adapts,
        outer_gradient="first_order" if first_order else "second_order",
        steps=steps,
        rate=INNER_RATE,
        shot=distance and mc.Shot(SHOT_WEIGHT, distance, partner_steps),
        loss_each_step=loss_each_step,
    )
    assert_outer_gradient_matches(*make_wide_problem(method), compute_outer_loss)


@pytest.mark.parametrize(
    ("steps", "partner_steps", "distance"),
    [(3, 1, "kl"), (1, 2, "cross_entropy"), (3, 2, "mse"), (3, 1, "parameter_l2")],
)
def test_shot_matches_two_separate_runs(steps, partner_steps, distance):
    assert_combination_matches_reference(
        "mc2", steps=steps, partner_steps=partner_steps, distance=distance
    )


@settings(max_examples=10)
@given(
    name=st.sampled_from(["mc2", "mc1", "meta_sgd", "layer_lr", "maml"]),
    adapts=st.sampled_from(list(LAYERS_BY_MASK)),
    first_order=st.booleans(),
    steps=st.integers(1, 3),
    partner_steps=st.integers(1, 3),
    distance=st.sampled_from(["kl", "cross_entropy", "mse", "parameter_l2", None]),
    loss_each_step=st.booleans(),
)
def test_random_combination_matches_reference(name, **options):
    assume(options["distance"] is None or options["steps"] != options["partner_steps"])
    assert_combination_matches_reference(name, **options)


def test_first_order_curvature_matches_reference_on_low_rank_path():
    assert_combination_matches_reference(
        "mc2",
        first_order=True,
        steps=2,
        partner_steps=1,
        distance="parameter_l2",
        loss_each_step=True,
    )


def test_initial_curvature_gives_maml_gradient():
    task, method = make_classification_task(), mc.method("mc2", steps=2, rate=INNER_RATE)
    learner = mc.build(models.MLP(3, (40,)), mc.cross_entropy, method)
    meta = jax.jit(learner.init)(KEY, task).meta

    def compute_maml_loss(params):
        adapted = reference.adapt_params("maml", mc.MetaParams(params), task, 2, INNER_RATE)
        return reference.compute_loss(adapted, task.query)

    expected = jax.jit(jax.grad(compute_maml_loss))(meta.params)
    # Flax initializes the parameters in float32.
    assert_close(compute_meta_gradient(learner, meta, task).params, expected, 1e-6)


def test_per_step_rule_reuses_its_last_curvature():
    def compute_outer_loss(meta, task):
        params = meta.params
        for index in (0, 1, 1):
            curvature = jax.tree.map(lambda x, index=index: x[index], meta.rule)
            step_meta = mc.MetaParams(params, curvature)
            params = reference.adapt_params("mc2", step_meta, task, 1, INNER_RATE)
        return reference.compute_loss(params, task.query)

    method = mc.Method(mc.rules.per_step(mc.rules.meta_curvature(), 2), steps=3, rate=INNER_RATE)
    assert_outer_gradient_matches(*make_wide_problem(method), compute_outer_loss)


def test_inner_optimizer_with_momentum_matches_reference():
    def compute_outer_loss(meta, task):
        first = reference.adapt_params("mc2", meta, task, 1, INNER_RATE)
        second = reference.adapt_params("mc2", meta._replace(params=first), task, 1, INNER_RATE)
        params = jax.tree.map(lambda x0, x1, x2: x2 + 0.9 * (x1 - x0), meta.params, first, second)
        return reference.compute_loss(params, task.query)

    rule = mc.rules.with_optimizer(mc.rules.meta_curvature(), lambda rate: optax.sgd(rate, 0.9))
    method = mc.Method(rule, steps=2, rate=INNER_RATE)
    assert_outer_gradient_matches(*make_wide_problem(method), compute_outer_loss)
