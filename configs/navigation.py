"""2D navigation: a point agent must reach a goal whose position it does not observe.

    python -m experiments.main --config=navigation

Training takes one to two minutes on two CPU cores; docs/reinforcement-learning.md has the results.
"""

from ml_collections import ConfigDict

from experiments.recipes import make_rl_config


def get_config() -> ConfigDict:
    """Returns the config, which has no variants."""
    return make_rl_config(
        {"data.name": "navigation", "inner.rate": 0.02, "model.stddev": 0.3, "train.steps": 150}
    )
