"""Simulated paths of lagged targets and of the latents of each row, under a task's posterior."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import corrected, draw
from ..kernels.axes import AnyArray, evenly_chosen, merge_axes, take
from ..methods.predictor import Predictor
from ..methods.results import Atoms
from ..model import filtering, series, smoothing
from ..model.lags import where_rows
from ..model.likelihood import deterministic
from ..model.program import Program
from ..model.sites import Columns, Values
from ..model.step import Step

_PATHS, _FILTERS = 2048, 1024  # each pass of the filter serves two paths


def joint(
    predictor: Predictor, rows: Rows, name: str, key: Array, common: Array, n: int, tile: AnyArray
) -> Array:
    """`n` draws of a target or another site, as for `targets.joint_predictive`."""
    program, params, own = predictor.program, predictor.params, jax.random.fold_in(key, 2)
    keys = jax.random.split(own if program.series else jax.random.fold_in(own, tile), n)

    def one(values: Values, key: Array) -> Array:
        values = params | values
        if name in program.targets and not program.analysis.row_latents:
            return series.path(program, values, rows, name, key)
        own, columns = take(_paths(program, values, rows, name, key[None]), 0)
        if name not in program.targets:
            return site(program, values | own, rows, columns, name)
        fn = corrected(program.distributions(values | own, rows.columns | columns)[name])
        fresh = draw(fn, jax.random.fold_in(key, 2), rows.columns[name].shape)
        return where_rows(rows.seen[name], fresh, columns[name]) if name in columns else fresh

    return series.map_points(program, rows, one, predictor.draw(key, common, n), keys)


def site(program: Program, values: Values, rows: Rows, lagged: Columns, name: str) -> Array:
    """A deterministic site or a latent of each row, led by the rows."""
    n = len(rows.real)
    if latent := program.model.row_latents.get(name):
        return latent.by_row(values[name], n) * 1.0
    found = deterministic(program, values, rows.columns | lagged)[name] * 1.0
    by_row = program.analysis.deterministic[name][:1] == (-1,)
    return found if by_row else jnp.broadcast_to(found, (n, *found.shape))


def marginal(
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


def log_densities(predictor: Predictor, rows: Rows, asked: Rows, key: Array) -> tuple[Array, Array]:
    """For a time series with latents in each row: the log-density of the targets `asked` under the
    atom of each path of `marginal`, and the rows for which the filter can give that.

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
