"""A closed-form head: ridge regression on a network's features, toward a meta-learned prior.

For regression this is ALPaCA's posterior mean (Harrison et al., 2018), and for one-hot labels it is
R2D2 (Bertinetto et al., 2019). The head fits the support set almost exactly, so inner steps
minimize the loss of its leave-one-out predictions.
"""

import dataclasses

import jax
import jax.numpy as jnp

from metacurv_jax.algorithms.computed_head import (
    ComputedHeadObjective,
    get_features_shape,
    remove_head,
)
from metacurv_jax.algorithms.episode import Episode
from metacurv_jax.algorithms.objective import Objective
from metacurv_jax.core.losses import promote_to_float32
from metacurv_jax.core.padding import get_mask
from metacurv_jax.core.ridge_regression import LinearPrior, RidgeFit, apply_linear, fit_ridge
from metacurv_jax.core.types import AnyBatch, MetaParams, Metrics, PyTree, Task
from metacurv_jax.networks.base import Network

_INITIAL_NOISE_VARIANCE = 0.1
_INITIAL_LOGIT_SCALE = 10.0  # The fitted values are in about [0, 1].


@dataclasses.dataclass(frozen=True)
class RidgeObjective(ComputedHeadObjective):
    """An objective that adds a ridge head to a network with outputs (examples, features).

    Integer targets of shape (examples,) are class labels, and floating-point targets of shape
    (examples, outputs) are regressed. `params["head"]` is the prior; see `encode_prior`.
    """

    def init(self, key: jax.Array, task: Task) -> MetaParams:
        """Initializes the network, the prior and the rule.

        Raises:
            ValueError: If the network has a module named `head` or does not return features, or
                the targets have another shape.
        """
        return self._bind_support(task.support).init(key, task)

    def get_learnable_mask(self, params: PyTree, task: Task) -> PyTree:
        """Selects the learnable parameters of the network and of the prior."""
        return self._bind_support(task.support).get_learnable_mask(params, task)

    def loss(self, meta: MetaParams, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Computes the wrapped objective's loss, with the head fitted at every inner iterate."""
        return self._bind_support(task.support).loss(meta, task, key)

    def make_episode(
        self,
        meta: MetaParams,
        support: AnyBatch,
        query_inputs: PyTree,
        key: jax.Array | None,
        query_mask: jax.Array | None = None,
    ) -> Episode:
        """Builds the wrapped objective's episode, with the head fitted at every inner iterate."""
        objective = self._bind_support(support)
        return objective.make_episode(meta, support, query_inputs, key, query_mask)

    def _bind_support(self, support: AnyBatch) -> Objective:
        targets = jnp.asarray(support.targets)
        has_labels = jnp.issubdtype(targets.dtype, jnp.integer)
        if targets.ndim != (1 if has_labels else 2) or (has_labels and self.ways < 1):
            raise ValueError(
                "head='ridge' takes floating-point targets of shape (examples, outputs), or "
                "integer labels of shape (examples,) with `ways` passed to build. Got "
                f"{targets.dtype} targets of shape {targets.shape}, and ways={self.ways}."
            )
        if has_labels:
            targets = jax.nn.one_hot(targets, self.ways)
        return self.make_wrapped(_append_head(self.model, targets, get_mask(support), has_labels))


def encode_prior(prior: LinearPrior) -> dict[str, jax.Array]:
    """Returns the entries of `params["head"]` that represent `prior`.

    A classifier's head also has `log_scale`, the logarithm of the multiplier of its logits.
    """
    return {"mean": prior.mean, "kernel": prior.factor, "log_noise": jnp.log(prior.noise_variance)}


def _append_head(
    network: Network, targets: jax.Array, mask: jax.Array | None, has_labels: bool
) -> Network:
    """Returns `network` followed by the ridge regression of `targets` on its support features."""

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        params = network.init(key, inputs)
        features = get_features_shape("ridge", network, params, inputs)
        size, dtype = features.shape[1] + 1, jnp.promote_types(features.dtype, jnp.float32)
        # All classes share one column, so that the head suits any number of them.
        mean = jnp.zeros((size, 1 if has_labels else targets.shape[1]), dtype)
        noise_variance = jnp.asarray(_INITIAL_NOISE_VARIANCE, dtype)
        head = encode_prior(LinearPrior(mean, jnp.eye(size, dtype=dtype), noise_variance))
        if has_labels:
            head["log_scale"] = jnp.log(jnp.asarray(_INITIAL_LOGIT_SCALE, dtype))
        return {**params, "head": head}

    def fit_head(params: PyTree, support_inputs: PyTree, key: jax.Array | None) -> RidgeFit:
        head, features = promote_to_float32(
            (params["head"], network.apply(remove_head(params), support_inputs, key))
        )
        prior = LinearPrior(head["mean"], head["kernel"], jnp.exp(head["log_noise"]))
        return fit_ridge(prior, features, targets.astype(features.dtype), mask)

    def scale_outputs(params: PyTree, outputs: jax.Array) -> jax.Array:
        return outputs * jnp.exp(params["head"]["log_scale"]) if has_labels else outputs

    def apply(params: PyTree, inputs: PyTree, key: jax.Array | None) -> jax.Array:
        return scale_outputs(params, fit_head(params, inputs, key).held_out_predictions)

    def apply_with_support(
        params: PyTree, support_inputs: PyTree, inputs: PyTree, key: jax.Array | None
    ) -> jax.Array:
        support_key = None if key is None else jax.random.fold_in(key, 1)
        weights = fit_head(params, support_inputs, support_key).weights
        features = network.apply_to_queries(remove_head(params), support_inputs, inputs, key)
        return scale_outputs(params, apply_linear(weights, features))

    return network._replace(
        init=init,
        apply=apply,
        apply_with_support=apply_with_support,
        make_masked=lambda *masks: _append_head(
            network.with_masks(*masks), targets, mask, has_labels
        ),
    )
