"""The interface and the names of the implementations that the benchmarks compare.

A peer is an implementation of the same outer step that does not use this library.
"""

import math
import time

from benchmarks.workloads import Arrays

LIBRARY, PLAIN_JAX = "metacurv-jax", "plain jax"
CPU_PEERS = ["learn2learn", "higher", "torch loop", "torch.func", PLAIN_JAX]
GPU_PEERS = ["torch.func graph", "torch loop graph", PLAIN_JAX, "torch.func", "torch loop"]
# Untimed jobs: one computes the float64 gradient on the CPU, and one compares the accelerator's.
REFERENCE_JOB, CHECK_JOB = "reference", "float64 check"


class BaselineImplementation:
    """An implementation of a workload's outer step, which can be checked and timed."""

    def compute_gradient(self) -> Arrays:
        """Computes the meta-gradient at the initial parameters. Call it before `run`.

        Returns:
            The gradient of each `params/` and `rule/` array, in the shape of that array.
        """
        raise NotImplementedError

    def run(self, steps: int) -> None:
        """Runs outer steps, and blocks until the device has completed them.

        Args:
            steps: The number of outer steps.
        """
        raise NotImplementedError

    def seconds_per_step(self, min_seconds: float) -> float:
        """Calls `run` with increasing step counts until one call lasts `min_seconds`.

        Args:
            min_seconds: The minimum duration of the call that is measured.

        Returns:
            The mean duration of a step in that call, in seconds.
        """
        step_count = 1
        while True:
            start_time = time.perf_counter()
            self.run(step_count)
            if (elapsed_seconds := time.perf_counter() - start_time) >= min_seconds:
                return elapsed_seconds / step_count
            step_count = math.ceil(1.2 * step_count * min_seconds / elapsed_seconds)
