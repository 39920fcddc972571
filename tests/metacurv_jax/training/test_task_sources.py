"""`trainer` and `evaluator` on host iterators, and on samplers that ignore their key."""

import itertools
import threading

import jax
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax.core.host_tasks import pad_task
from metacurv_jax.training import parallel
from metacurv_jax.training.task_iterators import TaskIteratorError, TaskReader
from tests.helpers import KEY, assert_close, override_policy, record_compilations

RATE = 0.25


def make_task(index, size=2):
    """Returns nested tuples, in which every target is `index`."""
    batch = np.ones((size, 1), np.float32), np.full((size, 1), index, np.float32)
    return batch, batch


def make_learner():
    """Returns a learner whose step moves its bias halfway to the mean target of the tasks."""
    network = mc.Network(lambda key, x: np.zeros((1, 1), np.float32), lambda b, x, key: x * b)
    return mc.build(network, mc.squared_error, mc.method("maml", steps=0), optax.sgd(RATE))


def init_state(learner):
    return learner.init(KEY, pad_task(make_task(0), 2, 2))


def compute_expected_bias(step_count, tasks_per_step):
    bias = 0
    for targets in np.arange(step_count * tasks_per_step).reshape(step_count, -1):
        bias -= RATE * 2 * (bias - targets.mean())
    return np.full((1, 1), bias)


def get_index(_, task):
    return task.query.targets[0, 0]


def read_indices(iterable, count, batched=None):
    (block,) = TaskReader(iterable, batched).prefetch_blocks(count, count)
    return block.query.targets[:, 0, 0].tolist()


@pytest.mark.parametrize("step_loop", ["device", "host"])
def test_training_reads_each_task_once_and_compiles_once(step_loop):
    learner, tasks = make_learner(), map(make_task, range(18))
    with override_policy(step_loop=step_loop):
        train = mc.trainer(learner, tasks, 3)
    state, _ = train(init_state(learner), KEY, 2)
    with record_compilations() as compilations:
        state, _ = train(state, KEY, 1)
    assert not compilations
    assert_close(state.meta.params, compute_expected_bias(3, 3), 1e-6)
    with pytest.raises(TaskIteratorError, match="exhausted after 18 tasks") as error:
        train(state, KEY, 5)
    assert_close(error.value.state.meta.params, compute_expected_bias(6, 3), 1e-6)


def test_evaluation_restarts_a_list_and_continues_an_iterator(monkeypatch):
    monkeypatch.setattr(parallel, "_EVALUATION_BLOCK_BYTES", 100)  # A full and a padded block.
    tasks = [make_task(index) for index in range(11)]
    iterator = iter(tasks)
    for source, second_start in ((tasks, 0), (iterator, 5)):
        evaluate = mc.evaluator(get_index, source, 5)
        assert evaluate(None, KEY).tolist() == list(range(5))
        assert evaluate(None, KEY).tolist() == list(range(second_start, second_start + 5))
    assert read_indices(iterator, 1) == [10]


def test_next_block_is_read_while_the_current_one_is_in_use():
    is_requested = threading.Event()

    def generate_tasks():
        yield make_task(0)
        is_requested.set()
        yield make_task(1)

    blocks = TaskReader(generate_tasks(), None).prefetch_blocks(2, 1)
    next(blocks)
    assert is_requested.wait(timeout=60)
    blocks.close()


def test_tasks_are_copied_from_a_reused_buffer():
    def generate_tasks():
        task = make_task(0)
        for index in itertools.count():
            task[1][1][:] = index
            yield task

    assert read_indices(generate_tasks(), 3) == [0, 1, 2]


def test_batched_items_are_regrouped_without_loss():
    def make_item(start):
        tasks = [make_task(index) for index in range(start, start + 3)]
        support, query = jax.tree.map(lambda *leaves: np.stack(leaves), *tasks)
        return {"support": {"inputs": support[0], "targets": support[1]}, "query": list(query)}

    evaluate = mc.evaluator(get_index, map(make_item, (0, 3)), 2, batched=True)
    assert [evaluate(None, KEY).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(TaskIteratorError, match="batched=False or batched=True"):
        read_indices([make_item(0)], 1)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_pytorch_data_loader_is_converted(batch_size):
    torch_data = pytest.importorskip("torch.utils.data")
    loader = torch_data.DataLoader([make_task(index) for index in range(5)], batch_size=batch_size)
    assert read_indices(loader, 5) == [0, 1, 2, 3, 4]


def test_grain_dataset_is_read():
    dataset = pytest.importorskip("grain").MapDataset.range(4).map(make_task)
    assert read_indices(dataset.to_iter_dataset(), 4) == [0, 1, 2, 3]
    assert read_indices(dataset.batch(3), 4, batched=True) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (make_task(1, size=3), r"support.inputs: float32\[3, 1\].*float32\[2, 1\].*pad_task"),
        (make_task(1)[0], r"Expected \(inputs, targets\) or"),
        (((np.ones(2), ["a", "b"]),) * 2, r"task.support.targets\[0\] must be a numeric array"),
    ],
)
def test_invalid_task_is_reported_with_its_index(item, message):
    with pytest.raises(TaskIteratorError, match=f"index 1 is invalid.*{message}"):
        read_indices([make_task(0), item], 2)


def test_exception_of_the_iterator_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        read_indices((make_task(1 / index) for index in (1, 0)), 2)


def test_pad_task_masks_the_added_rows():
    support, query = pad_task(make_task(7), 3, 2)
    assert support.targets.tolist() == [[7], [7], [0]]
    assert (support.mask.tolist(), query.mask.tolist()) == ([True, True, False], [True, True])
    assert pad_task((support, query), 4, 2).support.mask.tolist() == [True, True, False, False]
    with pytest.raises(ValueError, match="query set has 2 examples, but query_size is 1"):
        pad_task(make_task(7), 3, 1)
    with pytest.raises(ValueError, match=r"support set.*lengths \[2, 3\]"):
        pad_task(((np.ones(2), np.ones(3)), query), 3, 3)


def test_sampler_that_is_not_a_function_of_its_key_is_rejected():
    rng = np.random.default_rng(0)
    for sampler, message in (
        (lambda key: make_task(rng.normal()), "ignores its key"),
        (jax.jit(lambda key: (jax.random.split(key), make_task(0))[1]), "ignores its key"),
        (lambda key: rng.normal() * jax.random.normal(key), "different tasks for the same key"),
        (lambda key: rng.normal(size=2) + jax.random.normal(key), "different tasks for the same"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*itertools.repeat"):
            mc.trainer(make_learner(), sampler, 2)
        with pytest.raises(ValueError, match=message):
            mc.evaluator(get_index, sampler, 2)


def test_sampler_with_constants_is_accepted():
    def sample_value(key):
        table = np.array([1.0, np.nan])
        return jax.random.normal(jax.random.fold_in(KEY, jax.random.bits(key))) + table

    assert len(set(mc.evaluator(lambda _, x: x[0], sample_value, 3)(None, KEY))) == 3
