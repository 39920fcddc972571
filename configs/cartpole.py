"""gymnax's CartPole, with pole and motor parameters that vary by task. Requires the gymnax extra.

    python -m experiments.main --config=cartpole

Training takes under a minute on two CPU cores; docs/reinforcement-learning.md has the results.
"""

from ml_collections import ConfigDict

from experiments.recipes import make_rl_config


def get_config() -> ConfigDict:
    """Returns the config, which has no variants."""
    return make_rl_config(
        {
            "data.name": "cartpole",
            "inner.rate": 0.5,
            "model.width": 32,
            "train.rate": 0.01,
            "train.steps": 60,
        }
    )
