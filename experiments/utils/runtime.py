"""Process-wide setup for the commands: JAX startup, logging and signals."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from experiments.utils import compilation_cache
from experiments.utils.distributed import connect_processes
from metacurv_jax.core.hardware import count_usable_cores
from metacurv_jax.data import Cache


def configure_logging() -> None:
    """Logs this project's messages to standard error unformatted, and only errors of libraries."""
    for name in ("", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("asyncio").disabled = True  # It repeats the errors of a corrupt checkpoint.
    for name in ("experiments", "metacurv_jax"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)


@contextlib.contextmanager
def handle_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Installs a handler of SIGINT and SIGTERM for the duration of the context.

    It does nothing outside the main thread, where Python cannot install handlers.

    Args:
        handler: Receives the signal number and the interrupted stack frame.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler or signal.SIG_DFL)


def start_jax(config: ConfigDict, distributed: Mapping[str, str] | None = None) -> Path | None:
    """Configures JAX before its backend starts. The user's JAX settings take precedence.

    Args:
        config: Supplies `data.cache`, `execution.cpu_devices` and `train.tasks`.
        distributed: The arguments of `jax.distributed.initialize` as flag values, or None for a
            single process. If it is empty, JAX detects the cluster.

    Returns:
        The compilation cache's directory, or None if the user has configured that cache.

    Raises:
        ValueError: If `jax.distributed.initialize` rejects an argument of `distributed`.
    """
    cache_directory = compilation_cache.enable_cache(Cache(config.data.cache).path / "xla")
    if jax.config.jax_num_cpu_devices <= 0 and "device_count" not in os.getenv("XLA_FLAGS", ""):
        # One task per core is faster than parallelizing each operation over all cores.
        device_count = config.execution.cpu_devices or min(count_usable_cores(), config.train.tasks)
        jax.config.update("jax_num_cpu_devices", device_count)
    if distributed is not None:
        connect_processes(distributed)
        if jax.process_index():
            logging.getLogger("experiments").setLevel(logging.ERROR)
    return cache_directory
