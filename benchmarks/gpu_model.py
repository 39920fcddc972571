"""Compiles the workloads' steps for an H100 on a machine without a GPU, and models their time.

    pip install --no-deps jax-cuda13-plugin==V jax-cuda13-pjrt==V  # V is the version of JAX.
    python -m benchmarks.gpu_model

It needs ptxas and libdevice from a CUDA toolkit. Autotuning and Triton need a GPU, so they are off.
Launch and byte counts come from the compiled program. The time is an estimate by `roofline`.
"""

import collections
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
from absl import app, flags
from jax.experimental import topologies

from benchmarks import markdown, problems, roofline
from benchmarks.workloads import WORKLOADS, Workload
from metacurv_jax.core import backends
from metacurv_jax.core.types import Sampler

FLAGS = flags.FLAGS

# The specifications of the H100 SXM5, under the field names of XLA's GpuDeviceInfoProto.
_H100_DEVICE_INFO = {
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
_DEVICELESS_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
COLUMN_NAMES = (
    *("Workload", "Program", "Launches"),
    *("Traffic (GB)", "Working memory (MB)", "Modeled (ms)"),
)


def compile_for_h100(function: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """Compiles a function for an H100, with the GPU's execution policy.

    Args:
        function: The function to compile.
        *args: Pytrees with the shapes and dtypes of its arguments.

    Returns:
        The compiled program, which can be inspected but not run.
    """
    device_info = " ".join(f"{name}: {value}" for name, value in _H100_DEVICE_INFO.items())
    target = (
        f"gpu_device_info {{{device_info}}} dnn_version_info {{major: 9 minor: 10}} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    options = {**backends.get_policy("gpu").compiler_options, **_DEVICELESS_OPTIONS}
    with backends.select_backend("gpu"):
        return jax.jit(function, compiler_options=options).lower(*shapes).compile()


def compile_programs(workload: Workload) -> dict[str, jax.stages.Compiled]:
    """Compiles a workload's programs for an H100, with `--precision`, `--dtype` and `--augment`.

    Args:
        workload: The workload to compile.

    Returns:
        One outer step on given tasks as `step`, and the sampling of those tasks as `sampling`.
    """
    key = jax.random.key(0)
    learner = problems.make_workload_learner(workload)
    execution = dataclasses.replace(learner.execution, precision=FLAGS.precision, dtype=FLAGS.dtype)
    learner = dataclasses.replace(learner, execution=execution)
    sampler = problems.make_sampler(workload, *(FLAGS.augment if workload.is_convolutional else ()))

    def sample_tasks(sampler: Sampler, key: jax.Array) -> Any:
        return jax.vmap(sampler)(jax.random.split(key, workload.task_count))

    state = jax.eval_shape(lambda: learner.init(key, sampler(key)))
    tasks = jax.eval_shape(sample_tasks, sampler, key)
    return {
        "step": compile_for_h100(learner.step, state, tasks, key),
        "sampling": compile_for_h100(sample_tasks, sampler, key),
    }


def _print_program_rows(
    workload_name: str, program_name: str, program: jax.stages.Compiled
) -> None:
    kernels = roofline.list_kernels(program.as_text())
    markdown.print_row(
        workload_name,
        program_name,
        sum(kernel.launch_count for kernel in kernels),
        f"{sum(kernel.byte_count for kernel in kernels) / 1e9:.2f}",
        f"{program.memory_analysis().temp_size_in_bytes / 2**20:.0f}",
        f"{1e3 * sum(kernel.seconds for kernel in kernels):.3f}",
    )
    seconds_by_name, launches_by_name = collections.Counter(), collections.Counter()
    for kernel in kernels:
        seconds_by_name[kernel.name] += kernel.seconds
        launches_by_name[kernel.name] += kernel.launch_count
    for name, seconds in seconds_by_name.most_common(FLAGS.top_kernels):
        markdown.print_row("", name, launches_by_name[name], "", "", f"{1e3 * seconds:.3f}")


def main(_: list[str]) -> None:
    """Prints the totals of each program of `--workloads`, and its `--top_kernels` kernels."""
    # The plugin can compile without the CUDA libraries that this check requires.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    markdown.print_header(*COLUMN_NAMES)
    for workload_name in FLAGS.workloads:
        for program_name, program in compile_programs(WORKLOADS[workload_name]).items():
            _print_program_rows(workload_name, program_name, program)


if __name__ == "__main__":
    flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to compile.")
    flags.DEFINE_list("augment", [], "The augmentations to apply to sampled images.")
    flags.DEFINE_string(
        "precision",
        backends.get_policy("gpu").precision,
        "The precision of float32 matrix products.",
    )
    flags.DEFINE_string("dtype", None, "The network's dtype, such as bfloat16.")
    flags.DEFINE_integer("top_kernels", 0, "The number of slowest kernels to list per program.")
    app.run(main)
