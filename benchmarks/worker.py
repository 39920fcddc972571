"""Runs one peer in a separate process, so that peers share neither threads nor memory.

    python -m benchmarks.worker PEER WORKLOAD DIRECTORY

The worker selects the peer's fastest configuration, checks its float64 gradient, and writes one
JSON line. For each minimum duration on standard input, it then writes the seconds per step.
"""

import importlib
import json
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.implementation import PLAIN_JAX, BaselineImplementation
from benchmarks.workloads import WORKLOADS, Arrays, Workload

MAX_RELATIVE_ERROR = 1e-8


def import_peer_module(peer_name: str) -> ModuleType:
    """Imports only the framework that a peer uses.

    Args:
        peer_name: An entry of `CPU_PEERS` or `GPU_PEERS`.

    Returns:
        A module that defines `list_factories`, `enable_float64` and `get_device_name`.
    """
    module_name = "jax_peer" if peer_name == PLAIN_JAX else "torch_peers"
    return importlib.import_module(f"benchmarks.{module_name}")


def select_fastest(
    peer_name: str, workload: Workload, directory: Path, *, check: bool = True
) -> tuple[BaselineImplementation, dict[str, Any]]:
    """Times each configuration of a peer, and selects the fastest.

    Args:
        peer_name: An entry of `CPU_PEERS` or `GPU_PEERS`.
        workload: The workload to run.
        directory: Contains the files of `problems.write_reference`.
        check: Whether to check the gradient of the selected configuration.

    Returns:
        The peer in that configuration, and a dict with its `compile_seconds`, its options as
        `note` and, with `check`, its gradient's relative `error`.

    Raises:
        SystemExit: If the gradient check fails.
    """
    module, arrays = import_peer_module(peer_name), dict(np.load(directory / "arrays.npz"))
    best_seconds = np.inf
    for factory in module.list_factories(peer_name, workload):
        start_time, peer = time.perf_counter(), factory(workload, arrays)
        peer.run(1)
        first_step_seconds = time.perf_counter() - start_time
        if (step_seconds := peer.seconds_per_step(0.3)) < best_seconds:
            best_seconds, best_peer, best_factory = step_seconds, peer, factory
            result: dict[str, Any] = {"compile_seconds": max(0, first_step_seconds - step_seconds)}
    options = getattr(best_factory, "keywords", {})
    result["note"] = " ".join(f"{key}={value}" for key, value in options.items())
    if check:
        with module.enable_float64():
            check_inputs = workloads.make_check_inputs(workload, arrays)
            gradient = best_factory(*check_inputs).compute_gradient()
        result["error"] = check_gradient(peer_name, gradient, load_reference_gradient(directory))
    return best_peer, result


def load_reference_gradient(directory: Path) -> Arrays:
    """Loads the gradient that every implementation must reproduce.

    Args:
        directory: Contains the files of `problems.write_reference`.

    Returns:
        The float64 meta-gradient.
    """
    return dict(np.load(directory / "gradient.npz"))


def check_gradient(implementation_name: str, actual: Arrays, expected: Arrays) -> float:
    """Checks an implementation's float64 meta-gradient.

    Args:
        implementation_name: Identifies the implementation in the error message.
        actual: Its gradient.
        expected: The reference gradient, with the same names and shapes.

    Returns:
        The relative error.

    Raises:
        SystemExit: If the error is NaN, or is not below `MAX_RELATIVE_ERROR`.
    """
    error = workloads.compute_relative_error(actual, expected)
    if not error < MAX_RELATIVE_ERROR:
        sys.exit(
            f"The meta-gradient of {implementation_name} differs from the reference: the relative "
            f"error is {error:.2g}, and must be below {MAX_RELATIVE_ERROR}."
        )
    return error


def main(peer_name: str, workload_name: str, directory: str) -> None:
    """Serves timing requests until standard input is closed.

    Args:
        peer_name: An entry of `CPU_PEERS` or `GPU_PEERS`.
        workload_name: A key of `WORKLOADS`.
        directory: Contains the files of `problems.write_reference`.
    """
    peer, startup_info = select_fastest(peer_name, WORKLOADS[workload_name], Path(directory))
    print(json.dumps(startup_info), flush=True)
    for line in sys.stdin:
        print(peer.seconds_per_step(float(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
