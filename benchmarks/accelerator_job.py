"""Runs one job of `benchmarks.accelerator`, and writes its result as JSON.

    python -m benchmarks.accelerator_job WORKLOAD JOB RESULT_PATH

Jobs compile in parallel under a shared file lock, and hold that lock exclusively while timed.
"""

import ast
import contextlib
import dataclasses
import fcntl
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import jax

import metacurv_jax as mc
from benchmarks import problems, worker
from benchmarks.implementation import (
    CHECK_JOB,
    LIBRARY,
    PLAIN_JAX,
    REFERENCE_JOB,
    BaselineImplementation,
)
from benchmarks.workloads import WORKLOADS, Workload
from experiments.utils.file_io import write_file
from metacurv_jax.core import backends
from metacurv_jax.core.types import Sampler


class Trainer(BaselineImplementation):
    """`mc.trainer` on random examples. Unlike a peer's step, its step includes task sampling.

    Args:
        workload: The workload to run.
        settings: Fields of `Execution`, and optionally `augment` (augmentation names joined by
            `+`) and `sampling_only` (whether to run only the sampler). Those two are removed.
    """

    def __init__(self, workload: Workload, settings: dict[str, Any]) -> None:
        augmentation_names = filter(None, settings.pop("augment", "").split("+"))
        sampler = problems.make_sampler(workload, *augmentation_names)
        self.key = jax.random.key(0)
        if settings.pop("sampling_only", False):
            self.state, self.train = None, _make_sampling_loop(sampler, workload.task_count)
            return
        learner = problems.make_workload_learner(workload)
        execution = dataclasses.replace(learner.execution, **settings)
        learner = dataclasses.replace(learner, execution=execution)
        # Initialize on the CPU, so that only the training step is compiled for the accelerator.
        with jax.default_device(jax.devices("cpu")[0]):
            state = jax.jit(lambda key: learner.init(key, sampler(key)))(jax.random.key(0))
        self.state = jax.device_put(jax.device_get(state))
        self.train = mc.trainer(learner, sampler, workload.task_count)

    def run(self, steps: int) -> None:
        """See `BaselineImplementation.run`."""
        self.state, _ = jax.block_until_ready(self.train(self.state, self.key, steps))


def _make_sampling_loop(sampler: Sampler, task_count: int) -> Callable[..., Any]:
    """Returns a replacement for `mc.trainer`'s function that only samples each step's tasks."""
    compiler_options = dict(backends.get_policy().compiler_options)

    @jax.jit(compiler_options=compiler_options)
    def sample_steps(sampler: Sampler, key: jax.Array, steps: int) -> mc.Task:
        def sample_step(step: jax.Array | int, _: Any = None) -> mc.Task:
            return jax.vmap(sampler)(jax.random.split(jax.random.fold_in(key, step), task_count))

        zeros = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(sample_step, 0))
        return jax.lax.fori_loop(0, steps, sample_step, zeros)

    sampler = jax.device_put(sampler)
    return lambda state, key, steps: (state, sample_steps(sampler, key, steps))


def apply_policy_settings(pairs: list[str]) -> dict[str, Any]:
    """Overrides the default backend's policy for the rest of the process.

    Args:
        pairs: KEY=VALUE strings. A key that is a field of `backends.Policy` replaces that field,
            and a key that starts with `xla_` is added to its `compiler_options`.

    Returns:
        The remaining keys, with their parsed values.
    """
    settings = {key: _parse_value(value) for key, _, value in (x.partition("=") for x in pairs)}
    policy = backends.get_policy()
    xla_options = {key: settings.pop(key) for key in list(settings) if key.startswith("xla_")}
    overrides = {key: settings.pop(key) for key in list(settings) if key in policy._fields}
    overrides.setdefault("compiler_options", {**policy.compiler_options, **xla_options})
    backends.POLICIES[jax.default_backend()] = policy._replace(**overrides)
    return settings


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


@contextlib.contextmanager
def lock_device(directory: Path, mode: int) -> Iterator[None]:
    """Holds the file lock that all jobs of one benchmark share. Blocks until it is available.

    Args:
        directory: Contains the lock file.
        mode: `fcntl.LOCK_SH` for compilation, or `fcntl.LOCK_EX` for timing.
    """
    with (directory / ".lock").open("a") as lock_file:
        fcntl.flock(lock_file, mode)
        yield


def run_measurement(workload_name: str, job_name: str, directory: Path) -> dict[str, Any]:
    """Runs one job.

    Args:
        workload_name: A key of `WORKLOADS`.
        job_name: `REFERENCE_JOB`, a peer's name, or `LIBRARY` or `CHECK_JOB` followed by optional
            space-separated KEY=VALUE settings.
        directory: The workload's directory, whose parent contains the lock file.

    Returns:
        Those of `device`, `step_ms`, `compile_seconds`, `error` and `note` that apply to the job.

    Raises:
        SystemExit: If the gradient check fails, or if a timed step had a non-finite gradient.
    """
    workload = WORKLOADS[workload_name]
    if job_name == REFERENCE_JOB:
        # This job takes the lock too, because CPU load would slow a timed job's kernel dispatch.
        with lock_device(directory.parent, fcntl.LOCK_SH):
            problems.write_reference(workload, directory)
        return {}
    is_peer = not job_name.startswith((LIBRARY, CHECK_JOB))
    is_torch = is_peer and job_name != PLAIN_JAX
    peer_module = worker.import_peer_module(job_name) if is_peer else None
    # PyTorch compiles nothing, and selects its configuration and cuDNN algorithms by timing them.
    with lock_device(directory.parent, fcntl.LOCK_EX if is_torch else fcntl.LOCK_SH):
        start_time = time.perf_counter()
        device = peer_module.get_device_name() if is_peer else jax.devices()[0].device_kind
        if job_name.startswith(CHECK_JOB):
            return {"device": device, "error": _check_library(job_name, workload, directory)}
        if is_peer:
            implementation, result = worker.select_fastest(
                job_name, workload, directory, check=is_torch
            )
        else:
            implementation = Trainer(workload, apply_policy_settings(job_name.split()[1:]))
            implementation.run(1)
            result = {"compile_seconds": time.perf_counter() - start_time}
    with lock_device(directory.parent, fcntl.LOCK_EX):
        step_seconds = median(implementation.seconds_per_step(0.25) for _ in range(3))
    if skipped_count := int(getattr(getattr(implementation, "state", None), "skipped", 0)):
        sys.exit(
            f"{job_name} skipped {skipped_count} steps with non-finite gradients on "
            f"{workload_name}, so its step time is not valid."
        )
    return {"device": device, "step_ms": 1e3 * step_seconds, **result}


def _check_library(job_name: str, workload: Workload, directory: Path) -> float:
    """Returns the error of this library's gradient on the accelerator, relative to the CPU's."""
    apply_policy_settings(job_name.removeprefix(CHECK_JOB).split())
    gradient = problems.compute_exact_gradient(workload)
    return worker.check_gradient(job_name, gradient, worker.load_reference_gradient(directory))


if __name__ == "__main__":
    result_path = Path(sys.argv[3])
    measurement = run_measurement(sys.argv[1], sys.argv[2], result_path.parent)
    write_file(result_path, json.dumps(measurement).encode())
