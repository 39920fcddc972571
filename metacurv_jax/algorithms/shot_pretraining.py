"""SHOT_p: pretraining on L_SHOT alone, between two random views of the queries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.adaptation.inner_loop import (
    InnerProblem,
    StepIndex,
    apply_scaled_updates,
    run_inner_loop,
)
from metacurv_jax.adaptation.shot import ShotPretraining, mask_distance
from metacurv_jax.algorithms.episode import Episode
from metacurv_jax.algorithms.objective import MethodSpec, ObjectiveWrapper
from metacurv_jax.core.manual_axes import vary_like_output
from metacurv_jax.core.padding import fill_padding, get_logit_mask, get_mask
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.networks.base import Network


@dataclasses.dataclass(frozen=True)
class ShotPretrainingObjective(ObjectiveWrapper):
    """An objective that adapts and predicts as the wrapped one does, and replaces its loss."""

    @classmethod
    def validate(cls, method: MethodSpec) -> None:
        """Raises `ValueError` unless `method` adapts a network."""
        if not method.objective.takes_network:
            raise ValueError(
                "shot=ShotPretraining (SHOT_p) runs a network on views of images, which "
                f"{method.objective.__name__} does not support. Use Shot (SHOT_r)."
            )

    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the wrapped objective."""
        return self.make_wrapped(self.model).init(key, task)

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the learnable parameters of the wrapped objective."""
        return self.make_wrapped(self.model).get_learnable_mask(params, task)

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds the episode of the wrapped objective."""
        objective = self.make_wrapped(self.model)
        return objective.make_episode(meta, support, query_inputs, key, query_mask)

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes λ·D(target, reference), without the query labels.

        Only the reference has a projector, so the two runs cannot share their first update. The
        projector adapts with the model, and gets no outer gradient.
        """
        method, shot = self.method, cast(ShotPretraining, self.method.shot)
        episode_key, target_key, reference_key = jax.random.split(key, 3)
        query_mask = get_mask(task.query)

        def make_view_episode(network: Network, meta: MetaParams, view: PyTree) -> Episode:
            objective = self.make_wrapped(network)
            return objective.make_episode(meta, task.support, view, episode_key, query_mask)

        def compute_adapted_outputs(episode: Episode, steps: int) -> PyTree:
            trajectory = run_inner_loop(
                episode.problem, steps, scale=method.steps / steps, remat=self.execution.remat
            )
            output_fn = episode.get_params if shot.distance == "parameter_l2" else episode.predict
            return output_fn(trajectory.final_params)

        query_inputs = fill_padding(task.query.inputs, query_mask)
        target_view = shot.view(target_key, query_inputs)
        reference_view = shot.view(reference_key, query_inputs)
        constant_meta = jax.lax.stop_gradient(meta)
        logits = jax.eval_shape(self.model.bind_inputs(task.support.inputs), constant_meta.params)
        class_mask = get_logit_mask(logits, task.support)
        reference_episode = _make_joint_episode(
            lambda weights: make_view_episode(
                _append_projector(self.model, weights, class_mask), constant_meta, reference_view
            ),
            _init_projector(jax.random.key(shot.projector_seed), logits.shape[-1], class_mask),
            method.rate if shot.projector_rate is None else shot.projector_rate,
        )
        target_episode = make_view_episode(self.model, meta, target_view)
        target_steps, reference_steps = sorted((method.steps, method.partner_steps))
        target = compute_adapted_outputs(target_episode, target_steps)
        reference = compute_adapted_outputs(reference_episode, reference_steps)
        has_labels = jnp.issubdtype(jax.tree.leaves(task.support.targets)[0].dtype, jnp.integer)
        distance_fn = mask_distance(shot.get_distance_fn(classification=has_labels), task)
        distance = distance_fn(target, jax.lax.stop_gradient(reference))
        return shot.weight * distance, {"shot": distance}


def _make_joint_episode(
    make_episode: Callable[[jax.Array], Episode], initial_weights: jax.Array, rate: float
) -> Episode:
    """Returns an episode whose iterates are pairs of a model's iterate and a projector's weights.

    `make_episode(weights)` adapts the model alone. The projector takes plain gradient steps of size
    `rate`, because the rule has learned values only for the model's layers.
    """
    episode = make_episode(initial_weights)
    problem, model_rule = episode.problem, optax.with_extra_args_support(episode.problem.rule)

    def compute_value_and_grad(pair: PyTree, step: StepIndex) -> tuple[jax.Array, PyTree]:
        def differentiate_model(weights: jax.Array) -> tuple[jax.Array, PyTree]:
            return make_episode(weights).problem.value_and_grad(pair[0], step)

        # The model's gradient is an auxiliary output, so one forward pass yields both gradients.
        differentiate_projector = jax.value_and_grad(differentiate_model, has_aux=True)
        (value, model_grads), projector_grads = differentiate_projector(pair[1])
        return value, (model_grads, projector_grads)

    def compute_updates(grads: PyTree, state: PyTree, pair: PyTree, **extra_args: Any) -> PyTree:
        model_updates, state = model_rule.update(grads[0], state, pair[0], **extra_args)
        return (model_updates, -rate * grads[1]), state

    def apply_updates(pair: PyTree, updates: PyTree, scale: float) -> PyTree:
        iterate = problem.apply_updates(pair[0], updates[0], scale)
        return iterate, apply_scaled_updates(pair[1], updates[1], scale)

    # Under `shard_map`, the gradient of replicated weights would be summed over the devices' tasks.
    initial_weights = vary_like_output(
        lambda _: problem.value_and_grad(problem.initial_iterate, 0)[0], initial_weights
    )
    rule = optax.GradientTransformationExtraArgs(
        lambda pair: model_rule.init(pair[0]), compute_updates
    )
    initial_pair = problem.initial_iterate, initial_weights
    return Episode(
        InnerProblem(
            initial_pair, compute_value_and_grad, rule, problem.first_order, apply_updates
        ),
        predict=lambda pair: make_episode(pair[1]).predict(pair[0]),
        get_params=lambda pair: episode.get_params(pair[0]),
    )


def _project_logits(
    logits: jax.Array, weights: jax.Array, class_mask: jax.Array | None
) -> jax.Array:
    """Applies Linear(N, N), ReLU, Linear(N, N), with weights from `_init_projector`."""
    hidden_weights, output_weights = weights.astype(logits.dtype)
    if class_mask is not None:  # The weights of an absent class must stay zero.
        logits = jnp.where(class_mask[None], logits, 0)

    def apply_linear(x: jax.Array, weights: jax.Array) -> jax.Array:
        return x @ weights[:-1] + jax.lax.broadcast_to_rank(weights[-1], x.ndim)

    return apply_linear(jax.nn.relu(apply_linear(logits, hidden_weights)), output_weights)


def _init_projector(key: jax.Array, class_count: int, class_mask: jax.Array | None) -> jax.Array:
    """Returns two matrices of shape (classes + 1, classes), whose last rows are the biases."""
    present_count = class_count if class_mask is None else jnp.sum(class_mask)
    bound = present_count**-0.5  # PyTorch's default initializer, which the authors' projector uses.
    shape = (2, class_count + 1, class_count)
    weights = jax.random.uniform(key, shape, minval=-bound, maxval=bound)
    if class_mask is None:
        return weights
    # A random value depends only on its flat index, so these are the unpadded task's weights.
    row_mask = jnp.append(class_mask, True)
    is_present = jnp.broadcast_to((row_mask[:, None] & class_mask[None])[None], shape).ravel()
    return jnp.where(is_present, weights.ravel()[jnp.cumsum(is_present) - 1], 0).reshape(shape)


def _append_projector(
    network: Network, weights: jax.Array, class_mask: jax.Array | None
) -> Network:
    project = functools.partial(_project_logits, weights=weights, class_mask=class_mask)
    return network._replace(
        apply=lambda *args: project(network.apply(*args)),
        apply_with_support=lambda *args: project(network.apply_to_queries(*args)),
        make_masked=lambda *masks: _append_projector(
            network.with_masks(*masks), weights, class_mask
        ),
    )
