"""The objective of MAML and of every method whose inner loop adapts a network's weights."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax

from metacurv_jax.adaptation import masks
from metacurv_jax.adaptation.axis_roles import ModelLayout, use_model_layout
from metacurv_jax.adaptation.head import AmbiguousHeadError, find_head_paths
from metacurv_jax.adaptation.inner_loop import InnerProblem, StepIndex
from metacurv_jax.adaptation.shot import Distance, Shot, compute_shot_loss, mask_distance
from metacurv_jax.algorithms.episode import Episode, get_step_key
from metacurv_jax.algorithms.objective import Objective
from metacurv_jax.core.interpreter import StagedFunction, stage_function
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.losses import is_classification, promote_to_float32
from metacurv_jax.core.manual_axes import vary_like_output
from metacurv_jax.core.padding import exclude_absent_classes, fill_padding, get_mask, get_query_mask
from metacurv_jax.core.tree_utils import drop_frozen_state
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, Path, PyTree, Task
from metacurv_jax.execution import low_rank
from metacurv_jax.networks.base import Network


@dataclasses.dataclass(frozen=True)
class MamlObjective(Objective):
    """The query loss of a network whose weights were adapted on the support set."""

    model: Network

    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the network, and the rule for the parameters that adapt.

        Raises:
            ValueError: If no parameter adapts, or the outer gradient cannot train the rule.
        """
        method, params = self.method, self.model.init(key, task.support.inputs)
        adapting_params = self._select_adapting_params(params, task.support)
        if not jax.tree.leaves(adapting_params):
            raise ValueError(
                f"No parameter adapts with adapts={method.adapts!r} and frozen={method.frozen!r}. "
                "Select at least one floating-point parameter that is not frozen."
            )
        with use_model_layout(self._make_layout(params, task.support)):
            rule_values = method.rule.init(adapting_params, method.rate)
        method.gradient_strategy.validate_rule_values(rule_values)
        return MetaParams(params, rule_values)

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the floating-point parameters that are not in `method.frozen`."""
        forward = self.model.bind_inputs(task.support.inputs)
        return masks.get_learnable_mask(self.method.frozen, params, forward)

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the loss of the outer-gradient strategy, plus λ·L_SHOT with `method.shot`."""
        method, remat, targets = self.method, self.execution.remat, task.query.targets
        episode = self.make_episode(
            meta, task.support, task.query.inputs, key, get_mask(task.query)
        )
        trajectory, outputs, loss, metrics = method.gradient_strategy.run_episode(
            episode, method, mask_loss(self.task_loss, get_query_mask(task)), targets, remat=remat
        )
        if method.shot:
            compares_params = method.shot.distance == "parameter_l2"
            metrics["shot"] = compute_shot_loss(
                episode.problem,
                trajectory,
                episode.get_params(trajectory.final_params) if compares_params else outputs,
                output_fn=episode.get_params if compares_params else episode.predict,
                distance=mask_distance(
                    self._get_shot_distance_fn(method.shot, outputs, targets), task
                ),
                steps=method.steps,
                partner_steps=method.partner_steps,
                remat=remat,
            )
            loss += method.shot.weight * metrics["shot"]
        return loss, metrics

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds the episode, with low-rank iterates where they are exact and faster."""
        method, cast = self.method, self.execution.cast
        support_loss = mask_loss(self.task_loss, get_mask(support))

        def finish_outputs(outputs: PyTree) -> PyTree:
            return exclude_absent_classes(promote_to_float32(outputs), support)

        def trace_support_loss(params: PyTree) -> jax.Array:
            params = masks.merge_leaves(params, meta.params)
            outputs = self.model.apply(params, support.inputs, get_step_key(key, 0))
            return support_loss(finish_outputs(outputs), support.targets)

        # Under `shard_map`, staging records the parameters' types, so they change before it.
        initial_params = self._select_adapting_params(meta.params, support)
        initial_params = vary_like_output(trace_support_loss, initial_params)
        support_fn, query_fn = self._stage_forward_passes(
            meta.params, initial_params, support, query_inputs, query_mask, key
        )

        def compute_support_loss(params: PyTree, step: StepIndex) -> jax.Array:
            outputs = finish_outputs(support_fn(cast(params), get_step_key(key, step)))
            return support_loss(outputs, support.targets)

        rule = method.rule.transform(meta.rule, method.rate)
        first_order = method.gradient_strategy.first_order
        value_and_grad = jax.value_and_grad(compute_support_loss)
        problem = InnerProblem(initial_params, value_and_grad, rule, first_order)
        to_params: Callable[[PyTree], PyTree] = low_rank.densify_kernels  # The identity on arrays.
        if self.execution.low_rank and method.rule.keeps_rank:
            # SHOT's partner runs only in training, which has a key.
            max_steps = max(method.steps, 0 if key is None else method.partner_steps)
            with use_model_layout(self._make_layout(meta.params, support)):
                kernels = low_rank.select_low_rank_kernels(
                    support_fn, query_fn, initial_params, max_steps
                )
            if kernels:
                problem, to_params = low_rank.build_low_rank_problem(
                    compute_support_loss,
                    initial_params,
                    rule,
                    support=support_fn,
                    rows_per_step=kernels,
                    steps=max_steps,
                    first_order=first_order,
                )
        return Episode(
            problem,
            predict=lambda iterate: finish_outputs(query_fn(cast(to_params(iterate)))),
            get_params=lambda iterate: drop_frozen_state(
                masks.merge_leaves(low_rank.densify_kernels(to_params(iterate)), meta.params)
            ),
        )

    def _stage_forward_passes(
        self,
        params: PyTree,
        adapting_params: PyTree,
        support: AnyBatch,
        query_inputs: PyTree,
        query_mask: jax.Array | None,
        key: jax.Array | None,
    ) -> tuple[StagedFunction, StagedFunction]:
        """Returns the support and query passes as functions of the adapting parameters."""
        network, cast = self.model.with_masks(get_mask(support), query_mask), self.execution.cast
        support_inputs = fill_padding(support.inputs, get_mask(support))
        query_inputs = fill_padding(query_inputs, query_mask)
        params, support_inputs, query_inputs = cast((params, support_inputs, query_inputs))
        replacements = low_rank.extend_replacements(self.execution.get_replacements())
        support_fn = stage_function(
            lambda adapted, key: network.apply(
                masks.merge_leaves(adapted, params), support_inputs, key
            ),
            cast(adapting_params),
            get_step_key(key, 0),
            replacements=replacements,
        )
        # All query passes share one key, so that SHOT's two runs differ only in their weights.
        query_key = get_step_key(key, -1)
        query_fn = stage_function(
            lambda adapted: network.apply_to_queries(
                masks.merge_leaves(adapted, params), support_inputs, query_inputs, query_key
            ),
            cast(adapting_params),
            replacements=replacements,
        )
        return support_fn, query_fn

    def _make_layout(self, params: PyTree, support: AnyBatch) -> ModelLayout:
        """Returns the network's axis roles and head, for the rule and the low-rank path."""
        network = self.model

        def get_head_paths() -> set[Path]:
            with contextlib.suppress(AmbiguousHeadError):
                return find_head_paths(params, network.bind_inputs(support.inputs))
            return set()

        return ModelLayout(
            lambda: network.get_roles(params, support.inputs) if network.get_roles else {},
            get_head_paths,
        )

    def _select_adapting_params(self, params: PyTree, support: AnyBatch) -> PyTree:
        """Returns `params` with None at each leaf that the inner loop does not change."""
        forward = self.model.bind_inputs(support.inputs)
        adapts_mask = masks.resolve_mask(self.method.adapts, params, forward)
        learnable_mask = masks.get_learnable_mask(self.method.frozen, params, forward)
        mask = jax.tree.map(lambda a, b: a and b, adapts_mask, learnable_mask)
        return masks.select_leaves(mask, params)

    def _get_shot_distance_fn(self, shot: Shot, outputs: PyTree, targets: PyTree) -> Distance:
        return shot.get_distance_fn(is_classification(outputs, targets))
