"""`total`: weighted sums of rows, from joint draws."""

from collections.abc import Hashable, Iterator
from functools import partial

import jax
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from ..data.chunks import blocks
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, require_finite
from ..kernels.normal_points import sobol_normal
from ..methods.predictor import Columns
from ..runtime.compilation import jit
from .decisions import FEWER_DRAWS, draw_expected, joint_draw_count
from .draws import joint_draws
from .learned import Fit, Learned
from .prediction import PredictOptions, predict_rows, warn_if_certain
from .query import Query, query_rows

_BLOCK, _ENOUGH_DRAWS = 8, 256  # rows averaged at once; fewer draws give only a mean and an SD
_Parts = Iterator[Float[np.ndarray, "row draw"]]


def total(
    learned: Learned,
    query: Query,
    group: np.ndarray,
    weights: Hashable | ArrayLike,
    population: bool,
    options: PredictOptions,
) -> dict[str, np.ndarray]:
    """The columns of `total`, in the user's units. A row with no prediction makes its sum NaN."""
    levels, argument = options.levels, learned.target_argument(options.target)
    if options.above is not None:
        require_finite("above", options.above, "a number")
    rows, complete = query_rows(learned, query, noise=options.noise and not population)
    if rows.columns.get(argument, complete).ndim > 1:
        raise ModelError(f"{argument!r} has several numbers in a row, so its rows have no total.")
    places = group, np.arange(len(group))
    sums = sparse.csr_array((_weights(query.table, weights), places))[:, complete]
    if population:
        draws = sums @ _population(learned, query, rows, argument)[complete]
        draws = draws if draws.shape[1] >= _ENOUGH_DRAWS else _as_normal(draws)
        mean = draws.mean(axis=1)
    else:
        draws = np.hstack([sums @ part for part in _joint(learned, query, rows, complete, options)])
        exact = options._replace(level=None, quantiles=(), above=None)
        means = predict_rows(learned, query, rows, complete, exact).get("mean")
        if means is None:
            raise ModelError("Classes without an order have no total.")
        mean = sums @ means[complete]
    found = {"mean": mean, "median": mean, "sd": draws.std(axis=1)}
    found |= dict(zip(levels, np.quantile(draws, [*levels.values()], axis=1)))
    if "median" not in levels:
        del found["median"]
    if options.above is not None:
        warn_if_certain(learned, found["sd"])
        found["p_above"] = (draws > options.above).mean(axis=1)
    whole = np.bincount(group, ~complete) == 0
    return {"rows": np.bincount(group)} | {k: np.where(whole, x, np.nan) for k, x in found.items()}


def _weights(table: Table, weights: Hashable | ArrayLike) -> np.ndarray:
    """From a column's name, or a number for each row."""
    if weights is None:
        return np.ones(len(table))
    if isinstance(weights, Hashable) and not isinstance(weights, tuple):
        values = table.numbers(weights)
    else:
        if isinstance(weights, pd.Series) and _same_labels(weights.index, table.index):
            weights = weights.loc[table.index]
        if (n := len(values := np.atleast_1d(np.asarray(weights)))) != len(table):
            raise DataError(f"weights has {count(n, 'value')} for {count(len(table), 'row')}.")
        values = Table.of(pd.DataFrame({"weights": [*values]}), None).numbers("weights")
    if values.ndim > 1:
        raise DataError("weights must be one number for each row.")
    if (missing := np.isnan(values := values.astype(float))).any():
        raise DataError(f"The weight of {table.where(np.argmax(missing))} is missing. Give it 0.")
    return values


def _same_labels(first: pd.Index, second: pd.Index) -> bool:
    return first.is_unique and second.is_unique and first.symmetric_difference(second).empty


def _joint(
    learned: Learned, query: Query, rows: Rows, complete: np.ndarray, options: PredictOptions
) -> _Parts:
    """Batches of draws of the complete rows."""
    argument, units = learned.target_argument(options.target), learned.schema.units
    n = joint_draw_count(learned, query)
    if options.noise:
        parts = joint_draws(learned, query, rows, complete, argument, n, options.seed)
        return (draws[complete].astype(float) for _, draws in parts)
    asked = np.flatnonzero(complete)
    expected = draw_expected(learned, query, rows, asked, argument, n, options.seed)
    return (draws.astype(float) * units.scale + units.shift for _, draws, _ in expected)


def _population(learned: Learned, query: Query, rows: Rows, target: str) -> np.ndarray:
    """Draws of each row's expected value, averaged over tasks."""
    program, units = learned.program, learned.schema.units
    if program.series or target not in program.targets:
        raise ModelError(
            "population=True is for a target whose rows do not depend on each other's. Use the "
            "total of a prior, which is that of one new task."
        )
    design = None if query.attributes is None else learned.design(query.attributes[query.which])
    columns = {k: x if k not in rows.seen else 0 * x + x[:1] for k, x in rows.columns.items()}
    inputs = [x.reshape(len(x), -1) for x in jax.tree.leaves((columns, design))]
    _, first, kind = np.unique(np.hstack(inputs), True, True, axis=0)
    compiled = partial(_expected, learned.on_device, target)
    each = (jax.tree.map(lambda x, at=at: x[at], (columns, design)) for at in blocks(first, _BLOCK))
    found = np.vstack([compiled(*given) for given in each])[kind.ravel()]
    return found.astype(float) * units.scale + units.shift


@jit(1)
def _expected(fit: Fit, target: str, columns: Columns, design: Array | None) -> Array:
    def one(row: tuple[Columns, Array | None]) -> Array:
        columns = jax.tree.map(lambda x: x[None], row[0])
        if (found := fit.population.expected(columns, target, row[1])) is None:
            raise ModelError(
                f"{type(fit.method).__name__} keeps no uncertainty about the population of tasks, "
                "so population=True has no interval. Use the default method."
            )
        return found

    return jax.lax.map(one, (columns, design))


def _as_normal(draws: Float[np.ndarray, "group draw"]) -> np.ndarray:
    standard = sobol_normal(FEWER_DRAWS, 1, 0.5)[:, 0]
    return draws.mean(axis=1, keepdims=True) + np.outer(draws.std(axis=1), standard)
