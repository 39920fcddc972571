"""A head that each task computes from its class means, so that it supports any number of classes.

The logit of a prototype c for a feature vector f is 2c·f − ‖c‖², which has the same softmax as
−‖f − c‖². Without inner steps this is ProtoNet (Snell et al., 2017), and with inner steps it is
Proto-MAML (Triantafillou et al., 2020).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from metacurv_jax.algorithms.computed_head import (
    ComputedHeadObjective,
    get_features_shape,
    remove_head,
)
from metacurv_jax.algorithms.episode import Episode, get_step_key
from metacurv_jax.algorithms.objective import Objective
from metacurv_jax.core.array_utils import compute_class_means, normalize_rows, safe_sqrt
from metacurv_jax.core.interpreter import rewrite_primitives
from metacurv_jax.core.losses import masked_mean, promote_to_float32
from metacurv_jax.core.padding import fill_padding, get_class_mask, get_mask
from metacurv_jax.core.tree_utils import drop_frozen_state
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.networks.base import Network


@dataclasses.dataclass(frozen=True)
class PrototypeObjective(ComputedHeadObjective):
    """An objective that adds a prototype head to a network with outputs (examples, features).

    The meta-parameters contain the rule's values for the head, but not the head itself.
    """

    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the network without a head, and the rule with one.

        Raises:
            ValueError: If the network has a module named `head`, or does not return features.
        """
        meta = self._make_classifier_objective().init(key, task)
        return meta._replace(params=remove_head(meta.params))

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the learnable parameters of the network without its head."""
        # With a placeholder, the masks "head" and "body" mean the same as in the inner loop.
        params = {**params, "head": dict.fromkeys(("kernel", "bias"), jnp.zeros(()))}
        return remove_head(self._make_classifier_objective().get_learnable_mask(params, task))

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the wrapped objective's loss, starting from the task's prototype head."""
        meta = self._insert_head_params(meta, task.support, key)
        loss, metrics = self._make_classifier_objective().loss(meta, task, key)
        shot, class_mask = self.method.shot, get_class_mask(task.support, self.ways)
        if class_mask is None or not shot or shot.distance != "parameter_l2":
            return loss, metrics
        # This distance is a root mean square, and absent classes have no head parameters to count.
        size = optax.tree.size(drop_frozen_state(meta.params))
        class_size = len(meta.params["head"]["kernel"]) + 1
        present_size = size - class_size * jnp.sum(~class_mask, dtype=loss.dtype)
        distance = metrics["shot"] * jnp.sqrt(size / present_size)
        return loss + shot.weight * (distance - metrics["shot"]), metrics | {"shot": distance}

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds the wrapped objective's episode, starting from the task's prototype head."""
        meta = self._insert_head_params(meta, support, key)
        objective = self._make_classifier_objective()
        return objective.make_episode(meta, support, query_inputs, key, query_mask)

    def _make_classifier_objective(self) -> Objective:
        return self.make_wrapped(_append_linear_head(self.model))

    def _insert_head_params(
        self, meta: MetaParams, support: AnyBatch, key: jax.Array | None
    ) -> MetaParams:
        """Returns `meta` with the head that the class means of `support` define."""
        mask = get_mask(support)
        network = self.model.with_masks(mask, None)
        embed = rewrite_primitives(network.apply, self.execution.get_replacements())
        params, inputs = self.execution.cast((meta.params, fill_padding(support.inputs, mask)))
        features = promote_to_float32(embed(params, inputs, get_step_key(key, 0)))
        prototypes = self._compute_prototypes(features, support)
        head = {"kernel": 2 * prototypes.T, "bias": -jnp.sum(prototypes**2, axis=1)}
        return meta._replace(params={**meta.params, "head": head})

    def _compute_prototypes(self, features: jax.Array, support: AnyBatch) -> jax.Array:
        return compute_class_means(features, support.targets, self.ways, get_mask(support))


@dataclasses.dataclass(frozen=True)
class CosinePrototypeObjective(PrototypeObjective):
    """A prototype head whose prototypes all have the support features' root-mean-square length.

    The nearest prototype is then the one with the largest cosine. Unlike a distance, that does not
    favor a class whose mean is short because it has more or more varied examples.
    """

    def _compute_prototypes(self, features: jax.Array, support: AnyBatch) -> jax.Array:
        length = safe_sqrt(masked_mean(jnp.sum(features**2, axis=1), get_mask(support)))
        return length * normalize_rows(super()._compute_prototypes(features, support))


def _append_linear_head(network: Network) -> Network:
    """Returns `network` followed by a linear layer whose parameters are `params["head"]`."""

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        params = network.init(key, inputs)
        features = get_features_shape("prototypes", network, params, inputs)
        # The rule learns its values for one class, and they broadcast to all classes.
        kernel = jnp.zeros((features.shape[1], 1), jnp.promote_types(features.dtype, jnp.float32))
        return {**params, "head": {"kernel": kernel, "bias": kernel[0]}}

    def make_logits_fn(embed: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def compute_logits(params: PyTree, *args: PyTree) -> jax.Array:
            head = params["head"]
            return embed(remove_head(params), *args) @ head["kernel"] + head["bias"][None]

        return compute_logits

    return network._replace(
        init=init,
        apply=make_logits_fn(network.apply),
        apply_with_support=make_logits_fn(network.apply_to_queries),
        make_masked=lambda *masks: _append_linear_head(network.with_masks(*masks)),
    )
