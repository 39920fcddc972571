"""`model.init_from` transfers parameters, and never a model that has seen the test classes."""

import logging
import shutil

import chex
import jax
import numpy as np
import pytest

from experiments.builders.datasets import load_dataset
from experiments.builders.evaluation_data import load_test_dataset
from experiments.configuration.loading import load_config, override_config
from experiments.loops import initialization
from experiments.loops.backbone import pretrain_backbone
from experiments.loops.experiment import Experiment
from experiments.loops.training import TRAINING
from experiments.runs import Run
from experiments.storage import checkpoints, schema
from experiments.storage.work_directory import initialize_workdir
from tests.experiments.helpers import IMAGE_MLP_OVERRIDES, SHORT_RUN_OVERRIDES
from tests.helpers import make_images, write_class_directories

OVERRIDES = {"data.ways": 2, "data.augment": (), "model.depth": 1, "model.width": 4}


def make_config(path, overrides=None):
    values = SHORT_RUN_OVERRIDES | IMAGE_MLP_OVERRIDES | OVERRIDES | {"data.path": str(path)}
    return load_config("folder:scratch", values | {"method": "maml"} | (overrides or {}))


@pytest.fixture(scope="module")
def backbone(image_directory, tmp_path_factory):
    """The work directory of a backbone."""
    workdir = tmp_path_factory.mktemp("backbone")
    pretrain_backbone(make_config(image_directory / "dataset"), workdir)
    return workdir


def initialize_params(config):
    """Returns the initial parameters with and without `model.init_from`."""
    experiment = Experiment(config)
    phase = experiment.make_phase(TRAINING, config)
    new_phase, _ = initialization.apply_init_from(config, None, experiment.dataset, phase)
    return [schema.flatten_params(x.init_state(None).meta.params) for x in (new_phase, phase)]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("learned", "initialized afresh"),
        ("ridge", "initialized afresh"),
        ("prototypes", "head is not used"),
    ],
)
def test_backbone_gives_its_body_but_not_its_head(
    backbone, image_directory, head, message, caplog, monkeypatch
):
    monkeypatch.setattr(initialization, "log", logging.getLogger(__name__))
    overrides = {"model.init_from": str(backbone), "model.head": head}
    with caplog.at_level(logging.INFO):
        params, random_params = initialize_params(
            make_config(image_directory / "dataset", overrides)
        )
    stored_params = checkpoints.read_best_params(backbone / "checkpoints")
    expected = {
        key: leaf if key.startswith("head.") else stored_params[key]
        for key, leaf in random_params.items()
    }
    chex.assert_trees_all_equal(params, expected)
    assert not np.allclose(params["Dense_0.kernel"], random_params["Dense_0.kernel"])
    assert message in caplog.text


def test_same_model_is_copied_whole(completed_workdir, sinusoid_experiment, sinusoid_config):
    overrides = {"model.init_from": str(completed_workdir), "train.rate": 0.0}
    config = override_config(sinusoid_config, overrides)
    phase, _ = initialization.apply_init_from(
        config, None, sinusoid_experiment.dataset, sinusoid_experiment.make_phase(TRAINING, config)
    )
    params = jax.device_get(phase.init_state(None).meta.params)
    chex.assert_trees_all_equal(params, Run(completed_workdir).meta.params)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.width": 5}, r"is of shape \(4,\) in that run and of shape \(5,\) in this one"),
        ({"data.size": 8}, "The parameter Dense_0.kernel is of shape"),
        ({"model.depth": 2}, "absent in that run"),
        ({"data.split_seed": 1}, "trained or validated on . of this run's test classes"),
        ({"model.init_from": "nowhere"}, "model.init_from=nowhere: .* holds no run"),
    ],
)
def test_mismatch_or_leak_is_refused_before_any_write(
    backbone, image_directory, tmp_path, overrides, message
):
    config = make_config(
        image_directory / "dataset", {"model.init_from": str(backbone)} | overrides
    )
    with pytest.raises(ValueError, match=message):
        Experiment(config).run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_run_outlives_its_source_and_remembers_the_seen_classes(
    backbone, image_directory, tmp_path
):
    source = shutil.copytree(backbone, tmp_path / "source")
    path = write_class_directories(tmp_path / "other", "uvwxyz", make_images(6, 5, seed=3))
    config = make_config(path, {"model.init_from": str(source), "eval.every": 10})
    experiment = Experiment(config)
    experiment.run(override_config(config, {"train.steps": 10}), tmp_path / "run")
    shutil.rmtree(source)
    results = experiment.run(config, tmp_path / "run")
    run = Run(tmp_path / "run")
    assert results["step"] == 20
    assert len(run.adapt(make_images(2, 1)[:, 0], ["a", "b"]).label(make_images(1, 1)[0])) == 1

    # This run has seen none of the backbone's classes itself.
    test_config = override_config(run.config, {"eval.data.path": str(image_directory / "dataset")})
    test_names = set(load_test_dataset(test_config, run.data_record).splits.test.rows)
    assert test_names - {"<i>$\\x$15"} == set(Run(backbone).data_record["classes"]["test"])
    overrides = {"model.init_from": str(tmp_path / "run"), "data.split_seed": 1}
    config = make_config(image_directory / "dataset", overrides)
    with pytest.raises(ValueError, match="or one that it started from"):
        Experiment(config).run(config, None)


def test_table_with_other_columns_is_refused(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 3))
    lines = [f"{index // 5},{','.join(map(str, row))}" for index, row in enumerate(rows)]
    (tmp_path / "table.csv").write_text("\n".join(["task,a,b,target", *lines]))
    overrides = {"data.path": str(tmp_path / "table.csv"), "data.features": "a,b"}
    config = load_config("table:mlp", overrides)
    initialize_workdir(tmp_path, "main", config, load_dataset(config).make_record())
    overrides |= {"data.features": "b,a", "model.init_from": str(tmp_path)}
    config = load_config("table:mlp", overrides)
    with pytest.raises(ValueError, match=r"features are \['a', 'b'\], and this run's are \['b'"):
        initialization.apply_init_from(config, None, load_dataset(config), None)
