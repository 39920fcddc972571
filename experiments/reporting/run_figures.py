"""The figures of a single run: its adaptation to example episodes, and its curvature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import metacurv_jax as mc
from experiments.builders.datasets import Dataset
from experiments.builders.learners import with_steps
from experiments.loops.evaluation import get_curvature, make_split_key
from experiments.reporting import figures
from experiments.runs import Run
from metacurv_jax import diagnostics
from metacurv_jax.core.types import PyTree
from metacurv_jax.rl.environments import Navigation

_EXAMPLE_TASK_COUNT = 4
_IMAGE_CHANNEL_SHAPES = ((), (1,), (3,), (4,))
_MAX_FACTORS = 15
_MAX_IMAGES = 10
_MAX_ROLLOUTS = 5


class CaptionedFigure(NamedTuple):
    """A figure with its caption, or with None a note that has no figure."""

    caption: str
    figure: Figure | None


def plot_curvature(run: Run) -> list[CaptionedFigure]:
    """Returns a figure of the full curvature factors of `run`, or no figure if it has none."""
    factors = diagnostics.get_named_factors(get_curvature(run.config, run.meta))
    matrices = [
        (name, np.asarray(factor))
        for name, factor in factors.items()
        if factor.ndim == 2 and len(factor) > 1
    ]
    if not matrices:
        return []
    plotted = dict(matrices[:_MAX_FACTORS])
    caption = f"The curvature's factors, as M − I ({len(plotted)} of {len(matrices)})."
    return [CaptionedFigure(caption, figures.plot_factors(plotted))]


def plot_example_episodes(run: Run, dataset: Dataset) -> list[CaptionedFigure]:
    """Plots the adaptation of a run to validation episodes.

    Args:
        run: A trained run.
        dataset: The data that it was trained on.

    Returns:
        One figure, or none if the kind of data has no visualization.
    """
    if (plot := _EPISODE_PLOTTERS.get(run.input_spec.kind)) is None:
        return []
    shape = run.input_spec.raw_shape  # A plug-in's bytes may be volumes or multispectral images.
    if run.input_spec.has_images and not (len(shape) > 1 and shape[2:] in _IMAGE_CHANNEL_SHAPES):
        return []
    keys = jax.random.split(make_split_key(run.config.eval.seed, "val"), _EXAMPLE_TASK_COUNT)
    return [plot(run, dataset, keys)]


def _plot_sinusoids(run: Run, dataset: Dataset, keys: jax.Array) -> CaptionedFigure:
    sampler = dataset.make_sampler(run.config, "val")
    fits = [_fit_sinusoid(run.learner, run.meta, sampler(key)) for key in keys]
    return CaptionedFigure("Fits before and after adaptation.", figures.plot_sinusoid_fits(fits))


def _plot_rollouts(run: Run, dataset: Dataset, keys: jax.Array) -> CaptionedFigure:
    sampler, is_planar = dataset.make_sampler(run.config, "val"), run.input_spec.shape == (2,)
    trajectories = [_collect_trajectories(run, sampler(key), is_planar) for key in keys]
    note = "" if is_planar else ": the observation's first entry over time, until the episode ends"
    caption = f"Trajectories before and after adaptation{note}."
    return CaptionedFigure(caption, figures.plot_trajectories(trajectories))


def _plot_images(run: Run, dataset: Dataset, keys: jax.Array) -> CaptionedFigure:
    task, class_names = dataset.sample_named_episode(run.config, keys[0])
    logits = jax.jit(run.learner.predict)(run.meta, task.support, task.query.inputs)
    if dataset.images is not None:  # The task holds a backbone's encodings.
        task, _ = dataset.with_examples(dataset.images).sample_named_episode(run.config, keys[0])
    (support, query), predictions = jax.device_get((task, logits.argmax(-1)))
    support_indices = np.unique(support.targets, return_index=True)[1][:_MAX_IMAGES]
    query_indices = np.unique(np.linspace(0, len(predictions) - 1, _MAX_IMAGES).astype(int))
    is_correct = predictions == query.targets
    figure = figures.plot_image_episode(
        [(support.inputs[i], class_names[support.targets[i]]) for i in support_indices],
        [(query.inputs[i], class_names[predictions[i]], is_correct[i]) for i in query_indices],
    )
    caption = f"An episode of {', '.join(class_names)}: support above, and predictions below."
    return CaptionedFigure(caption, figure)


_EPISODE_PLOTTERS: dict[str, Callable[[Run, Dataset, jax.Array], CaptionedFigure]] = {
    "sinusoid": _plot_sinusoids,
    "environment": _plot_rollouts,
    "images": _plot_images,
}


def _fit_sinusoid(learner: mc.Learner, meta: mc.MetaParams, task: mc.Task) -> figures.SinusoidFit:
    def evaluate_basis(inputs: np.ndarray) -> np.ndarray:
        return np.hstack([np.sin(inputs), np.cos(inputs)])

    # Every task is a linear combination of sin and cos, so least squares recovers it exactly.
    task_inputs, task_targets = (np.concatenate(pair) for pair in zip(*task, strict=True))
    coefficients = np.linalg.lstsq(evaluate_basis(task_inputs), task_targets)[0]
    inputs = np.linspace(-5, 5, 200, dtype=np.float32)[:, None]
    return figures.SinusoidFit(
        inputs,
        targets=evaluate_basis(inputs) @ coefficients,
        before_adaptation=with_steps(learner, 0).predict(meta, task.support, inputs),
        after_adaptation=jax.jit(learner.predict)(meta, task.support, inputs),
        support=(task.support.inputs, task.support.targets),
    )


def _collect_trajectories(run: Run, task: PyTree, is_planar: bool) -> figures.Trajectories:
    """Returns the observations if `is_planar`, and otherwise (time, first observation entry)."""
    batches = jax.jit(run.learner.collect_rollouts)(run.meta, task).batch
    is_active = np.asarray(batches.targets.weights) > 0  # (inner steps + 1, time, rollouts)
    positions = np.reshape(jax.tree.leaves(batches.inputs)[0], (*is_active.shape, -1))
    if not is_planar:
        positions = np.stack([np.indices(is_active.shape)[1], positions[..., 0]], axis=-1)
    positions = np.where(is_active[..., None], positions, np.nan)[:, :, :_MAX_ROLLOUTS]
    goal = task.params if isinstance(run.learner.family.environment, Navigation) else None
    return figures.Trajectories(positions[0], positions[-1], goal)
