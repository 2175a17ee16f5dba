"""Refusing the parts of a model that a fit or a prediction would otherwise ignore."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import blocks, chunks
from ..data.tasks import Ragged, Rows
from ..distributions import corrected
from ..errors import DataError, ModelError, count, suggestion, warn
from ..runtime.compilation import jit
from ..runtime.devices import epsilon
from .likelihood import deterministic
from .program import (
    Program,
    can_impute,
    is_gaussian_autoregression,
    log_densities,
    placeholder,
    stepwise_subject,
)
from .sites import Columns, Values
from .two_runs import whole_and_by_step

_BLOCK_NUMBERS = 2**14
_BLOCKS = (16, 1024)  # the least and most rows in one call
_SUPPORT_BLOCK = 1024  # rows per call, so that one compilation serves any table
_MADE_UP, _MADE_UP_SERIES = 8, 24
_RUNS = 64  # of rows, in one call
_SKIP = 1.5  # times the usual step


def require_fittable(program: Program, learns_prior: bool) -> None:
    """These are not checked on loading, so that any saved file opens."""
    analysis = program.analysis
    for name in (*program.latents, *analysis.row_latents):
        if name in analysis.scaled:
            raise ModelError(
                f"Latent {name!r} is under handlers.scale, so its prior is not a distribution. "
                "Write the prior that you mean, and scale only the observed sites."
            )
    for name in program.latents:
        if program.latents[name].kind == "Circular":
            warn(
                f"Latent {name!r} is an angle, but is treated as a number from -pi to pi. Results "
                "will be wrong for tasks near those ends: rotate the data away from them."
            )
        # A bound that depends on another latent is kept, since the latent is mapped into it.
        parents = analysis.sources("prior", name, "site") - analysis.sources("bounds", name, "site")
        parents &= {*program.latents, *program.params.sampled} - {name}
        if learns_prior and parents and name not in program.latents.kept:
            raise ModelError(
                f"The prior of {name!r} depends on the latent {min(parents)!r}, which this method "
                "would lose. Laplace and Variational keep it, if no latent is discrete. steps=0 "
                "keeps the whole prior as written."
            )
    for name in program.traits.fixed:
        if name not in program.latents.continuous or name in analysis.improper:
            raise ModelError(
                f"fixed names {name!r}, but the model has no continuous latent of that name with a "
                "proper prior and one value in a task. "
                f"{suggestion(name, program.latents.continuous)}"
            )
    for name in program.model.conditioned:
        for parent in analysis.sources("condition", name, "site"):
            raise ModelError(
                f"Site {name!r} is observed once and not in each row, and its distribution "
                f"depends on {parent!r}. That could be one observation in all, or one for each "
                "task. Observe a whole column; or use handlers.substitute, which sets the value "
                "and learns nothing from it."
            )
    for part, name in analysis.uses:
        if part in ("prior", "likelihood") and analysis.sources(part, name, "key"):
            raise ModelError(
                f"Site {name!r} depends on random numbers that no numpyro.sample site draws, as "
                "with numpyro.prng_key() or dropout. Make them a latent, or turn them off."
            )


def require_predictable(program: Program) -> None:
    """A new observation, that is."""
    for name in program.analysis.factors:
        raise ModelError(
            f"Factor {name!r} is part of the likelihood but is no distribution, so no new "
            "observation can be predicted or drawn. adapt, summary and log_evidence do count it. "
            "Name a deterministic site with target=, or observe a column under a distribution."
        )


def require_row_rules(program: Program, tasks: Ragged, phi: np.ndarray) -> None:
    """Refuse a model that breaks a rule in a way that only real rows show."""
    if program.analysis.stepwise:
        require_recursion(program, tasks, phi)
    elif program.series:
        require_no_later_rows(program, tasks, phi)
    elif not program.traits.builtin:
        require_independent_rows(program, tasks.rows, phi)


def require_recursion(program: Program, tasks: Ragged, phi: np.ndarray) -> None:
    """The model must give the same on one row at a time as on many. Every run of rows is checked,
    as a dependence may be rare.
    """
    place = np.arange(len(owner := tasks.owner)) - tasks.starts[owner]
    sizes = np.diff(np.flatnonzero(place % _MADE_UP_SERIES == 0), append=len(owner))
    runs = replace(tasks, sizes=sizes, ids=pd.RangeIndex(len(sizes)), attributes=None)
    phi = phi + np.random.default_rng(0).normal(0, 0.1, len(phi))
    each = (runs.padded(index, _MADE_UP_SERIES) for index in blocks(np.arange(len(runs)), _RUNS))
    compiled = partial(_whole_and_by_step, program, _generic_point(program), phi)
    whole, by_step = np.hstack([compiled(rows._replace(unknown=None)) for rows in each])
    tolerance = _tolerance(program)
    if not np.allclose(whole, by_step, tolerance, tolerance, equal_nan=True):
        hint = " Or give the factor a term for each row, given the rows before it."
        hint *= not program.analysis.row_latents
        raise ModelError(
            f"Because of {stepwise_subject(program)}, the model is run on one row at a time, and "
            "that changes its likelihood. Rows may depend on each other only through scan, cumsum, "
            "GaussianRandomWalk and GaussianStateSpace. Keep a lag in the carry of a scan. Pass "
            "anything else that needs other rows or their number (jnp.arange, len) as a column."
            + hint
        )


def require_independent_rows(
    program: Program, rows: Rows, phi: np.ndarray, site: str | None = None
) -> None:
    """Methods pad, split and reorder rows. All are checked, as a dependence may be rare.

    It is the likelihood that is checked, or else the deterministic `site`.
    """
    random = np.random.default_rng(0)
    z = random.normal(0.3, 0.3, program.size)
    phi = phi + random.normal(0, 0.1, len(phi))
    for block in _blocks(rows):
        *together, alone = jax.device_get(_together_and_alone(program, site, z, phi, block))
        tolerance = _tolerance(program)
        if not np.allclose(together, alone, rtol=tolerance, atol=tolerance, equal_nan=True):
            hint = " If they are earlier rows, as in a cumulative sum, name their order with time=."
            raise ModelError(
                f"{_subject(site)} of a row depends on the task's other rows. Compute what needs "
                "later rows or their number (x - x.mean(), len(x)) beforehand, as a column."
                + (hint if program.traits.clocks is None else "")
            )


def require_no_later_rows(
    program: Program, tasks: Ragged, phi: np.ndarray, site: str | None = None
) -> None:
    """Each time series is cut at a few rows, which must change nothing up to the cut."""
    z, tolerance = _generic_point(program), _tolerance(program)
    for places, rows in chunks(tasks, per_row=16):
        given = rows._replace(unknown=None), tasks.sizes[places]
        whole, cut = jax.device_get(_whole_and_cut(program, site, z, phi, *given))
        same = np.isclose(whole, cut, tolerance, tolerance) | ~np.isfinite(whole + cut)
        if (differs := ~same.all(axis=(1, 2)) & (places >= 0)).any():
            raise ModelError(
                f"{_subject(site)} of a row depends on later rows, on the number of rows or on "
                f"a target in the same row, as in task {tasks.ids[places[differs.argmax()]]}. That "
                "is so with x - x.mean(), len(x) and jnp.roll. For a lag, use "
                "jnp.pad(y, (1, 0))[:-1]. A value in the same row must come as a feature."
            )


def outside_support(program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
    """The rows outside each target's support, where that is the same for all latents."""
    blocks = rows.blocks(_SUPPORT_BLOCK)
    inside = [jax.device_get(_inside(program, block.columns)) for block in blocks]
    families, supports = program.analysis.families, program.analysis.supports
    return {
        target: (
            ~np.concatenate([part[target] for part in inside])[: len(rows.real)],
            f"{families[target].__name__} at site {name!r} needs {supports[target]} values",
        )
        for target, name in program.targets.items()
        if target not in (*program.analysis.moving_supports, *program.analysis.joint)
    }


def warn_of_gaps(program: Program, tasks: Ragged) -> None:
    """What a model with dependent targets cannot know or do exactly."""
    if program.series is None or not program.series.conditional:
        return
    owner = tasks.owner
    steps = np.where(np.diff(owner) == 0, np.diff(tasks.rows.times), np.nan)
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
    if not program.series.clocks and (skips := steps > _SKIP * usual).any():
        warn(
            f"The times skip in {count(len({*owner[1:][skips]}), 'task')}, first "
            f"{tasks.ids[owner[skips.argmax()]]}, but the model does not read the time, so "
            "it takes each row as the next step. Add a row with no target for each step."
        )
    require_imputable(program, tasks)
    if (gaps := _gaps(program, tasks)) and not is_gaussian_autoregression(program):
        warn(f"{gaps} Each is filled in from the rows before it alone, which is approximate.")


def require_imputable(program: Program, tasks: Ragged) -> None:
    if (gaps := _gaps(program, tasks)) and not can_impute(program):
        why = "the target has none or the model takes only whole numbers for it"
        why = f"the model has {stepwise_subject(program)}" if program.analysis.stepwise else why
        raise DataError(
            f"{gaps} No mean can fill a gap, as {why}. Drop those rows, or split the task at "
            "each gap."
        )


def _gaps(program: Program, tasks: Ragged) -> str | None:
    """A sentence on any rows that lack a lagged target, and come before one that has it."""
    if not program.analysis.lagged:
        return None
    owner, rows, last = tasks.owner, tasks.rows, np.zeros(len(tasks), int)
    last[owner[rows.real]] = np.flatnonzero(rows.real)
    if not (gaps := rows.incomplete & (np.arange(len(owner)) < last[owner])).any():
        return None
    first = tasks.ids[owner[gaps.argmax()]]
    return f"Later rows depend on {count(gaps.sum(), 'row')} with no target, first in task {first}."


def _subject(site: str | None) -> str:
    return "The likelihood" if site is None else f"Site {site!r}"


def _tolerance(program: Program) -> float:
    """An adaptive solver's steps may depend on the last time."""
    return 0.02 if program.analysis.has_solver else epsilon() ** 0.4


def _generic_point(program: Program) -> np.ndarray:
    return 0.3 + 0.2 * np.cos(np.arange(program.size))


def signature(program: Program) -> dict[str, str]:
    """What must match for a saved prior to belong to this model."""
    described = {name: f"latent {site.describe()}" for name, site in program.latents.items()}
    described |= {name: f"param {site.describe()}" for name, site in program.params.items()}
    described |= {k: f"row latent {list(x.shape)}" for k, x in program.model.row_latents.items()}
    families = program.analysis.families
    observed = {name: f"observed {families[k].__name__}" for k, name in program.targets.items()}
    return described | observed


def reference_values(program: Program, phi: np.ndarray) -> np.ndarray | None:
    """Log-likelihoods of made-up rows, by which a saved file recognises its model's function.

    The features span several orders of magnitude. It reuses the code of `require_independent_rows`.
    """
    if program.traits.builtin:
        return None
    n, columns = _MADE_UP_SERIES if program.series else _MADE_UP, {}
    sizes = np.arange(1.0, n + 1) / 4 if program.series else np.geomspace(0.1, 3000, n)
    for i, (name, column) in enumerate(jax.device_get(program.model.example(n)).items()):
        whole = program.model.arguments[name].whole
        columns[name] = (column.T * (sizes * (1 + i / 7) + whole)).T.astype(column.dtype)
    rows = Rows(columns, {target: np.zeros(n, bool) for target in program.model.observed})
    z, phi, block = _generic_point(program), np.asarray(phi), next(_blocks(rows))
    if program.series or program.analysis.stepwise:
        return np.asarray(_as_series(program, z, phi, rows), float)
    alone = np.asarray(_together_and_alone(program, None, z, phi, block), float)[-1]
    return alone.reshape(-1, len(block.real))[:, :_MADE_UP]


def _blocks(rows: Rows) -> Iterator[Rows]:
    return rows.blocks(int(np.clip(_BLOCK_NUMBERS // rows.row_size, *_BLOCKS)))


def _at_extreme_levels(program: Program, z: Array, phi: Array) -> Iterator[Values]:
    """The sites' values, with any discrete latents at their first and then their last level."""
    sites = program.latents.discrete
    for level in (0, -1) if sites else (0,):
        discrete = {k: jnp.full(s.shape, (s.levels or ())[level]) for k, s in sites.items()}
        yield program.values(z, phi, discrete)


def _all_seen(program: Program, values: Values, rows: Rows) -> Rows:
    """A row to predict has no target, so it gets a possible one."""
    columns = dict(rows.columns)
    for target, fn in program.distributions(values, columns).items():
        given = columns[target]
        possible = corrected(fn).support.feasible_like(given).astype(given.dtype)
        columns[target] = jnp.where(rows.seen[target], given.T, possible.T).T
    return Rows(columns, jax.tree.map(jnp.ones_like, rows.seen))


def _by_row(
    program: Program, site: str | None, values: Values, columns: Columns, at: Rows
) -> Array:
    if site is None:
        return log_densities(program, values, columns, at)
    found = deterministic(program, values, columns)[site] * 1.0
    by_row = program.analysis.deterministic[site][:1] == (-1,)
    return found.reshape(len(at.real) if by_row else 1, -1).sum(axis=1) + jnp.zeros(len(at.real))


@jit(0, 1)
def _together_and_alone(
    program: Program, site: str | None, z: Array, phi: Array, rows: Rows
) -> Array:
    """The rows' log-likelihoods as one task, as one task in reverse, and each by itself."""

    def at(values: Values) -> Array:
        whole, order = _all_seen(program, values, rows), jnp.arange(len(rows.real))
        terms = jax.vmap(lambda rows: _by_row(program, site, values, rows.columns, rows))
        forward, backward = terms(whole.at(jnp.stack([order, order[::-1]])))
        return jnp.stack([forward, backward[::-1], terms(whole.at(order[:, None]))[:, 0]])

    return jnp.hstack([*map(at, _at_extreme_levels(program, z, phi))])


@jit(0)
def _as_series(program: Program, z: Array, phi: Array, rows: Rows) -> Array:
    values = next(_at_extreme_levels(program, z, phi))
    whole = _all_seen(program, values, rows)
    if program.analysis.stepwise:
        return program.log_likelihood(values, whole)
    return log_densities(program, values, rows.columns, whole)


@jit(0)
def _whole_and_by_step(program: Program, z: Array, phi: Array, rows: Rows) -> tuple[Array, Array]:
    *_, values = _at_extreme_levels(program, z, phi)
    return jax.vmap(lambda x: whole_and_by_step(program, values, _all_seen(program, values, x)))(
        rows
    )


@jit(0, 1)
def _whole_and_cut(
    program: Program, site: str | None, z: Array, phi: Array, rows: Rows, sizes: Array
) -> Array:
    """The rows' log-likelihoods up to each cut; and those when the model is given no later row,
    another target at the cut, and other padding. Led by (2, task, cut, row).
    """
    *_, values = _at_extreme_levels(program, z, phi)
    series, width = program.series, rows.real.shape[1]
    assert series is not None

    def one(rows: Rows, size: Array, cut: Array) -> Array:
        slot = jnp.arange(width + 1)
        at = rows.at(jnp.minimum(slot, cut)).masked(slot <= cut)
        at = at._replace(columns=series.advanced(at.columns, 3 * (slot - cut)))
        other = jnp.where(slot < cut, slot, (cut + 1) % size)
        columns = at.columns | {k: rows.columns[k][other] for k in program.targets}
        whole = _by_row(program, site, values, rows.columns, rows)
        short = _by_row(program, site, values, columns, at)[:width]
        return jnp.where(slot[:width] <= cut, jnp.stack([whole, short]), 0.0)

    cuts = sizes[:, None] * jnp.arange(4) // 4
    return jax.vmap(jax.vmap(one, (None, None, 0), 1), out_axes=1)(rows, sizes, cuts)


@jit(0)
def _inside(program: Program, columns: Columns) -> dict[str, Array]:
    found = {}
    for target, fn in program.distributions(placeholder(program), columns).items():
        if target not in program.analysis.joint:
            inside = corrected(fn).support.check(columns[target])
            found[target] = inside.reshape(_SUPPORT_BLOCK, -1).all(axis=1)
    return found
