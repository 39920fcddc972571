"""Construction of methods, optimizers and learners from configs."""

import chex
import jax
import jax.numpy as jnp
import pytest

import metacurv_jax as mc
from experiments.builders.datasets import load_dataset
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import (
    TracedHyperparameters,
    get_program_key,
    make_learner,
    make_method,
    make_optimizer,
)
from experiments.builders.models import make_model
from experiments.builders.task_types import get_task_type
from experiments.configuration.loading import load_config
from experiments.recipes import IMAGE_VARIANTS
from tests.helpers import KEY, ROOT, make_classification_task

CONFIG_NAMES = [
    *(path.stem for path in sorted((ROOT / "configs").glob("*.py"))),
    *(f"omniglot:{name}" for name in ("quick", "long", "long_20way", "paper", "paper_20way")),
    *(f"features:{name}" for name in ("leo", "leo_shot")),
    *("folder:scratch", "table:mlp", "sinusoid:ridge", "features:any_ways"),
    *(f"cub:{name}" for name in IMAGE_VARIANTS),
]


def make_input_spec(config):
    """Returns the spec of the config's kind of data, without reading files."""
    if config.data.name in ("sinusoid", "navigation", "cartpole"):
        return load_dataset(config).input_spec
    if config.data.name == "table":
        return InputSpec("table", (8,))
    if config.data.name in ("features", "leo_embeddings") or config.model.backbone:
        return InputSpec("features", (8,))
    return InputSpec("images", (16, 16, 3))


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_shipped_config_builds_and_initializes_its_learner(name):
    config = load_config(name)
    input_spec = make_input_spec(config)
    learner = make_learner(config, input_spec, TracedHyperparameters.from_config(config))
    assert learner.method.steps == (
        0 if config.method.endswith(("protonet", "ridge")) else config.inner.steps or 1
    )
    assert bool(learner.method.shot) == bool(config.shot.weight)

    task_type = get_task_type(input_spec)
    state = jax.eval_shape(lambda key: learner.init(key, task_type.make_example_task(config)), KEY)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.meta)} == {jnp.dtype("float32")}
    first_kernel_inputs = {leaf.shape[-2:-1] for leaf in jax.tree.leaves(state.meta.params)}
    assert input_spec.shape[-1:] in first_kernel_inputs


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"method": "leo", "inner.steps": 5}, 3),
        ({"method": "leo", "inner.steps": 5, "shot.partner_steps": 2}, 2),
        ({"method": "leo", "inner.steps": 3}, 1),
        ({"method": "maml", "inner.steps": 5}, 1),
    ],
)
def test_shot_defaults_to_the_published_partner_steps(overrides, expected):
    config = load_config("features", overrides | {"shot.weight": 0.1})
    assert make_method(config, TracedHyperparameters.from_config(config)).partner_steps == expected


def test_outer_optimizer_applies_clipping_weight_decay_and_schedule():
    values = {"optimizer": "sgd", "rate": 0.1, "rule_rate": 1, "clip_value": 2, "weight_decay": 0.5}
    values |= {"schedule": "cosine", "warmup": 1}
    config = load_config("sinusoid", {f"train.{key}": value for key, value in values.items()})
    optimizer = make_optimizer(config, TracedHyperparameters.from_config(config), step_count=4)
    meta = mc.MetaParams(jnp.array(6.0), jnp.array(6.0))
    state = optimizer.init(meta)
    for multiplier in (0.5, 1, 0.75, 0.25):
        updates, state = jax.jit(optimizer.update)(meta, state, meta)
        assert updates == pytest.approx((-0.1 * (2 + 3) * multiplier, -2 * multiplier))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cars", "glorot"), ("cars:maml_shot_p", "pytorch"), ("cars:resnet12_shot", "kaiming")],
)
def test_variant_selects_the_initializer_of_its_paper(name, expected):
    config = load_config(name)
    assert make_model(config, make_input_spec(config), 5).initializer == expected


def test_leo_shot_scales_the_partner_and_keeps_the_weight_of_the_encoder_penalty():
    config = load_config("features:leo_shot")
    hyperparameters = TracedHyperparameters.from_config(config)
    learner = make_learner(config, make_input_spec(config), hyperparameters)
    assert learner.model.partner_scale == 0.1
    assert learner.method.shot.weight == learner.model.encoder_weight


@pytest.mark.parametrize(("revision", "depends_on_seed"), [(2, True), (1, False)])
def test_seeds_share_one_program_of_shot_pretraining(revision, depends_on_seed):
    overrides = {"model.name": "mlp", "model.depth": 0, "model.initializer": None}
    overrides |= {"inner.steps": 1, "data.ways": 3, "data.revision": revision}
    configs = [load_config("cars:maml_shot_p", overrides | {"seed": seed}) for seed in (0, 1)]
    assert get_program_key(configs[0]) == get_program_key(configs[1])
    task = make_classification_task((4, 4, 1))

    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_loss(hyperparameters):
        input_spec = InputSpec("images", (4, 4, 1))
        learner = make_learner(configs[0], input_spec, hyperparameters, pretraining=True)
        return learner.objective.loss(learner.objective.init(KEY, task), task, KEY)[0]

    chex.clear_trace_counter()
    with jax.numpy_rank_promotion("allow"):  # dm-pix relies on rank promotion.
        losses = [compute_loss(TracedHyperparameters.from_config(config)) for config in configs]
    assert bool(abs(losses[0] - losses[1]) > 0) is depends_on_seed
