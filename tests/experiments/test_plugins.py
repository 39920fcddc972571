"""Runs that consist of plug-ins, and the commands of docs/extending.md."""

import csv
import re
import shlex
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import metacurv_jax as mc
from experiments.builders.input_spec import InputSpec
from experiments.builders.key_effects import check_config_effects
from experiments.builders.learners import TracedHyperparameters, make_learner, make_method
from experiments.builders.task_types import get_task_type
from experiments.configuration.loading import load_config, override_config
from experiments.loops.experiment import Experiment
from experiments.run_evaluation import evaluate_run, override_evaluation_config
from experiments.runs import Run
from experiments.sweeps.trials import SearchSpace, generate_trials
from tests.experiments.helpers import SHORT_RUN_OVERRIDES
from tests.experiments.plugin_modules import write_module as write_module
from tests.helpers import ROOT, make_images, write_class_directories

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
PAGE_MODULES = dict(re.findall(r"^```py\n# (\w+)\.py\n(.*?)^```", PAGE, re.M | re.S))
PAGE_COMMANDS = [
    shlex.split(line)[1:]
    for block in re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)
    for line in block.replace("\\\n", "").splitlines()
]
SHORT_RUN_FLAGS = [f"--config.{key}={value}" for key, value in SHORT_RUN_OVERRIDES.items()]
EQUINOX_MODEL = """
import equinox as eqx

def make_mlp(outputs, key):
    return eqx.nn.MLP(1, outputs, 4, 1, key=key)
"""


def build_method(overrides):
    config = load_config("sinusoid", overrides)
    return make_method(config, TracedHyperparameters.from_config(config))


def test_run_of_plugins_resumes_evaluates_and_predicts(write_module, tmp_path):
    names = {name: write_module(source) for name, source in PAGE_MODULES.items()}
    overrides = {
        "method": f"{names['clipped']}:make_method",
        "method_options.limit": "3",
        "loss": f"{names['robust']}:cauchy",
        "loss_options.scale": "0.5",
        "model.name": f"{names['networks']}:make_mlp",
        "model.options.width": "6",
        "data.name": f"{names['circles']}:load_tasks",
        "eval.metrics": f"{names['robust']}:worst_error",
        "eval.every": 10,
    }
    config = load_config("sinusoid", SHORT_RUN_OVERRIDES | overrides)
    experiment = Experiment(config)
    experiment.run(override_config(config, {"train.steps": 10}), tmp_path / "run")
    results = experiment.run(config, tmp_path / "run")
    assert results["test"] == experiment.run(config, None)["test"]
    assert set(results["val"]) == {"loss", "squared_error", "worst_error"}
    run = Run(tmp_path / "run")
    assert evaluate_run(run, run.config)["test"] == results["test"]

    # One step of the page's rule on the page's loss, by central differences in float64.
    x = np.linspace(-2, 2, 5)[:, None]
    y = np.hstack([np.cos(x), np.sin(x)])
    leaves = [np.array(leaf, float) for leaf in jax.tree.leaves(run.meta.params)]

    def apply_model(first_bias, first_kernel, second_bias, second_kernel):
        return np.tanh(x @ first_kernel + first_bias) @ second_kernel + second_bias

    def differentiate_loss(leaf, index):
        losses = []
        for offset in (1e-6, -2e-6, 1e-6):
            leaf[index] += offset
            losses.append(np.log1p(((apply_model(*leaves) - y) / 0.5) ** 2).mean())
        return (losses[0] - losses[1]) / 2e-6

    adapted_leaves = []
    for leaf, gain in zip(leaves, map(float, jax.tree.leaves(run.meta.rule)), strict=True):
        gradient = [differentiate_loss(leaf, index) for index in np.ndindex(leaf.shape)]
        adapted_leaves.append(
            leaf - 0.01 * gain * 3 * np.tanh(np.reshape(gradient, leaf.shape) / 3)
        )
    np.savez(tmp_path / "support.npz", x=x, y=y)
    predictions = run.adapt(tmp_path / "support.npz").label(x)
    assert predictions[0]._fields == ("row", "prediction_0", "prediction_1")
    expected = apply_model(*adapted_leaves)
    np.testing.assert_allclose([row[1:] for row in predictions], expected, atol=1e-5)


@pytest.mark.parametrize("source", [PAGE_MODULES["networks"], EQUINOX_MODEL], ids=["nnx", "eqx"])
def test_initial_weights_of_a_module_depend_on_the_seed(write_module, source):
    config = load_config("sinusoid", {"model.name": f"{write_module(source)}:make_mlp"})
    input_spec = InputSpec("sinusoid", (1,))
    task = get_task_type(input_spec).make_example_task(config)

    @jax.jit
    def init_params(seed):
        learner = make_learner(config, input_spec, TracedHyperparameters.from_config(config))
        return learner.init(jax.random.key(seed), task).meta.params

    first, second = (np.concatenate(jax.tree.leaves(init_params(seed)), None) for seed in (0, 1))
    assert not np.allclose(first, second)


def test_fields_of_a_plugin_method_apply_unless_a_key_overrides_them(write_module):
    fields = "adapts={'head': True}, frozen='body', loss_each_step=True, steps=3, shot=mc.Shot(0.5)"
    name = write_module(f"import metacurv_jax as mc\nmake = lambda: mc.Method({fields})")
    method = build_method({"method": f"{name}:make"})
    assert (method.adapts, method.frozen, method.loss_each_step) == ({"head": True}, "body", True)
    assert (method.steps, method.shot) == (3, mc.Shot(0.5))
    method = build_method({"method": f"{name}:make", "inner.steps": 2, "inner.adapts": "all"})
    assert (method.steps, method.adapts) == (2, "all")


def test_built_in_method_takes_its_options():
    params = {"kernel": np.zeros((3, 5), np.float32)}
    curvature = build_method({"method_options.max_full_size": "4"}).rule.init(params, 0.1)
    chex.assert_trees_all_equal(curvature, mc.init_curvature(params, max_full_size=4))
    assert sorted(factor.ndim for factor in jax.tree.leaves(curvature)) == [1, 2]
    with pytest.raises(ValueError, match=r"method_options\.steps has no effect with method=mc2"):
        build_method({"method_options.steps": 2})


@pytest.mark.parametrize("key", ["method", "model.name"])
def test_result_of_another_type_is_rejected(write_module, key):
    name = write_module("def make(outputs=None): pass")
    with pytest.raises(ValueError, match=f"{key}={name}:make returned .*None"):
        Experiment(load_config("sinusoid", {key: f"{name}:make"}))


def split_flags(command, prefix):
    """Returns the values of the flags of `command` that start with `prefix`, by the name's rest."""
    flags = (argument.removeprefix(prefix) for argument in command if argument.startswith(prefix))
    return dict(flag.split("=", 1) for flag in flags if "=" in flag)


@pytest.mark.slow
def test_training_and_evaluation_commands_of_the_page(write_module, tmp_path):
    for name, source in PAGE_MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)
    results = []
    for command in (command for command in PAGE_COMMANDS if "experiments.sweep" not in command):
        flags, overrides = split_flags(command, "--"), split_flags(command, "--config.")
        if "experiments.evaluate" in command:
            run = Run(flags["workdir"])
            results.append(evaluate_run(run, override_evaluation_config(run, overrides)))
            continue
        overrides |= SHORT_RUN_OVERRIDES
        config = load_config(flags["config"], overrides)
        config = check_config_effects(flags["config"], overrides, config)
        results.append(Experiment(config).run(config, flags.get("workdir")))
    assert [result["test_episodes"]["inner_steps"] for result in results] == [1, 5, 1, 1, 1]
    assert "worst_error" in results[2]["test"]
    assert len(Run("runs/tuned").data_record["ancestors"]) == 1


@pytest.mark.slow
def test_sweep_command_of_the_page(tmp_path, monkeypatch):
    (tmp_path / "clipped.py").write_text(PAGE_MODULES["clipped"])
    command = next(command for command in PAGE_COMMANDS if "experiments.sweep" in command)
    # One seed and one baseline keep the test short.
    command = [part.replace("mc2,", "").replace("seed=0,1,2", "seed=0") for part in command]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = [sys.executable, *command, *SHORT_RUN_FLAGS, "--workers=1"]
    subprocess.run(arguments, cwd=tmp_path, check=True, timeout=600)
    with (tmp_path / "runs/compare/summary.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["method"] for row in rows] == ["maml", *["clipped:make_method"] * 2]
    assert rows[1]["val_mean"] != rows[2]["val_mean"]
    assert sum(bool(row["difference_mean"]) for row in rows) == 1
    report = (tmp_path / "runs/compare/report.html").read_text("utf-8")
    assert "clipped:make_method" in report and "figures are missing" not in report


@pytest.mark.slow
def test_siren_trial_of_the_page_learns_and_reports_psnr(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    images = make_images(1, 6, size=8).reshape(3, 2, 8, 8, 3)  # The splits share one pattern.
    directory = write_class_directories(tmp_path / "images", "abc", images)
    overrides = SHORT_RUN_OVERRIDES | {
        "data.options": {"source": "folder", "path": str(directory), "size": 8},
        "data.shots": 32,
        "data.queries": 64,
        "model.options.width": 8,
    }
    flags, grid = (split_flags(PAGE_COMMANDS[-1], prefix) for prefix in ("--", "--grid."))
    trials = generate_trials(flags["config"], overrides, SearchSpace(grid))
    assert {trial.config.method for trial in trials} == {"maml", "meta_sgd", "mc2"}
    config = trials[-1].config
    experiment = Experiment(config)
    results = experiment.run(config, tmp_path / "run")
    with np.load(tmp_path / "run/test_episodes.npz") as episodes:
        np.testing.assert_allclose(episodes["psnr"], -10 * np.log10(episodes["loss"]), 1e-5)
    untrained_results = experiment.run(override_config(config, {"train.rate": 0}), None)
    assert results["test"]["psnr"]["mean"] > untrained_results["test"]["psnr"]["mean"] + 0.5
