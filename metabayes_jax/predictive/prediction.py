"""The columns of `predict`: of a new observation, an expected value or a deterministic site."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..distributions import CLASSES, COMMON, first
from ..errors import (
    DataError,
    ModelError,
    count,
    require_finite,
    require_level,
    require_probability,
    suggestion,
    warn,
)
from ..kernels.axes import AnyArray, mapped, merge_axes, namespace, take
from ..methods.predictor import Predictor
from ..model.filtering import last_seen
from ..runtime.compilation import SMALL_ROWS, jit
from ..runtime.threads import on_one_cpu
from . import paths, targets
from .learned import Fit, Learned
from .mixture import DRAWS, Mixture, average_density
from .one_step import DEGENERATE, one_step_ahead
from .query import Query, query_rows
from .reduction import LEAST_TAIL, NORMAL, binned, is_normal, normal_quantiles
from .summaries import by_component
from .tiles import Tile, Work, map_rows, naming_site

_NOTICEABLE = 0.03  # nats
_LARGE = 512  # numbers for each row


class PredictOptions(NamedTuple):
    """The options of `predict`."""

    level: float | None = 0.9
    quantiles: Sequence[float] | float = ()
    above: Hashable = None
    noise: bool = True
    target: Hashable = None
    seed: int = 0
    sequential: bool = False

    @property
    def levels(self) -> dict[str, float]:
        """The probability of each column that is a quantile."""
        found = {}
        if (level := self.level) is not None:
            require_level(level)
            found = {"median": 0.5, "lower": (1 - level) / 2, "upper": (1 + level) / 2}
        given = [*self.quantiles] if isinstance(self.quantiles, Iterable) else [self.quantiles]
        for q in given:
            require_probability("Each of quantiles", q)
        return found | {f"q{float(q):.12g}": float(q) for q in given}


class _Question(NamedTuple):
    """What `_predict` is compiled for."""

    name: str
    observed: bool = False  # a new observation, and not an expected value or a deterministic site
    scored: bool = False  # with its log-density
    quick: bool = False  # with the quantiles of `reduction.py`
    searching: bool = False  # by `Predictor.for_search`
    reweighted: bool = False  # by the query's earlier targets in a time series


def predict(learned: Learned, query: Query, options: PredictOptions) -> dict[str, np.ndarray]:
    """The columns of `predict`, in the user's units."""
    return predict_rows(learned, query, *query_rows(learned, query, noise=options.noise), options)


def predict_rows(
    learned: Learned,
    query: Query,
    rows: Rows,
    complete: np.ndarray,
    options: PredictOptions,
    reweighted: bool = False,
) -> dict[str, np.ndarray]:
    """If `reweighted`, it is by `one_step_ahead`, and adds that function's flag."""
    schema, levels = learned.schema, options.levels
    argument, (shift, scale) = learned.target_argument(options.target), schema.units[:2]
    observed = options.noise and argument in learned.program.targets
    above = _thresholds(learned, query.table, options.above)
    thresholds = None if above is None else (np.nan_to_num(above) - shift) / scale
    probabilities = np.array([*levels.values()]) if levels else None
    extreme = any(min(p, 1 - p) < LEAST_TAIL * 0.999 for p in levels.values())
    many = len(query.table) > SMALL_ROWS
    # Without a target there is no density to find, but a few rows are not worth compiling again.
    scored = observed and (not many or bool(rows.seen[argument].any()))
    family = learned.program.analysis.families.get(argument)
    quick = many and bool(levels) and not (extreme or learned.program.series)
    cost = DRAWS * (family not in COMMON)
    if quick and _one_at_a_time(learned.row_cost):  # so that a call can take more tiles
        cost -= learned.row_cost * 3 // 4
    bound = partial(_predict, learned.on_device, probabilities, options.seed)
    compiled = partial(bound, _Question(argument, observed, scored, quick, False, reweighted))
    exact = partial(bound, _Question(argument, observed, scored))
    with learned.effort(query.size, loops=quick and family not in NORMAL):
        work = Work(argument, options.seed, cost, None, options.sequential, reweighted)
        found = map_rows(compiled, learned, query, rows, work, thresholds, exact)
    seen, log_prob = rows.seen.get(argument, False), found.pop("log_prob", np.zeros(len(complete)))
    if len(unreliable := np.flatnonzero(seen & found.get("unreliable", False))):
        ratios = _evidence_ratios(learned, query, rows.only(argument), unreliable)
        better = np.isfinite(ratios) & ~(np.abs(ratios - log_prob[unreliable]) < _NOTICEABLE)
        log_prob[unreliable[better]] = ratios[better]
    row_latent = learned.program.model.row_latents.get(argument)
    if "p" in found and (scores := schema.units.scores) is not None:
        found |= _of_points(found["p"].T, scores[:, None], probabilities, above)
    elif "p" in found and not row_latent and (above is not None or np.size(options.quantiles)):
        raise ModelError("Classes without an order have no quantiles=, and nothing is above=.")
    columns = _columns(found, [*levels], shift, scale)
    if (classes := schema.units.classes) and schema.units.scores is None:
        found["p"] = np.stack([1 - found["mean"], found["mean"]], axis=1)
    if "p" in found:
        labels = classes or (row_latent and row_latent.levels) or range(found["p"].shape[1])
        columns |= {f"p_{label}": p for label, p in zip(labels, found["p"].T.astype(float))}
    if (undefined := complete & np.isnan(np.column_stack([*columns.values()])).any(axis=1)).any():
        warn(
            f"The prediction is undefined (NaN) for {count(undefined.sum(), 'row')}, first "
            f"{query.table.where(np.argmax(undefined))}: the model fails there, or its "
            "distribution has no mean."
        )
    if above is not None:
        if not observed:
            warn_if_certain(learned, found["sd"][complete])
        chances = np.where(np.isnan(above), np.nan, found["p_above"].T.astype(float).clip(0, 1))
        if (taken := by_component("p_above", chances.T)).keys() & columns.keys():
            raise ModelError("A class is called 'above', so its column would be p_above too.")
        columns |= taken
    if observed and schema.sources[argument][0] in query.table:
        jacobian = rows.density_weights * np.log(scale)
        columns["log_prob"] = np.where(seen, log_prob - jacobian, np.nan)
    columns = {name: np.where(complete, values, np.nan) for name, values in columns.items()}
    return columns | {DEGENERATE: found[DEGENERATE]} if reweighted else columns


def warn_if_certain(learned: Learned, sd: np.ndarray) -> None:
    if sd.size and not sd.any():
        warn(
            f"{type(learned.method).__name__} has no uncertainty about these values, so every "
            "chance is 0 or 1. For chances that hold, use a Bayesian method."
        )


def searched_means(learned: Learned, query: Query, rows: Rows, name: str, seed: int) -> np.ndarray:
    """The posterior mean of what a search for the best row goes by."""
    compiled = partial(_predict, learned.on_device, None, seed, _Question(name, searching=True))
    shift, scale = learned.schema.units[:2]
    return map_rows(compiled, learned, query, rows, Work(name, seed))["mean"] * scale + shift


def _columns(
    found: dict[str, np.ndarray], names: list[str], shift: float, scale: float
) -> dict[str, np.ndarray]:
    if "mean" not in found:
        return {}
    named = found | (dict(zip(names, found["quantiles"].swapaxes(0, 1))) if names else {})
    columns: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(["mean", *{"median"} & {*names}, "sd", *names]):
        columns |= by_component(name, named[name].astype(float) * scale + shift * (name != "sd"))
    return columns


def _thresholds(learned: Learned, table: Table, above: Hashable) -> np.ndarray | None:
    """Each row's, from a number, a column's name or the label of an ordered class."""
    if above is None:
        return None
    scores, labels = learned.schema.units.scores, learned.schema.units.classes or []
    if scores is not None and isinstance(above, Hashable) and above in labels:
        return np.full(len(table), scores[labels.index(above)])
    if isinstance(above, numbers.Real) or not isinstance(above, Hashable):
        require_finite("above", above, "a number, or the name of a column")
        return np.full(len(table), above, float)
    if scores is not None and above not in table:
        raise ModelError(
            f"above is {above!r}, which is no level or column. {suggestion(above, labels)}"
        )
    if (missing := np.isnan(values := table.numbers(above).astype(float))).ndim > 1:
        raise DataError(f"above needs one number in each row of {above!r}.")
    if missing.any():
        warn(
            f"p_above is NaN for {count(missing.sum(), 'row')} with no {above!r}, first "
            f"{table.where(np.argmax(missing))}."
        )
    return values


def _evidence_ratios(learned: Learned, query: Query, rows: Rows, chosen: np.ndarray) -> np.ndarray:
    """`log p(given, row) - log p(given)`, whose first term places its atoms at the row."""
    beliefs, which = np.unique(query.which[chosen], return_inverse=True)
    attributes, series = take(query.attributes, beliefs), learned.program.series
    given = replace(query.held(beliefs, rows), attributes=attributes, series=series)
    # One at a time, a few go through the code that is compiled for a single task.
    step = 1 if len(chosen) < 256 else 1024

    def evidence(tasks: Callable[[np.ndarray], Ragged], n: int) -> np.ndarray:
        batches = np.split(np.arange(n), range(step, n, step))
        return np.concatenate([learned.adapt(tasks(batch)).log_evidence for batch in batches])

    def joined(batch: np.ndarray) -> Ragged:
        held = replace(given.take(which[batch]), ids=pd.RangeIndex(len(batch)))
        return held.join(replace(held, rows=rows.at(chosen[batch]), sizes=np.ones(len(batch), int)))

    before, informed = np.zeros(len(given)), np.flatnonzero(given.sizes)
    if len(informed):
        before[informed] = evidence(lambda batch: given.take(informed[batch]), len(informed))
    return evidence(joined, len(chosen)) - before[which]


@jit(3)
def _predict(
    fit: Fit, levels: Array | None, seed: int, question: _Question, tiles: Tile
) -> dict[str, Array]:
    (name, observed, scored, quick, searching, reweighted), key = question, jax.random.key(seed)
    latent = fit.program.model.row_latents.get(name)

    def described(mixture: Mixture, above: AnyArray | None) -> dict[str, Any]:
        if not isinstance(first(mixture.components), CLASSES):
            return _of_mixture(mixture, quick, levels, above, key)
        if len(shape := mixture.shape) > 1:
            raise DataError("predict needs one class in each row of a categorical target.")
        return {"p": mixture.expect(lambda fn: (fn.probs + jnp.zeros((*shape, 1))).T).T}

    def one(tile: Tile) -> dict[str, Any]:
        predictor, above = fit.predictor(tile.belief), tile.extra
        if reweighted:
            return one_step_ahead(predictor, tile, name, key, described)
        predictor = predictor.for_search() if searching else predictor
        answer = targets.predictive if observed else targets.expected
        log_weights, values = answer(predictor, tile.rows, name, key)
        if isinstance(values, jax.Array):
            weights = jnp.broadcast_to(jnp.exp(log_weights), values.T.shape).T
            if not (latent and latent.levels and math.prod(latent.shape) == 1):
                return _of_points(weights, jnp.where(weights > 0, values, 0.0), levels, above)
            values, weights = (x.reshape(len(x), -1) for x in (values, weights))
            chances = weights[..., None] * (values[..., None] == np.array(latent.levels))
            return _of_points(weights, values, levels, above) | {"p": chances.sum(axis=0)}
        mixture = Mixture(log_weights, values, tile.rows.columns[name].shape)
        found = _scores(predictor, mixture, tile, name, key) if scored else {}
        return found | described(mixture, above)

    with naming_site(fit.program, name):
        in_turn = _one_at_a_time(fit.row_cost) and len(tiles.task) > 1
        found = jax.lax.map(one, tiles) if in_turn else mapped(one, tiles)
        if bins := found.pop("bins", None):  # they are small, and so are inverted all at once
            quantiles, doubtful = merge_axes(bins).quantiles(levels, key)
            found["quantiles"] = quantiles.T.reshape(*found["mean"].shape, -1)
            found["doubtful"] = doubtful.reshape(found["mean"].shape)
    return found


def _scores(
    predictor: Predictor, mixture: Mixture, tile: Tile, target: str, key: Array
) -> dict[str, Array]:
    """Each row's log-density, and whether it rests on too few atoms."""
    program, rows, log_weights = predictor.program, tile.targets.only(target), mixture.log_weights
    weighted = program.targets[target] in program.analysis.weighted_sites
    if (weighted or program.analysis.row_latents) and not program.series:
        params, (log_weights, values) = predictor.params, predictor.atoms(key)
        densities = jax.vmap(lambda point: program.log_likelihood(params | point, rows))(values)
    else:
        densities = mixture.log_densities(rows.columns[target], rows.seen[target], rows.sides)
    # A ratio of evidences would leave out any queried rows that this one depends on.
    has_ratio: Array | bool = not program.series
    if program.analysis.row_latents and program.series:
        by_filter, applies = paths.log_densities(predictor, tile.rows, rows, key)
        densities = jnp.where(applies, by_filter, densities)
        is_past = jnp.arange(len(applies)) < last_seen(tile.rows)
        has_ratio = is_past & ~tile.rows.seen[target]
    log_prob, sample_size = average_density(log_weights, densities)
    unreliable = has_ratio & predictor.poorly_sampled(sample_size)
    return {"log_prob": log_prob, "unreliable": jnp.broadcast_to(unreliable, log_prob.shape)}


def _of_mixture(
    mixture: Mixture, quick: bool, levels: Array | None, above: AnyArray | None, key: Array
) -> dict[str, Any]:
    mean, sd = mixture.moments(key)
    found: dict[str, Any] = {"mean": mean, "sd": sd}
    if quick and levels is not None and is_normal(mixture):
        found["quantiles"] = normal_quantiles(mixture, levels).T
        found["doubtful"] = ~jnp.isfinite(found["quantiles"]).all(axis=1)
    elif quick and (bins := binned(mixture, sd)):
        found["bins"] = bins
    elif levels is not None:
        quantiles = mixture.quantiles(levels.astype(mean.dtype), mean, sd, key)
        found["quantiles"] = quantiles.swapaxes(0, 1)
    if above is not None:
        found["p_above"] = mixture.survival(jnp.broadcast_to(above, mean.T.shape).T, key)
    return found


def _one_at_a_time(row_cost: int) -> bool:
    """A CPU takes large mixtures tile by tile. Each then fits in its cache, and a row that takes
    many steps delays few others.
    """
    return on_one_cpu() and row_cost >= _LARGE


def _of_points(
    weights: AnyArray, values: AnyArray, levels: AnyArray | None, above: AnyArray | None
) -> dict[str, AnyArray]:
    """Of weighted points, led by (point, row)."""
    xp = namespace([weights, values])
    weights, values = xp.broadcast_arrays(weights, values)
    mean = (weights * values).sum(axis=0)
    found = {"mean": mean, "sd": xp.sqrt((weights * (values - mean) ** 2).sum(axis=0))}
    if above is not None:
        found["p_above"] = (weights * (values > xp.broadcast_to(above, mean.T.shape).T)).sum(axis=0)
    if levels is not None:
        order = xp.argsort(values, axis=0)
        mass = xp.take_along_axis(weights, order, axis=0).cumsum(axis=0)
        ranks = (mass < levels.reshape(-1, *[1] * mass.ndim)).sum(axis=1).clip(max=len(mass) - 1)
        chosen = xp.take_along_axis(order, ranks, axis=0)
        found["quantiles"] = xp.take_along_axis(values, chosen, axis=0).swapaxes(0, 1)
    return found
