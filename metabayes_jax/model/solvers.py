"""Derivatives of any order through an adaptive ODE solver.

`odeint` and Diffrax allow reverse mode alone, and each further derivative would solve a larger
adjoint system. Their loops can be differentiated forwards, which is cheap for a few latents.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from .dependence import inner_jaxprs

_SOLVERS = re.compile(r"jax.experimental.ode\.py|diffrax._")
_UNSOLVED = 0.01  # the most weight that may be left out
MOST_STEPS = 300  # of `odeint`, from one time to the next
_STEP_SIZES = {"initial_step_size", "optimal_step_size", "mean_error_ratio"}


def has_solver(jaxpr: Any) -> bool:
    return any(map(_is_solver, _equations(jaxpr)))


def through_solvers(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in either mode of differentiation. It must close over no tracer."""
    jaxpr, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    flat = jaxpr_as_fun(_rewritten(_pruned(jaxpr), _inlined))
    found = _by_jacobian(flat)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def without_unsolved(log_weights: Array, results: Any) -> Array:
    """The weights of points, less a few whose ODE was too stiff to give finite `results`."""
    parts = (x.reshape(len(x), -1) for x in jax.tree.leaves(results))
    kept = jnp.where(jnp.isfinite(jnp.hstack([*parts])).all(axis=1), log_weights, -jnp.inf)
    few = jnp.exp(kept).sum() > 1 - _UNSOLVED
    return jnp.where(few, jax.nn.log_softmax(kept), log_weights)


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
    return [_as_call(jaxpr_as_fun(_rewritten(equation.params["call_jaxpr"], _amended)), equation)]


def _amended(equation: Any) -> list[Any]:
    """Three changes to `odeint`, after which it behaves as Diffrax does."""
    name, operands = equation.primitive.name, list(equation.invars)
    callers = [f.function_name for f in _frames(equation) if _SOLVERS.search(f.file_name)]
    if name in ("scan", "while"):
        return [_inside(equation, _amended)]
    if name == "lt" and getattr(operands[1], "val", 0) == np.inf:
        # Its steps get a limit, or one stiff point would stall all those solved with it.
        operands[1] = Literal(operands[1].aval.dtype.type(MOST_STEPS), operands[1].aval)
    elif name == "div" and callers and callers[0].endswith("scan_fun"):
        # Past the limit it would extrapolate, and gives NaN instead.
        return [_as_call(lambda a, b: jnp.where(a > 1.001 * b, jnp.nan, a / b), equation)]
    elif {*callers} & _STEP_SIZES:
        # The derivative of its step size is only noise.
        def stopped(*given: Any) -> Any:
            return equation.primitive.bind(*jax.lax.stop_gradient(given), **equation.params)

        return [_as_call(stopped, equation)]
    return [equation.replace(invars=operands)]


def _as_call(function: Callable[..., Any], old: Any) -> Any:
    """An equation that calls `function` in place of an old one."""
    (new,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in old.invars)).eqns
    return new.replace(invars=old.invars, outvars=old.outvars)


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
