"""The released version's runs must open, evaluate, predict and resume as they did there.

`tests/stored/generate_runs.py` describes the archive. A failure here means that users' work
directories are affected: fix the code or add a migration, and leave the archive unchanged.
"""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

from experiments.configuration.loading import flatten_config, override_config
from experiments.loops.experiment import Experiment
from experiments.run_evaluation import evaluate_run
from experiments.runs import Run
from experiments.storage import checkpoints, schema
from experiments.storage.metrics_log import read_metrics
from experiments.storage.run_outputs import RunOutputs
from tests.helpers import ROOT, assert_close, run_python
from tests.stored.generate_runs import (
    PREDICTION_INPUTS,
    RESUMED_STEPS,
    RUNS,
    list_checkpoints,
    read_latest_checkpoint,
    sample_array,
)

OUTPUT_TOLERANCE = 1e-4
RESULT_TOLERANCE = 1e-3
# Relative to the change that resuming makes, so that a step that does nothing fails.
UPDATE_TOLERANCE = 1e-2


def parametrize_runs(*names, slow=()):
    slow_names = [pytest.param(name, marks=pytest.mark.slow) for name in slow]
    return pytest.mark.parametrize("name", [*names, *slow_names])


@pytest.fixture(autouse=True)
def unpacked_archive(tmp_path, monkeypatch):
    """Changes to a new copy of the archive, because the stored configs have relative data paths."""
    shutil.unpack_archive(ROOT / "tests/stored/format_1_runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text())


def normalize_best_entries(arrays):
    """Returns the arrays as format 1 stores them: none omitted, and zeros in unused entries."""
    arrays, is_used = dict(arrays), arrays["best.steps"] >= 0
    for key in [key for key in arrays if key.startswith("state.meta.")]:
        best_key = key.replace("state", "best", 1)
        stack = np.array(arrays.get(best_key, [arrays[key]] * len(is_used)))
        stack[~is_used] = 0
        arrays[best_key] = stack
    return arrays


def assert_results_close(actual, expected):
    actual, expected = (flatten_dict(results, sep=".") for results in (actual, expected))
    actual = {key: value for key, value in actual.items() if not key.startswith("baseline")}
    assert actual.keys() == expected.keys()  # The release had no baselines.
    for key, value in expected.items():
        if isinstance(value, float):
            assert actual[key] == pytest.approx(value, rel=RESULT_TOLERANCE, abs=1e-6), key
        else:
            assert actual[key] == value, key


def assert_resumed_state_matches(name, initial_arrays):
    """Compares the updates of each part of the state, such as the rule's momentum, separately."""
    arrays = normalize_best_entries(read_latest_checkpoint(Path("runs", name)))
    assert arrays.keys() == initial_arrays.keys()
    actual_updates, expected_updates = {}, {}
    for key, expected in read_json(f"expected/{name}.json")["checkpoint"].items():
        initial, actual = sample_array(initial_arrays[key]), sample_array(arrays[key])
        if actual.dtype.kind == "i":
            assert actual.tolist() == expected, key
        else:
            part = re.match(r".*\.(params|rule)\.", key)[0]
            actual_updates.setdefault(part, []).append(actual - initial)
            expected_updates.setdefault(part, []).append(np.array(expected) - initial)
    assert "state.meta.params." in expected_updates
    for part, expected in expected_updates.items():
        assert_close(actual_updates[part], expected, UPDATE_TOLERANCE)


@parametrize_runs(*(name for name, (program, *_) in RUNS.items() if program == "main"))
def test_stored_run_restores_every_array(name):
    actual = normalize_best_entries(schema.flatten_run_state(Run(f"runs/{name}").progress))
    expected = read_latest_checkpoint(Path("runs", name))
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array, key)


@parametrize_runs(
    "table_average", "navigation", slow=("conv4_prototypes", "conv4_shot_p", "leo", "resnet12")
)
def test_stored_run_evaluates_to_its_stored_results(name):
    run, expected = Run(f"runs/{name}"), read_json(f"runs/{name}/results.json")
    for key in ("step", "skipped_steps", "val"):  # Only training reports these.
        del expected[key]
    assert_results_close(evaluate_run(run, run.config), expected)


@parametrize_runs("conv4_prototypes", "leo", "table_average", slow=("conv4_shot_p", "resnet12"))
def test_stored_run_predicts_the_released_outputs(name):
    run, expected = Run(f"runs/{name}"), read_json(f"expected/{name}.json")["predictions"]
    support, queries = PREDICTION_INPUTS[run.config.data.name]
    predictor = run.adapt(support)
    assert predictor.labels == expected["labels"]
    np.testing.assert_allclose(predictor(queries), expected["outputs"], OUTPUT_TOLERANCE, atol=1e-6)


@parametrize_runs("table_average", slow=("conv4_prototypes",))
def test_export_matches_the_released_export(name):
    run = Run(f"runs/{name}")
    support, queries = PREDICTION_INPUTS[run.config.data.name]
    run.adapt(support).export("export")
    metadata = read_json("export.json")
    assert metadata.items() >= read_json(f"exports/{name}.json").items()
    if metadata["image"]:
        paths = sorted(Path(queries).rglob("*.png"))
        inputs = np.stack([Image.open(path).resize(metadata["shape"][:2]) for path in paths])
    else:
        inputs = np.loadtxt(queries, np.float32, delimiter=",", skiprows=1, usecols=(1, 2))
    actual, expected = (
        jax.export.deserialize(bytearray(Path(path).read_bytes())).call(inputs)
        for path in ("export", f"exports/{name}")
    )
    np.testing.assert_allclose(actual, expected, OUTPUT_TOLERANCE, atol=1e-6)


@parametrize_runs(
    "table_average",
    slow=(
        *("conv4_prototypes", "conv4_shot_p", "shot_p_interrupted"),
        *("leo", "navigation", "resnet12"),
    ),
)
def test_stored_run_resumes_to_the_released_state(name):
    workdir = Path("runs", name)
    initial_arrays, initial_metrics = read_latest_checkpoint(workdir), read_metrics(workdir)
    initial_record = read_json(workdir / "run.json")
    config = override_config(Run(workdir).config, {"train.steps": RESUMED_STEPS})
    results = Experiment(config).run(config, workdir)
    assert_resumed_state_matches(name, initial_arrays)
    assert_results_close(results, read_json(f"expected/{name}.json")["results"])
    # Training again from step 0 would have replaced these records, which include elapsed times.
    assert read_metrics(workdir)[: len(initial_metrics)] == initial_metrics
    record = read_json(workdir / "run.json")
    assert (initial_record["format"], record["format"]) == (1, 3)
    assert record["data"] == initial_record["data"]


@pytest.mark.slow
def test_stored_backbone_resumes_to_the_released_state(tmp_path):
    workdir = tmp_path / "runs/wrn_backbone"
    initial_arrays, initial_metrics = read_latest_checkpoint(workdir), read_metrics(workdir)
    values = flatten_config(Run(workdir).config)
    values |= {"train.steps": RESUMED_STEPS, "data.path": tmp_path / "data/images"}
    flags = [f"--config.{key}={value}" for key, value in values.items() if value != {}]
    run_python(
        "-m", "experiments.pretrain", "--config=folder:scratch", f"--workdir={workdir}", *flags
    )
    assert_resumed_state_matches("wrn_backbone", initial_arrays)
    assert read_metrics(workdir)[: len(initial_metrics)] == initial_metrics


def test_stored_backbone_replaces_its_own_features_but_not_the_users():
    workdir = Path("runs/wrn_backbone")
    outputs = RunOutputs(workdir, "pretrain", Run(workdir).config, overwrite=False)
    outputs.check()
    np.savez(workdir / "features.npz", embeddings=np.ones(3))
    with pytest.raises(ValueError, match=r"features\.npz exists"):
        outputs.check()


def test_run_interrupted_during_shot_pretraining_opens_in_that_phase():
    run = Run("runs/shot_p_interrupted")
    assert (run.progress.phase, run.progress.step, run.config.shot.pretrain_steps) == (0, 2, 4)
    with pytest.raises(ValueError, match="SHOT_p"):
        run.adapt("data/support")


def test_format_1_checkpoint_is_the_fallback_until_it_is_rotated_out():
    workdir = Path("runs/table_average")
    directory, stored_state = workdir / "checkpoints", Run(workdir).progress
    (stored_checkpoint,) = list_checkpoints(workdir)
    checkpoints.save_checkpoint(directory, stored_state._replace(seconds=-1.0))
    assert Run(workdir).progress.seconds == -1

    corrupt_workdir = shutil.copytree(workdir, Path("corrupt"))
    for path in list_checkpoints(corrupt_workdir)[-1].rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    assert Run(corrupt_workdir).progress.seconds == stored_state.seconds

    checkpoints.save_checkpoint(
        directory, stored_state._replace(seconds=-2.0)
    )  # The same step again.
    assert Run(workdir).progress.seconds == -2
    assert len(list_checkpoints(workdir)) == 2 and not stored_checkpoint.exists()
