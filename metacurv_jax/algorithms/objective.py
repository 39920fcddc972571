"""The two extension points of a method: its objective and its outer-gradient strategy."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from metacurv_jax.adaptation.inner_loop import run_inner_loop
from metacurv_jax.adaptation.masks import Mask
from metacurv_jax.adaptation.shot import Shot
from metacurv_jax.algorithms.episode import Episode, EpisodeResult
from metacurv_jax.core.losses import Loss, compute_metrics
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.execution.options import Execution
from metacurv_jax.networks.base import Network, Normalization
from metacurv_jax.networks.conversion import to_network
from metacurv_jax.rules import Rule


class MethodSpec(Protocol):
    """The attributes of `methods.Method`, for the modules that `methods` itself imports."""

    @property
    def rule(self) -> Rule: ...
    @property
    def adapts(self) -> Mask: ...
    @property
    def outer_gradient(self) -> "str | OuterGradient": ...
    @property
    def gradient_strategy(self) -> "OuterGradient": ...
    @property
    def shot(self) -> Shot | None: ...
    @property
    def steps(self) -> int: ...
    @property
    def partner_steps(self) -> int: ...
    @property
    def rate(self) -> float: ...
    @property
    def loss_each_step(self) -> bool: ...
    @property
    def frozen(self) -> Mask: ...
    @property
    def head(self) -> str: ...
    @property
    def objective(self) -> "type[Objective]": ...


@dataclasses.dataclass(frozen=True)
class OuterGradient:
    """A strategy for passing the outer gradient through the inner loop.

    This class backpropagates through the unrolled inner steps. A subclass overrides `run_episode`,
    which only training calls. A change to the inner updates themselves belongs in a `Rule`.

    Attributes:
        first_order: Whether each inner gradient is a constant for the outer gradient.
        uses_query_loss: Whether the outer gradient is derived from the query loss.
    """

    first_order: bool = False
    uses_query_loss: ClassVar[bool] = True

    def validate(self, method: MethodSpec) -> None:
        """Raises `ValueError` if this strategy does not support the other fields of `method`."""

    def validate_rule_values(self, rule_values: PyTree) -> None:
        """Raises `ValueError` if this strategy cannot train `rule_values`, from `Rule.init`."""

    def run_episode(
        self, episode: Episode, method: MethodSpec, task_loss: Loss, targets: PyTree, *, remat: bool
    ) -> EpisodeResult:
        """Runs the inner loop, and computes the loss that the outer loop differentiates.

        Args:
            episode: The task to adapt to.
            method: The source of `steps` and `loss_each_step`.
            task_loss: `task_loss(outputs, targets)` returns a scalar. It excludes padded queries,
                and so does `compute_metrics` when it is given this loss.
            targets: The targets of the queries, with leaves of shape (queries, ...).
            remat: Whether the outer backward pass recomputes the inner steps.

        Returns:
            A result whose `loss` is the query loss after the last step or, with `loss_each_step`,
            its mean over all steps.
        """
        problem, steps = episode.problem, method.steps
        if method.loss_each_step and steps:
            trajectory = run_inner_loop(problem, steps, record_fn=episode.predict, remat=remat)
            outputs = jax.tree.map(lambda x: x[-1], trajectory.records)
            loss = jnp.mean(jax.vmap(task_loss, (0, None))(trajectory.records, targets))
        else:
            trajectory = run_inner_loop(problem, steps, remat=remat)
            outputs = episode.predict(trajectory.final_params)
            loss = task_loss(outputs, targets)
        metrics = compute_metrics(task_loss, outputs, targets)
        return EpisodeResult(trajectory, outputs, loss, metrics)


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """The pure functions of a single task, which a `Learner` batches and optimizes.

    `Method.objective` is a subclass of this class, and the learner instantiates it.

    Attributes:
        model: The result of `prepare_model`.
        task_loss: `task_loss(outputs, targets)` returns a scalar, for support and query sets.
        method: The method that this objective implements.
        execution: The options for speed and memory.
        ways: The number of classes. It is required only with `supports_any_ways`.
        supports_any_ways: Whether the shapes of the meta-parameters are independent of `ways`.
        takes_network: Whether `model` is a `Network`, which an `ObjectiveWrapper` requires.
    """

    model: Any
    task_loss: Loss
    method: MethodSpec
    execution: Execution
    ways: int

    supports_any_ways: ClassVar[bool] = False
    takes_network: ClassVar[bool] = True

    @classmethod  # noqa: B027
    def validate(cls, method: MethodSpec) -> None:
        """Raises `ValueError` if this objective does not support the other fields of `method`."""

    @classmethod
    def get_model_class(cls) -> Any:
        """Returns the model class that this objective requires, or None for any network."""
        return None

    @classmethod
    def get_published_partner_steps(cls, steps: int) -> int | None:
        """Returns SHOT's published `partner_steps` for `steps`, or None if it is the default."""
        return None

    @classmethod
    def prepare_model(cls, model: Any, normalization: Normalization) -> Any:
        """Converts the argument `model` of `build` to the attribute `model`.

        Args:
            model: A Linen, NNX or Equinox module, or a `Network`.
            normalization: The batch statistics for queries; see `from_flax`.

        Returns:
            A `Network`, unless a subclass overrides this method.
        """
        return to_network(model, normalization)

    @abc.abstractmethod
    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the meta-parameters.

        Args:
            key: The random key for the model's initializers.
            task: An example task, which determines the shapes.

        Returns:
            The initial parameters θ and the initial values of the rule.
        """

    @abc.abstractmethod
    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the parameters that the outer loop may change.

        Args:
            params: The parameters θ.
            task: An example task, which determines the shapes.

        Returns:
            A pytree with the structure of `params`, and True at each learnable leaf.
        """

    @abc.abstractmethod
    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the outer loss of one task.

        Args:
            meta: The meta-parameters.
            task: The support and query sets, with leaves of shape (examples, ...).
            key: The random key for dropout and sampling.

        Returns:
            The scalar outer loss, and scalar metrics.
        """

    @abc.abstractmethod
    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds the inner problem and the query functions of one task.

        Args:
            meta: The meta-parameters.
            support: The support set, with leaves of shape (examples, ...). It may be a
                `MaskedBatch`, for which `core.padding` and `mask_loss` have the operations.
            query_inputs: The inputs of the queries, with leaves of shape (queries, ...).
            key: The random key in training. With None, the episode is deterministic.
            query_mask: Booleans of shape (queries,) that are False for padding, or None.

        Returns:
            The episode, before any inner step.
        """


@dataclasses.dataclass(frozen=True)
class ObjectiveWrapper(Objective):
    """An objective that modifies another, and runs it on variants of the network `model`.

    Attributes:
        make_wrapped: `make_wrapped(network)` returns the wrapped objective for `network`.
    """

    make_wrapped: Callable[[Network], Objective]
