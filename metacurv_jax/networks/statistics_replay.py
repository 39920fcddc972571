"""Records the batch statistics of one forward pass, and substitutes them in another.

The layers mark their statistics in the traced program, so this works for every library, for a layer
that is called more than once, and inside `jit`, `scan`, `vmap` and `checkpoint`.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from metacurv_jax.core.interpreter import bind_equation, iterate_equations, stage_function
from metacurv_jax.core.types import PyTree

_MARK_NAME = "metacurv_batch_statistics"
_SUPPORTED_PRIMITIVES = ("jit", "scan", "remat2")
_HINT = "Use normalization='transductive', or another kind of normalization layer."


def mark_statistics(statistics: jax.Array) -> jax.Array:
    """Returns `statistics`, marked as an array to record or to replace."""
    return checkpoint_name(statistics, _MARK_NAME)


def record_statistics(function: Callable[[], PyTree]) -> list[PyTree]:
    """Runs a forward pass, and collects the arrays that it marks.

    Args:
        function: The forward pass.

    Returns:
        One entry for each marked array, in program order. The entry of a `scan` or a `checkpoint`
        is the list of its body, whose arrays a `scan` stacks.

    Raises:
        ValueError: If an array is marked in control flow other than `scan`.
    """
    return _evaluate(function, None)[1]


def replay_statistics(function: Callable[[], PyTree], statistics: list[PyTree]) -> PyTree:
    """Runs a forward pass with its marked arrays replaced.

    Args:
        function: The forward pass.
        statistics: The result of `record_statistics`.

    Returns:
        The result of `function`.

    Raises:
        ValueError: If `function` does not mark the same sequence of arrays.
    """
    return _evaluate(function, statistics)[0] if statistics else function()


def _evaluate(
    function: Callable[[], PyTree], statistics: list[PyTree] | None
) -> tuple[PyTree, list[PyTree]]:
    """Returns the result and the marked arrays, which `statistics` replaces unless it is None."""
    records: list[PyTree] = []

    def get_replacement() -> PyTree:
        if statistics is None:
            return None
        _check_match(len(records) < len(statistics))
        return statistics[len(records)]

    def evaluate_mark(eqn: core.JaxprEqn, value: jax.Array) -> jax.Array:
        if not _is_mark(eqn):
            return bind_equation(eqn, value)
        if (replacement := get_replacement()) is not None:
            _check_match(getattr(replacement, "shape", None) == value.shape)
            value = replacement
        records.append(value)
        return value

    def evaluate_nested(eqn: core.JaxprEqn, *operands: Any) -> Any:
        if not _contains_mark(eqn):
            return bind_equation(eqn, *operands)
        replacement = get_replacement()
        _check_match(isinstance(replacement, list | None))
        evaluate_fn = _evaluate_scan if eqn.primitive.name == "scan" else _evaluate_checkpoint
        outputs, body_records = evaluate_fn(eqn, operands, replacement)
        records.append(body_records)
        return outputs

    replacements = {"name": evaluate_mark, "scan": evaluate_nested, "remat2": evaluate_nested}
    staged_fn = stage_function(function, replacements=replacements)
    for eqn in iterate_equations(staged_fn.jaxpr):
        if eqn.primitive.name not in _SUPPORTED_PRIMITIVES and _contains_mark(eqn):
            raise ValueError(
                f"normalization='support' does not support BatchNorm inside {eqn.primitive.name}. "
                f"{_HINT}"
            )
    outputs = staged_fn()
    _check_match(statistics is None or len(records) == len(statistics))
    return outputs, records


def _evaluate_scan(
    eqn: core.JaxprEqn, operands: tuple[Any, ...], statistics: list[PyTree] | None
) -> tuple[list[Any], list[PyTree]]:
    """Evaluates a `scan` with the statistics as additional stacked inputs and outputs."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    _check_match(all(len(leaf) == length for leaf in jax.tree.leaves(statistics)))

    def count_unstacked(outer_variables: list[Any], inner_avals: list[Any]) -> int:
        pairs = zip(outer_variables, inner_avals, strict=True)
        return sum(outer.aval.ndim == inner.ndim for outer, inner in pairs)

    # The parameters that hold these counts differ between JAX versions.
    carry_count = count_unstacked(eqn.outvars, body.out_avals)
    xs_start = count_unstacked(eqn.invars, body.in_avals)
    carry_start = xs_start - carry_count

    def run_step(carry: list[Any], step_inputs: PyTree) -> PyTree:
        xs, step_statistics = step_inputs
        outputs, records = _evaluate(
            lambda: core.jaxpr_as_fun(body)(*operands[:carry_start], *carry, *xs), step_statistics
        )
        return outputs[:carry_count], (outputs[carry_count:], records)

    carry, (ys, records) = jax.lax.scan(
        run_step,
        list(operands[carry_start:xs_start]),
        (operands[xs_start:], statistics),
        length,
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    return [*carry, *ys], records


def _evaluate_checkpoint(
    eqn: core.JaxprEqn, operands: tuple[Any, ...], statistics: list[PyTree] | None
) -> tuple[list[Any], list[PyTree]]:
    """Evaluates a `checkpoint` with the statistics as additional inputs and outputs."""
    body_fn = core.jaxpr_as_fun(core.ClosedJaxpr(eqn.params["jaxpr"], []))

    def run_body(operands: tuple[Any, ...], statistics: list[PyTree] | None) -> PyTree:
        return _evaluate(lambda: body_fn(*operands), statistics)

    return jax.checkpoint(run_body, policy=eqn.params["policy"])(operands, statistics)


def _is_mark(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "name" and eqn.params["name"] == _MARK_NAME


def _contains_mark(eqn: core.JaxprEqn) -> bool:
    bodies = core.jaxprs_in_params(eqn.params)
    return any(_is_mark(inner_eqn) for body in bodies for inner_eqn in iterate_equations(body))


def _check_match(is_match: bool) -> None:
    if not is_match:
        raise ValueError(
            "normalization='support' requires the same sequence of BatchNorm calls, with "
            f"statistics of the same shapes, for the support set and for the queries. {_HINT}"
        )
