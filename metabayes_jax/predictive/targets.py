"""A predictor's answers at some rows, whether or not the rows' targets depend on each other."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..distributions import corrected, draw, stack
from ..kernels.axes import AnyArray, choose, evenly_chosen, merge_axes, take
from ..methods.predictor import Predictor, Stack
from ..methods.results import Atoms
from ..model import filtering, series, smoothing
from ..model.lags import where_rows
from ..model.likelihood import deterministic, expected_value, stack_moments
from ..model.program import Program, is_gaussian_autoregression
from ..model.sites import Columns, Values
from ..model.solvers import without_unsolved
from ..model.step import Step

_PATHS, _FILTERS = 2048, 1024  # each pass of the filter serves two paths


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

    log_weights, paths = _marginal_paths(predictor, rows, target, key)
    return log_weights, stack(distribution, paths, program.analysis.families[target])


def joint_predictive(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int, tile: AnyArray
) -> Stack | Array:
    """`Predictor.joint_predictive`; or an array of draws, where rows are not drawn one by one.

    The position of the `tile` seeds what its rows do not share with the task's other rows.
    """
    if _is_by_row(predictor.program, name):
        return predictor.joint_predictive(rows.columns, name, key, common, n)
    return _draws(
        predictor, predictor.draw(key, common, n), rows, name, _keys(predictor, key, n, tile)
    )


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
        log_weights, paths = _marginal_paths(predictor, rows, name, key)
        found = jax.vmap(lambda x, y: _site(program, params | x, rows, y, name))(*paths)
    else:
        log_weights, values = predictor.atoms(key)
        found = series.map_points(
            program, rows, lambda x: _site(program, params | x, rows, {}, name), values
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
    found = _draws(
        predictor, predictor.draw(key, common, n), rows, name, _keys(predictor, key, n, tile)
    )
    return found, 0 * found


def log_densities(predictor: Predictor, rows: Rows, asked: Rows, key: Array) -> tuple[Array, Array]:
    """For a time series with latents in each row: the log-density of the targets `asked` under the
    atom of each component of `predictive`, and the rows for which the filter can give that.

    Paths would give it poorly where the noise is small beside the spread of the state.
    """
    program, params = predictor.program, predictor.params
    n, last = len(rows.real), filtering.last_seen(rows)
    scored = filtering.one_by_one(Rows(rows.columns | asked.columns, asked.seen))

    def one(values: Values) -> Array:
        step = Step.of(program.model, values := params | values, rows)
        before = filtering.filtered(step, values, rows, last if program.analysis.lagged else n)[1]
        return jax.vmap(partial(filtering.advance, step, values))(before, scored)[0]

    values = _resampled(predictor.atoms(key), _FILTERS).values
    found = series.map_points(program, rows, one, values).repeat(_PATHS // _FILTERS, axis=0)
    lead, step = jnp.arange(n) - last, Step.of(program.model, params | take(values, 0), rows)
    return found, lead > 0 if step.is_affine and not program.analysis.lagged else lead == 1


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


def _keys(predictor: Predictor, key: Array, n: int, tile: AnyArray) -> Array:
    key = jax.random.fold_in(key, 2)
    return jax.random.split(key if predictor.program.series else jax.random.fold_in(key, tile), n)


def _draws(predictor: Predictor, values: Values, rows: Rows, name: str, keys: Array) -> Array:
    """Of a target or another site, one for each of these values of the task's latents."""
    program, params = predictor.program, predictor.params

    def one(values: Values, key: Array) -> Array:
        values = params | values
        if name in program.targets and not program.analysis.row_latents:
            return series.path(program, values, rows, name, key)
        own, columns = take(_paths(program, values, rows, name, key[None]), 0)
        if name not in program.targets:
            return _site(program, values | own, rows, columns, name)
        fn = corrected(program.distributions(values | own, rows.columns | columns)[name])
        fresh = draw(fn, jax.random.fold_in(key, 2), rows.columns[name].shape)
        return where_rows(rows.seen[name], fresh, columns[name]) if name in columns else fresh

    return series.map_points(program, rows, one, values, keys)


def _site(program: Program, values: Values, rows: Rows, lagged: Columns, name: str) -> Array:
    """A deterministic site or a latent of each row, led by the rows."""
    n = len(rows.real)
    if latent := program.model.row_latents.get(name):
        return latent.by_row(values[name], n) * 1.0
    found = deterministic(program, values, rows.columns | lagged)[name] * 1.0
    by_row = program.analysis.deterministic[name][:1] == (-1,)
    return found if by_row else jnp.broadcast_to(found, (n, *found.shape))


def _marginal_paths(
    predictor: Predictor, rows: Rows, name: str, key: Array
) -> tuple[Array, tuple[Values, Columns]]:
    """Equal weights; and for each, values of all latents and of the lagged targets."""
    program, params = predictor.program, predictor.params
    n = _FILTERS if program.analysis.row_latents else _PATHS

    def one(values: Values, keys: Array) -> tuple[Values, Columns]:
        paths = partial(_paths, program, params | values, name=name, keys=keys)
        if program.series:
            own, columns = paths(rows)
        else:  # each row gets the same random numbers, so that their order changes nothing
            own, columns = jax.vmap(paths, out_axes=1)(filtering.one_by_one(rows))
            own = {k: jax.vmap(program.model.row_latents[k].from_rows)(x) for k, x in own.items()}
        return jax.vmap(lambda own: values | own, axis_size=len(keys))(own), columns

    values, keys = _resampled(predictor.atoms(key), n).values, jax.random.split(key, _PATHS)
    paths = series.map_points(program, rows, one, values, keys.reshape(n, -1))
    return jnp.full(_PATHS, -np.log(_PATHS)), merge_axes(paths)


def _paths(
    program: Program, values: Values, rows: Rows, name: str, keys: Array
) -> tuple[Values, Columns]:
    """For each key, the latents of each row and the lagged targets. A new observation of an
    independent row has latents of its own.
    """
    if not program.analysis.row_latents:
        columns = jax.vmap(partial(series.completed, program, values, rows))(keys)
        return {}, {name: columns[name] for name in program.analysis.lagged}
    is_new = name in program.targets and not program.series
    return (smoothing.prior_draws if is_new else smoothing.draws)(program, values, rows, keys)


def _resampled(atoms: Atoms, n: int) -> Atoms:
    values = jax.tree.map(jnp.asarray, atoms.values)
    return Atoms.equal(take(values, evenly_chosen(atoms.log_weights, n)), n)
