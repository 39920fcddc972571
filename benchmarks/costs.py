"""Times methods, options, sampling and inference, on shapes that the library was not tuned for.

    python -m benchmarks.costs [GROUP ...]

The groups are methods, options, sampling and inference. The cases of a group are timed in
alternating rounds, and each is also reported as a ratio to the group's first case.
"""

import sys
from collections.abc import Callable
from statistics import median
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import metacurv_jax as mc
from benchmarks import markdown
from benchmarks.timing import measure_seconds
from metacurv_jax import data, models
from metacurv_jax.core.hardware import count_usable_cores
from metacurv_jax.core.types import Sampler

Case = Callable[[], object]
TASK_COUNT = 4


class ReferenceConv4(nn.Module):
    """Conv4 from stock Flax layers, with their default biases and padding."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """Maps images of shape (batch, height, width, channels) to logits of shape (batch, 6)."""
        for _ in range(4):
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(48, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), strides=(2, 2))
        return nn.Dense(6)(x.reshape(len(x), -1))


def make_image_sampler(*augmentation_names: str) -> Sampler:
    """Builds a sampler of random 40×40 images.

    Args:
        *augmentation_names: Arguments of `data.augmentation`.

    Returns:
        A sampler of 6-way 3-shot episodes with 5 queries per class.
    """
    images = np.random.default_rng(0).integers(0, 256, (400, 40, 40, 3), np.uint8)
    augment = data.augmentation(*augmentation_names) if augmentation_names else None
    return data.episodes(data.from_arrays(images, np.arange(400) % 20), 6, 3, 5, augment=augment)


def create_learner(
    method_name: str = "mc2",
    *,
    model: nn.Module | None = None,
    shot: mc.Shot | None = None,
    normalization: str = "transductive",
    **execution_options: Any,
) -> tuple[mc.Learner, mc.State, jax.Array]:
    """Builds and initializes a learner with three inner steps for `make_image_sampler`'s tasks.

    Args:
        method_name: A key of `mc.METHODS`.
        model: The network. The default is Conv4 with 48 filters.
        shot: The SHOT loss to add, if any.
        normalization: The batch normalization mode of `mc.build`.
        **execution_options: Fields of `mc.Execution`.

    Returns:
        The learner, its initial state and the random key.
    """
    learner = mc.build(
        model or models.Conv4(6, 48),
        mc.cross_entropy,
        mc.method(method_name, steps=3, shot=shot),
        normalization=normalization,
        execution=mc.Execution(**execution_options),
    )
    key = jax.random.key(0)
    return learner, jax.jit(learner.init)(key, make_image_sampler()(key)), key


def _make_training_case(method_name: str = "mc2", **options: Any) -> Case:
    learner, state, key = create_learner(method_name, **options)
    train = mc.trainer(learner, make_image_sampler(), TASK_COUNT)
    return lambda: train(state, key, 1)


def _make_sampling_case(*augmentation_names: str) -> Case:
    keys = jax.random.split(jax.random.key(0), TASK_COUNT)
    sampler = make_image_sampler(*augmentation_names)
    sample_tasks = jax.jit(lambda sampler: jax.lax.map(sampler, keys))
    return lambda: sample_tasks(sampler)


def make_method_cases() -> dict[str, Case]:
    """Returns a training step for each method, by label."""
    return {
        "MAML": _make_training_case("maml"),
        "FOMAML": _make_training_case("fomaml"),
        "ANIL": _make_training_case("anil"),
        "Reptile": _make_training_case("reptile"),
        "MC2": _make_training_case(),
        "MC2 + SHOT": _make_training_case(shot=mc.Shot()),
    }


def make_option_cases() -> dict[str, Case]:
    """Returns an MC2 training step for each model or execution option, by label."""
    return {
        "MC2": _make_training_case(),
        "An unmodified Flax network": _make_training_case(model=ReferenceConv4()),
        "Support statistics": _make_training_case(normalization="support"),
        "bfloat16": _make_training_case(dtype="bfloat16"),
        "Rematerialization": _make_training_case(remat=True),
    }


def make_sampling_cases() -> dict[str, Case]:
    """Returns a training step, and its task sampling with each augmentation, by label."""
    return {
        "Training": _make_training_case(),
        "Sampling only": _make_sampling_case(),
        "With crop, flip and color jitter": _make_sampling_case("crop", "flip", "colour"),
        "With AutoAugment and Cutout": _make_sampling_case("autoaugment", "cutout"),
    }


def make_inference_cases() -> dict[str, Case]:
    """Returns a call to each function that evaluates, adapts or predicts, by label."""
    learner, state, key = create_learner(normalization="support")
    evaluate = mc.evaluator(learner.evaluate, make_image_sampler(), TASK_COUNT)
    task = make_image_sampler()(key)
    queries = np.tile(task.query.inputs, (TASK_COUNT, 1, 1, 1))
    predictor = learner.adapt(state.meta, task.support)

    def compute_support_loss(params: dict) -> jax.Array:
        outputs = learner.model.apply(params, task.support.inputs, None)
        return mc.cross_entropy(outputs, task.support.targets)

    @jax.jit
    def adapt_params(meta: mc.MetaParams) -> dict:
        rule = learner.method.rule.transform(meta.rule, 0.01)
        return mc.adapt(mc.accelerate(compute_support_loss), meta.params, rule, steps=3)

    return {
        f"Evaluating {TASK_COUNT} episodes": lambda: evaluate(state.meta, key),
        "Their queries, by an adapted predictor": lambda: predictor(queries),
        "`adapt` on one support set": lambda: adapt_params(state.meta),
        "`Learner.adapt` on a new support set": lambda: learner.adapt(state.meta, task.support),
    }


GROUPS = {
    "methods": make_method_cases,
    "options": make_option_cases,
    "sampling": make_sampling_cases,
    "inference": make_inference_cases,
}


def time_group(group_name: str) -> None:
    """Prints a table row for each case of a group, with its median time over five rounds.

    Args:
        group_name: A key of `GROUPS`.
    """
    cases = GROUPS[group_name]()
    jax.block_until_ready([case() for case in cases.values()])  # Compiles every case.
    rounds = [[measure_seconds(case, 0.3) for case in cases.values()] for _ in range(5)]
    medians = [median(case_seconds) for case_seconds in zip(*rounds, strict=True)]
    for label, seconds in zip(cases, medians, strict=True):
        markdown.print_row(group_name, label, f"{1e3 * seconds:.0f}", f"{seconds / medians[0]:.3f}")


if __name__ == "__main__":
    # `experiments.main` uses the same number of CPU devices.
    jax.config.update("jax_num_cpu_devices", min(TASK_COUNT, count_usable_cores()))
    markdown.print_header("Group", "Case", "ms", "Ratio")
    for name in sys.argv[1:] or GROUPS:
        time_group(name)
