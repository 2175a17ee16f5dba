"""Predicting query rows from beliefs. Rows go through compiled code in tiles of one task each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import Chunk, blocks, chunk_length, map_tasks
from ..data.screening import warn_of_extrapolation
from ..data.table import by_row
from ..data.tasks import Ragged, Rows
from ..distributions import CLASSES, COMMON, draw, each, first
from ..errors import DataError, ModelError, count, listing, require_choice, require_level, warn
from ..inference.results import Belief
from ..kernels.axes import take
from ..methods.base import Method, State, shared_params
from ..model.program import Program
from ..model.rules import require_independent_rows, require_no_later_rows, require_predictable
from ..model.sites import headline
from . import components
from .learned import Learned
from .mixture import DRAWS, Mixture, average_density
from .query import ASKED, Query, conditioned, map_series, merged

MAX_DRAWN = 2**30  # numbers in one array of draws
_NOTICEABLE = 0.03  # nats


def predict(
    learned: Learned, query: Query, level: float | None, target: Any, seed: int
) -> dict[str, np.ndarray]:
    """The columns of `predict`, in the user's units."""
    if level is not None:
        require_level(level)
    levels = None if level is None else np.array([0.5, (1 - level) / 2, (1 + level) / 2])
    argument = target_argument(learned, target)
    rows, complete = _rows(learned, query)
    observed = argument in learned.program.targets
    compiled = partial(learned.bind(_predict if observed else _derive), argument, levels, seed)
    sampled = learned.program.analysis.families.get(argument) not in COMMON
    found = _map_rows(compiled, learned, query, rows, argument, seed, None, DRAWS * sampled)
    (shift, scale), seen = learned.schema.units(), rows.seen.get(argument, False)
    log_prob, columns = found.pop("log_prob", np.zeros(0)), {}
    if len(unreliable := np.flatnonzero(seen & found.get("unreliable", False))):
        ratios = _evidence_ratios(learned, query, _only(rows, argument), unreliable)
        better = np.isfinite(ratios) & ~(np.abs(ratios - log_prob[unreliable]) < _NOTICEABLE)
        log_prob[unreliable[better]] = ratios[better]
    for name in ("mean", "median", "sd", "lower", "upper"):
        if name in found:
            values = found[name].astype(float) * scale + shift * (name != "sd")
            for at in np.ndindex(values.shape[1:]):
                columns[f"{name}{list(at) if at else ''}"] = values[:, *at]
    if classes := learned.schema.classes():
        found["p"] = np.stack([1 - found["mean"], found["mean"]], axis=1)
    if "p" in found:
        labels = classes or range(found["p"].shape[1])
        columns |= {f"p_{label}": p for label, p in zip(labels, found["p"].T.astype(float))}
    if (undefined := complete & np.isnan(np.column_stack([*columns.values()])).any(axis=1)).any():
        warn(
            f"The prediction is undefined (NaN) for {count(undefined.sum(), 'row')}, first "
            f"{query.table.where(np.argmax(undefined))}: the model fails there, or its "
            "distribution has no mean."
        )
    if observed and learned.schema.sources[argument][0] in query.table:
        columns["log_prob"] = np.where(seen, log_prob - np.log(scale), np.nan)
    return {name: np.where(complete, values, np.nan) for name, values in columns.items()}


def _evidence_ratios(learned: Learned, query: Query, rows: Rows, chosen: np.ndarray) -> np.ndarray:
    """`log p(given, row) - log p(given)`, whose first term places its atoms at the row."""
    given = query.given or Ragged(rows.at(slice(0)), np.zeros(0, int), pd.RangeIndex(0))
    n = len(given) + 1 if query.attributes is None else len(query.attributes)
    sizes = np.pad(given.sizes, (0, n - len(given)))
    given = Ragged(given.rows, sizes, pd.RangeIndex(n), query.attributes)
    which = query.which[chosen] % len(given)
    # A few at a time go through the code that is already compiled for the fewest tasks.
    step = 4 if len(chosen) < 256 else 1024

    def evidence(tasks: Callable[[np.ndarray], Ragged], n: int) -> np.ndarray:
        batches = np.split(np.arange(n), range(step, n, step))
        return np.concatenate([learned.adapt(tasks(batch)).log_evidence for batch in batches])

    def joined(batch: np.ndarray) -> Ragged:
        ids = pd.RangeIndex(len(batch))
        held = replace(given.take(which[batch]), ids=ids)
        return held.join(replace(held, rows=rows.at(chosen[batch]), sizes=np.ones(len(batch), int)))

    before, informed = np.zeros(len(given)), np.unique(which[given.sizes[which] > 0])
    if len(informed):
        before[informed] = evidence(lambda batch: given.take(informed[batch]), len(informed))
    return evidence(joined, len(chosen)) - before[which]


def _only(rows: Rows, target: str) -> Rows:
    return Rows(rows.columns, {name: seen & (name == target) for name, seen in rows.seen.items()})


def sample_predictive(learned: Learned, query: Query, n: int, target: Any, seed: int) -> np.ndarray:
    """Draws led by (draw, row). The rows of a task share each draw of its latents."""
    require_drawable(n * len(query.table))
    argument = target_argument(learned, target)
    rows, complete = _rows(learned, query)
    compiled = partial(learned.bind(_sample), argument, n, seed)
    draws = _map_rows(compiled, learned, query, rows, argument, seed, n, n)
    if (units := learned.schema.units()) != (0.0, 1.0):
        draws = draws.astype(float) * units[1] + units[0]
    if (undefined := complete & by_row(np.isnan(draws))).any():
        warn(
            f"Some draws are undefined (NaN) for {count(undefined.sum(), 'row')}, first "
            f"{query.table.where(np.argmax(undefined))}: the model fails at their latents."
        )
    if not complete.all():
        draws = np.where(complete, draws.T, np.nan).T
    return np.moveaxis(draws, 1, 0)


def require_drawable(numbers: int) -> None:
    if numbers > MAX_DRAWN:
        raise ModelError(
            f"That is {numbers:,} drawn numbers; the limit is {MAX_DRAWN:,}. Ask for fewer draws."
        )


def target_argument(learned: Learned, target: Any) -> str:
    """The model's argument for a target named by its column, argument or site; or a
    deterministic site.
    """
    targets = learned.program.targets
    if target is None:
        if len(targets) > 1:
            raise ModelError(f"The model observes {listing(targets)}. Name one with target=.")
        return next(iter(targets))
    names = {name: name for name in learned.program.analysis.deterministic}
    names |= {site: argument for argument, site in targets.items()} | {k: k for k in targets}
    names |= {learned.schema.sources[argument][0]: argument for argument in targets}
    require_choice("target", target, names)
    return names[target]


def _rows(learned: Learned, query: Query) -> tuple[Rows, np.ndarray]:
    schema, program, table = learned.schema.knowing(query.given), learned.program, query.table
    require_predictable(program)
    rows, complete = schema.rows(program, table)
    if not complete.all():
        features = (k for k in schema.sources if k not in program.targets)
        cause = schema.cause(table, [name for k in features for name in schema.sources[k]])
        if not complete.any() and schema.unseen(table):
            raise DataError(f"No row can be predicted: every row has {cause}.")
        kind = "a missing or unknown" if schema.unseen(table) else "a missing"
        warn(
            f"Predictions are NaN for {count((~complete).sum(), 'row')} with {kind} feature, "
            f"first {table.where(np.argmin(complete))}. The rows have {cause}."
        )
    warn_of_extrapolation(schema.read, table, learned.ranges)
    return rows, complete


def _map_rows(
    compiled: Callable[..., Any],
    learned: Learned,
    query: Query,
    rows: Rows,
    target: str,
    seed: int,
    n: int | None,
    cost: int,
) -> Any:
    """Run `compiled` on the query's rows, together with whatever rows they depend on."""
    program, per_row = learned.program, learned.row_cost + cost
    site = None if target in program.targets else target
    if program.series:
        found = merged(learned, query, rows)
        if site:
            require_no_later_rows(program, found[0], learned.params, site)
        return map_series(compiled, query, found, per_row)
    if program.analysis.may_couple:  # in a way that the training rows did not show
        require_independent_rows(program, rows, learned.params, site)
    return map_tiles(compiled, query, conditioned(learned, query, rows, seed, n), per_row)


def map_tiles(compiled: Callable[..., Any], query: Query, rows: Rows, per_row: int) -> Any:
    """Run `compiled(beliefs, rows, task, tile)` on tiles of one task's rows each."""
    owner = query.owner
    order, sizes = np.argsort(owner, kind="stable"), np.bincount(owner)
    typical, many = len(owner) / np.count_nonzero(sizes), len(owner) > 2**12
    width = 1 if many and typical < 3 else 32 if many and typical > 48 else 8
    tiles = -(-sizes // width)
    task = np.repeat(np.arange(len(sizes)), tiles)
    within = (np.arange(len(task)) - (np.cumsum(tiles) - tiles)[task])[:, None] * width
    within = within + np.arange(width)
    real = within < sizes[task, None]
    source = order[(np.cumsum(sizes) - sizes)[task, None] + np.where(real, within, 0)]
    per_row = max(per_row, rows.row_size)

    def parts() -> Iterator[Chunk]:
        for index in blocks(np.arange(len(task)), chunk_length(len(task), width * per_row)):
            beliefs = take(query.beliefs, query.which[source[index, 0]])
            yield Chunk(index, (beliefs, rows.at(source[index]), task[index]))

    found = map_tasks(lambda chunk: compiled(*chunk.rows, chunk.places), parts(), len(task))
    back = np.argsort(order)
    return jax.tree.map(lambda leaf: leaf[real][back], found)


@partial(jax.jit, static_argnums=(0, 1, 3))
def _predict(
    method: Method,
    program: Program,
    state: State,
    target: str,
    levels: Array | None,
    seed: int,
    *tiles: Any,
) -> dict[str, Array]:
    key = jax.random.key(seed)

    def one(belief: Belief, rows: Rows, *_: Array) -> dict[str, Array]:
        parts = components.predictive(method, program, state, belief, rows, target, key)
        rows = rows.columns.get(ASKED, rows)
        mixture = Mixture(*parts, (observed := rows.columns[target]).shape)
        if program.targets[target] in program.weighted_sites and not program.series:
            values = method.atoms(program, state, belief, key).values
            shared, own = program.shared(shared_params(state)), _only(rows, target)
            densities = jax.vmap(lambda v: program.log_likelihood(shared | v, own))(values)
        else:
            densities = mixture.log_densities(observed, rows.seen[target])
        log_prob, sample_size = average_density(mixture.log_weights, densities)
        # A ratio of evidences would leave out the queried rows that this one depends on.
        unreliable = not program.series and method.low_sample_size(program, belief, sample_size)
        found = {"log_prob": log_prob, "unreliable": jnp.broadcast_to(unreliable, log_prob.shape)}
        if isinstance(first(mixture.components), CLASSES):
            if observed.ndim > 1:
                raise DataError("predict needs one class in each row of a categorical target.")
            probs = mixture.expect(lambda fn: fn.probs)
            return found | {"p": jnp.broadcast_to(probs, (len(observed), probs.shape[-1]))}
        mean, sd = mixture.moments(key)
        found |= {"mean": mean, "sd": sd}
        if levels is not None:
            quantiles = mixture.quantiles(levels.astype(mean.dtype), mean, sd, key)
            found |= dict(zip(("median", "lower", "upper"), quantiles))
        return found

    with _naming_site(program, target):
        return jax.vmap(one)(*tiles)


@partial(jax.jit, static_argnums=(0, 1, 3))
def _derive(
    method: Method, program: Program, state: State, site: str, levels: Any, seed: int, *tiles: Any
) -> dict[str, Array]:
    """`_predict` for a deterministic site."""

    def one(belief: Belief, rows: Rows, *_: Array) -> dict[str, Array]:
        key = jax.random.key(seed)
        log_weights, values = components.deterministic(
            method, program, state, belief, rows, site, key
        )
        weights = jnp.broadcast_to(jnp.exp(log_weights), values.T.shape).T
        values = jnp.where(weights > 0, values, 0.0)
        mean = (weights * values).sum(axis=0)
        found = {"mean": mean, "sd": jnp.sqrt((weights * (values - mean) ** 2).sum(axis=0))}
        if levels is not None:
            values, weights = jax.lax.sort((values, weights), dimension=0)
            ranks = jax.vmap(lambda level: (weights.cumsum(axis=0) < level).sum(axis=0))(levels)
            quantiles = jnp.take_along_axis(values, ranks.clip(max=len(values) - 1), axis=0)
            found |= dict(zip(("median", "lower", "upper"), quantiles))
        return found

    return jax.vmap(one)(*tiles)


@partial(jax.jit, static_argnums=(0, 1, 3, 4))
def _sample(
    method: Method, program: Program, state: State, target: str, n: int, seed: int, *tiles: Any
) -> Array:
    by_task, by_tile = jax.random.split(jax.random.key(seed))

    def one(belief: Belief, rows: Rows, task: Array, tile: Array) -> Array:
        key = jax.random.fold_in(by_task, task)
        fns = components.joint_predictive(method, program, state, belief, rows, target, key, n)
        if isinstance(fns, jax.Array):
            return jnp.moveaxis(fns, 0, 1)
        keys = jax.random.split(jax.random.fold_in(by_tile, tile), n)
        return each(partial(draw, shape=rows.columns[target].shape), fns, keys, out_axes=1)

    with _naming_site(program, target):
        return jax.vmap(one)(*tiles)


@contextmanager
def _naming_site(program: Program, target: str) -> Iterator[None]:
    """A distribution may lack what a prediction needs in more ways than can be listed."""
    try:
        yield
    except (DataError, ModelError):
        raise
    except Exception as error:
        if target not in program.targets:
            raise
        raise ModelError(
            f"The {program.analysis.families[target].__name__} distribution at site "
            f"{program.targets[target]!r} cannot be predicted: {headline(error)}"
        ) from error
