"""A predictor's answers at some rows, whether or not the rows' targets depend on each other."""

from functools import partial

import jax
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..distributions import stack
from ..kernels.axes import AnyArray, choose, take
from ..methods.predictor import Predictor, Stack
from ..model import series
from ..model.likelihood import expected_value, stack_moments
from ..model.program import Program, is_gaussian_autoregression
from ..model.sites import Values
from ..model.solvers import without_unsolved
from . import paths


def predictive(predictor: Predictor, rows: Rows, target: str, key: Array) -> tuple[Array, Stack]:
    """`Predictor.predictive`, given the targets seen in `rows` if others depend on them."""
    program = predictor.program
    closed_form = target in program.analysis.joint or is_gaussian_autoregression(program)
    if not (closed_form or _is_simulated(program)):
        log_weights, fns = predictor.predictive(rows.columns, target, key)
        return _solved(program, log_weights, fns), fns
    atoms, params = predictor.atoms(key), predictor.params
    if closed_form:
        given = partial(series.conditional, program, rows=rows, target=target)
        return atoms.log_weights, series.map_points(
            program, rows, lambda values: given(params | values), atoms.values
        )

    def distribution(point: tuple[Values, Values]) -> dist.Distribution:
        return program.distributions(params | point[0], rows.columns | point[1])[target]

    log_weights, points = paths.marginal(predictor, rows, target, key)
    return log_weights, stack(distribution, points, program.analysis.families[target])


def joint_predictive(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int, tile: AnyArray
) -> Stack | Array:
    """`Predictor.joint_predictive`; or an array of draws, where rows are not drawn one by one.

    The position of the `tile` seeds what its rows do not share with the task's other rows.
    """
    if _is_by_row(predictor.program, name):
        return predictor.joint_predictive(rows.columns, name, key, common, n)
    return paths.joint(predictor, rows, name, key, common, n, tile)


def expected(
    predictor: Predictor, rows: Rows, name: str, key: Array
) -> tuple[Array, Stack | Array]:
    """`Predictor.expected`, given the targets seen in `rows`; or the value of another site."""
    program, params = predictor.program, predictor.params
    if _is_by_row(program, name):
        log_weights, found = predictor.expected(rows.columns, name, key)
    elif name in program.targets and not program.series:
        log_weights, values = predictor.atoms(key)
        found = _expected_values(predictor, values, rows, name)[0]
    elif name in program.targets:
        log_weights, fns = predictive(predictor, rows, name, key)
        found = stack_moments(program, fns, rows.columns[name].shape)[0]
    elif _is_simulated(program):
        log_weights, points = paths.marginal(predictor, rows, name, key)
        found = jax.vmap(lambda x, y: paths.site(program, params | x, rows, y, name))(*points)
    else:
        log_weights, values = predictor.atoms(key)
        found = series.map_points(
            program, rows, lambda x: paths.site(program, params | x, rows, {}, name), values
        )
    return _solved(program, log_weights, found), found


def joint_expected(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int, tile: AnyArray
) -> tuple[Array, Array]:
    """`Predictor.joint_expected`, likewise. A site that is not observed has no variance."""
    program = predictor.program
    if _is_by_row(program, name):
        return predictor.joint_expected(rows.columns, name, key, common, n)
    if name in program.targets and not program.series:
        return _expected_values(predictor, predictor.draw(key, common, n), rows, name)
    if name in program.targets:
        log_weights, fns = predictive(predictor, rows, name, key)
        moments = stack_moments(program, fns, rows.columns[name].shape)
        return take(moments, choose(key, log_weights, n))
    found = paths.joint(predictor, rows, name, key, common, n, tile)
    return found, 0 * found


def _is_simulated(program: Program) -> bool:
    return bool(program.analysis.lagged or program.analysis.row_latents)


def _is_by_row(program: Program, name: str) -> bool:
    """Whether it is a target whose distribution follows from the task's latents and its row."""
    return name in program.targets.keys() - program.analysis.joint and not _is_simulated(program)


def _solved(program: Program, log_weights: Array, results: Stack | Array) -> Array:
    return without_unsolved(log_weights, results) if program.analysis.has_solver else log_weights


def _expected_values(
    predictor: Predictor, values: Values, rows: Rows, target: str
) -> tuple[Array, Array]:
    program, params = predictor.program, predictor.params
    return jax.vmap(lambda x: expected_value(program, params | x, rows.columns, target))(values)
