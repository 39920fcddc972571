"""The original commands of release 0.1.0's runs, for the variants that have changed since."""

import json

import pytest

from experiments.configuration.loading import load_config, read_config
from experiments.storage import schema, work_directory

DATA_RECORD = {"fingerprint": ""}


def write_released_run(workdir, name, released_values):
    """Stores the config `name`, without the keys that the release did not have."""
    config = load_config(name, released_values)
    work_directory.initialize_workdir(workdir, "main", config, DATA_RECORD)
    stored = json.loads((workdir / schema.CONFIG_FILE).read_text())
    del stored["model"]["initializer"], stored["shot"]["partner_scale"]
    del stored["data"]["crop_cars"], stored["data"]["revision"]
    (workdir / schema.CONFIG_FILE).write_text(json.dumps(stored))


def launch_run(workdir, name, overrides=None):
    config = work_directory.inherit_stored_values(workdir, load_config(name, overrides))
    work_directory.initialize_workdir(workdir, "main", config, DATA_RECORD)
    return config


@pytest.mark.parametrize(
    ("name", "released_values", "overrides"),
    [
        ("miniimagenet:maml", {}, {}),
        ("miniimagenet:resnet12_shot", {}, {}),
        ("cars:maml_shot_p", {}, {}),
        ("features:leo_shot", {"shot.weight": 0.1}, {}),
        ("features:leo_shot", {"shot.weight": 0.5}, {"shot.weight": 0.5}),
    ],
)
def test_original_command_gives_the_stored_config(tmp_path, name, released_values, overrides):
    write_released_run(tmp_path, name, released_values)
    expected = read_config(tmp_path / schema.CONFIG_FILE)
    assert not (expected.model.initializer or expected.data.crop_cars)
    for _ in range(2):  # The first launch rewrites config.json with all present keys.
        assert launch_run(tmp_path, name, overrides) == expected


def test_other_differences_from_a_released_run_are_rejected(tmp_path):
    write_released_run(tmp_path, "cars:maml_shot", {})
    with pytest.raises(ValueError, match=r"shot\.weight was 0\.1, is 1e-09"):
        launch_run(tmp_path, "cars:maml_shot", {"shot.weight": 1e-9})


def test_new_run_does_not_inherit_revised_values(tmp_path):
    launch_run(tmp_path, "cars:maml", {"data.crop_cars": False})
    with pytest.raises(ValueError, match=r"data\.crop_cars was False, is True"):
        launch_run(tmp_path, "cars:maml")
