"""Finds the operations and the arguments on which the result of a function depends."""

from collections.abc import Callable

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from metacurv_jax.core.types import PyTree


def trace_live_code(function: Callable[..., PyTree], *args: PyTree) -> tuple[core.Jaxpr, PyTree]:
    """Traces a function, and removes the equations that affect neither its result nor an effect.

    Args:
        function: A function of pytrees of arrays.
        *args: Example arguments. Only their structure, shapes and dtypes are used.

    Returns:
        The remaining program, and a tuple with the structure of `args` that is True at each leaf
        that the program reads.
    """
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    live_jaxpr, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return live_jaxpr, jax.tree.unflatten(jax.tree.structure(args), is_used)
