"""Times the training step of one Conv4 written in Linen, NNX and, if it is installed, Equinox.

    python -m benchmarks.frameworks

The cases are timed in alternating rounds, and each is also reported as a ratio to Linen.
"""

import importlib.util
from typing import Any

import jax
from flax import nnx

import metacurv_jax as mc
from benchmarks import costs, markdown

WIDTH, WAYS = 48, 6  # Those of `costs.ReferenceConv4`.
INPUT_WIDTHS = (3, WIDTH, WIDTH, WIDTH)
FEATURE_COUNT = 2 * 2 * WIDTH


def make_nnx_conv4() -> nnx.Module:
    """Returns `costs.ReferenceConv4` in NNX."""
    rngs = nnx.Rngs(0)
    layers: list[Any] = []
    for input_width in INPUT_WIDTHS:
        layers += [
            nnx.Conv(input_width, WIDTH, (3, 3), rngs=rngs),
            nnx.BatchNorm(WIDTH, rngs=rngs),
            lambda x: nnx.max_pool(nnx.relu(x), (2, 2), (2, 2)),
        ]
    head = nnx.Linear(FEATURE_COUNT, WAYS, rngs=rngs)
    return nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1), head)


def make_equinox_conv4() -> Any:
    """Returns `costs.ReferenceConv4` in Equinox, whose layers are channels-first."""
    import equinox as eqx

    head_key, *keys = jax.random.split(jax.random.key(0), 5)
    layers: list[Any] = [eqx.nn.Lambda(lambda x: x.transpose(2, 0, 1))]
    for input_width, key in zip(INPUT_WIDTHS, keys, strict=True):
        layers += [
            eqx.nn.Conv2d(input_width, WIDTH, 3, padding=1, key=key),
            eqx.nn.BatchNorm(WIDTH, "batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(2, 2),
        ]
    head = eqx.nn.Linear(FEATURE_COUNT, WAYS, key=head_key)
    return eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda x: x.ravel()), head])


def make_models() -> dict[str, Any]:
    """Returns the network in each library, by label."""
    models = {"Linen": costs.ReferenceConv4(), "NNX": make_nnx_conv4()}
    if importlib.util.find_spec("equinox"):
        models["Equinox"] = make_equinox_conv4()
    return models


def make_cases() -> dict[str, costs.Case]:
    """Returns an MC2 training step for each library, by label."""

    def make_case(model: Any) -> costs.Case:
        learner, state, key = costs.create_learner(model=model, normalization="support")
        train = mc.trainer(learner, costs.make_image_sampler(), costs.TASK_COUNT)
        return lambda: train(state, key, 1)

    return {label: make_case(model) for label, model in make_models().items()}


if __name__ == "__main__":
    costs.GROUPS["frameworks"] = make_cases
    markdown.print_header("Group", "Case", "ms", "Ratio")
    costs.time_group("frameworks")
