"""The untrained start as a candidate, and early stopping, with given validation scores."""

import numpy as np
import pytest

import metacurv_jax as mc
from experiments.loops.training import TRAINING, Phase, run_phases


def make_state(step):
    return mc.State(np.int32(step), mc.MetaParams(np.float32(step)), (), np.int32(0), np.int32(0))


@pytest.mark.parametrize(
    ("scores", "max_stale_validations", "expected_step", "expected_best_steps"),
    [
        ([0.9, 0.5, 0.6, 0.4], 0, 3, [0, 2, 1]),
        ([0.1, 0.5], 0, 1, [1, -1, -1]),
        ([0.1, 0.5, 0.4, 0.6, 0.3, 0.2, 0.9], 2, 5, [3, 1, 2]),
        ([0.1, 1.0, 1.0, 1.0, 1.0, 1.0], 9, 3, [3, 2, 1]),
    ],
    ids=["start is best", "start is beaten", "stale", "saturated"],
)
def test_selection(scores, max_stale_validations, expected_step, expected_best_steps):
    phase = Phase(
        TRAINING,
        step_count=len(scores) - 1,
        validation_interval=1,
        init_state=lambda _: make_state(0),
        train=lambda state, step_count: (make_state(state.step + step_count), {"loss": 0.0}),
        validate=lambda meta, _: {"val.accuracy": scores[int(meta.params)]},
        selection_metric="accuracy",
        max_stale_validations=max_stale_validations,
    )
    run_state = run_phases([phase], None)
    assert (run_state.step, run_state.best.steps.tolist()) == (expected_step, expected_best_steps)
    assert run_state.best.get_ranked_params()[0].params == expected_best_steps[0]
