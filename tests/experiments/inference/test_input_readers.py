"""Reading of a user's support sets and queries."""

import numpy as np
import pytest

from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import load_config
from experiments.inference.input_readers import SupportTasks, read_queries, read_support
from metacurv_jax.data.column_encoding import ColumnEncoding
from tests.helpers import write_bytes

SINUSOID_SPEC = InputSpec("sinusoid", (1,))


def test_sinusoid_support_is_read_from_columns_x_and_y(tmp_path):
    path = write_bytes(tmp_path / "support.csv", b"y,x\n1,2\n3,4\n")
    support = read_support(path, None, SINUSOID_SPEC, load_config("sinusoid"))
    assert (support.examples.tolist(), support.targets.tolist()) == ([[2], [4]], [[1], [3]])


def test_regression_support_keeps_real_targets(tmp_path):
    np.savez(tmp_path / "support.npz", x=[[1.0, 2.0]], y=[[0.5, 1.5]])
    input_spec = InputSpec("regression", (2,), output_count=2)
    support = read_support(tmp_path / "support.npz", None, input_spec, load_config("sinusoid"))
    assert (support.examples.tolist(), support.targets.tolist()) == ([[1, 2]], [[0.5, 1.5]])


@pytest.mark.parametrize(
    ("support_tasks", "content", "message"),
    [
        (["north"], b"task,x\nnorth,5\nsouth,5\n", "without support rows .* 'task': south"),
        (["north", "south"], b"x\n5\n", "has no column 'task', but the support set has 2 tasks"),
        ([], b"task,x\nnorth,5\nsouth,5\n", "north, south, but the support set does not name"),
    ],
)
def test_query_without_a_matching_task_is_rejected(tmp_path, support_tasks, content, message):
    path = write_bytes(tmp_path / "query.csv", content)
    with pytest.raises(ValueError, match=message):
        list(read_queries(path, SINUSOID_SPEC, SupportTasks("task", frozenset(support_tasks))))


def test_queries_use_the_conventions_of_the_training_table(tmp_path):
    encodings = ColumnEncoding(), ColumnEncoding("date", day_first=True)
    input_spec = InputSpec("table", (2,), columns=("x", "d"), encodings=encodings, decimal_mark=",")
    path = write_bytes(tmp_path / "query.csv", b"x;d\n1,125;02/01/1970\n")
    (query,) = read_queries(path, input_spec, SupportTasks())
    assert query.example == pytest.approx([1.125, 1 / 365.2425])


@pytest.mark.parametrize(
    ("input_spec", "message"),
    [
        (InputSpec("images", (4, 4, 3)), "uint8 images, got an array of dtype float64"),
        (InputSpec("features", (5,)), r"shape \(5,\), got \(4, 4, 3\)"),
    ],
)
def test_queries_that_do_not_match_the_input_spec_are_rejected(input_spec, message):
    with pytest.raises(ValueError, match=message):
        list(read_queries(np.zeros((2, 4, 4, 3)), input_spec, SupportTasks()))
