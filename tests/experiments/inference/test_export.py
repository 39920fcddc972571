"""The export of a table's model, and the files that an export may replace."""

import json

import jax
import numpy as np
import pytest

from tests.experiments.inference.table_rows import make_rows, write_table


@pytest.fixture
def predictor(table_run, tmp_path):
    return table_run.adapt(write_table(tmp_path / "support.csv", make_rows("new", 5400, 5)))


def test_export_resolves_unix_times_as_the_predictor_does(predictor, tmp_path):
    rows = ["new,1000000002,south,2026-01-02,1,", "new,1000000007,north,2026-01-03,,"]
    rows.append("new,1000000004,west,2026-01-04,2,")
    expected = predictor(write_table(tmp_path / "query.csv", rows))
    predictor.export(tmp_path / "model.jax")
    metadata = json.loads((tmp_path / "model.jax.json").read_text())
    assert (metadata["dtype"], metadata["shape"], metadata["dates"]) == ("float64", [4], ["date"])
    assert metadata["categories"] == {"region": ["north", "south"]}
    assert metadata["jax_version"] == jax.__version__
    dates = np.array(["2026-01-02", "2026-01-03", "2026-01-04"], "datetime64[s]").astype(float)
    inputs = np.column_stack([1e9 + np.array([2, 7, 4]), [1, 0, np.nan], dates, [1, np.nan, 2]])
    np.testing.assert_array_equal(predictor(inputs), expected)
    model = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    with jax.enable_x64(True):
        np.testing.assert_allclose(model.call(inputs), expected, atol=1e-3)
    with pytest.raises(ValueError, match="float64"):
        model.call(inputs.astype(np.float32))


def test_export_replaces_no_input(predictor, table_run, tmp_path):
    for path in (tmp_path / "support.csv", table_run.workdir / "run", table_run.config.data.path):
        with pytest.raises(ValueError, match="would replace the input"):
            predictor.export(path, overwrite=True)


def test_export_replaces_a_file_of_the_user_only_with_overwrite(predictor, tmp_path):
    (tmp_path / "labels.json").write_text("mine")
    with pytest.raises(ValueError, match=r"labels\.json exists"):
        predictor.export(tmp_path / "labels")
    assert (tmp_path / "labels.json").read_text() == "mine" and not (tmp_path / "labels").exists()
    predictor.export(tmp_path / "labels", overwrite=True)
    predictor.export(tmp_path / "labels")
    assert json.loads((tmp_path / "labels.json").read_text())["labels"] == []
