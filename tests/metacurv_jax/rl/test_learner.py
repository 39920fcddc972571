"""The policy learner: its validation, its adaptation, and a complete run."""

import dataclasses
import json

import jax
import optax
import pytest

import metacurv_jax as mc
from experiments.configuration.loading import load_config, override_config
from experiments.loops.experiment import Experiment
from experiments.reporting.html_report import write_report
from experiments.run_evaluation import evaluate_run, override_evaluation_config
from experiments.runs import Run
from metacurv_jax import rl
from metacurv_jax.adaptation.inner_loop import run_inner_loop
from tests.helpers import KEY, assert_close, perturb_leaves
from tests.metacurv_jax.rl.initialization import init_state


def test_objective_reproduces_adaptation_that_collected_rollouts(float64):
    family = dataclasses.replace(rl.navigation(), horizon=5)
    rule = mc.rules.with_optimizer(mc.rules.per_step(mc.rules.meta_curvature("mc1"), 2), optax.adam)
    learner = rl.build(rl.policy_for(family, (4,)), family, mc.Method(rule, steps=2, rate=0.1))
    meta = perturb_leaves(init_state(learner).meta)
    batches = jax.jit(learner.collect_rollouts)(meta, family(KEY)).batch
    support, query = (jax.tree.map(lambda x, i=i: x[i], batches) for i in (slice(2), 2))
    episode = learner.objective.make_episode(meta, support, query.inputs, None)
    adapted_params = run_inner_loop(episode.problem, 2).final_params
    assert_close(episode.predict(adapted_params), query.targets.policy)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("leo", {}, "select LeoObjective"),
        ("mc2", {"head": "prototypes"}, "PrototypeObjective"),
        ("mc2", {"shot": mc.ShotPretraining(view=lambda key, x: x)}, "ShotPretrainingObjective"),
        ("imaml", {}, "implicit gradient"),
        ("mc2", {"steps": 0}, "got steps=0"),
        ("mc2", {"loss_each_step": True}, "loss_each_step=True"),
        ("mc2", {"shot": mc.Shot(distance="mse")}, "got 'mse'"),
    ],
)
def test_method_that_does_not_apply_to_policies_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        rl.build(rl.Policy(2), rl.navigation(), mc.method(name, **changes))


@pytest.mark.parametrize(
    ("name", "value"), [("rollouts", 1), ("epochs", 0), ("discount", 1.5), ("credit", -1)]
)
def test_invalid_setting_is_reported_with_its_value(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, got {value}"):
        rl.Settings(**{name: value})


@pytest.mark.slow
def test_run_improves_return_resumes_and_writes_report(tmp_path):
    keys = {"model.width": 16, "model.depth": 1, "data.shots": 10, "train.rate": 0.01}
    keys |= {"train.steps": 60, "train.tasks": 8, "eval.every": 30, "train.schedule": "constant"}
    config = load_config("navigation", keys | {"eval.episodes": 40, "eval.val_episodes": 10})
    experiment = Experiment(config)
    experiment.run(override_config(config, {"train.steps": 30}), tmp_path)
    experiment.run(config, tmp_path)
    metrics = json.loads((tmp_path / "results.json").read_text())["test"]
    assert metrics == experiment.run(config, None)["test"]
    assert metrics["return"]["mean"] > 0.8 * metrics["return_before"]["mean"] > -40
    run = Run(tmp_path)
    unadapted_metrics = evaluate_run(run, override_evaluation_config(run, {"eval.inner_steps": 0}))[
        "test"
    ]
    assert unadapted_metrics["return"] == pytest.approx(metrics["return_before"], rel=1e-3)
    report = write_report([tmp_path], tmp_path / "report").read_text()
    assert "Trajectories before and after" in report
