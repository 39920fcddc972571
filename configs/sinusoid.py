"""10-shot regression on sine waves, with the settings of Meta-Curvature's Table 1.

    python -m experiments.main --config=sinusoid

Training needs no data files, and takes under a minute on two CPU cores. docs/results.md has the
results. The variant `ridge` is 5-shot, with a closed-form head in place of inner steps.
"""

from ml_collections import ConfigDict

from experiments.recipes import configure

_SETTINGS = {
    "data.name": "sinusoid",
    "data.shots": 10,
    "model.name": "mlp",
    "model.stddev": 0.01,
    "inner.rate": 0.01,
    "train.steps": 70_000,
    "train.tasks": 25,
    "eval.every": 2000,
    "eval.val_episodes": 2000,
    "eval.episodes": 10_000,
    # Cross-device synchronization takes longer than one training step of this model.
    "execution.cpu_devices": 1,
}
_VARIANTS = {
    "ridge": {
        "method": "ridge",
        "model.stddev": None,
        "data.shots": 5,
        "train.steps": 20_000,
        "train.rate": 3e-3,
        "train.schedule": "cosine",
        "train.clip_norm": 1.0,
    }
}


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    return configure(_SETTINGS, variant, _VARIANTS)
