"""Loading of tables and feature vectors."""

import datetime

import numpy as np
import pytest

from experiments.builders.datasets import load_dataset
from experiments.configuration.loading import load_config
from tests.helpers import KEY, make_images, write_bytes


def load_table(tmp_path, lines, overrides=None, training_spec=None):
    path = write_bytes(tmp_path / "table.csv", "\n".join(lines).encode())
    config = load_config("table", {"data.path": str(path)} | (overrides or {}))
    return config, load_dataset(config, training_spec)


def load_features(tmp_path, x, y, overrides=None):
    np.savez(tmp_path / "features.npz", x=x, y=y)
    overrides = {"data.path": str(tmp_path / "features.npz"), "data.queries": 2} | (overrides or {})
    return load_dataset(load_config("features", overrides))


def make_numeric_lines(task_count=10, row_count=10, seed=0):
    values = np.random.default_rng(seed).normal(size=(task_count * row_count, 2))
    rows = (f"t{seed}_{i // row_count},{x:.5f},{y:.5f}" for i, (x, y) in enumerate(values))
    return ["task,x,target", *rows]


def make_sales_lines():
    """Store `i` has `i + 1` rows. Sales are linear in the price, region, promotion and weekend."""
    generator, lines = np.random.default_rng(0), ["task,date,region,promotion,price,target"]
    for store in range(30):
        for day in range(store + 1):
            date = datetime.date(2026, 1, 1) + datetime.timedelta(day)
            region, promotion, price = *generator.integers((3, 2)), generator.integers(500, 999)
            is_missing = generator.random() < 0.1
            sales = (5, 30, 10)[region] + 20 * promotion + 15 * (date.weekday() > 4)
            sales += 7 if is_missing else price / 10
            cells = f"{'NSE'[region]},{bool(promotion)},{'' if is_missing else price}"
            lines.append(f"s{store},{date},{cells},{sales}")
    return lines


def get_rows(dataset, split):
    classes = getattr(dataset.splits, split)
    return classes.examples[classes.get_all_rows()]


def test_every_task_with_two_rows_is_used(tmp_path, caplog):
    config, dataset = load_table(tmp_path, make_sales_lines())
    assert sum(len(classes.rows) for classes in dataset.splits) == 29
    assert "Dropped 1 tasks with fewer than 2 rows: s0" in caplog.text
    assert dataset.make_sampler(config, "train")(KEY).support.mask.shape == (5,)


def test_encoding_is_fitted_on_the_training_split_and_suits_a_linear_model(tmp_path):
    _, dataset = load_table(tmp_path, make_sales_lines())
    training_rows, test_rows = (get_rows(dataset, x).astype(float) for x in ("train", "test"))
    # The trend and 7 weekdays, 3 regions, the promotion, and the price with its indicator.
    assert dataset.input_spec.shape == (14,)
    np.testing.assert_allclose(training_rows.mean(0), 0, atol=1e-6)
    weights = np.linalg.lstsq(training_rows[:, :-1], training_rows[:, -1], rcond=1e-5)[0]
    np.testing.assert_allclose(test_rows[:, :-1] @ weights, test_rows[:, -1], atol=1e-4)


def test_index_and_identifier_columns_change_nothing(tmp_path, caplog):
    header, *rows = make_numeric_lines()
    _, expected = load_table(tmp_path, [header, *rows])
    extended_rows = (f"{i},{i},{row},order {i},ok,shop {i // 10}," for i, row in enumerate(rows))
    _, dataset = load_table(
        tmp_path, [f"Unnamed: 0,ID,{header},order,note,shop,blank", *extended_rows]
    )
    assert dataset.make_record() == expected.make_record()
    assert not dataset.allow_small_classes
    assert "['order', 'note', 'shop', 'blank']" in caplog.text


@pytest.mark.parametrize(
    ("features", "message"),
    [("x,Target", "must name different columns"), ("x,note", r"\['note'\] .* identifiers")],
)
def test_unusable_feature_column_is_rejected(tmp_path, features, message):
    header, *rows = make_numeric_lines()
    lines = [f"{header},note", *(f"{row},n{i}" for i, row in enumerate(rows))]
    with pytest.raises(ValueError, match=message):
        load_table(tmp_path, lines, {"data.features": features})


@pytest.mark.parametrize(("task_count", "row_count"), [(30, 12), (1000, 2)])
def test_discrete_table_keeps_every_row(tmp_path, task_count, row_count):
    values = np.random.default_rng(0).integers((3, 2, 5), size=(task_count * row_count, 3))
    rows = (f"user{i // row_count},{a},{b},{c}" for i, (a, b, c) in enumerate(values))
    _, dataset = load_table(tmp_path, ["task,tier,is_new,target", *rows])
    assert sum(len(classes.get_all_rows()) for classes in dataset.splits) == len(values)


def test_task_that_copies_a_task_of_another_split_is_rejected(tmp_path):
    header, *rows = make_numeric_lines(task_count=10, row_count=20)
    copied_rows = [f"copy_{row}" for row in rows]
    with pytest.raises(ValueError, match=r"rows of the \w+ task .* are also in"):
        load_table(tmp_path, [header, *rows, *copied_rows])


def test_other_table_gets_the_encoding_of_the_run(tmp_path, caplog):
    input_spec = load_table(tmp_path, make_sales_lines())[1].input_spec
    rows = [f"new,{price},2026-01-01,West,true,1" for price in (600, 700)]
    lines = ["task,price,date,region,promotion,target", *rows]
    _, dataset = load_table(tmp_path, lines, training_spec=input_spec)
    assert dataset.input_spec == input_spec and not get_rows(dataset, "test")[:, 8:11].any()
    assert "'region' is missing or unknown to the model in 2 rows, such as 'West'" in caplog.text


def test_revision_1_reads_a_table_as_the_release_did(tmp_path):
    rows = (f"{i}\tt{i // 10}\t{i},5\t1.{200 + i}" for i in range(52))
    lines = ["Unnamed: 0\ttask\tx\ttarget", *rows]
    _, dataset = load_table(tmp_path, lines, {"data.revision": 1})
    record = dataset.make_record()
    # Release 0.1.0 gives this fingerprint.
    assert record["fingerprint"] == "bf7d5af0dafba5e3-f05441cea3481f4f-655ececf8e7c1f85"
    assert record["inputs"]["columns"] == ["Unnamed: 0", "x"]
    assert 1.2 < record["inputs"]["mean"][-1] < 1.3 and "encodings" not in record["inputs"]
    assert 1200 < load_table(tmp_path, lines)[1].input_spec.mean[-1] < 1300


def make_embeddings():
    generator, labels = np.random.default_rng(0), np.arange(40).repeat(20)
    return generator.normal(generator.normal(size=(40, 16))[labels], 0.5), labels


def compute_neighbor_accuracy(dataset):
    vectors, labels = get_rows(dataset, "test"), np.arange(8).repeat(20)
    distances = ((vectors[:, None] - vectors[::20]) ** 2).sum(-1)
    return (distances.argmin(1) == labels).mean()


@pytest.mark.parametrize(
    "units", [[1000] + [1] * 15, np.logspace(-4, 4, 16)], ids=["one_column", "all_columns"]
)
def test_mixed_units_classify_as_well_as_scaled_features(tmp_path, units):
    x, y = make_embeddings()
    assert compute_neighbor_accuracy(load_features(tmp_path, x, y)) > 0.95
    assert compute_neighbor_accuracy(load_features(tmp_path, x * units, y)) > 0.95
    revision_1_dataset = load_features(tmp_path, x * units, y, {"data.revision": 1})
    assert compute_neighbor_accuracy(revision_1_dataset) < 0.8


def test_near_constant_features_are_not_amplified(tmp_path):
    x, y = make_embeddings()
    noise = np.random.default_rng(1).normal(1, 1e-5, (len(x), 64))
    rare_activation = 1e-3 * (y == 0)[:, None]
    x = np.hstack([x * ([1000] + [1] * 15), noise, rare_activation, np.ones((len(x), 1))])
    vectors = get_rows(load_features(tmp_path, x, y), "train")
    assert np.abs(vectors[:, 16:]).max() < 1e-3
    np.testing.assert_allclose(vectors[:, :16].std(0), 0.25, rtol=1e-3)


def test_embedding_with_a_decaying_spectrum_keeps_one_scale(tmp_path):
    x, y = make_embeddings()
    tail = np.random.default_rng(1).normal(x[:, :1], 3, (len(x), 100)) / np.arange(20, 120)
    assert len(load_features(tmp_path, np.hstack([x, tail]), y).input_spec.scale) == 1


@pytest.mark.parametrize("channel_count", [1, 3])
def test_npz_images_are_resized_and_their_copies_dropped(tmp_path, caplog, channel_count):
    images = make_images(15, 3)[:, [0, 1, 2, 0], ..., :channel_count]
    x, y = images.reshape(60, *images.shape[2:]), np.arange(15).repeat(4)
    dataset = load_features(tmp_path, x, y, {"data.size": 8})
    assert dataset.input_spec.shape == (8, 8, channel_count)
    assert get_rows(dataset, "test").shape == (15, 8, 8, channel_count)
    assert "Dropped 15 of 60 examples" in caplog.text


def test_image_size_is_rejected_for_vectors(tmp_path):
    with pytest.raises(ValueError, match=r"data\.size=8 applies to uint8 images"):
        load_features(tmp_path, *make_embeddings(), {"data.size": 8})
