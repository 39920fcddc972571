"""Trained runs that several test modules share. Tests must not modify the session-scoped ones."""

import pytest

from experiments.configuration.loading import load_config, override_config
from experiments.loops.experiment import Experiment
from tests.experiments.helpers import (
    IMAGE_MLP_OVERRIDES,
    NEW_CLASS_NAMES,
    SINUSOID_OVERRIDES,
    train_short_run,
)
from tests.helpers import make_images, write_class_directories


@pytest.fixture(autouse=True)
def isolate_plugin_registry(monkeypatch):
    """Prevents one test's plug-ins from changing how another test's errors are formatted."""
    monkeypatch.setattr("experiments.utils.errors._plugin_packages", set())


@pytest.fixture(scope="session")
def sinusoid_config():
    return load_config("sinusoid", SINUSOID_OVERRIDES | {"train.rate": 0.1})


@pytest.fixture(scope="session")
def sinusoid_experiment(sinusoid_config):
    return Experiment(sinusoid_config)


@pytest.fixture(scope="session")
def completed_workdir(sinusoid_experiment, sinusoid_config, tmp_path_factory):
    """A sinusoid run after all of its 40 steps."""
    workdir = tmp_path_factory.mktemp("run")
    sinusoid_experiment.run(sinusoid_config, workdir)
    return workdir


@pytest.fixture
def partial_workdir(sinusoid_experiment, sinusoid_config, tmp_path):
    """The same run with checkpoints at steps 10 and 20."""
    for step_count in (10, 20):
        config = override_config(sinusoid_config, {"train.steps": step_count})
        sinusoid_experiment.run(config, tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """`dataset` has 15 classes and a small one. `support` and `query` have 7 other classes."""
    directory = tmp_path_factory.mktemp("images")
    write_class_directories(
        directory / "dataset",
        [f"<i>$\\x${index}" for index in range(16)],
        [*make_images(15, 5), make_images(1, 2, seed=2)[0]],
    )
    new_classes = make_images(7, 5, size=24, seed=1)
    support = [images[: 1 + index % 3] for index, images in enumerate(new_classes)]
    write_class_directories(directory / "support", NEW_CLASS_NAMES, support)
    write_class_directories(directory / "query", NEW_CLASS_NAMES, new_classes[:, 3:])
    return directory


@pytest.fixture(scope="session")
def image_run(image_directory):
    """A 5-way run with a prototype head, trained on the dataset in `image_directory`."""
    overrides = IMAGE_MLP_OVERRIDES | {
        "data.path": str(image_directory / "dataset"),
        "model.depth": 1,
        "model.normalization": "transductive",
    }
    return train_short_run("folder:scratch", image_directory, overrides)
