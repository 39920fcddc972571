"""The stored names. The expected values are literals, because stored runs depend on them."""

import json
from typing import NamedTuple

import jax
import numpy as np
import pytest

import metacurv_jax as mc
from experiments.builders.learners import TracedHyperparameters, make_optimizer
from experiments.configuration.loading import load_config
from experiments.storage import schema, work_directory
from experiments.storage.run_state import RunState


def make_run_state(meta, **overrides):
    config = load_config("sinusoid", overrides)
    optimizer = make_optimizer(config, TracedHyperparameters.from_config(config), 10)
    state = mc.State(np.int32(1), meta, optimizer.init(meta), np.int32(2), np.int32(3))
    return RunState.create(state)


@pytest.mark.parametrize("has_average", [False, True])
def test_checkpoint_keys_match_format_1(has_average):
    params = {"head": {"kernel": np.ones((2, 3), np.float32)}}
    meta = mc.MetaParams(params, mc.init_curvature(params, "mc1"))
    run_state = make_run_state(meta, **{"train.average": 0.5 * has_average})
    kernel, factor = "params.head.kernel", "rule.head.kernel.by_role.i"
    chain = "state.optimizer.inner" if has_average else "state.optimizer"
    params_adam = f"{chain}.2.inner_states.params.inner_state.0.0"
    rule_adam = f"{chain}.2.inner_states.rule.inner_state.0"
    average_keys = [f"average.{kernel}", f"average.{factor}", "updates"] if has_average else []
    expected_keys = [
        *("phase", "state.step", f"state.meta.{kernel}", f"state.meta.{factor}"),
        *(f"{params_adam}.{key}" for key in ("count", f"mu.{kernel}", f"nu.{kernel}")),
        *(f"{rule_adam}.{key}" for key in ("count", f"mu.{factor}", f"nu.{factor}")),
        f"{chain}.3.count",
        *(f"state.optimizer.{key}" for key in average_keys),
        *("state.skipped", "state.skipped_in_a_row", f"best.meta.{kernel}", f"best.meta.{factor}"),
        *("best.steps", "best.scores", "validated", "seconds"),
    ]
    leaves = schema.flatten_run_state(run_state)
    assert list(leaves) == expected_keys
    assert list(map(id, leaves.values())) == list(map(id, jax.tree.leaves(run_state)))


def test_slash_in_dictionary_key_is_stored_as_dot():
    run_state = make_run_state(mc.MetaParams({"block/Conv_0": np.ones(2, np.float32)}))
    assert "state.meta.params.block.Conv_0" in schema.flatten_run_state(run_state)


def test_renamed_field_raises_until_it_is_mapped_to_its_stored_key(monkeypatch):
    class RenamedMetaParams(NamedTuple):
        weights: np.ndarray

    field_keys = {"params": "params"}
    monkeypatch.setitem(schema._CHECKPOINT_FIELD_KEYS, RenamedMetaParams, field_keys)
    run_state = RunState.create(mc.State(0, RenamedMetaParams(np.ones(2)), (), 0, 0))
    with pytest.raises(KeyError, match=r"RenamedMetaParams\.weights has no stored key"):
        schema.flatten_run_state(run_state)
    field_keys["weights"] = "params"
    assert schema.flatten_run_state(run_state)["state.meta.params"] is run_state.state.meta.weights


def test_moved_chain_element_keeps_its_stored_key(monkeypatch):
    monkeypatch.setitem(schema._OPTIMIZER_CHAIN_KEYS, 4, "3")
    state = mc.State(0, mc.MetaParams(np.ones(2)), ((), (), (), (), {"count": 7}), 0, 0)
    assert schema.flatten_run_state(RunState.create(state))["state.optimizer.3.count"] == 7


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": schema.FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match=r"newer format .* Upgrade metacurv-jax"):
        work_directory.read_record(tmp_path)
