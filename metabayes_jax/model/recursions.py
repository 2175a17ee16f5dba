"""A function of all rows, run on one row at a time.

It is traced on a single row. Each `scan` and `cumsum` over the rows then takes one step, and is
made to start from where it ended in the row before. So any recursion that a user writes with those
becomes one step of a filter.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from .dependence import needed_equations, scan_layout

Carry = list[Array]


def continued(
    closed: ClosedJaxpr, arguments: Sequence[Array], carry: Carry | None, first: Array | bool
) -> tuple[list[Array], Carry]:
    """The outputs, and the carry of every recursion. In the `first` row each has its own start.

    Calls are inlined, so a trace of this has no equation that hides a dependence.
    """
    earlier: Iterator[Array] | None = None if carry is None else iter(carry)
    later: Carry = []

    def resumed(start: Array) -> Array:
        return start if earlier is None else jnp.where(first, start, next(earlier))

    def scan(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        constants, carried = scan_layout(equation)
        start, rows = operands[constants : constants + carried], operands[constants + carried :]
        start = [x if _is_key(x) else resumed(x) for x in map(jnp.asarray, start)]
        given = *operands[:constants], *start, *(x[0] for x in rows)
        found = [*map(jnp.asarray, evaluate(equation.params["jaxpr"], given, over_rows=False))]
        later.extend(x for x in found[:carried] if not _is_key(x))
        return found[:carried] + [x[None] for x in found[carried:]]

    def evaluate(closed: ClosedJaxpr, given: Sequence[Any], over_rows: bool) -> list[Array]:
        jaxpr = closed.jaxpr
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *given), strict=True))

        def read(var: Var | Literal) -> Any:
            return var.val if isinstance(var, Literal) else known[var]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            operands = [*map(read, equation.invars)]
            if name == "jit":
                found = evaluate(params["jaxpr"], operands, over_rows)
            elif over_rows and name == "scan" and params["length"] == 1:
                found = scan(equation, operands)
            elif over_rows and name == "cumsum" and operands[0].shape[params["axis"]] == 1:
                found = [resumed(jnp.zeros_like(operands[0])) + operands[0]]
                later.extend(found)
            else:
                found = _applied(closed, equation, known)
            known.update(zip(equation.outvars, found, strict=True))
        return [*map(read, jaxpr.outvars)]

    return evaluate(closed, arguments, over_rows=True), later


def as_function(
    closed: ClosedJaxpr, outputs: Sequence[Var | Literal]
) -> Callable[..., list[Array]]:
    """It gives these variables of the jaxpr, and computes nothing else."""
    closed = closed.replace(jaxpr=closed.jaxpr.replace(outvars=[*outputs]))
    jaxpr = closed.jaxpr.replace(eqns=needed_equations(closed, lambda _: True))
    return jaxpr_as_fun(closed.replace(jaxpr=jaxpr))


def _applied(closed: ClosedJaxpr, equation: JaxprEqn, known: dict[Var, Any]) -> list[Array]:
    """By a jaxpr of that one equation, since releases differ in how a primitive is bound."""
    inputs = [*dict.fromkeys(var for var in equation.invars if isinstance(var, Var))]
    parts = {"constvars": [], "invars": inputs, "outvars": equation.outvars, "eqns": [equation]}
    alone = closed.replace(jaxpr=closed.jaxpr.replace(**parts), consts=[])
    return jaxpr_as_fun(alone)(*(known[var] for var in inputs))


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
