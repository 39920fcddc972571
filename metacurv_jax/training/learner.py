"""`build`, which combines a model and a method, and the `Learner` that it returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from metacurv_jax import diagnostics
from metacurv_jax.adaptation.inner_loop import compute_iterates, run_inner_loop
from metacurv_jax.algorithms import methods
from metacurv_jax.algorithms.episode import Episode
from metacurv_jax.algorithms.methods import Method
from metacurv_jax.algorithms.objective import Objective
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.losses import Loss, compute_metrics
from metacurv_jax.core.padding import fill_padding, get_mask, get_query_mask
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.execution.example_axis import check_supports_masks
from metacurv_jax.execution.options import Execution
from metacurv_jax.execution.specialization import AdaptFn, make_adapt_fn
from metacurv_jax.networks.base import Network, Normalization
from metacurv_jax.training.optimizers import make_default_optimizer
from metacurv_jax.training.outer_loop import OuterLoop, State


@dataclasses.dataclass(frozen=True, eq=False)
class Learner(OuterLoop):
    """A meta-learner as pure functions, safe under `jit`, `vmap` and `pmap`. Use `build`.

    Attributes:
        model: A `Network`, or the model that the method's objective requires.
        loss: `loss(outputs, targets)` returns a scalar, for the support and the query set.
        ways: The number of classes. It is required only if `method.supports_any_ways`.
    """

    model: Any
    loss: Loss
    ways: int

    @property
    def objective(self) -> Objective:
        """The method's objective for this model and loss."""
        return self.method.make_objective(self.model, self.loss, self.execution, self.ways)

    def init(self, key: jax.Array, task: Task, meta: MetaParams | None = None) -> State:
        """Initializes the training state.

        Args:
            key: The random key for the model's initializers.
            task: One example task, which determines the shapes. If it has uint8 images, the
                learner accepts uint8 images from then on.
            meta: Meta-parameters to use instead of a random initialization. If they lack the
                rule's values or the model's frozen state, those are initialized.

        Returns:
            The state at step 0.

        Raises:
            ValueError: If the method's masks or rule are invalid for the model.
        """
        inputs = fill_padding(task.support.inputs, get_mask(task.support))  # For initializers.
        state = super().init(key, task._replace(support=task.support._replace(inputs=inputs)), meta)
        self._input_traits["has_uint8_images"] = _has_uint8_images(inputs)
        self._check_masks(state.meta, task.support, get_mask(task.query))
        return state

    def predict(
        self,
        meta: MetaParams,
        support: AnyBatch,
        inputs: PyTree,
        query_mask: jax.Array | None = None,
    ) -> PyTree:
        """Adapts to a support set, and computes the outputs for queries, without randomness.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            support: The support set, with leaves of shape (examples, ...).
            inputs: The inputs of the queries, with leaves of shape (queries, ...).
            query_mask: Booleans of shape (queries,) that are False for padding, or None.

        Returns:
            The adapted model's outputs, with leaves of shape (queries, ...). If `support` is a
            `MaskedBatch`, a class without a valid example has the logit `ABSENT_LOGIT`.

        Raises:
            ValueError: If the inputs are uint8 images and those given to `init` were not, or if
                the model or the loss cannot exclude padding.
        """
        with self.execution.activate():
            episode = self._make_episode(meta, support, inputs, query_mask)
            return episode.predict(run_inner_loop(episode.problem, self.method.steps).final_params)

    def adapt(self, meta: MetaParams, support: AnyBatch) -> Callable[[PyTree], PyTree]:
        """Adapts to a support set once, and returns a predictor.

        The predictor returns what `predict` does. Support sets of the same shape share the compiled
        programs of both the adaptation and the predictor. The predictor repeats the adaptation if
        a query differs from a support example in shape or dtype, or if the queries affect each
        other, as they do in transductive batch normalization.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            support: The support set, with leaves of shape (examples, ...).

        Returns:
            A function from inputs of shape (batch, ...) to outputs of shape (batch, ...).
        """
        return self._adapt_fn(meta, support)

    @functools.cached_property
    def _adapt_fn(self) -> AdaptFn:
        """Holds the compiled programs of `adapt`, so that they are freed with the learner."""
        return make_adapt_fn(self.predict, self._run_query_pass)

    def _run_query_pass(self, meta: MetaParams, support: AnyBatch, inputs: PyTree) -> PyTree:
        """Computes the outputs before the first inner step, without the fast paths."""
        episode = self._make_episode(meta, support, inputs, None, layers="native", low_rank=False)
        return episode.predict(episode.problem.initial_iterate)

    def evaluate(self, meta: MetaParams, task: Task) -> Metrics:
        """Adapts to one task, and computes the metrics of its queries.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            task: The support and query sets, with leaves of shape (examples, ...).

        Returns:
            The scalar `loss` and, for classification, `accuracy`.
        """
        outputs = self.predict(meta, task.support, task.query.inputs, get_mask(task.query))
        return self._compute_query_metrics(outputs, task)

    def diagnose(self, meta: MetaParams, task: Task) -> Metrics:
        """Computes metrics along the inner trajectory of one task.

        Args:
            meta: The meta-parameters, such as `state.deployed`.
            task: The support and query sets, with leaves of shape (examples, ...).

        Returns:
            `support_loss` and the metrics of `evaluate`, of shape (steps + 1,), starting before
            the first step. `cosine` and `hessian_norm`, of shape (steps,); see `diagnostics`.
        """
        with self.execution.activate():
            # The diagnostics need parameters as iterates, not low-rank factors.
            episode = self._make_episode(
                meta, task.support, task.query.inputs, get_mask(task.query), low_rank=False
            )
            iterates = compute_iterates(episode.problem, self.method.steps)

            def evaluate_iterate(iterate: PyTree) -> Metrics:
                metrics = self._compute_query_metrics(episode.predict(iterate), task)
                return metrics | {"support_loss": episode.problem.value_and_grad(iterate, 0)[0]}

            def compute_support_gradient(iterate: PyTree) -> PyTree:
                return episode.problem.value_and_grad(iterate, 0)[1]

            return jax.lax.map(evaluate_iterate, iterates) | {
                "cosine": diagnostics.step_cosines(iterates),
                "hessian_norm": diagnostics.hessian_norms(compute_support_gradient, iterates),
            }

    @functools.cached_property
    def _input_traits(self) -> dict[str, bool]:
        """What `init` saw of the inputs. It decides only whether a later call is an error."""
        return {"has_uint8_images": False}

    def _make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        inputs: PyTree,
        query_mask: jax.Array | None,
        **execution_changes: Any,
    ) -> Episode:
        """Checks the arguments, and builds their deterministic episode."""
        has_uint8_images = _has_uint8_images((support.inputs, inputs))
        if has_uint8_images and not self._input_traits["has_uint8_images"]:
            raise ValueError(
                "The inputs are uint8 images, but this learner was not initialized with uint8 "
                "inputs, and data.episodes trains on floats in [0, 1]. Pass `images / 255` for the "
                "support set and the queries. If the model takes uint8, call learner.init with a "
                "uint8 task first."
            )
        self._check_masks(meta, support, query_mask)
        execution = dataclasses.replace(self.execution, **execution_changes)
        objective = dataclasses.replace(self, execution=execution).objective
        return objective.make_episode(meta, support, inputs, None, query_mask)

    def _check_masks(
        self, meta: MetaParams, support: AnyBatch, query_mask: jax.Array | None
    ) -> None:
        is_masked = get_mask(support) is not None or query_mask is not None
        if is_masked and isinstance(self.model, Network):
            check_supports_masks(self.model, meta.params, support.inputs)

    def _compute_query_metrics(self, outputs: PyTree, task: Task) -> Metrics:
        query_loss = mask_loss(self.loss, get_query_mask(task))
        return compute_metrics(query_loss, outputs, task.query.targets)


def _has_uint8_images(inputs: PyTree) -> bool:
    """Returns whether any leaf is an array that `data.episodes` would scale to [0, 1]."""
    return any(np.ndim(x) >= 3 and x.dtype == np.uint8 for x in jax.tree.leaves(inputs))


def build(
    model: Any,
    loss: Loss,
    method: Method | str = "mc2",
    optimizer: optax.GradientTransformation | None = None,
    *,
    normalization: Normalization = "support",
    execution: Execution | None = None,
    ways: int = 0,
) -> Learner:
    """Builds a meta-learner that uses the fastest exact computation for its model.

    Args:
        model: A Linen, NNX or Equinox module (see docs/models.md), or a `Network`.
        loss: `loss(outputs, targets)` returns a scalar, for the support and the query set. For a
            `MaskedBatch`, it is a mean or a sum over examples, or has a parameter named `mask`.
        method: A key of `METHODS`, or any `Method`.
        optimizer: The outer optimizer for θ and the rule's values. The default is Adam at 1e-3.
        normalization: The statistics that batch normalization uses for queries; see `from_flax`.
        execution: The options that change the speed, but not the computed function.
        ways: The number of classes, which LEO and a classifier with a computed head require.

    Returns:
        The learner. `Learner.init` creates its training state.

    Raises:
        ValueError: If `method` is unknown, if it requires `ways` and `ways` < 1, or if its
            objective does not support `model`.
    """
    method = methods.method(method) if isinstance(method, str) else method
    # A ridge head needs `ways` only for class labels, and checks that itself.
    if method.supports_any_ways and method.head != "ridge" and ways < 1:
        raise ValueError(
            "ways must be >= 1 for a method that computes its head from the support set, "
            f"got {ways}. Pass the number of classes as `ways` to build."
        )
    model = method.objective.prepare_model(model, normalization)
    optimizer = make_default_optimizer() if optimizer is None else optimizer
    return Learner(method, optimizer, execution or Execution(), model, loss, ways)
