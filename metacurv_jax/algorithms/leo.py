"""LEO (Rusu et al., 2019): the inner loop adapts a latent code for each class."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.adaptation import masks
from metacurv_jax.adaptation.inner_loop import InnerProblem, StepIndex, adapt
from metacurv_jax.adaptation.shot import (
    DISTANCES,
    compute_shot_loss,
    mask_distance,
    mean_squared_distance,
)
from metacurv_jax.algorithms.episode import Episode, get_step_key
from metacurv_jax.algorithms.objective import MethodSpec, Objective
from metacurv_jax.core.loss_masking import mask_loss
from metacurv_jax.core.padding import (
    exclude_absent_classes,
    fill_padding,
    get_class_mask,
    get_mask,
    get_query_mask,
)
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.networks.base import Normalization

_PUBLISHED_PARTNER_STEPS = 3  # The SHOT paper compares 5 latent steps with 3.


@dataclasses.dataclass(frozen=True)
class LeoObjective(Objective):
    """LEO's outer loss, for a `model` with the methods and attributes of `models.LEO`.

    The iterates are codes of shape (ways, latents). A prediction decodes them into classifier
    weights of shape (ways, features), and fine-tunes those in a second inner loop.
    """

    supports_any_ways: ClassVar[bool] = True
    takes_network: ClassVar[bool] = False

    @classmethod
    def validate(cls, method: MethodSpec) -> None:
        """Raises `ValueError` if `method` has a mask of weights or does not use the query loss."""
        if method.adapts != "all":
            raise ValueError(
                "LEO adapts codes and not weights, so adapts must be 'all', "
                f"got {method.adapts!r}. To adapt a subset of the weights, use a method such as "
                "maml."
            )
        if not method.gradient_strategy.uses_query_loss:
            raise ValueError(
                "LEO adapts codes and learns its weights from the query loss, which "
                f"outer_gradient={method.outer_gradient!r} does not use. "
                "Use 'second_order' or 'first_order'."
            )

    @classmethod
    def get_model_class(cls) -> Any:
        """Returns `models.LEO`."""
        from metacurv_jax.models import LEO  # Importing the library does not load the models.

        return LEO

    @classmethod
    def get_published_partner_steps(cls, steps: int) -> int | None:
        """Returns 3 if `steps` is larger than that, and None otherwise."""
        return _PUBLISHED_PARTNER_STEPS if steps > _PUBLISHED_PARTNER_STEPS else None

    @classmethod
    def prepare_model(cls, model: Any, normalization: Normalization) -> Any:
        """Returns `model` unchanged.

        Raises:
            ValueError: If `model` has no method `decode`.
        """
        if not hasattr(model, "decode"):
            raise ValueError(
                "LEO adapts latent codes, so model must have the methods of models.LEO, "
                f"got {type(model).__name__}. Use models.LEO as the model."
            )
        return model

    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the model, the rule for one code, and a fine-tuning rate for each feature."""
        params = self.model.init(key, task.support.inputs, task.support.targets, self.ways)[
            "params"
        ]
        code = jnp.zeros(self.model.latents, task.support.inputs.dtype)
        tuning_rates = jnp.full_like(task.support.inputs[0], self.model.tuning_rate)
        code_rule_values = self.method.rule.init(code, self.method.rate)
        return MetaParams(params, {"codes": code_rule_values, "weights": tuning_rates})

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the floating-point parameters that are not in `method.frozen`."""

        inputs, labels = task.support.inputs, task.support.targets

        def forward(params: PyTree) -> PyTree:
            return self.model.apply({"params": params}, inputs, labels, self.ways)

        return masks.get_learnable_mask(self.method.frozen, params, forward)

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the query loss plus LEO's penalties. SHOT replaces the encoder penalty."""
        method, model, remat = self.method, self.model, self.execution.remat
        query_mask, class_mask = get_query_mask(task), get_class_mask(task.support, self.ways)
        query_inputs = fill_padding(task.query.inputs, query_mask)
        episode, kl_divergence = self._encode_task(meta, task.support, query_inputs, key)
        trajectory, _, loss, metrics = method.gradient_strategy.run_episode(
            episode, method, mask_loss(self.task_loss, query_mask), task.query.targets, remat=remat
        )
        loss += model.kl_weight * kl_divergence + self._apply_model(meta, "compute_penalty")
        if not method.shot:
            adapted_codes = jax.lax.stop_gradient(trajectory.final_params)
            encoder_penalty = mean_squared_distance(
                episode.problem.initial_iterate, adapted_codes, class_mask
            )
            return loss + model.encoder_weight * encoder_penalty, metrics
        distance = method.shot.distance or "mse"
        compares_codes = distance in ("mse", "parameter_l2")
        output_fn = episode.get_params if compares_codes else episode.predict
        distance = DISTANCES[distance] if isinstance(distance, str) else distance
        metrics["shot"] = compute_shot_loss(
            episode.problem,
            trajectory,
            output_fn(trajectory.final_params),
            output_fn=output_fn,
            distance=mask_loss(distance, class_mask)
            if compares_codes
            else mask_distance(distance, task),
            steps=method.steps,
            partner_steps=method.partner_steps,
            partner_scale=model.partner_scale,
            remat=remat,
        )
        return loss + method.shot.weight * metrics["shot"], metrics

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds an episode that starts from the codes of the support set."""
        return self._encode_task(meta, support, fill_padding(query_inputs, query_mask), key)[0]

    def get_support_loss_scale(self, class_mask: jax.Array | None) -> jax.Array | int:
        """Returns the factor of the mean support loss in both inner loops: the number of classes.

        The authors' code differentiates the sum over the support set. It keeps one copy of a code
        for each shot and averages their logits, which divides each copy's gradient by the shots.

        Args:
            class_mask: Booleans of shape (ways,) that are False for absent classes, or None.
        """
        return self.ways if class_mask is None else jnp.sum(class_mask)

    def _encode_task(
        self, meta: MetaParams, support: AnyBatch, query_inputs: jax.Array, key: jax.Array | None
    ) -> tuple[Episode, jax.Array]:
        """Returns the episode, and the KL divergence from its initial codes to N(0, I)."""
        first_order = self.method.gradient_strategy.first_order
        keys = [None] * 6 if key is None else list(jax.random.split(key, 6))
        encode_key, decode_key, support_key, final_decode_key, tuning_key, query_key = keys
        mask, class_mask = get_mask(support), get_class_mask(support, self.ways)
        support_inputs, labels = fill_padding(support.inputs, mask), support.targets
        support_loss = mask_loss(self.task_loss, mask)
        loss_scale = self.get_support_loss_scale(class_mask)

        def decode(codes: jax.Array, key: jax.Array | None) -> jax.Array:
            return self._apply_model(meta, "decode", codes, key, class_mask)

        def classify(weights: jax.Array, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
            logits = self._apply_model(meta, "classify", weights, inputs, key)
            return exclude_absent_classes(logits, support)

        def compute_support_loss(weights: jax.Array, key: jax.Array | None) -> jax.Array:
            return loss_scale * support_loss(classify(weights, support_inputs, key), labels)

        def compute_code_loss(codes: jax.Array, step: StepIndex) -> jax.Array:
            weights = decode(codes, get_step_key(decode_key, step))
            return compute_support_loss(weights, get_step_key(support_key, step))

        def predict(codes: jax.Array) -> jax.Array:
            weights = adapt(
                lambda weights, step=None, key=None: compute_support_loss(weights, key),
                decode(codes, final_decode_key),
                optax.stateless(lambda gradient, _: -meta.rule["weights"][None] * gradient),
                self.model.tuning_steps,
                first_order=first_order,
                key=tuning_key,
            )
            return classify(weights, query_inputs, query_key)

        codes, kl_divergence = self._apply_model(
            meta, "encode", support_inputs, labels, self.ways, encode_key, mask
        )
        # All classes share one rule, because the order of the classes is arbitrary.
        rule = self.method.rule.transform(meta.rule["codes"], self.method.rate)
        rule = optax.GradientTransformation(jax.vmap(rule.init), jax.vmap(rule.update))
        problem = InnerProblem(codes, jax.value_and_grad(compute_code_loss), rule, first_order)
        return Episode(problem, predict), kl_divergence

    def _apply_model(self, meta: MetaParams, method_name: str, *args: Any) -> Any:
        return self.model.apply({"params": meta.params}, *args, method=method_name)
