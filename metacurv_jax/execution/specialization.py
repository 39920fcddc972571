"""Splits a prediction into two programs: one for the support set, and one for the queries."""

import weakref
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax.extend import core

from metacurv_jax.core.interpreter import stage_function
from metacurv_jax.core.types import AnyBatch, MetaParams, PyTree
from metacurv_jax.execution.example_axis import is_per_example, resize_examples

PredictFn: TypeAlias = Callable[[MetaParams, AnyBatch, PyTree], PyTree]
AdaptFn: TypeAlias = Callable[[MetaParams, AnyBatch], Callable[[PyTree], PyTree]]


@jax.tree_util.register_static
class _TraceToken:
    """Identifies a trace. As an output of `jit`, it is cached with the trace that created it."""


def make_adapt_fn(predict_fn: PredictFn, query_pass_fn: PredictFn) -> AdaptFn:
    """Curries `predict_fn(meta, support, inputs)` into `adapt(meta, support)(inputs)`.

    One jitted function computes every value that does not depend on `inputs`. A second takes those
    values as arguments, and maps the remaining equations over the examples. Calls with equal shapes
    share both programs, which are freed together with `adapt` and the functions that it returned.

    That split is exact only for a model that processes each query separately, and for queries with
    the trailing axes and dtypes of `support.inputs`. Any other call runs the whole `predict_fn`.

    Args:
        predict_fn: Adapts `meta` to `support` and returns the outputs for `inputs`, whose leaves
            have shape `(count, ...)`.
        query_pass_fn: A function that processes `inputs` as `predict_fn` does, with JAX's own
            operations. It is only traced, so it need not adapt.

    Returns:
        `adapt(meta, support)`, which returns the adapted function from `inputs` to outputs.
    """
    # JAX's global caches retain the outputs' tree structures, so those hold only the token.
    query_fns = weakref.WeakKeyDictionary[_TraceToken, Callable[..., PyTree]]()
    adapt_and_predict = jax.jit(predict_fn)

    @jax.jit
    def process_support(meta: MetaParams, support: AnyBatch) -> tuple[_TraceToken, list[jax.Array]]:
        token, example = _TraceToken(), resize_examples(support.inputs, 1)
        if not is_per_example(lambda inputs: query_pass_fn(meta, support, inputs), example):
            query_fns[token] = lambda _, *args: adapt_and_predict(*args)
            return token, []
        staged_fn = stage_function(
            lambda inputs: predict_fn(meta, support, inputs), example, replacements={}
        )
        predict_single, constants = _hoist_constants(staged_fn, example)

        @jax.jit
        def predict_batch(constants: list[jax.Array], inputs: PyTree) -> PyTree:
            def predict_example(example: PyTree) -> PyTree:
                outputs = predict_single(constants, jax.tree.map(lambda x: x[None], example))
                return jax.tree.map(lambda y: y[0], outputs)

            return jax.vmap(predict_example)(inputs)

        def predict_queries(
            constants: list[jax.Array], meta: MetaParams, support: AnyBatch, inputs: PyTree
        ) -> PyTree:
            if jax.tree.flatten(resize_examples(inputs, 1)) == jax.tree.flatten(example):
                return predict_batch(constants, inputs)
            return adapt_and_predict(meta, support, inputs)

        query_fns[token] = predict_queries
        return token, constants

    def adapt(meta: MetaParams, support: AnyBatch) -> Callable[[PyTree], PyTree]:
        token, constants = process_support(meta, support)
        # The caller may later overwrite its NumPy arrays.
        arguments = jax.tree.map(
            lambda x: x.copy() if isinstance(x, np.ndarray) else x, (meta, support)
        )
        return jax.tree_util.Partial(query_fns[token], constants, *arguments)

    return adapt


def _hoist_constants(
    function: Callable[[PyTree], PyTree], example: PyTree
) -> tuple[Callable[[list[jax.Array], PyTree], PyTree], list[jax.Array]]:
    """Returns `function` with its closed-over arrays as the first argument, and those arrays."""
    # `jax.closure_convert` would hoist only the differentiable tracers.
    closed_jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr, output_structure = closed_jaxpr.jaxpr, jax.tree.structure(output_shapes)
    open_jaxpr = core.Jaxpr(
        constvars=[],
        invars=[*jaxpr.constvars, *jaxpr.invars],
        outvars=jaxpr.outvars,
        eqns=jaxpr.eqns,
        effects=jaxpr.effects,
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    evaluate_jaxpr = core.jaxpr_as_fun(core.ClosedJaxpr(open_jaxpr, []))

    def call_with_constants(constants: list[jax.Array], inputs: PyTree) -> PyTree:
        outputs = evaluate_jaxpr(*constants, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(output_structure, outputs)

    return call_with_constants, list(closed_jaxpr.consts)
