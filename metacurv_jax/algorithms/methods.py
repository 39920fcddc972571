"""`Method`, a combination of independent choices, and the table of named methods."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from metacurv_jax import rules
from metacurv_jax.adaptation.curvature import init_curvature
from metacurv_jax.adaptation.masks import Mask
from metacurv_jax.adaptation.shot import Shot, ShotPretraining
from metacurv_jax.algorithms.gap import make_gap_rule
from metacurv_jax.algorithms.imaml import ImplicitGradient, make_proximal_rule
from metacurv_jax.algorithms.leo import LeoObjective
from metacurv_jax.algorithms.maml import MamlObjective
from metacurv_jax.algorithms.objective import Objective, ObjectiveWrapper, OuterGradient
from metacurv_jax.algorithms.prototypes import CosinePrototypeObjective, PrototypeObjective
from metacurv_jax.algorithms.reptile import ReptileGradient
from metacurv_jax.algorithms.ridge import RidgeObjective
from metacurv_jax.algorithms.shot_pretraining import ShotPretrainingObjective
from metacurv_jax.core.losses import Loss
from metacurv_jax.execution.options import Execution

OUTER_GRADIENTS: dict[str, OuterGradient] = {
    "second_order": OuterGradient(),
    "first_order": OuterGradient(first_order=True),
    "reptile": ReptileGradient(),
    "implicit": ImplicitGradient(),
}

# The wrappers that the fields `shot` and `head` apply to a method's objective.
_SHOT_WRAPPERS: dict[type[Shot], type[ObjectiveWrapper]] = {
    ShotPretraining: ShotPretrainingObjective
}
_HEAD_WRAPPERS: dict[str, tuple[type[ObjectiveWrapper], ...]] = {
    "learned": (),
    "prototypes": (PrototypeObjective,),
    "cosine_prototypes": (CosinePrototypeObjective,),
    "ridge": (RidgeObjective,),
}


@dataclasses.dataclass(frozen=True)
class Method:
    """The specification of how a model adapts to a task, and of how the outer loop trains it.

    Attributes:
        rule: The rule that transforms an inner gradient into an update.
        adapts: The mask of the parameters that the inner loop changes. The others are still
            meta-learned.
        outer_gradient: How the outer gradient passes through the inner loop: `"second_order"`,
            `"first_order"`, `"reptile"`, `"implicit"` or any `OuterGradient`.
        shot: An additional outer loss or, if it is a `ShotPretraining`, the only outer loss.
        steps: The number of inner steps of the deployed model, which is the one that is evaluated.
        rate: The inner learning rate α, or its initial value if the rule learns it.
        loss_each_step: Whether to train on the mean query loss over all inner steps, instead of
            the query loss after the last step.
        frozen: The mask of the parameters that neither loop changes.
        head: `"learned"` uses the model's own output layer. `"prototypes"` adds a head to a model
            that returns features. Each task computes that head from its class means, so it
            supports any number of classes. `"cosine_prototypes"` compares the means by cosine
            instead of by distance. `"ridge"` adds ridge regression with a learned prior, for
            regression or for any number of classes.
        objective: The class that defines a task's inner problem and outer loss. `MamlObjective`
            adapts a network's weights, and `LeoObjective` the latent codes of `models.LEO`.

    Raises:
        ValueError: If a field is invalid, or if the objective or the outer-gradient strategy does
            not support the combination of fields.
    """

    rule: rules.Rule = dataclasses.field(default_factory=rules.fixed)
    adapts: Mask = "all"
    outer_gradient: str | OuterGradient = "second_order"
    shot: Shot | None = None
    steps: int = 1
    rate: float = 0.01
    loss_each_step: bool = False
    frozen: Mask = False
    head: Literal["learned", "prototypes", "cosine_prototypes", "ridge"] = "learned"
    objective: type[Objective] = MamlObjective

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise ValueError(f"steps (the number of inner steps) must be >= 0, got {self.steps}.")
        if self.head not in _HEAD_WRAPPERS:
            raise ValueError(
                f"Unknown head {self.head!r}. Use one of: {', '.join(_HEAD_WRAPPERS)}."
            )
        self.gradient_strategy.validate(self)
        for objective in (self.objective, *self.wrappers):
            objective.validate(self)
        if self.shot and not self.steps:
            raise ValueError(
                "shot compares two inner loops, but the method takes no inner steps (steps=0). "
                "Remove shot, or use a method such as maml."
            )
        if self.shot:
            self.shot.get_partner_step_count(self.steps)  # Raises if the count is invalid.

    @property
    def gradient_strategy(self) -> OuterGradient:
        """The `OuterGradient` that `outer_gradient` is or names."""
        if isinstance(self.outer_gradient, OuterGradient):
            return self.outer_gradient
        if self.outer_gradient not in OUTER_GRADIENTS:
            raise ValueError(
                f"Unknown outer_gradient {self.outer_gradient!r}. "
                f"Use one of: {', '.join(OUTER_GRADIENTS)}."
            )
        return OUTER_GRADIENTS[self.outer_gradient]

    @property
    def wrappers(self) -> tuple[type[ObjectiveWrapper], ...]:
        """The wrappers that `shot` and `head` apply to `objective`, innermost first."""
        shot_wrappers = (
            wrapper for cls, wrapper in _SHOT_WRAPPERS.items() if isinstance(self.shot, cls)
        )
        return *shot_wrappers, *_HEAD_WRAPPERS[self.head]

    @property
    def supports_any_ways(self) -> bool:
        """Whether the trained model can adapt to tasks with another number of classes."""
        return any(objective.supports_any_ways for objective in (self.objective, *self.wrappers))

    @property
    def model_class(self) -> Any:
        """The model class that the objective requires, or None if it takes any network."""
        return self.objective.get_model_class()

    @property
    def published_partner_steps(self) -> int | None:
        """The value of `partner_steps` in the SHOT paper, or None if that is the default."""
        return self.objective.get_published_partner_steps(self.steps)

    @property
    def partner_steps(self) -> int:
        """The number of inner steps of SHOT's second run, or 0 without SHOT."""
        return self.shot.get_partner_step_count(self.steps) if self.shot else 0

    def for_evaluation(self, steps: int | None) -> "Method":
        """Returns a method that adapts in the same way, for any number of inner steps.

        Args:
            steps: The number of inner steps, which may be 0. None keeps `self.steps`.

        Returns:
            A copy without the training options that restrict `steps`: `shot` is None, and
            `outer_gradient` is `"first_order"` or `"second_order"`.

        Raises:
            ValueError: If `steps` is negative.
        """
        return dataclasses.replace(
            self,
            steps=self.steps if steps is None else steps,
            shot=None,
            outer_gradient="first_order" if self.gradient_strategy.first_order else "second_order",
        )

    def make_objective(
        self, model: Any, task_loss: Loss, execution: Execution, ways: int
    ) -> Objective:
        """Instantiates `objective` and its wrappers.

        Args:
            model: The result of `objective.prepare_model`.
            task_loss: `task_loss(outputs, targets)` returns a scalar.
            execution: The options for speed and memory.
            ways: The number of classes. It is required only with `supports_any_ways`.

        Returns:
            The outermost objective.
        """
        fields: dict[str, Any] = {
            "task_loss": task_loss,
            "method": self,
            "execution": execution,
            "ways": ways,
        }
        factory: Callable[[Any], Objective] = functools.partial(self.objective, **fields)
        for wrapper in self.wrappers:
            factory = functools.partial(wrapper, make_wrapped=factory, **fields)
        return factory(model)


METHODS: dict[str, Method] = {
    "maml": Method(),
    "fomaml": Method(outer_gradient="first_order"),
    "reptile": Method(outer_gradient="reptile", steps=5),
    "anil": Method(adapts="head"),
    "boil": Method(adapts="body"),
    "layer_lr": Method(rules.layer_rates()),
    "meta_sgd": Method(rules.weight_rates()),
    "mc1": Method(rules.meta_curvature("mc1")),
    "mc2": Method(rules.meta_curvature("mc2")),
    "gap": Method(make_gap_rule(), steps=5),
    "gap_approximate": Method(make_gap_rule(approximate=True), steps=5),
    "imaml": Method(make_proximal_rule(), outer_gradient="implicit", steps=10),
    "leo": Method(rules.weight_rates(), steps=5, rate=1.0, objective=LeoObjective),
    "protonet": Method(steps=0, head="prototypes"),
    "cosine_protonet": Method(steps=0, head="cosine_prototypes"),
    "ridge": Method(steps=0, head="ridge"),
}
"""The named methods with their default settings. `method` returns a modified copy of one."""


class _FieldFactory(NamedTuple):
    """A function that builds one field of a named method from some of that method's options.

    Attributes:
        field: The name of a field of `Method`.
        make_value: `make_value(**options)` returns the field's value.
        declared_by: The function whose keyword-only parameters are the options, if `make_value`
            only forwards them.
    """

    field: str
    make_value: Callable[..., Any]
    declared_by: Callable[..., Any] | None = None

    @property
    def option_names(self) -> list[str]:
        parameters = inspect.signature(self.declared_by or self.make_value).parameters.values()
        return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


_FIELD_FACTORIES: dict[str, list[_FieldFactory]] = {
    "mc1": [_FieldFactory("rule", functools.partial(rules.meta_curvature, "mc1"), init_curvature)],
    "mc2": [_FieldFactory("rule", functools.partial(rules.meta_curvature, "mc2"), init_curvature)],
    "gap": [_FieldFactory("rule", make_gap_rule)],
    "gap_approximate": [_FieldFactory("rule", functools.partial(make_gap_rule, True))],
    "imaml": [
        _FieldFactory("rule", make_proximal_rule),
        _FieldFactory("outer_gradient", ImplicitGradient),
    ],
}


def get_option_names(name: str) -> list[str]:
    """Returns the options that `method(name, ...)` takes in addition to the fields of `Method`."""
    return [option for factory in _FIELD_FACTORIES.get(name, []) for option in factory.option_names]


def method(name: str, **changes: Any) -> Method:
    """Looks up a method by name, and sets some of its options and fields.

    Args:
        name: A key of `METHODS`.
        **changes: New values for fields of `Method`, and the named method's own options. `mc1` and
            `mc2` take the keyword arguments of `init_curvature`. `gap` and `gap_approximate` take
            `dense` and `roles`, and `imaml` takes `proximal_weight` and `cg_steps`.

    Returns:
        A copy of `METHODS[name]` with `changes`.

    Raises:
        ValueError: If `name` or a key of `changes` is unknown, or the resulting combination is not
            supported.

    Example:
        >>> method("mc2", max_full_size=64, steps=3, shot=Shot(0.1)).partner_steps
        1
    """
    if name not in METHODS:
        raise ValueError(f"Unknown method {name!r}. Use one of: {', '.join(METHODS)}.")
    field_names = [field.name for field in dataclasses.fields(Method)]
    option_names = get_option_names(name)
    if unknown_names := [key for key in changes if key not in (*field_names, *option_names)]:
        raise ValueError(
            f"Unknown option {unknown_names[0]!r} for the method {name!r}. Its own options are: "
            f"{', '.join(option_names) or 'none'}. Every method takes: {', '.join(field_names)}."
        )
    for factory in _FIELD_FACTORIES.get(name, []):
        if options := {key: changes.pop(key) for key in factory.option_names if key in changes}:
            if factory.field in changes:
                raise ValueError(
                    f"The options {list(options)} configure the {factory.field} of {name!r}, which "
                    f"the argument {factory.field} replaces. Pass only one of the two."
                )
            changes[factory.field] = factory.make_value(**options)
    return dataclasses.replace(METHODS[name], **changes)
