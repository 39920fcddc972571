"""The framework-independent interface of a neural network."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import jax

from metacurv_jax.core.types import PyTree

Normalization = Literal["support", "transductive"]
"""The source of the batch statistics for queries: the support set, or the queries themselves."""

# The `jax.named_scope` of the adapters' sums over examples that exclude the padding.
MASKED_SUM_SCOPE = "masked_sum"


class Network(NamedTuple):
    """A model as pure functions. `to_network` and `from_flax` create one from a module.

    The leaves of inputs and outputs have shape `(examples, ...)`. In `apply` and
    `apply_with_support`, `key` is a random key in training and None in evaluation.

    Attributes:
        init: `init(key, inputs)` returns the initial parameters.
        apply: `apply(params, inputs, key)` returns the outputs.
        apply_with_support: `apply_with_support(params, support_inputs, inputs, key)` returns the
            outputs for queries. It is None if they do not depend on the support inputs.
        make_masked: `make_masked(support_mask, query_mask)` implements `with_masks`. It is None if
            the network processes each example independently.
        get_roles: `get_roles(params, inputs)` returns axis roles by parameter name, such as
            `{"head/weight": "oi"}`. A parameter that it omits follows Flax's layouts, and so do
            the unstacked axes in a pattern such as `"l.."`. With None, all parameters do.
        with_normalization: `with_normalization(mode)` returns the network for another
            `Normalization`. It is None unless the network was converted from a module.
    """

    init: Callable[[jax.Array, PyTree], PyTree]
    apply: Callable[[PyTree, PyTree, jax.Array | None], PyTree]
    apply_with_support: Callable[[PyTree, PyTree, PyTree, jax.Array | None], PyTree] | None = None
    make_masked: Callable[[jax.Array | None, jax.Array | None], "Network"] | None = None
    get_roles: Callable[[PyTree, PyTree], Mapping[str, str]] | None = None
    with_normalization: Callable[[Normalization], "Network"] | None = None

    def with_masks(self, support_mask: jax.Array | None, query_mask: jax.Array | None) -> "Network":
        """Excludes padding from the statistics that the network computes over examples.

        Args:
            support_mask: Booleans of shape `(support_examples,)` that are False for padding, or
                None if there is no padding.
            query_mask: The same for the queries.

        Returns:
            A network for one task, whose `apply` takes the support set and whose
            `apply_to_queries` takes the queries.
        """
        if self.make_masked is None or (support_mask is None and query_mask is None):
            return self
        return self.make_masked(support_mask, query_mask)

    def bind_inputs(self, inputs: PyTree) -> Callable[[PyTree], PyTree]:
        """Fixes the inputs of the forward pass.

        Args:
            inputs: A pytree of arrays of shape `(examples, ...)`.

        Returns:
            A function from the parameters to the outputs in evaluation mode.
        """
        return lambda params: self.apply(params, inputs, None)

    def apply_to_queries(
        self, params: PyTree, support: PyTree, inputs: PyTree, key: jax.Array | None
    ) -> PyTree:
        """Computes the outputs for the queries of a task.

        Args:
            params: The parameters.
            support: The support inputs, with leaves of shape `(support_examples, ...)`.
            inputs: The query inputs, with leaves of shape `(queries, ...)`.
            key: A random key in training, or None in evaluation.

        Returns:
            The outputs of `apply_with_support`, or of `apply` if that is None, with leaves of shape
            `(queries, ...)`.
        """
        if self.apply_with_support is None:
            return self.apply(params, inputs, key)
        return self.apply_with_support(params, support, inputs, key)
