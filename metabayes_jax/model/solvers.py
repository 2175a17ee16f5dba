"""Derivatives of any order through an adaptive ODE solver.

`odeint` and Diffrax allow reverse mode alone, and each further derivative would solve a larger
adjoint system. Their loops can be differentiated forwards, which is cheap for a few latents.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from .dependence import inner_jaxprs

_SOLVERS = re.compile(r"jax.experimental.ode\.py|diffrax._")
MOST_STEPS = 300  # of `odeint`, from one time to the next
_STEP_SIZES = ("initial_step_size", "optimal_step_size", "mean_error_ratio")


def has_solver(jaxpr: Any) -> bool:
    return any(map(_is_solver, _equations(jaxpr)))


def through_solvers(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in either mode of differentiation. It must close over no tracer."""
    jaxpr, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    flat = jaxpr_as_fun(_rewritten(_pruned(jaxpr), _inlined))
    found = _by_jacobian(flat)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from _equations(inner)


def _frames(equation: Any) -> Any:
    return getattr(equation.source_info.traceback, "frames", ())


def _is_solver(equation: Any) -> bool:
    own_rule = equation.primitive.name == "custom_vjp_call"
    return own_rule and any(_SOLVERS.search(frame.file_name) for frame in _frames(equation))


def _pruned(closed: Any) -> Any:
    """Without the equations that no output needs, as when only the latents are wanted."""
    needed, kept = {v for v in closed.jaxpr.outvars if not isinstance(v, Literal)}, []
    for equation in reversed(closed.jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(v for v in equation.invars if not isinstance(v, Literal))
            kept.append(equation)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=kept[::-1]))


def _rewritten(value: Any, rewrite: Callable[[Any], list[Any]]) -> Any:
    """A jaxpr with each equation replaced. Any other parameter of an equation stays as it is."""
    if type(value) is tuple:
        return tuple(_rewritten(part, rewrite) for part in value)
    if not hasattr(value, "eqns"):
        return value
    if getattr(value, "jaxpr", value) is not value:
        return value.replace(jaxpr=_rewritten(value.jaxpr, rewrite))
    return value.replace(eqns=[new for old in value.eqns for new in rewrite(old)])


def _inside(equation: Any, rewrite: Callable[[Any], list[Any]]) -> Any:
    return equation.replace(params={k: _rewritten(v, rewrite) for k, v in equation.params.items()})


def _inlined(equation: Any) -> list[Any]:
    """A solver as a plain call, without its own rule for derivatives."""
    if any(map(has_solver, inner_jaxprs(equation))):
        equation = _inside(equation, _inlined)
    if not _is_solver(equation):
        return [equation]
    inner = _rewritten(equation.params["call_jaxpr"], _with_fixed_steps)
    (call,) = jax.make_jaxpr(jax.jit(jaxpr_as_fun(inner)))(*inner.in_avals).eqns
    return [call.replace(invars=equation.invars, outvars=equation.outvars)]


def _with_fixed_steps(equation: Any) -> list[Any]:
    """The derivative of `odeint`'s step size is noise, so it is stopped, as Diffrax's is.

    Its steps get a limit too, if they have none, or a stiff trial point would stall the fit.
    """
    if equation.primitive.name in ("scan", "while"):
        return [_inside(equation, _with_fixed_steps)]
    if equation.primitive.name == "lt" and getattr(equation.invars[1], "val", 0) == np.inf:
        taken, limit = equation.invars
        return [
            equation.replace(invars=[taken, Literal(limit.aval.dtype.type(MOST_STEPS), limit.aval)])
        ]
    if not any(frame.function_name in _STEP_SIZES for frame in _frames(equation)):
        return [equation]
    stops, operands = [], list(equation.invars)
    for i, operand in enumerate(operands):
        for stop in jax.make_jaxpr(lambda x: jax.lax.stop_gradient(x))(operand.aval).eqns:
            stops.append(stop.replace(invars=[operand]))
            operands[i] = stop.outvars[0]
    return [*stops, equation.replace(invars=operands)]


def _by_jacobian(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each derivative is a product with a Jacobian from forward mode, so it can be transposed."""

    def rule(primals: Any, tangents: Any) -> Any:
        moved = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_jacobian(*primals: Any) -> Any:
            vector, unravel = ravel_pytree({i: primals[i] for i in moved})

            def twice(vector: Any) -> Any:
                return [function(*(dict(enumerate(primals)) | unravel(vector)).values())] * 2

            return jax.jacfwd(twice, has_aux=True)(vector)

        jacobians, found = _by_jacobian(with_jacobian)(*primals)
        direction = ravel_pytree([tangents[i] for i in moved])[0]
        return found, jax.tree.map(lambda jacobian: jacobian @ direction, jacobians)

    wrapped = jax.custom_jvp(lambda *primals: function(*primals))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
