"""SHOT_p's outer gradient, against `reference`."""

import jax
import pytest

import metacurv_jax as mc
from tests.metacurv_jax.algorithms import reference
from tests.metacurv_jax.algorithms.gradient_check import (
    INNER_RATE,
    assert_outer_gradient_matches,
    make_wide_problem,
)


@pytest.mark.parametrize(
    ("name", "options", "projector_layers"),
    [
        ("mc2", {"projector_seed": 3}, reference.PROJECTOR_LAYERS),
        ("maml", {"projector_seed": 4, "projector_rate": 0.0}, ()),
    ],
)
def test_loss_uses_two_views_and_projector_but_no_query_labels(
    float64, name, options, projector_layers
):
    view_keys = set()

    def make_view(key, x):
        key_data = jax.random.key_data(key)
        jax.debug.callback(lambda data: view_keys.add(tuple(data.tolist())), key_data)
        return 2 * x

    def compute_outer_loss(meta, task):
        view, project = 2 * task.query.inputs, reference.compute_projected_logits
        target_params = reference.adapt_params(name, meta, task, 1, 3 * INNER_RATE)
        projector = reference.init_projector(options["projector_seed"], size=2)
        meta = meta._replace(params=meta.params | projector)
        layers = (*reference.ALL_LAYERS, *projector_layers)
        reference_params = reference.adapt_params(
            name, meta, task, 3, INNER_RATE, layers=layers, forward=project
        )
        target_logits = reference.compute_logits(target_params, view)
        reference_logits = project(reference_params, view)
        return reference.compute_logit_distance("cross_entropy", target_logits, reference_logits)

    shot = mc.ShotPretraining(view=make_view, **options)
    method = mc.method(name, steps=3, rate=INNER_RATE, shot=shot)
    assert_outer_gradient_matches(*make_wide_problem(method), compute_outer_loss)
    assert len(view_keys) == 2
