"""Times JAX functions in the current process."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp


def measure_seconds(function: Callable[[], object], min_seconds: float = 0.5) -> float:
    """Calls `function` repeatedly, and blocks on each result.

    Args:
        function: Takes no arguments. Call it once beforehand to exclude its compile time.
        min_seconds: The minimum total duration of the calls.

    Returns:
        The mean duration of a call, in seconds.
    """
    start_time, call_count = time.perf_counter(), 0
    while not call_count or time.perf_counter() - start_time < min_seconds:
        jax.block_until_ready(function())
        call_count += 1
    return (time.perf_counter() - start_time) / call_count


def measure_matmul_rate() -> float:
    """Returns the highest FLOP/s of six measurements of a large float32 matrix product."""
    matrix = jnp.ones((2048, 2048) if jax.default_backend() == "cpu" else (8192, 8192))
    square = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    seconds = min(measure_seconds(lambda: square(matrix), 0.2) for _ in range(6))
    return 2 * len(matrix) ** 3 / seconds
