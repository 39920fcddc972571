"""Queries of the available device memory and CPU cores."""

import os
import sys

import jax


def get_device_memory() -> int | None:
    """Returns the number of bytes that JAX may allocate on one accelerator, or None on a CPU."""
    memory_stats = jax.local_devices()[0].memory_stats()
    return memory_stats["bytes_limit"] if memory_stats else None


def count_usable_cores() -> int:
    """Returns the number of CPU cores in this process's affinity mask, which Slurm restricts."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
