"""A belief's predictive mixture and draws at some rows, whether or not those depend on others."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import stack
from ..kernels.axes import choose, take
from ..methods.base import Method, State, shared_params
from ..methods.results import Atoms, Belief
from ..model import series
from ..model.program import Program, Values
from ..model.solvers import without_unsolved

_PATHS = 2048


def predictive(
    method: Method,
    program: Program,
    state: State,
    belief: Belief,
    rows: Rows,
    target: str,
    key: Array,
) -> tuple[Array, Any]:
    """`Method.predictive`, given the targets seen in `rows` if others depend on them."""
    closed_form = target in program.analysis.joint or program.gaussian_autoregression
    if not (closed_form or program.lagged):
        log_weights, fns = method.predictive(program, state, belief, rows.columns, target, key)
        return _solved(program, log_weights, fns), fns
    atoms, shared = method.atoms(program, state, belief, key), program.shared(shared_params(state))
    if closed_form:
        given = partial(series.conditional, program, rows=rows, target=target)
        return atoms.log_weights, series.map_points(
            program, rows, lambda values: given(shared | values), atoms.values
        )

    def simulated(values: Values, key: Array) -> tuple[Values, Values]:
        columns = series.completed(program, shared | values, rows, key)
        return values, {name: columns[name] for name in program.lagged}

    def distribution(point: tuple[Values, Values]) -> Any:
        return program.distributions(shared | point[0], rows.columns | point[1])[target]

    log_weights, values = _for_paths(atoms)
    paths = jax.vmap(simulated)(values, jax.random.split(key, _PATHS))
    return log_weights, stack(distribution, paths, program.analysis.families[target])


def joint_predictive(
    method: Method,
    program: Program,
    state: State,
    belief: Belief,
    rows: Rows,
    target: str,
    key: Array,
    n: int,
) -> Any:
    """`Method.joint_predictive`; or an array of draws, where rows are not drawn one by one."""
    if target in program.targets and not (target in program.analysis.joint or program.lagged):
        return method.joint_predictive(program, state, belief, rows.columns, target, key, n)
    values = method.draw(program, state, belief, key, n)
    return _paths(program, state, values, rows, target, key, n)


def expected(
    method: Method,
    program: Program,
    state: State,
    belief: Belief,
    rows: Rows,
    name: str,
    key: Array,
) -> tuple[Array, Any]:
    """`Method.expected`, given the targets seen in `rows`; or the same for a deterministic site."""
    if name not in program.targets:
        atoms = method.atoms(program, state, belief, key)
        log_weights, values = _for_paths(atoms) if program.lagged else atoms
        found = _paths(program, state, values, rows, name, key, len(log_weights))
    elif name in program.analysis.joint or program.lagged:
        log_weights, fns = predictive(method, program, state, belief, rows, name, key)
        found = program.moments(fns, rows.columns[name].shape)[0]
    else:
        log_weights, found = method.expected(program, state, belief, rows.columns, name, key)
    return _solved(program, log_weights, found), found


def joint_expected(
    method: Method,
    program: Program,
    state: State,
    belief: Belief,
    rows: Rows,
    name: str,
    key: Array,
    shared: Array,
    n: int,
) -> tuple[Array, Array]:
    """`Method.joint_expected`, likewise. A deterministic site has no variance."""
    if name not in program.targets:
        values = method.joint_draw(program, state, belief, key, shared, n)
        return (found := _paths(program, state, values, rows, name, key, n)), 0 * found
    if not (name in program.analysis.joint or program.lagged):
        return method.joint_expected(program, state, belief, rows.columns, name, key, shared, n)
    log_weights, fns = predictive(method, program, state, belief, rows, name, key)
    return take(program.moments(fns, rows.columns[name].shape), choose(key, log_weights, n))


def _solved(program: Program, log_weights: Array, results: Any) -> Array:
    return without_unsolved(log_weights, results) if program.analysis.has_solver else log_weights


def _paths(
    program: Program, state: State, values: Values, rows: Rows, name: str, key: Array, n: int
) -> Array:
    """Of a target or a deterministic site, one for each of `n` values of the latents."""
    shared = program.shared(shared_params(state))

    def one(values: Values, key: Array) -> Array:
        if name in program.targets:
            return series.path(program, shared | values, rows, name, key)
        columns = series.completed(program, shared | values, rows, key)
        found = program.deterministic(shared | values, columns)[name] * 1.0
        by_row = program.analysis.deterministic[name][:1] == (-1,)
        return found if by_row else jnp.broadcast_to(found, (len(rows.real), *found.shape))

    keys = jax.random.split(jax.random.fold_in(key, 2), n)
    return series.map_points(program, rows, one, values, keys)


def _for_paths(atoms: Atoms) -> Atoms:
    """Systematic resampling, since each atom is to have one simulated path."""
    mass = jnp.cumsum(jnp.exp(atoms.log_weights))
    chosen = jnp.searchsorted(mass, mass[-1] * (np.arange(_PATHS) + 0.5) / _PATHS)
    return Atoms.equal(take(atoms.values, chosen), _PATHS)
