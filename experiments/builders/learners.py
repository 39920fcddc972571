"""Builds a config's method, outer optimizer and learner."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders import stored_methods
from experiments.builders.input_spec import InputSpec
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import AnyLearner
from experiments.configuration.loading import flatten_config
from experiments.configuration.options import check_option_names
from experiments.configuration.registry import (
    IMPORT_PATH,
    call_factory_once,
    is_import_path,
    resolve_name,
)
from metacurv_jax.adaptation.masks import NAMED_MASKS
from metacurv_jax.algorithms.imaml import ImplicitGradient
from metacurv_jax.algorithms.methods import get_option_names
from metacurv_jax.data.augmentation_ops.shot_views import sample_shot_view

_RATE_KEYS = ("inner.rate", "train.rate", "train.rule_rate")
_UNTRACED_KEYS = {"seed", *_RATE_KEYS, "model.init_from", "train.writer", "train.writer_options"}


class TracedHyperparameters(NamedTuple):
    """The hyperparameters that are arguments of a compiled step, so that a sweep compiles once.

    Attributes:
        inner_rate: The inner learning rate.
        outer_rate: The outer learning rate of the model's parameters.
        rule_rate: The outer learning rate of the rule's values.
        shot_weight: The weight of SHOT in the outer loss.
        seed: The seed of the run, which determines SHOT_p's projector.
    """

    inner_rate: float
    outer_rate: float
    rule_rate: float
    shot_weight: float
    seed: int

    @classmethod
    def from_config(cls, config: ConfigDict) -> "TracedHyperparameters":
        """Reads the values from `config`, with the defaults for rates that are None."""
        inner_rate, outer_rate, rule_rate = (config[key] for key in _RATE_KEYS)
        return cls(
            get_base_method(config).rate if inner_rate is None else inner_rate,
            outer_rate,
            outer_rate if rule_rate is None else rule_rate,
            config.shot.weight,
            config.seed,
        )


def get_program_key(config: ConfigDict) -> str:
    """Returns a string that is equal for configs that can share one compilation."""
    values = flatten_config(config) | {"shot.weight": bool(config.shot.weight)}
    return repr([(key, value) for key, value in values.items() if key not in _UNTRACED_KEYS])


def make_learner(
    config: ConfigDict,
    input_spec: InputSpec,
    hyperparameters: TracedHyperparameters,
    *,
    pretraining: bool = False,
) -> AnyLearner:
    """Builds the learner of a config.

    Args:
        config: The experiment's config.
        input_spec: The inputs, which determine the task type.
        hyperparameters: Numbers or tracers, which replace the corresponding config values.
        pretraining: Whether to build the learner of SHOT_p's pretraining phase.

    Returns:
        An `mc.Learner`, or an `rl.PolicyLearner` for an environment.

    Raises:
        ValueError: If the config's keys are inconsistent with each other or with the inputs.
    """
    task_type = get_task_type(input_spec)
    method = make_method(config, hyperparameters, pretraining=pretraining)
    step_count = config.shot.pretrain_steps if pretraining else config.train.steps
    updates_per_step = task_type.get_updates_per_step(config)
    optimizer = make_optimizer(config, hyperparameters, step_count, updates_per_step)
    return task_type.make_learner(config, method, optimizer, make_execution(config))


def with_steps(learner: AnyLearner, steps: int | None) -> AnyLearner:
    """Returns `learner` for evaluation with `steps` inner steps. None keeps its number."""
    return dataclasses.replace(learner, method=learner.method.for_evaluation(steps))


def make_method(
    config: ConfigDict, hyperparameters: TracedHyperparameters, *, pretraining: bool = False
) -> mc.Method:
    """Builds the method that `config.method` names, with the `inner` and `shot` keys applied.

    Args:
        config: The experiment's config.
        hyperparameters: The source of the inner rate, SHOT's weight and SHOT_p's seed.
        pretraining: Whether to build the method of SHOT_p's pretraining phase.

    Raises:
        ValueError: If a name is unknown, or the combination of keys has no meaning.
    """
    base_method, inner = get_base_method(config), config.inner
    step_count = count_inner_steps(config)
    method = dataclasses.replace(
        base_method,
        rule=_make_rule(inner, base_method.rule, step_count),
        steps=step_count,
        rate=hyperparameters.inner_rate,
        adapts=_make_adapted_mask(inner.adapts) if inner.adapts else base_method.adapts,
        frozen=_make_frozen_mask(inner.frozen) if inner.frozen else base_method.frozen,
        outer_gradient=_get_outer_gradient(inner.gradient, base_method),
        loss_each_step=inner.loss_each_step or base_method.loss_each_step,
        head=get_head(config),
    )
    if config.data.revision == 1 and is_import_path(config.model.name):
        method = stored_methods.with_stored_head(method)
    if pretraining:
        return dataclasses.replace(
            method, shot=_make_shot_pretraining(config, hyperparameters.seed)
        )
    if config.shot.weight:
        partner_steps = config.shot.partner_steps or method.published_partner_steps
        shot = mc.Shot(hyperparameters.shot_weight, config.shot.distance, partner_steps)
        return dataclasses.replace(method, shot=shot)
    return method


def make_optimizer(
    config: ConfigDict,
    hyperparameters: TracedHyperparameters,
    step_count: int,
    updates_per_step: int = 1,
) -> optax.GradientTransformation:
    """Builds the outer optimizer from the `train` keys.

    Args:
        config: The experiment's config.
        hyperparameters: The source of the outer rates.
        step_count: The number of outer steps, which is the length of the schedule.
        updates_per_step: The number of optimizer updates in one outer step.

    Raises:
        ValueError: If `train.optimizer` is unknown.
    """
    train = config.train
    schedule = _make_schedule(train, step_count)
    make_base_optimizer = _get_optimizer_factory("train.optimizer", train.optimizer)
    # Decay is decoupled, as in AdamW. The rule is exempt: a curvature's neutral value is not zero.
    weight_decay = optax.add_decayed_weights(-train.weight_decay * hyperparameters.outer_rate)
    # Checkpoints store the optimizer state by its index in these chains, so keep their order.
    optimizer = optax.chain(
        optax.clip(train.clip_value) if train.clip_value else optax.identity(),
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        mc.by_part(
            optax.chain(make_base_optimizer(hyperparameters.outer_rate), weight_decay),
            make_base_optimizer(hyperparameters.rule_rate),
        ),
        optax.scale_by_schedule(lambda update_count: schedule(update_count // updates_per_step)),
    )
    if train.average:
        return mc.with_average(optimizer, train.average ** (1 / updates_per_step))
    return optimizer


def make_execution(config: ConfigDict) -> mc.Execution:
    """Builds the execution options from the `execution` keys of `config`."""
    options = config.execution.to_dict()
    del options["cpu_devices"]  # `runtime.start_jax` applies it.
    if options["dtype"] == "float32":
        options["dtype"] = None
    return mc.Execution(**options)


def count_inner_steps(config: ConfigDict) -> int:
    """Returns the number of inner steps that `config` trains with."""
    default_steps = get_base_method(config).steps
    # ProtoNet is the baseline for any config, so it ignores the inner steps of that config.
    return default_steps if config.inner.steps is None or not default_steps else config.inner.steps


def get_head(config: ConfigDict) -> Any:
    """Returns the `Method.head` that `config` selects."""
    method_head = get_base_method(config).head
    # A method that is defined by its head, such as ProtoNet, keeps it in a config for another one.
    if method_head != "learned" and config.model.head != "learned":
        return method_head
    return config.model.head or method_head


def get_base_method(config: ConfigDict) -> mc.Method:
    """Returns the method of `config.method` and its options, without the `inner` keys.

    Raises:
        ValueError: If the method is unknown, or does not take the options.
    """
    factories = dict.fromkeys(mc.METHODS, _make_built_in_method) | {IMPORT_PATH: _make_user_method}
    return resolve_name("method", config.method, factories)(config)


def _make_built_in_method(config: ConfigDict) -> mc.Method:
    name, options = config.method, config.method_options
    check_option_names("method_options", options, name, get_option_names(name))
    method = mc.method(name, **options.to_dict())
    # The runs of revision 1 predate the options, so a config that has both describes a new run.
    if config.data.revision != 1 or options:
        return method
    return stored_methods.with_stored_objective(stored_methods.with_stored_curvature(method, name))


def _make_user_method(config: ConfigDict) -> mc.Method:
    result = call_factory_once("method", config.method, config.method_options)
    if not isinstance(result, mc.Method | mc.Rule):
        raise ValueError(
            f"method={config.method} returned a {type(result).__name__}. Return a "
            "metacurv_jax.Method, or a metacurv_jax.Rule."
        )
    return mc.Method(result) if isinstance(result, mc.Rule) else result


def _get_outer_gradient(name: str | None, method: mc.Method) -> str | mc.OuterGradient:
    # The name selects the default options, which must not replace the method's own.
    keeps_options = name == "implicit" and isinstance(method.gradient_strategy, ImplicitGradient)
    return method.outer_gradient if keeps_options or not name else name


def _make_rule(inner: ConfigDict, rule: mc.Rule, step_count: int) -> mc.Rule:
    if inner.per_step:
        rule = mc.rules.per_step(rule, max(1, step_count))
    if inner.optimizer != "sgd":
        make_inner_optimizer = _get_optimizer_factory("inner.optimizer", inner.optimizer)
        rule = mc.rules.with_optimizer(rule, make_inner_optimizer)
    return rule


def _make_shot_pretraining(config: ConfigDict, seed: int) -> mc.ShotPretraining:
    # The support set is never standardized, so its batch statistics do not suit queries that are.
    standardize = config.model.normalization == "transductive"
    shot = mc.ShotPretraining(
        distance=config.shot.distance or "cross_entropy",
        partner_steps=config.shot.partner_steps,
        view=functools.partial(sample_shot_view, standardize=standardize),
        projector_seed=seed,
    )
    return stored_methods.with_stored_pretraining(shot) if config.data.revision == 1 else shot


def _make_adapted_mask(names: str) -> Any:
    return names if names in NAMED_MASKS else mc.named(*names.split(","))


def _make_frozen_mask(names: tuple[str, ...]) -> Any:
    return names[0] if names in (("head",), ("body",)) else mc.named(*names)


def _make_schedule(train: ConfigDict, step_count: int) -> optax.Schedule:
    """Returns the multiplier of the outer rates at each step: a warmup, then a decay."""
    decay_step_count = max(1, step_count - train.warmup)
    decay = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, decay_step_count),
        "linear": optax.linear_schedule(1.0, 0.0, decay_step_count),
    }[train.schedule]
    warmup = optax.linear_schedule(1 / (train.warmup + 1), 1.0, max(1, train.warmup))
    return optax.join_schedules([warmup, decay], [train.warmup])


def _get_optimizer_factory(
    config_key: str, name: str
) -> Callable[[float], optax.GradientTransformation]:
    if name == "momentum":
        return lambda rate: optax.sgd(rate, momentum=0.9)
    factory: Any = getattr(optax, name, None)
    if getattr(factory, "__module__", None) != optax.adam.__module__:
        raise ValueError(
            f"{config_key} cannot be {name!r}. Use momentum, or an Optax optimizer such as adam."
        )
    return factory
