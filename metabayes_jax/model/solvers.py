"""Derivatives of any order through an adaptive ODE solver.

`odeint` and Diffrax allow reverse mode alone, and each further derivative would solve a larger
adjoint system. Their loops can be differentiated forwards, which is cheap for a few latents.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from ..kernels.axes import Tree
from .dependence import all_equations, inner_jaxprs, needed_equations

Parameter = TypeVar("Parameter")
# The names of the jitted functions. These, and the form of `odeint`'s loop, are no public
# interface: tests/model/test_solvers.py fails if a release changes them.
_ODEINT, _DIFFRAX = "_odeint_wrapper", "diffeqsolve"
_UNSOLVED = 0.01  # the most weight that may be left out
MOST_STEPS = 300  # of `odeint`, from one time to the next


def has_solver(jaxpr: ClosedJaxpr) -> bool:
    return any(map(_is_solver, all_equations(jaxpr)))


def through_solvers(function: Callable[..., Tree], *arguments: PyTree) -> Tree:
    """`function(*arguments)`, in either mode of differentiation. It must close over no tracer."""
    jaxpr, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    # Where only the latents are wanted, nothing needs solving.
    pruned = _with_equations(jaxpr, needed_equations(jaxpr, lambda _: True))
    flat = jaxpr_as_fun(_rewritten(pruned, _forward))
    found = _by_jacobian(flat)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def without_unsolved(log_weights: Array, results: PyTree) -> Array:
    """The weights of points, less a few whose ODE was too stiff to give finite `results`."""
    parts = (x.reshape(len(x), -1) for x in jax.tree.leaves(results))
    kept = jnp.where(jnp.isfinite(jnp.hstack([*parts])).all(axis=1), log_weights, -jnp.inf)
    few = jnp.exp(kept).sum() > 1 - _UNSOLVED
    return jnp.where(few, jax.nn.log_softmax(kept), log_weights)


def _named(primitive: str, jaxpr: ClosedJaxpr) -> list[JaxprEqn]:
    return [equation for equation in jaxpr.eqns if equation.primitive.name == primitive]


def _is_solver(equation: JaxprEqn) -> bool:
    """Whether it calls a solver that has its own rule for reverse mode."""
    if equation.params.get("name") not in (_ODEINT, _DIFFRAX):
        return False
    inside = all_equations(equation.params["jaxpr"])
    return any(inner.primitive.name == "custom_vjp_call" for inner in inside)


def _with_equations(closed: ClosedJaxpr, equations: list[JaxprEqn]) -> ClosedJaxpr:
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=equations))


def _with_params(equation: JaxprEqn, **params: object) -> JaxprEqn:
    return equation.replace(params=equation.params | params)


def _rewritten(value: Parameter, rewrite: Callable[[JaxprEqn], JaxprEqn]) -> Parameter:
    """A jaxpr with each equation replaced. Any other parameter of an equation stays as it is."""
    if isinstance(value, tuple) and type(value) is tuple:  # a named tuple holds no jaxpr
        return cast(Parameter, tuple(_rewritten(part, rewrite) for part in value))
    if isinstance(value, Jaxpr):
        return cast(Parameter, value.replace(eqns=[*map(rewrite, value.eqns)]))
    if isinstance(value, ClosedJaxpr):
        return cast(Parameter, value.replace(jaxpr=_rewritten(value.jaxpr, rewrite)))
    return value


def _forward(equation: JaxprEqn, solver: str | None = None) -> JaxprEqn:
    """With each rule for reverse mode left out, inside the call of a `solver`."""
    solver = equation.params["name"] if _is_solver(equation) else solver
    own_rule = equation.primitive.name == "custom_vjp_call"
    # In `odeint` the outermost rule is the solver's. Any inside it belongs to the user's equation.
    within = "user" if own_rule and solver else solver
    if solver or any(map(has_solver, inner_jaxprs(equation))):
        inside = partial(_forward, solver=within)
        params = {name: _rewritten(value, inside) for name, value in equation.params.items()}
        equation = equation.replace(params=params)
    if not (own_rule and solver):
        return equation
    body = equation.params["call_jaxpr"]
    return _in_place_of(equation, jaxpr_as_fun(_amended(body) if solver == _ODEINT else body))


def _amended(odeint: ClosedJaxpr) -> ClosedJaxpr:
    """Three changes to `odeint`, after which it behaves as Diffrax does.

    It is a scan over the times, in which a loop takes steps and the last step is interpolated.
    """
    scan = _named("scan", odeint)[-1]
    interval = scan.params["jaxpr"]
    (loop,), (fraction,) = _named("while", interval), _named("div", interval)
    condition, step = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    # The loop goes on while its step size is positive, which tells where it carries that.
    (positive,) = _named("gt", condition)
    place = condition.jaxpr.invars.index(positive.invars[0]) - len(condition.jaxpr.invars)
    first_size = scan.invars[interval.jaxpr.invars.index(loop.invars[place])]

    # Its steps get a limit, or one stiff point would stall all those solved with it.
    # The derivative of its step size is only noise.
    limited = _with_params(
        loop,
        cond_jaxpr=_rewritten(condition, _limited),
        body_jaxpr=_without_derivative(step, step.jaxpr.outvars[place]),
    )
    # Past the limit it would extrapolate, and gives NaN instead.
    guarded = _in_place_of(fraction, lambda a, b: jnp.where(a > 1.001 * b, jnp.nan, a / b))
    interval = _replaced(_replaced(interval, loop, limited), fraction, guarded)
    odeint = _replaced(odeint, scan, _with_params(scan, jaxpr=interval))
    return _without_derivative(odeint, first_size)


def _replaced(closed: ClosedJaxpr, old: JaxprEqn, new: JaxprEqn) -> ClosedJaxpr:
    return _with_equations(closed, [new if found is old else found for found in closed.eqns])


def _limited(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "lt" or getattr(equation.invars[1], "val", 0) != np.inf:
        return equation
    steps, limit = equation.invars
    most = np.dtype(cast(Array, limit.aval).dtype).type(MOST_STEPS)
    return equation.replace(invars=[steps, Literal(most, limit.aval)])


def _without_derivative(closed: ClosedJaxpr, constant: Var | Literal) -> ClosedJaxpr:
    """With no derivative taken of the equations that serve only to compute `constant`."""
    differentiated = {
        *map(id, needed_equations(closed, lambda v: v is not constant and _is_float(v)))
    }
    equations, stopped = [], set[Var]()
    for equation in closed.eqns:
        if id(equation) not in differentiated and any(map(_is_float, equation.outvars)):
            operands = list(equation.invars)
            for i, operand in enumerate(operands):
                if isinstance(operand, Var) and _is_float(operand) and operand not in stopped:
                    equations.append(_call(jax.lax.stop_gradient, [operand]))
                    (operands[i],) = equations[-1].outvars
            equation = equation.replace(invars=operands)
            stopped.update(equation.outvars)
        equations.append(equation)
    return _with_equations(closed, equations)


def _is_float(variable: Var) -> bool:
    return jnp.issubdtype(cast(Array, variable.aval).dtype, jnp.inexact)


def _call(function: Callable[..., PyTree], operands: Sequence[Var | Literal]) -> JaxprEqn:
    (equation,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in operands)).eqns
    return equation.replace(invars=list(operands))


def _in_place_of(old: JaxprEqn, function: Callable[..., PyTree]) -> JaxprEqn:
    return _call(function, old.invars).replace(outvars=old.outvars)


def _by_jacobian(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Each derivative is a product with a Jacobian from forward mode, so it can be transposed."""

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Tree, Tree]:
        moved = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_jacobian(*primals: Array) -> tuple[Tree, Tree]:
            vector, unravel = ravel_pytree({i: primals[i] for i in moved})

            def twice(vector: Array) -> list[Tree]:
                return [function(*(dict(enumerate(primals)) | unravel(vector)).values())] * 2

            return jax.jacfwd(twice, has_aux=True)(vector)

        jacobians, found = _by_jacobian(with_jacobian)(*primals)
        direction = ravel_pytree([tangents[i] for i in moved])[0]
        return found, jax.tree.map(lambda jacobian: jacobian @ direction, jacobians)

    wrapped = jax.custom_jvp(lambda *primals: function(*primals))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
