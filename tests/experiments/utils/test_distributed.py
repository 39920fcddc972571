"""The detection of Slurm steps and TPU pods, with mocks of the connection and the metadata."""

import os
from unittest import mock

import jax
import pytest
from jax._src.clusters import cloud_tpu_cluster

from experiments.utils import distributed

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}
CLUSTER_VARIABLE_PREFIXES = ("SLURM_", "TPU_", "MEGASCALE_", "OMPI_", "CUDA_", "ROCR_", "JAX_LOCAL")


@pytest.fixture(autouse=True)
def get_metadata(monkeypatch):
    """Clears the cluster's variables, and replaces JAX's only query of the metadata server."""
    for name in list(os.environ):
        if name.startswith(CLUSTER_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    query = mock.Mock(side_effect=ConnectionError)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", query)
    return query


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    function = mock.create_autospec(jax.distributed.initialize)
    monkeypatch.setattr(jax.distributed, "initialize", function)
    return function


def make_step_environment(tasks_per_node, node_index=0, local_index=0):
    return {
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": str(node_index),
        "SLURM_LOCALID": str(local_index),
    }


def simulate_machine(monkeypatch, platforms, has_tpu_chips):
    monkeypatch.setattr(distributed, "jax", mock.Mock(config=mock.Mock(jax_platforms=platforms)))
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", has_tpu_chips)


@pytest.mark.parametrize(
    ("step", "gpu_variables", "expected_ids"),
    [
        (("1(x2)", 1, 0), EIGHT_GPUS, [0, 1, 2, 3, 4, 5, 6, 7]),
        (("1(x2)", 1, 0), {"SLURM_GPUS_ON_NODE": "2"}, [0, 1]),
        (("2", 0, 1), EIGHT_GPUS, [4, 5, 6, 7]),
        (("2(x2),4", 2, 3), EIGHT_GPUS, [6, 7]),
        (("8", 0, 5), EIGHT_GPUS, [5]),
        # Each task sees only its own GPUs, and indexes them from 0.
        (("4", 0, 3), EIGHT_GPUS | {"CUDA_VISIBLE_DEVICES": "6,7"}, [0, 1]),
        (("2", 0, 1), {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        (("8", 0, 5), {"CUDA_VISIBLE_DEVICES": "0"}, [0]),
        # --gpus-per-task=2 --gpu-bind=none
        (("4", 0, 1), EIGHT_GPUS | {"SLURM_GPUS_PER_TASK": "2"}, [2, 3]),
        (("1(x2)", 0, 0), {}, []),
        (("2", 0, 1), {}, None),
        (("1(x2)", 0, 0), EIGHT_GPUS | {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_srun_tasks_divide_the_gpus_of_their_node(initialize, step, gpu_variables, expected_ids):
    with mock.patch.dict(os.environ, make_step_environment(*step) | gpu_variables):
        distributed.connect_processes({})
    assert initialize.call_args.kwargs.get("local_device_ids") == expected_ids


def test_indivisible_gpus_are_rejected_unless_a_flag_selects_them(initialize):
    with mock.patch.dict(os.environ, make_step_environment("3") | EIGHT_GPUS):
        with pytest.raises(ValueError, match="3 tasks on this node cannot divide its 8 GPUs"):
            distributed.connect_processes({})
        distributed.connect_processes({"local_device_ids": "0,1", "num_processes": "3"})
    initialize.assert_called_once_with(local_device_ids=[0, 1], num_processes=3)


@pytest.mark.parametrize("options", [{"local_device_ids": "0,a"}, {"process_count": "2"}])
def test_invalid_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        distributed.connect_processes(options)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"TPU_WORKER_HOSTNAMES": "first,second"}, True),
        ({"TPU_PROCESS_ADDRESSES": "first:8471,second:8471"}, True),
        ({"TPU_WORKER_HOSTNAMES": "first", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "first,second", "TPU_PROCESS_BOUNDS": "1,1,1"}, False),
    ],
)
def test_environment_decides_without_a_query(monkeypatch, get_metadata, environment, expected):
    simulate_machine(monkeypatch, "tpu,cpu", has_tpu_chips=True)
    with mock.patch.dict(os.environ, environment):
        assert distributed.is_multi_host_launch() == expected
    get_metadata.assert_not_called()


@pytest.mark.parametrize(
    ("platforms", "has_tpu_chips"), [(None, False), ("", False), ("tpu", False), ("cpu", True)]
)
def test_launch_without_a_tpu_queries_no_metadata(
    monkeypatch, get_metadata, platforms, has_tpu_chips
):
    simulate_machine(monkeypatch, platforms, has_tpu_chips)
    assert not distributed.is_multi_host_launch()
    get_metadata.assert_not_called()


@pytest.mark.parametrize(("endpoints", "expected"), [("first,second", True), ("first", False)])
def test_compute_engine_pod_is_detected_from_metadata(
    monkeypatch, get_metadata, endpoints, expected
):
    simulate_machine(monkeypatch, "tpu,cpu", has_tpu_chips=True)
    assert not distributed.is_multi_host_launch()  # The mock raises ConnectionError.
    metadata = {"agent-worker-number": "0", "worker-network-endpoints": endpoints, "tpu-env": ""}
    get_metadata.side_effect = lambda key: (metadata[key], 200)
    assert distributed.is_multi_host_launch() == expected
