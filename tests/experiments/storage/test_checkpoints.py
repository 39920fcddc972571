"""Checkpoints: corruption, a full disk, clean-up, frozen leaves, and restoring without Orbax."""

import resource
import shutil
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import metacurv_jax as mc
from experiments.runs import Run
from experiments.storage import checkpoints, schema
from experiments.storage.run_state import RunState
from tests.experiments.helpers import read_results
from tests.helpers import run_python
from tests.stored.generate_runs import read_latest_checkpoint


def list_checkpoints(workdir):
    paths = [path for path in (workdir / "checkpoints").iterdir() if path.name.isdigit()]
    return sorted(paths, key=lambda path: int(path.name))


def make_run_state(params):
    return RunState.create(mc.State(0, mc.MetaParams(params), (), 0, 0))


def train_head(step_count):
    """Returns a state whose frozen `body` is constant, and whose `head` is best at step 1."""
    body = np.array([np.nan, 1, 2], np.float32)
    run_state = make_run_state({"body": body, "head": np.zeros(2, np.float32)})
    for step in range(1, step_count + 1):
        meta = mc.MetaParams({"body": body.copy(), "head": np.full(2, step, np.float32)})
        state, best = run_state.state._replace(meta=meta), run_state.best.add(meta, step, -step)
        run_state = run_state._replace(state=state, best=best, validated=step)
    return run_state


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*map(np.asarray, leaves), strict=True)


def test_corrupt_checkpoint_falls_back_with_a_warning(
    sinusoid_experiment, sinusoid_config, completed_workdir, partial_workdir, caplog
):
    for path in list_checkpoints(partial_workdir)[-1].rglob("d/*"):
        path.write_bytes(path.read_bytes()[:50])
    results = sinusoid_experiment.run(sinusoid_config, partial_workdir)
    assert results == read_results(completed_workdir)
    assert "is damaged" in caplog.text and "Falling back" in caplog.text


def test_failed_save_preserves_existing_checkpoints(partial_workdir):
    run_state, expected_paths = Run(partial_workdir).progress, list_checkpoints(partial_workdir)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, hard_limit))
    try:
        with pytest.raises(OSError, match="last good one is intact"):
            checkpoints.save_checkpoint(partial_workdir / "checkpoints", run_state)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert list_checkpoints(partial_workdir) == expected_paths
    assert Run(partial_workdir).progress.step == 20


def test_restore_is_exact_without_importing_orbax(completed_workdir, tmp_path, monkeypatch):
    state = Run(completed_workdir).progress.state
    params = state.meta.params | {"extra": jnp.ones(2, jnp.bfloat16)}
    expected = RunState.create(state._replace(meta=state.meta._replace(params=params)), seconds=1.5)
    for step in range(3):
        meta = jax.tree.map(lambda x, step=step: x + step, expected.state.meta)
        expected = expected._replace(best=expected.best.add(meta, step, step / 3))
    checkpoints.save_checkpoint(tmp_path, expected)
    for module_name in ("orbax", "orbax.checkpoint"):
        monkeypatch.setitem(sys.modules, module_name, None)  # Importing it now raises an error.
    assert_trees_equal(checkpoints.restore_checkpoint(tmp_path, expected), expected)


@pytest.mark.slow
def test_failed_save_prints_one_message(tmp_path):
    script = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
        "runpy.run_module('experiments.main', run_name='__main__')"
    )
    flags = "--config=sinusoid", "--config.train.steps=2", "--config.eval.val_episodes=2"
    environment = {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    _, stderr = run_python("-c", script, *flags, f"--workdir={tmp_path}", status=1, **environment)
    assert "Traceback" not in stderr and stderr.count("File too large") == 1
    assert stderr.splitlines()[-1].startswith(f"Error: Cannot write a checkpoint in {tmp_path}")


def test_cleanup_deletes_only_what_was_saved(tmp_path):
    run_state = train_head(1)
    checkpoints.save_checkpoint(tmp_path, run_state)
    user_names = ["1_keep", "2027-01-08_best", "20270108", "1tmp", "01"]
    for name in user_names:
        shutil.copytree(tmp_path / "1", tmp_path / name)
    (tmp_path / "3").mkdir()
    (tmp_path / "3/notes.txt").write_text("notes")
    (tmp_path / "2.orbax-checkpoint-tmp").mkdir()  # An interrupted save.
    for seconds in (1.0, 2.0):
        checkpoints.save_checkpoint(tmp_path, run_state._replace(seconds=seconds))
    assert checkpoints.restore_checkpoint(tmp_path, run_state, rename_corrupt=True).seconds == 2
    assert {path.name for path in tmp_path.iterdir()} == {"2", "3", "4", *user_names}
    assert (tmp_path / "3/notes.txt").exists()


def test_frozen_leaf_is_stored_and_held_once(tmp_path):
    run_state, directory = train_head(4), tmp_path / "checkpoints"
    checkpoints.save_checkpoint(directory, run_state)
    assert [key for key in read_latest_checkpoint(tmp_path) if "body" in key] == [
        "state.meta.params.body"
    ]
    restored = checkpoints.restore_checkpoint(directory, run_state)
    assert_trees_equal(restored, run_state)
    assert np.shares_memory(restored.best.meta.params["body"], restored.state.meta.params["body"])
    for best in (run_state.best, restored.best):
        assert best.meta.params["body"].strides[0] == 0
        members = [meta.params for meta in best.get_ranked_params()]
        assert [params["head"][0] for params in members] == [1, 2, 3]
        assert members[0]["body"] is members[2]["body"]
    assert_trees_equal(checkpoints.read_best_params(directory), members[0])


def test_earlier_format_with_copies_of_a_frozen_leaf_opens_with_one(tmp_path):
    run_state = train_head(4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunState, "drop_best_leaves", lambda self, _: self)
        checkpoints.save_checkpoint(tmp_path / "checkpoints", run_state)
    assert read_latest_checkpoint(tmp_path)["best.meta.params.body"].shape == (3, 3)
    restored = checkpoints.restore_checkpoint(tmp_path / "checkpoints", run_state)
    assert_trees_equal(restored, run_state)
    assert restored.best.meta.params["body"].strides[0] == 0


def test_best_params_need_a_validated_checkpoint(tmp_path):
    assert not checkpoints.has_checkpoint(tmp_path)
    checkpoints.save_checkpoint(tmp_path, train_head(0))
    assert checkpoints.has_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="no validated checkpoint"):
        checkpoints.read_best_params(tmp_path)


def test_parameter_trees_of_any_library_round_trip(tmp_path):
    params = {
        "nnx": nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0))), nnx.Param),
        "equinox": eqx.filter(eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), eqx.is_array),
        "a/b": np.ones(2, np.complex64),
        "a": {"b": np.zeros(1, np.float32), "empty": np.zeros((0, 2), np.float32)},
    }
    run_state = make_run_state(params)
    for step in range(3):
        meta = jax.tree.map(lambda x, step=step: x + step, run_state.state.meta)
        run_state = run_state._replace(best=run_state.best.add(meta, step, step))
    checkpoints.save_checkpoint(tmp_path, run_state)
    assert_trees_equal(checkpoints.restore_checkpoint(tmp_path, run_state), run_state)
    assert {"equinox.layers.0.weight", "a.b", "a.b_"} <= schema.flatten_params(params).keys()
