"""A predictor's answers at some rows, whether or not the rows' targets depend on each other."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..distributions import stack
from ..kernels.axes import choose, take
from ..methods.predictor import Predictor, Stack
from ..methods.results import Atoms
from ..model import series
from ..model.likelihood import deterministic, stack_moments
from ..model.program import Program, is_gaussian_autoregression
from ..model.sites import Values
from ..model.solvers import without_unsolved

_PATHS = 2048


def predictive(predictor: Predictor, rows: Rows, target: str, key: Array) -> tuple[Array, Stack]:
    """`Predictor.predictive`, given the targets seen in `rows` if others depend on them."""
    program = predictor.program
    closed_form = target in program.analysis.joint or is_gaussian_autoregression(program)
    if not (closed_form or program.analysis.lagged):
        log_weights, fns = predictor.predictive(rows.columns, target, key)
        return _solved(program, log_weights, fns), fns
    atoms, params = predictor.atoms(key), predictor.params
    if closed_form:
        given = partial(series.conditional, program, rows=rows, target=target)
        return atoms.log_weights, series.map_points(
            program, rows, lambda values: given(params | values), atoms.values
        )

    def simulated(values: Values, key: Array) -> tuple[Values, Values]:
        columns = series.completed(program, params | values, rows, key)
        return values, {name: columns[name] for name in program.analysis.lagged}

    def distribution(point: tuple[Values, Values]) -> dist.Distribution:
        return program.distributions(params | point[0], rows.columns | point[1])[target]

    log_weights, values = _for_paths(atoms)
    paths = jax.vmap(simulated)(values, jax.random.split(key, _PATHS))
    return log_weights, stack(distribution, paths, program.analysis.families[target])


def joint_predictive(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int
) -> Stack | Array:
    """`Predictor.joint_predictive`; or an array of draws, where rows are not drawn one by one."""
    if _is_by_row(predictor.program, name):
        return predictor.joint_predictive(rows.columns, name, key, common, n)
    return _paths(predictor, predictor.draw(key, common, n), rows, name, key, n)


def expected(
    predictor: Predictor, rows: Rows, name: str, key: Array
) -> tuple[Array, Stack | Array]:
    """`Predictor.expected`, given the targets seen in `rows`; or that of a deterministic site."""
    program = predictor.program
    if _is_by_row(program, name):
        log_weights, found = predictor.expected(rows.columns, name, key)
    elif name in program.targets:
        log_weights, fns = predictive(predictor, rows, name, key)
        found = stack_moments(program, fns, rows.columns[name].shape)[0]
    else:
        atoms = predictor.atoms(key)
        log_weights, values = _for_paths(atoms) if program.analysis.lagged else atoms
        found = _paths(predictor, values, rows, name, key, len(log_weights))
    return _solved(program, log_weights, found), found


def joint_expected(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int
) -> tuple[Array, Array]:
    """`Predictor.joint_expected`, likewise. A deterministic site has no variance."""
    program = predictor.program
    if _is_by_row(program, name):
        return predictor.joint_expected(rows.columns, name, key, common, n)
    if name in program.targets:
        log_weights, fns = predictive(predictor, rows, name, key)
        moments = stack_moments(program, fns, rows.columns[name].shape)
        return take(moments, choose(key, log_weights, n))
    found = _paths(predictor, predictor.draw(key, common, n), rows, name, key, n)
    return found, 0 * found


def _is_by_row(program: Program, name: str) -> bool:
    """Whether it is a target that, given the latents, depends on no other row's."""
    dependent = name in program.analysis.joint or program.analysis.lagged
    return name in program.targets and not dependent


def _solved(program: Program, log_weights: Array, results: Stack | Array) -> Array:
    return without_unsolved(log_weights, results) if program.analysis.has_solver else log_weights


def _paths(
    predictor: Predictor, values: Values, rows: Rows, name: str, key: Array, n: int
) -> Array:
    """Of a target or a deterministic site, one for each of `n` values of the latents."""
    program, params = predictor.program, predictor.params

    def one(values: Values, key: Array) -> Array:
        if name in program.targets:
            return series.path(program, params | values, rows, name, key)
        columns = series.completed(program, params | values, rows, key)
        found = deterministic(program, params | values, columns)[name] * 1.0
        by_row = program.analysis.deterministic[name][:1] == (-1,)
        return found if by_row else jnp.broadcast_to(found, (len(rows.real), *found.shape))

    keys = jax.random.split(jax.random.fold_in(key, 2), n)
    return series.map_points(program, rows, one, values, keys)


def _for_paths(atoms: Atoms) -> Atoms:
    """Systematic resampling, since each atom is to have one simulated path."""
    mass = jnp.cumsum(jnp.exp(atoms.log_weights))
    chosen = jnp.searchsorted(mass, mass[-1] * (np.arange(_PATHS) + 0.5) / _PATHS)
    return Atoms.equal(take(atoms.values, chosen), _PATHS)
