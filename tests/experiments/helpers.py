"""Small configs and runs for the tests of `experiments`."""

import json

from experiments.configuration.loading import load_config
from experiments.loops.experiment import Experiment
from experiments.runs import Run

SINUSOID_OVERRIDES = {
    "train.steps": 40,
    "eval.every": 10,
    "eval.episodes": 50,
    "eval.val_episodes": 20,
    "model.width": 4,
}
SHORT_RUN_OVERRIDES = {
    "train.steps": 20,
    "train.tasks": 1,
    "eval.episodes": 4,
    "eval.val_episodes": 4,
}
IMAGE_MLP_OVERRIDES = {"data.size": 16, "model.name": "mlp", "model.norm": "batch"}
# The first names need escaping in CSV, HTML or Matplotlib.
NEW_CLASS_NAMES = ["=1+1", "<b>$\\x$", "a,b", "crème", "e", "f", "g"]


def train_short_run(config_name, directory, overrides):
    """Trains for a few steps in `directory / "run"`, and returns the stored run."""
    config = load_config(config_name, SHORT_RUN_OVERRIDES | overrides)
    Experiment(config).run(config, directory / "run")
    return Run(directory / "run")


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())
