"""Prediction for several tasks in one call."""

import numpy as np
import pytest

from tests.experiments.inference.table_rows import make_rows, write_table
from tests.helpers import record_compilations


def test_each_task_gets_the_prediction_of_its_own_support_rows(table_run, tmp_path):
    sizes = {"one": (1, 40), "three": (3, 1), "twenty": (20, 70), "unused": (2, 0)}
    rows_by_task = {
        task: list(make_rows(task, 5000 + 100 * seed, sum(counts), seed))
        for seed, (task, counts) in enumerate(sizes.items())
    }
    support_rows, query_rows, expected = [], [], []
    for task, (support_count, query_count) in sizes.items():
        support, queries = rows_by_task[task][:support_count], rows_by_task[task][support_count:]
        support_rows, query_rows = support_rows + support, query_rows + queries
        if query_count:
            predictor = table_run.adapt(write_table(tmp_path / "support.csv", support))
            expected.extend(predictor(write_table(tmp_path / "query.csv", queries))[:, 0])
    order = np.random.default_rng(0).permutation(len(query_rows))
    predictor = table_run.adapt(write_table(tmp_path / "support.csv", support_rows[::-1]))
    records = predictor.label(write_table(tmp_path / "query.csv", np.array(query_rows)[order]))
    assert records[0]._fields == ("row", "prediction", "task")
    expected_names = [(str(i + 2), query_rows[j].split(",")[0]) for i, j in enumerate(order)]
    assert [(record.row, record.task) for record in records] == expected_names
    np.testing.assert_allclose(
        [x.prediction for x in records], np.array(expected)[order], atol=0.01
    )


def test_more_tasks_compile_nothing(table_run, tmp_path):
    def predict_tasks(task_count):
        rows = [row for i in range(task_count) for row in make_rows(i, 5000, 1 + i % 16, i)]
        path = write_table(tmp_path / "rows.csv", rows)
        assert table_run.adapt(path)(path).shape == (len(rows), 1)

    predict_tasks(2)
    with record_compilations() as events:
        predict_tasks(300)
    assert events == []


def test_export_of_several_tasks_is_rejected(table_run, tmp_path):
    path = write_table(tmp_path / "support.csv", [*make_rows("a", 0, 1), *make_rows("b", 0, 1)])
    with pytest.raises(ValueError, match="has 2 tasks in the column 'task'"):
        table_run.adapt(path).export(tmp_path / "model.jax")
