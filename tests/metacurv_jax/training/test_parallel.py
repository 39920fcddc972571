"""`trainer` and `evaluator`, on different numbers of devices, processes and blocks."""

import json
import shutil
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest

import metacurv_jax as mc
from metacurv_jax import data, models
from metacurv_jax.core import types
from metacurv_jax.training import parallel, task_sources
from tests.helpers import KEY, ROOT, assert_close, override_policy, record_compilations, run_python
from tests.metacurv_jax.training.device_probe import make_sampler, train_and_evaluate


@pytest.fixture(scope="module")
def single_device_results():
    return train_and_evaluate()


@pytest.mark.parametrize("device_count", [2, 8])
def test_results_do_not_depend_on_device_count(single_device_results, device_count):
    module = "tests.metacurv_jax.training.device_probe"
    output, _ = run_python("-m", module, JAX_NUM_CPU_DEVICES=str(device_count))
    actual_device_count, results = json.loads(output)
    assert actual_device_count == device_count
    for name, expected in single_device_results.items():
        assert_close(results[name], expected, 1e-5)


@pytest.mark.slow
def test_two_processes_match_one_process_and_only_process_0_writes(tmp_path):
    # A separate network namespace keeps the coordinator and gloo on loopback.
    unshare = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*unshare, "true"]):
        pytest.skip("needs unshare and ip")
    flags = "-m experiments.main --config=sinusoid --config.train.steps=20 --config.eval.every=10"
    flags += " --config.model.stddev=0.3 --config.execution.cpu_devices=2"
    command = f"{sys.executable} {flags} --distributed.num_processes=2"
    command += " --distributed.cluster_detection_method=deactivate"
    command += "".join(
        f" --distributed.coordinator_{x}=127.0.0.1:7654" for x in ("address", "bind_address")
    )
    script = f"""ip link set lo up; hostname localhost
        {command} --distributed.process_id=1 --workdir={tmp_path}/process_1 &
        {command} --distributed.process_id=0 --workdir={tmp_path}/process_0
        wait $!"""
    job = subprocess.run([*unshare, script], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Test loss") == 1 and not (tmp_path / "process_1").exists()
    run_python(*flags.split(), f"--workdir={tmp_path}/single", JAX_NUM_CPU_DEVICES="1")
    run_metadata = json.loads((tmp_path / "process_0/run.json").read_text())
    assert len(run_metadata["environments"][0]["devices"]) == 4
    losses, expected = (
        np.load(tmp_path / name / "test_episodes.npz")["loss"] for name in ("process_0", "single")
    )
    assert_close(losses, expected, 1e-5)


def test_split_training_matches_single_call_and_compiles_once():
    chex.clear_trace_counter()
    sampler = data.Sinusoids()

    @chex.assert_max_traces(1)
    def build_learner(rate):
        return mc.build(models.MLP(1, (4,)), mc.squared_error, mc.method("mc2", rate=rate))

    state = mc.build(models.MLP(1, (4,)), mc.squared_error).init(KEY, sampler(KEY))
    train = mc.trainer(build_learner, sampler, 3)
    expected, _ = train(state, KEY, 5, 0.01)
    resumed, _ = train(train(state, KEY, 2, 0.01)[0], KEY, 3, 0.01)
    chex.assert_trees_all_equal(resumed, expected)
    assert train(state, KEY, 1, 0.02)[1] != train(state, KEY, 1, 0.01)[1]


@pytest.mark.parametrize("step_loop", ["device", "host"])
def test_committed_and_uncommitted_states_share_one_compilation(step_loop):
    sampler, learner = data.Sinusoids(), mc.build(models.MLP(1, ()), mc.squared_error)
    with override_policy(step_loop=step_loop):
        train = mc.trainer(learner, sampler, 2)
    evaluate = mc.evaluator(learner.evaluate, sampler, 2)
    state = jax.device_get(learner.init(KEY, sampler(KEY)))
    train(state, KEY, 2), evaluate(state.meta, KEY)
    state = jax.device_put(state, jax.devices()[0])
    with record_compilations() as compilations:
        train(state, KEY, 2), evaluate(state.meta, KEY)
    assert not compilations


@pytest.mark.parametrize("stream", [False, True])
def test_host_loop_matches_device_loop_and_preserves_input_state(monkeypatch, stream):
    monkeypatch.setattr(task_sources, "_BLOCK_BYTES", 2000)
    sampler = make_sampler(stream)
    learner = mc.build(
        models.MLP(3, ()), mc.cross_entropy, optimizer=mc.with_average(optax.adam(0.1), 0.9)
    )
    state = learner.init(KEY, sampler(KEY))
    with override_policy(step_loop="host"):
        train = mc.trainer(learner, sampler, 2)
    result = train(state, KEY, 7)
    with record_compilations() as compilations:
        resumed, _ = train(train(state, KEY, 3)[0], KEY, 4)
    assert not compilations
    chex.assert_trees_all_equal(resumed, result[0])
    assert_close(result, mc.trainer(learner, sampler, 2)(state, KEY, 7), 1e-6)


def test_streamed_sampler_matches_device_sampler(monkeypatch):
    monkeypatch.setattr(task_sources, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(parallel, "_EVALUATION_BLOCK_BYTES", 250)
    learner, results = mc.build(models.MLP(3, ()), mc.cross_entropy), []
    for stream in (False, True):
        sampler = make_sampler(stream)
        assert isinstance(sampler, types.Stream) == stream
        trained = mc.trainer(learner, sampler, 2)(learner.init(KEY, sampler(KEY)), KEY, 7)
        results.append((trained, mc.evaluator(lambda _, task: task, sampler, 5)(None, KEY)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), *results)
