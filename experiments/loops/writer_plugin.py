"""Sends a run's metrics to the user's own writer, which `train.writer` names."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from experiments.configuration import registry
from experiments.loops.training import PRETRAINING, TRAINING, MetricsCallback
from experiments.storage.metrics_log import to_tag
from experiments.utils.file_io import PathLike

_WRITER_METHODS = ("write_scalars", "close")


def bind_writer(config: ConfigDict) -> registry.BoundFunction | None:
    """Returns the function that `train.writer` names without calling it, or None if it is unset.

    Raises:
        ValueError: If the function does not exist, or does not accept the arguments.
    """
    if not config.train.writer:
        return None
    return registry.bind_plugin(
        "train.writer", config.train.writer, config.train.writer_options, config=None, workdir=None
    )


@contextlib.contextmanager
def open_writer(
    config: ConfigDict, workdir: PathLike | None, pretraining_step_count: int = 0
) -> Iterator[MetricsCallback]:
    """Creates the user's writer in the first process, and closes it even if the run fails.

    Args:
        config: The run's config.
        workdir: The run's work directory, or None.
        pretraining_step_count: The steps before the training phase. Services such as Weights &
            Biases discard a step below an earlier one, so the writer's steps count both phases.

    Yields:
        The function that writes metrics. It does nothing without a writer.

    Raises:
        ValueError: If `bind_writer` fails, or the function's result is not a writer.
    """
    if jax.process_index() or (make_writer := bind_writer(config)) is None:
        yield lambda *_: None
        return
    writer = make_writer(config=config.to_dict(), workdir=str(workdir) if workdir else None)
    if not all(callable(getattr(writer, name, None)) for name in _WRITER_METHODS):
        raise ValueError(
            f"train.writer={config.train.writer} returned a {type(writer).__name__}. Return an "
            "object with the methods write_scalars(step, scalars) and close()."
        )

    def write_metrics(phase: str, step: int, metrics: Mapping[str, float]) -> None:
        prefix = f"{PRETRAINING}/" if phase == PRETRAINING else ""
        scalars = {prefix + to_tag(name): value for name, value in metrics.items()}
        writer.write_scalars(step + pretraining_step_count * (phase == TRAINING), scalars)

    with contextlib.closing(writer):
        yield write_metrics


def flatten_test_scores(results: Mapping[str, Any]) -> dict[str, float]:
    """Returns the scores of results.json as `test.NAME`, `test.NAME_ci95`, `ensemble.NAME`, …"""
    return {
        f"{group}.{name}{suffix}": interval[field]
        for group in ("test", "ensemble")
        for name, interval in results.get(group, {}).items()
        if isinstance(interval, Mapping)  # The ensemble also lists its steps.
        for field, suffix in (("mean", ""), ("ci95", "_ci95"))
    }
