"""Detects a launch on several processes, and connects them through `jax.distributed`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from experiments.utils.flag_values import parse_scalar


def is_multi_host_launch() -> bool:
    """Returns whether `srun` or a TPU pod started this process as one of several."""
    return int(os.getenv("SLURM_STEP_NUM_TASKS", "1")) > 1 or _is_tpu_pod()


def connect_processes(options: Mapping[str, str]) -> None:
    """Calls `jax.distributed.initialize`, with this task's share of the GPUs under `srun`.

    Args:
        options: Its arguments as flag values. JAX detects the missing ones.

    Raises:
        ValueError: If an argument is invalid or missing, or a node's tasks cannot divide its GPUs.
    """
    arguments: dict[str, Any] = {name: parse_scalar(text) for name, text in options.items()}
    if "local_device_ids" in options:
        arguments["local_device_ids"] = _parse_device_ids(options["local_device_ids"])
    elif _is_srun_task(options) and not os.getenv("JAX_LOCAL_DEVICE_IDS"):
        arguments["local_device_ids"] = _select_slurm_gpus()
    try:
        jax.distributed.initialize(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot connect the processes with the --distributed flags {dict(options)}: {error}"
        ) from error


def _parse_device_ids(text: str) -> list[int]:
    items = [item.strip() for item in text.strip("[]()").split(",")]
    if not all(item.isdecimal() for item in items) or len(set(items)) < len(items):
        raise ValueError(
            f"--distributed.local_device_ids must be distinct indices, as in 0,1, got {text!r}."
        )
    return list(map(int, items))


def _is_srun_task(options: Mapping[str, str]) -> bool:
    # Under mpirun, the step's variables describe Open MPI's daemons and not its ranks.
    return (
        "SLURM_STEP_TASKS_PER_NODE" in os.environ
        and "OMPI_COMM_WORLD_RANK" not in os.environ
        and options.get("cluster_detection_method", "slurm") == "slurm"
    )


def _select_slurm_gpus() -> list[int] | None:
    """Returns this task's indices among its visible GPUs. JAX would select only `SLURM_LOCALID`."""
    task_count, node_gpu_count = _count_node_tasks(), int(os.getenv("SLURM_GPUS_ON_NODE", "0"))
    visible_gpus = os.getenv("CUDA_VISIBLE_DEVICES") or os.getenv("ROCR_VISIBLE_DEVICES")
    gpu_count = len(visible_gpus.split(",")) if visible_gpus else node_gpu_count
    if not gpu_count:  # With an empty list JAX uses all devices, and with None one for each task.
        return [] if task_count == 1 else None
    # --gpus-per-task and --gpu-bind hide the other tasks' GPUs. The request may be TYPE:COUNT.
    requested_count = os.getenv("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if gpu_count == 1 or gpu_count < node_gpu_count or requested_count == str(gpu_count):
        return list(range(gpu_count))
    gpus_per_task, remainder = divmod(gpu_count, task_count)
    if remainder:
        raise ValueError(
            f"The {task_count} tasks on this node cannot divide its {gpu_count} GPUs equally. Run "
            "srun with --ntasks-per-node=1, or set --distributed.local_device_ids."
        )
    first_index = int(os.environ["SLURM_LOCALID"]) * gpus_per_task
    return list(range(first_index, first_index + gpus_per_task))


def _count_node_tasks() -> int:
    """Reads this node's entry of a list such as `2(x3),1`, which means 2, 2, 2, 1."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, repeats in entries for _ in range(int(repeats or 1))]
    return counts[int(os.getenv("SLURM_NODEID", "0"))]


def _is_tpu_pod() -> bool:
    if os.getenv("TPU_PROCESS_BOUNDS") == "1,1,1":  # The user has confined libtpu to this host.
        return int(os.getenv("MEGASCALE_NUM_SLICES") or 1) > 1
    addresses = os.getenv("TPU_PROCESS_ADDRESSES") or os.getenv("TPU_WORKER_HOSTNAMES")
    if addresses_path := os.getenv("TPU_PROCESS_ADDRESSES_PATH"):
        addresses = Path(addresses_path).read_text("utf-8")
    if addresses:
        return "," in addresses or int(os.getenv("MEGASCALE_NUM_SLICES") or 1) > 1
    # On a machine with TPU chips, importing JAX sets this option unless the user has.
    platforms = jax.config.jax_platforms
    return platforms is not None and "tpu" in (platforms or "tpu") and _is_compute_engine_pod()


def _is_compute_engine_pod() -> bool:
    """Uses JAX's detector, which queries the metadata server only if the machine has TPU chips."""
    from jax._src.clusters import GceTpuCluster  # JAX has no public test that does not connect.

    try:
        return GceTpuCluster.is_env_present() and GceTpuCluster.get_process_count() > 1
    except OSError:  # Without a metadata server, this is not Compute Engine.
        return False
