"""The validation and the derived properties of `Method`."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY, make_classification_task

PRETRAINING = mc.ShotPretraining(view=lambda key, x: x)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("reptile", {"shot": mc.Shot()}, "Reptile has no outer loss"),
        ("reptile", {"loss_each_step": True}, "loss_each_step=True"),
        ("reptile", {"steps": 0}, "steps must be >= 1, got 0"),
        ("reptile", {"head": "prototypes"}, "outer_gradient='reptile' does not use"),
        ("mc2", {"outer_gradient": "reptile"}, "cannot train a learned rule"),
        ("protonet", {"shot": mc.Shot()}, "no inner steps"),
        ("protonet", {}, "ways must be >= 1"),
        ("leo", {}, "ways must be >= 1"),
        ("leo", {"adapts": "head"}, "adapts codes"),
        ("leo", {"outer_gradient": "reptile"}, "outer_gradient='reptile' does not use"),
        ("leo", {"head": "prototypes"}, "which LeoObjective does not adapt"),
        ("leo", {"shot": PRETRAINING}, "which LeoObjective does not support"),
        ("maml", {"steps": 2, "shot": mc.Shot(partner_steps=2)}, "different lengths"),
        ("anil", {"frozen": "head"}, "No parameter adapts"),
        ("maml", {"adapts": mc.named("encoder")}, "No parameter is under 'encoder'"),
        ("maml", {"steps": -1}, "must be >= 0, got -1"),
        ("maml", {"head": "linear"}, "Unknown head 'linear'"),
        ("maml", {"outer_gradient": "third_order"}, "Unknown outer_gradient 'third_order'"),
        ("gap", {"dense": False}, "preconditions none.*Set dense=True"),
        ("gap", {"dense": "yes"}, "dense must be True, False or None, got 'yes'"),
        ("gap", {"outer_gradient": "reptile"}, "cannot train a learned rule"),
        ("imaml", {"shot": mc.Shot()}, "does not pass through the inner steps"),
        ("imaml", {"loss_each_step": True}, "loss_each_step=True"),
        ("imaml", {"steps": 0}, "steps must be >= 1, got 0"),
        ("imaml", {"proximal_weight": 0}, "proximal_weight must be a number > 0"),
        ("imaml", {"cg_steps": 2.5}, "cg_steps must be an integer >= 0, got 2.5"),
        ("imaml", {"lam": 2}, "own options are: proximal_weight, cg_steps\\."),
        ("mc2", {"outer_gradient": "implicit"}, "minimum of iMAML's proximal problem"),
        ("mc3", {}, "Unknown method"),
        ("mc2", {"max_size": 2}, "Unknown option 'max_size'.*roles, max_full_size.*steps"),
        ("maml", {"roles": {}}, "Unknown option 'roles'.*own options are: none"),
        ("mc2", {"roles": {}, "rule": mc.rules.fixed()}, "Pass only one of the two"),
    ],
)
def test_unsupported_combination_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        learner = mc.build(models.MLP(3), mc.cross_entropy, mc.method(name, **changes))
        jax.eval_shape(learner.init, KEY, make_classification_task())


@pytest.mark.parametrize(
    ("method", "supports_any_ways", "model_class", "published_partner_steps"),
    [
        (mc.method("mc2", steps=5), False, None, None),
        (mc.method("mc2", shot=PRETRAINING), False, None, None),
        (mc.method("mc2", head="prototypes", shot=PRETRAINING), True, None, None),
        (mc.method("leo"), True, models.LEO, 3),
        (mc.method("leo", steps=3), True, models.LEO, None),
    ],
)
def test_properties_follow_the_objective(
    method, supports_any_ways, model_class, published_partner_steps
):
    assert method.supports_any_ways is supports_any_ways
    assert method.model_class is model_class
    assert method.published_partner_steps == published_partner_steps


@pytest.mark.parametrize(
    ("method", "steps", "changes"),
    [
        (mc.method("reptile"), 0, {"steps": 0, "outer_gradient": "first_order"}),
        (mc.method("mc2", steps=3, shot=mc.Shot()), None, {"shot": None}),
        (mc.method("fomaml", head="prototypes", shot=PRETRAINING), 2, {"steps": 2, "shot": None}),
        (mc.method("leo"), 10, {"steps": 10}),
    ],
)
def test_for_evaluation_sets_steps_and_removes_training_options(method, steps, changes):
    assert method.for_evaluation(steps) == dataclasses.replace(method, **changes)


@pytest.mark.parametrize(("name", "roles"), [("mc1", "i"), ("mc2", "io")])
def test_curvature_options_reach_the_rule(name, roles):
    method = mc.method(name, roles={"weight": "oi"}, max_full_size=2, steps=3)
    factors = method.rule.init({"weight": jnp.zeros((2, 3))}, method.rate)["weight"]
    expected_shapes = {role: {"i": (3,), "o": (2, 2)}[role] for role in roles}
    assert jax.tree.map(jnp.shape, factors.by_role) == expected_shapes
    assert method.steps == 3
