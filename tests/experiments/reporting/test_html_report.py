"""The HTML report."""

import base64
import json
import re
import shutil

import pytest

from experiments.reporting.html_report import write_report
from tests.experiments.helpers import train_short_run
from tests.experiments.plugin_modules import write_module as write_module


def test_report_embeds_its_figures_and_escapes_names(image_run, tmp_path):
    workdir = shutil.copytree(image_run.workdir, tmp_path / "<script>$^$")
    page = write_report([workdir], tmp_path / "report.html").read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;i&gt;" in page
    images = re.findall('src="data:image/png;base64,([^"]*)"', page)
    assert len(images) == page.count("src=") == 4
    assert all(base64.b64decode(image).startswith(b"\x89PNG") for image in images)


@pytest.mark.parametrize("pattern", ["results.json", "checkpoints/*/_CHECKPOINT_METADATA"])
def test_report_never_replaces_a_file_of_its_run(completed_workdir, tmp_path, pattern):
    workdir = shutil.copytree(completed_workdir, tmp_path / "run")
    with pytest.raises(ValueError, match="would replace the input"):
        write_report([workdir], next(workdir.glob(pattern)), overwrite=True)


def test_report_of_an_interrupted_extension_shows_no_score(completed_workdir, tmp_path):
    workdir = shutil.copytree(completed_workdir, tmp_path / "run")
    config = json.loads((workdir / "config.json").read_text())
    config["train"]["steps"] = 80  # An extension stores its config before it trains.
    (workdir / "config.json").write_text(json.dumps(config))
    shutil.rmtree(workdir / "checkpoints")  # This skips the slow figures.
    (tmp_path / "report.html").write_text("My notes")
    with pytest.raises(ValueError, match="--overwrite"):
        write_report([workdir], tmp_path / "report.html")
    page = write_report([workdir], tmp_path / "report.html", overwrite=True).read_text()
    assert "The run is unfinished." in page and "±" not in page


@pytest.mark.slow
def test_report_of_a_plugin_on_a_table_with_small_tasks_and_categories(write_module, tmp_path):
    # Each task has 2 to 5 rows, so every episode is masked.
    rows = [
        f"t{task},{'abc'[row % 3]},{task + row / 7},{task * row}"
        for task in range(15)
        for row in range(2 + task % 4)
    ]
    (tmp_path / "table.csv").write_text("\n".join(["task,region,x,target", *rows]))
    source = "import metacurv_jax as mc\ndef make(options): return mc.method(options['base'])"
    overrides = {"method": f"{write_module(source)}:make", "method_options.base": "mc2"}
    overrides |= {"data.path": "table.csv", "model.width": 4, "model.depth": 1}
    run = train_short_run("table:mlp", tmp_path, overrides)
    page = write_report([run.workdir], tmp_path / "report.html").read_text()
    assert "missing" not in page and page.count("src=") == 3
    assert f"{overrides['method']} (base=mc2)" in page and " ± " in page
