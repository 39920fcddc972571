"""The start of the default model for tables."""

import numpy as np
import pytest

from experiments.run_evaluation import evaluate_run
from tests.experiments.helpers import read_results, train_short_run


@pytest.mark.slow
def test_untrained_table_model_is_empirical_bayes_ridge(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"t{task},{x:.3f},{100 + offset + slope * x + rng.normal():.3f}"
        for task, (offset, slope) in enumerate(rng.normal([0, 3], [5, 1], (40, 2)))
        for x in rng.normal(size=2 + task % 11)
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["task,x,target", *rows]))
    overrides = {"data.path": str(path), "train.steps": 0, "model.width": 4, "eval.episodes": 100}
    run = train_short_run("table", tmp_path, overrides | {"eval.val_episodes": 100})
    results = read_results(run.workdir)
    losses = {name: scores["loss"]["mean"] for name, scores in results["baselines"].items()}
    assert results["test"]["loss"]["mean"] == pytest.approx(losses["empirical_bayes_ridge"], 1e-3)
    assert 1 < losses["empirical_bayes_ridge"] < losses["per_task_ridge"]  # The noise's is 1.
    assert evaluate_run(run, run.config)["baselines"] == results["baselines"]
