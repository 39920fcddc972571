"""The choice of a run's figures."""

from unittest import mock

import jax

from experiments.builders.datasets import load_dataset
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_learner
from experiments.configuration.loading import load_config
from experiments.reporting.run_figures import plot_example_episodes
from tests.experiments.plugin_modules import write_module as write_module
from tests.helpers import KEY


def test_users_family_of_the_navigation_environment_shows_its_goal(write_module):
    source = """
        import jax.numpy as jnp
        from metacurv_jax import rl
        def make():
            return rl.Family(rl.navigation().environment, lambda key: jnp.array([3.0, 1.0]), 2)
    """
    overrides = {"data.name": f"env:{write_module(source)}:make", "method": "maml", "data.shots": 2}
    config = load_config("navigation", overrides | {"model.width": 2, "model.depth": 1})
    dataset = load_dataset(config)
    learner = make_learner(config, dataset.input_spec, TracedHyperparameters.from_config(config))
    meta = jax.jit(learner.init)(KEY, learner.family(KEY)).meta
    run = mock.Mock(config=config, input_spec=dataset.input_spec, learner=learner, meta=meta)
    ((_, figure),) = plot_example_episodes(run, dataset)
    axis = figure.axes[0]
    assert axis.lines[-1].get_xydata().tolist() == [[3, 1]] and axis.get_xlim()[1] > 3


def test_images_that_matplotlib_cannot_show_get_no_episode_figure():
    assert plot_example_episodes(mock.Mock(input_spec=InputSpec("images", (8, 8, 5))), None) == []
