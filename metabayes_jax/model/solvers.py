"""Derivatives of any order through an adaptive ODE solver.

`odeint` and Diffrax allow reverse mode alone, and each further derivative would solve a larger
adjoint system. Their loops can be differentiated forwards, which is cheap for a few latents.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from .dependence import inner_jaxprs

_SOLVERS = re.compile(r"jax.experimental.ode\.py|diffrax._")


def has_solver(jaxpr: Any) -> bool:
    return any(map(_is_solver, _equations(jaxpr)))


def through_solvers(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in either mode of differentiation. It must close over no tracer."""
    jaxpr, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    found = _by_jacobian(jaxpr_as_fun(_inlined(_pruned(jaxpr))))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from _equations(inner)


def _is_solver(equation: Any) -> bool:
    if equation.primitive.name != "custom_vjp_call":
        return False
    frames = getattr(equation.source_info.traceback, "frames", ())
    return any(_SOLVERS.search(frame.file_name) for frame in frames)


def _pruned(closed: Any) -> Any:
    """Without the equations that no output needs, as when only the latents are wanted."""
    needed, kept = {v for v in closed.jaxpr.outvars if not isinstance(v, Literal)}, []
    for equation in reversed(closed.jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(v for v in equation.invars if not isinstance(v, Literal))
            kept.append(equation)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=kept[::-1]))


def _inlined(value: Any) -> Any:
    """A jaxpr, or any other parameter of an equation, without its solvers' own derivatives."""
    if type(value) is tuple:
        return tuple(map(_inlined, value))
    if not hasattr(value, "eqns") or not has_solver(value):
        return value
    if getattr(value, "jaxpr", value) is not value:
        return value.replace(jaxpr=_inlined(value.jaxpr))
    equations = []
    for old in value.eqns:
        new = old.replace(params={name: _inlined(part) for name, part in old.params.items()})
        if _is_solver(old):
            call = jax.jit(jaxpr_as_fun(inner := new.params["call_jaxpr"]))
            (new,) = jax.make_jaxpr(call)(*inner.in_avals).eqns
        equations.append(new.replace(invars=old.invars, outvars=old.outvars))
    return value.replace(eqns=equations)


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
