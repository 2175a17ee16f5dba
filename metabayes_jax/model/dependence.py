"""How a function's outputs depend on its inputs, read from its jaxpr.

Numerical probes miss a clip that the probe never reaches; the structure cannot hide it.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.scipy import special

_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "pad", "rev"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"),
    *("concatenate", "split", "stack", "unstack", "tile"),
}
_LINEAR_IN_FIRST = {"div", "gather", "dynamic_slice"}
_SCATTERS = {"scatter", "scatter-add"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_STEPS = {"lt", "le", "gt", "ge", "floor", "ceil", "round", "sign", "argmax", "argmin", "rem"}
# Special functions compare their argument to choose a formula, and yet are smooth.
# Most show in a jaxpr as a call with their name. The others, given here with their numbers of
# arguments, are known by their sequence of primitives.
_SPECIAL = {*dir(special), *dir(jax.nn)}
_INLINED = {"ndtr": 1, "ndtri": 1, "entr": 1, "factorial": 1, "betaln": 2, "rel_entr": 2, "comb": 2}
_CASTS = ("broadcast_in_dim", "convert_element_type")
_RESHAPES = (*_CASTS, "reshape", "squeeze", "copy")
_ALONG_AN_AXIS = re.compile(r"cum|sort|rev|gather|scatter|dynamic|conv_|reduce_window|fft|pad")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Dependence(NamedTuple):
    """The inputs that a value uses, and its degree in the chosen ones.

    The degree is 0 (constant), 1 (affine), 2 (anything continuous) or 3 (with a step).
    """

    inputs: frozenset[Hashable] = frozenset()
    degree: int = 0


def merge(parts: Sequence[Dependence]) -> Dependence:
    inputs = frozenset[Hashable]().union(*(part.inputs for part in parts))
    return Dependence(inputs, max((part.degree for part in parts), default=0))


def propagate(closed: ClosedJaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    """The dependence of each output."""
    return [*map(dependences(closed, inputs), closed.jaxpr.outvars)]


def dependences(
    closed: ClosedJaxpr, inputs: Sequence[Dependence]
) -> Callable[[Var | Literal], Dependence]:
    """That of any variable. An unknown primitive counts as nonlinear."""
    jaxpr, smooth = closed.jaxpr, cache(partial(_in_special_functions, closed))
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Var | Literal) -> Dependence:
        return Dependence() if isinstance(var, Literal) else known.get(var, Dependence())

    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if equation.primitive.name in _CALLS:
            results = propagate(equation.params[_CALLS[equation.primitive.name]], operands)
        elif equation.primitive.name == "scan":
            results = _through_scan(equation, operands)
        else:
            degree = _degree(equation, [operand.degree for operand in operands])
            results = [Dependence(merge(operands).inputs, degree)] * len(equation.outvars)
        if merge(results).degree == 3 > merge(operands).degree and (
            equation.primitive.name == "custom_jvp_call"
            or equation.params.get("name") in _SPECIAL
            or id(equation) in smooth()
        ):
            results = [result._replace(degree=min(result.degree, 2)) for result in results]
        known.update(zip(equation.outvars, results))
    return read


def last_affine(
    closed: ClosedJaxpr, read: Callable[[Var | Literal], Dependence], outputs: Sequence[Var]
) -> list[Var]:
    """The affine variables through which alone these outputs depend on the chosen inputs."""
    needed = dict.fromkeys(var for var in outputs if read(var).degree)
    for equation in reversed(closed.eqns):
        if any(var in needed and read(var).degree > 1 for var in equation.outvars):
            needed |= {var: None for var in equation.invars if read(var).degree}
    return [var for var in needed if read(var).degree == 1]


def reshaped_from(closed: ClosedJaxpr, var: Var) -> int:
    """The `id` of the first variable that holds the same numbers, in any shape or dtype."""
    for equation in reversed(closed.eqns):
        if equation.primitive.name in _RESHAPES and equation.outvars[0] is var:
            var = cast(Var, equation.invars[0])
    return id(var)


def _in_special_functions(jaxpr: ClosedJaxpr) -> set[int]:
    """The `id` of each equation that belongs to one of `_INLINED`."""
    equations, names = _without_casts(jaxpr)
    found = set[int]()
    for formula, start in product(_formulas(), range(len(names))):
        if names[(span := slice(start, start + len(formula)))] == formula:
            found.update(map(id, equations[span]))
    return found


@cache
def _formulas() -> list[list[str]]:
    traced = (jax.make_jaxpr(getattr(special, k))(*np.ones((n, 2))) for k, n in _INLINED.items())
    return [_without_casts(jaxpr)[1] for jaxpr in traced]


def _without_casts(jaxpr: ClosedJaxpr) -> tuple[list[JaxprEqn], list[str]]:
    equations = [equation for equation in jaxpr.eqns if equation.primitive.name not in _CASTS]
    return equations, [equation.primitive.name for equation in equations]


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many of its operands are constants, and how many after those are carried."""
    body = equation.params["jaxpr"]
    # What is neither constant nor carried has one more axis outside the body than inside it.
    unstacked, carried = (
        sum(cast(jax.Array, outer.aval).ndim == inner.ndim for outer, inner in zip(*pair))
        for pair in ((equation.invars, body.in_avals), (equation.outvars, body.out_avals))
    )
    return unstacked - carried, carried


def _through_scan(equation: JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
    """Repeat the body until its carry depends on nothing new."""
    body, (first, n) = equation.params["jaxpr"], scan_layout(equation)
    while True:
        results = propagate(body, operands)
        carry = [merge(pair) for pair in zip(operands[first : first + n], results)]
        if carry == operands[first : first + n]:
            return carry + results[n:]
        operands = operands[:first] + carry + operands[first + n :]


def _degree(equation: JaxprEqn, degrees: list[int]) -> int:
    name = equation.primitive.name
    if not any(degrees):
        return 0
    if max(degrees) == 3 or _is_step(equation):
        return 3
    if name in _PRODUCTS:
        return min(sum(degrees), 2)
    linear = (
        name in _LINEAR
        or (name in _LINEAR_IN_FIRST and not any(degrees[1:]))
        or (name in _SCATTERS and not degrees[1])
        or (name == "select_n" and not degrees[0])
        or (name == "integer_pow" and equation.params["y"] == 1)
        or (name == "convert_element_type" and equation.params["new_dtype"].kind == "f")
    )
    return max(degrees) if linear else 2


def _is_step(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        before, after = cast(jax.Array, equation.invars[0].aval).dtype, equation.params["new_dtype"]
        return before.kind == "f" and after.kind in "iu"
    return name in _STEPS


def inner_jaxprs(equation: JaxprEqn) -> Iterator[ClosedJaxpr]:
    for value in equation.params.values():
        parts = value if isinstance(value, tuple) else [value]
        yield from (part for part in parts if hasattr(part, "eqns"))


def all_equations(jaxpr: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """With those of the calls and loops inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def needed_equations(closed: ClosedJaxpr, follows: Callable[[Var], bool]) -> list[JaxprEqn]:
    """The equations that lead to an output, through variables that it `follows`."""
    needed, kept = {v for v in closed.jaxpr.outvars if isinstance(v, Var)}, []
    for equation in reversed(closed.eqns):
        if any(v in needed and follows(v) for v in equation.outvars):
            needed.update(v for v in equation.invars if isinstance(v, Var))
            kept.append(equation)
    return kept[::-1]


def mixes_rows(closed: ClosedJaxpr, n: int) -> bool:
    """Whether any operation may combine, move or number the entries along an axis of length `n`."""
    jaxpr = closed.jaxpr

    def axes(variables: Sequence[Var | Literal]) -> list[int]:
        return [getattr(variable.aval, "shape", ()).count(n) for variable in variables]

    for equation in jaxpr.eqns:
        name, given, made = equation.primitive.name, axes(equation.invars), axes(equation.outvars)
        if name in _CALLS:
            mixes = any(mixes_rows(inner, n) for inner in inner_jaxprs(equation))
        elif any(given):
            mixes = set(made) != {1} or bool(_ALONG_AN_AXIS.match(name) and given[0])
            mixes |= name in ("scan", "while", "cond", "custom_vjp_call")
        else:
            mixes = any(made) and name != "broadcast_in_dim"
        if mixes:
            return True
    return any(axes(jaxpr.constvars))
