"""A jaxpr interpreter that evaluates a traced function with selected primitives replaced.

The fast paths operate on the traced program, so they apply to a user's model without changes to it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from metacurv_jax.core.types import PyTree

# Maps a primitive's name to `replacement(eqn, *operands)`, which returns the primitive's result.
Replacements: TypeAlias = Mapping[str, Callable[..., Any]]
# Maps jaxpr variables to their values.
Environment: TypeAlias = dict[Any, Any]
# Maps a variable to the equation that produced it and that equation's operands, or to `(None, [])`.
ProducerLookup: TypeAlias = Callable[[Any], tuple[Any, list[Any]]]


@dataclasses.dataclass(frozen=True)
class StagedFunction:
    """A traced function whose argument-independent equations are already evaluated.

    Attributes:
        jaxpr: The complete traced program.
        residual_equations: The equations that depend on the arguments or have side effects.
        constants: The closed-over values and the results of all other equations.
        replacements: The primitive replacements to apply.
        output_structure: The pytree structure of the function's result.
    """

    jaxpr: core.Jaxpr
    residual_equations: list[core.JaxprEqn]
    constants: Environment
    replacements: Replacements
    output_structure: Any

    def __call__(self, *args: PyTree) -> PyTree:
        """Evaluates the residual equations.

        Args:
            *args: Pytrees with the structure and shapes of the traced arguments. A leaf may be any
                object that the replacements of all equations that read it accept.

        Returns:
            The result of the function.
        """
        arguments = dict(zip(self.jaxpr.invars, jax.tree.leaves(args), strict=True))
        environment = self.constants | arguments
        _evaluate_equations(self.residual_equations, environment, self.replacements)
        return self.output_structure.unflatten(_read_values(self.jaxpr.outvars, environment))

    def get_uses(self, leaf_index: int) -> list[Any]:
        """Lists the uses of one argument leaf.

        Args:
            leaf_index: The index of the leaf in `jax.tree.leaves(args)`.

        Returns:
            None for each output that is the leaf itself, followed by the equation of each operand
            that is the leaf. An equation that reads the leaf twice appears twice.
        """
        variable = self.jaxpr.invars[leaf_index]
        output_uses: list[Any] = [None for atom in self.jaxpr.outvars if atom is variable]
        return output_uses + [
            eqn for eqn in self.residual_equations for atom in eqn.invars if atom is variable
        ]


def stage_function(
    function: Callable[..., PyTree], *args: PyTree, replacements: Replacements
) -> StagedFunction:
    """Traces a function and evaluates the equations that do not depend on its arguments.

    Computation on closed-over values only, such as a frozen body, runs once for all calls.

    Args:
        function: The function to trace.
        *args: Example arguments. Only their structure, shapes and dtypes are used.
        replacements: The primitive replacements, which apply to all equations.

    Returns:
        A callable that evaluates the remaining equations.
    """
    closed_jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = closed_jaxpr.jaxpr
    constant_equations, residual_equations = [], []
    dependent_variables = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if eqn.effects or not dependent_variables.isdisjoint(_filter_variables(eqn.invars)):
            dependent_variables.update(eqn.outvars)
            residual_equations.append(eqn)
        else:
            constant_equations.append(eqn)
    constants = dict(zip(jaxpr.constvars, closed_jaxpr.consts, strict=True))
    _evaluate_equations(constant_equations, constants, replacements)
    output_structure = jax.tree.structure(output_shapes)
    return StagedFunction(jaxpr, residual_equations, constants, replacements, output_structure)


def rewrite_primitives(
    function: Callable[..., PyTree], replacements: Replacements
) -> Callable[..., PyTree]:
    """Replaces primitives in a function, including inside `jit`, `scan`, `checkpoint` and `cond`.

    Args:
        function: A function whose positional and keyword arguments are pytrees of arrays.
        replacements: The primitive replacements.

    Returns:
        A function with the same signature, which traces `function` on each call.
    """

    def call_rewritten(*args: PyTree, **kwargs: PyTree) -> PyTree:
        staged = stage_function(
            lambda args, kwargs: function(*args, **kwargs), args, kwargs, replacements=replacements
        )
        return staged(args, kwargs)

    return call_rewritten


def requires_producers(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a replacement that inspects the equations that produced its operands.

    Args:
        replacement: A function with the signature `(producer_lookup, eqn, *operands)`, whose first
            argument is a `ProducerLookup`.

    Returns:
        `replacement`, so that this function can be used as a decorator.
    """
    replacement.requires_producers = True  # type: ignore[attr-defined]
    return replacement


def bind_equation(eqn: core.JaxprEqn, *operands: Any, **param_overrides: Any) -> Any:
    """Applies the original primitive of an equation.

    Args:
        eqn: The equation.
        *operands: A value for each input variable of `eqn`.
        **param_overrides: Entries that replace those of `eqn.params`.

    Returns:
        The primitive's result, which is a sequence if it has multiple results.
    """
    with eqn.ctx.manager:
        bind_params = eqn.primitive.get_bind_params(eqn.params | param_overrides)
        return eqn.primitive.bind(*operands, **bind_params)


def is_partitioned(eqn: core.JaxprEqn) -> bool:
    """Returns whether the type of any operand of `eqn` has an explicit sharding.

    Only JAX's built-in primitives propagate explicit shardings.
    """
    return any(any(atom.aval.sharding.spec) for atom in eqn.invars)


def iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every equation of `jaxpr`, including those in nested calls, loops and branches."""
    yield from jaxpr.eqns
    for subjaxpr in core.subjaxprs(jaxpr):
        yield from iterate_equations(subjaxpr)


def _evaluate_equations(
    equations: Iterable[core.JaxprEqn], environment: Environment, replacements: Replacements
) -> None:
    """Evaluates `equations` in order and adds their results to `environment`."""
    producers: dict[int, core.JaxprEqn] = {}

    def get_producer(variable: Any) -> tuple[Any, list[Any]]:
        eqn = producers.get(id(variable))
        return eqn, _read_values(eqn.invars, environment) if eqn else []

    for eqn in equations:
        producers |= dict.fromkeys(map(id, eqn.outvars), eqn)
        operands = _read_values(eqn.invars, environment)
        if replacement := replacements.get(eqn.primitive.name):
            context = (get_producer, eqn) if hasattr(replacement, "requires_producers") else (eqn,)
            results = replacement(*context, *operands)
        elif eqn.primitive.name in ("jit", "scan", "remat2"):
            results = _evaluate_nested_jaxpr(eqn, operands, replacements)
        elif eqn.primitive.name == "cond":
            results = _evaluate_cond(eqn, operands, replacements)
        elif eqn.primitive.name == "custom_vjp_call":
            # A jaxpr's constants may be NumPy arrays. The backward rule is Python code that gets
            # them as residuals, and `odeint`'s indexes one with a tracer.
            results = bind_equation(eqn, *map(jnp.asarray, operands))
        else:
            results = bind_equation(eqn, *operands)
        results = results if eqn.primitive.multiple_results else [results]
        environment.update(zip(eqn.outvars, results, strict=True))


def _evaluate_nested_jaxpr(
    eqn: core.JaxprEqn, operands: Sequence[Any], replacements: Replacements
) -> Any:
    """Evaluates a `jit`, `scan` or `checkpoint` equation with `replacements` in its body."""
    body = eqn.params["jaxpr"]
    jaxpr, consts = (body, []) if eqn.primitive.name == "remat2" else (body.jaxpr, body.consts)
    if not _has_replacement(jaxpr, replacements):
        return bind_equation(eqn, *operands)
    run_body = _rewrite_body(jaxpr, consts, replacements)
    if eqn.primitive.name == "scan":
        return bind_equation(eqn, *operands, jaxpr=jax.make_jaxpr(run_body)(*body.in_avals))
    if eqn.primitive.name == "remat2":
        return jax.checkpoint(run_body, policy=eqn.params["policy"])(*operands)
    return run_body(*operands)


def _evaluate_cond(eqn: core.JaxprEqn, operands: Sequence[Any], replacements: Replacements) -> Any:
    """Evaluates a `cond` equation with `replacements` in its branches."""
    branches = eqn.params["branches"]
    is_affected = any(_has_replacement(branch.jaxpr, replacements) for branch in branches)
    # `lax.platform_dependent` is also a `cond`, but each of its branches lowers for one platform.
    if not is_affected or eqn.params.get("branches_platforms"):
        return bind_equation(eqn, *operands)
    bodies = [_rewrite_body(branch.jaxpr, branch.consts, replacements) for branch in branches]
    return jax.lax.switch(operands[0], bodies, *operands[1:])


def _has_replacement(jaxpr: core.Jaxpr, replacements: Replacements) -> bool:
    return any(eqn.primitive.name in replacements for eqn in iterate_equations(jaxpr))


def _rewrite_body(
    jaxpr: core.Jaxpr, consts: Sequence[Any], replacements: Replacements
) -> Callable[..., list[Any]]:
    """Returns a function of flat arguments that evaluates `jaxpr` with `replacements`."""

    def run_body(*args: Any) -> list[Any]:
        environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        _evaluate_equations(jaxpr.eqns, environment, replacements)
        return _read_values(jaxpr.outvars, environment)

    return run_body


def _filter_variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _read_values(atoms: Iterable[Any], environment: Environment) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else environment[atom] for atom in atoms]
