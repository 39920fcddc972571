"""The cache of lowered gradients gives the uncached result, and never a stale one."""

import math
import os
import sys
import types

import chex
import jax
import pytest

import metacurv_jax as mc
from experiments.configuration.loading import load_config
from experiments.loops import program_cache
from experiments.loops.experiment import Experiment
from experiments.loops.training import TRAINING
from tests.helpers import assert_close

OVERRIDES = {"model.width": 4, "model.stddev": 0.3, "train.tasks": 2, "inner.frozen": "Dense_0"}


@pytest.fixture
def gradient_traces(monkeypatch):
    """A list that gets an entry whenever a gradient is traced."""
    traces, original_gradient = [], mc.Learner.gradient

    def record_trace(*args):
        traces.append(None)
        return original_gradient(*args)

    monkeypatch.setattr(mc.Learner, "gradient", record_trace)
    monkeypatch.setattr(program_cache, "_START_TIME", math.inf)
    return traces


def train_three_steps(program_directory, overrides=None):
    config = load_config("sinusoid", OVERRIDES | (overrides or {}))
    phase = Experiment(config, program_directory).make_phase(TRAINING, config)
    state, _ = phase.train(phase.init_state(None), 3)
    return jax.device_get(state.meta)


def test_cached_program_is_reused_for_other_seeds_and_rates(tmp_path, gradient_traces):
    chex.assert_trees_all_equal(train_three_steps(tmp_path), train_three_steps(tmp_path))
    overrides = {"seed": 1, "inner.rate": 0.05}
    cached_result = train_three_steps(tmp_path, overrides)
    assert len(gradient_traces) == 1
    assert_close(cached_result, train_three_steps(None, overrides), 1e-6)


@pytest.mark.slow
def test_changed_config_or_source_is_traced_again(tmp_path, gradient_traces, monkeypatch):
    source_path, module = tmp_path / "user_module.py", types.ModuleType("user_module")
    source_path.write_text("rate = 1")
    module.__file__ = os.fspath(source_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    train_three_steps(tmp_path)
    train_three_steps(tmp_path, {"inner.steps": 2})
    assert len(gradient_traces) == 2
    source_path.write_text("rate = 2")
    train_three_steps(tmp_path)
    assert len(gradient_traces) == 3


def test_corrupt_entry_is_replaced(tmp_path, gradient_traces):
    expected = train_three_steps(tmp_path)
    (entry_path,) = tmp_path.iterdir()
    entry_path.write_bytes(entry_path.read_bytes()[:-9])
    for _ in range(2):
        chex.assert_trees_all_equal(train_three_steps(tmp_path), expected)
    assert len(gradient_traces) == 2


def test_nothing_is_stored_if_a_source_changed_after_the_launch(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_START_TIME", 0)
    train_three_steps(tmp_path)
    assert not list(tmp_path.iterdir())
