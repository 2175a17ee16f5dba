"""`compare`: which row is best, from joint draws of the rows' expected values."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ..data.table import Table, Task, task_columns
from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, require_choice, warn
from ..model.reading import query_defaults
from ..runtime.compilation import jit
from . import targets
from .batches import common_key
from .learned import Fit, Learned
from .prediction import PredictOptions, predict_rows, warn_if_certain
from .query import Query, query_rows
from .tiles import Tile, Work, draw_batches, map_rows, naming_site

MAX_ROWS = 250_000
_DRAWS, FEWER_DRAWS, _FEWEST_DRAWS = 8192, 2048, 512
_NUMBERS = 2**25  # to save time, the draws are made fewer to stay under this
SPREAD_DRAWS, _BLOCK = 16, 2**20  # draws that give a row's rough size; numbers worked on at once
SIGNS = {"max": 1.0, "min": -1.0}


def compare(
    learned: Learned, query: Query, by: Task | None, best: str, options: PredictOptions
) -> dict[str, np.ndarray]:
    """The columns of `compare`. A row that cannot be predicted is NaN, and takes no part."""
    require_choice("best", best, SIGNS)
    n = joint_draw_count(learned, query)
    group, argument = row_groups(learned, query.table, by), learned.target_argument(options.target)
    rows, complete = query_rows(learned, query, noise=False)
    order, starts, owner = by_group(group, complete)
    if len(order) > 1 and len(starts) == len(order):
        warn(f"Each value of {by!r} has one row, so no row is compared with another.")
    _warn_of_unequal_trials(learned, rows, order, owner)
    wins, losses = np.zeros((2, len(order)))
    for _, draws, _ in draw_expected(learned, query, rows, order, argument, n, options.seed):
        won, lost = _wins_and_shortfalls(draws, SIGNS[best], starts, owner)
        wins, losses = wins + won, losses + lost
    found = predict_rows(learned, query, rows, complete, options)
    columns = {name: found[name] for name in ("mean", "lower", "upper")}
    warn_if_certain(learned, found["sd"][complete])
    rank = pd.Series(-SIGNS[best] * found["mean"][order]).groupby(owner).rank(method="min")
    for name, values in {
        "p_best": wins / n,
        "rank": rank.to_numpy(),
        "expected_loss": losses / n * learned.schema.units.scale,
    }.items():
        columns[name] = np.full(len(complete), np.nan)
        columns[name][order] = values
    return columns | ({"rank": columns["rank"].astype(int)} if complete.all() else {})


def _wins_and_shortfalls(
    draws: np.ndarray, sign: float, starts: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many draws it wins in its group, and the sum of its shortfalls."""
    # Rows that are the same but for rounding share a win.
    lower, upper = np.quantile(draws[:, :SPREAD_DRAWS], [0.25, 0.75], axis=1)
    rounding = 1e-6 * (upper - lower) + 16 * np.finfo(draws.dtype).eps * np.abs(upper)
    wins, losses = np.zeros((2, len(draws)))
    for part in np.array_split(draws, min(1 + draws.size // _BLOCK, draws.shape[1]), axis=1):
        loss = np.maximum.reduceat(sign * part, starts)[owner] - sign * part
        tied = loss <= rounding[:, None]
        wins += (tied / np.add.reduceat(tied, starts, dtype=float)[owner]).sum(axis=1)
        losses += loss.sum(axis=1, dtype=float)
    return wins, losses


def joint_draw_count(learned: Learned, query: Query) -> int:
    """Fewer for a conditioner, as each of its draws reads the given rows."""
    return draw_count(query, FEWER_DRAWS if learned.conditioner else _DRAWS)


def draw_count(query: Query, most: int) -> int:
    if (rows := len(query.table)) > MAX_ROWS:
        raise DataError(
            f"That is {rows:,} rows; the limit is {MAX_ROWS:,}. Ask about fewer groups at a time."
        )
    while most > _FEWEST_DRAWS and most * rows > _NUMBERS:
        most //= 4
    return most


def by_group(group: np.ndarray, complete: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The complete rows, group after group; where each group starts; and each row's, from 0."""
    order = np.flatnonzero(complete)[np.argsort(group[complete], kind="stable")]
    _, starts, owner = np.unique(group[order], return_index=True, return_inverse=True)
    return order, starts, owner


def row_groups(learned: Learned, table: Table, by: Task | None) -> np.ndarray:
    if (by := task_columns(by)) is None:
        return np.zeros(len(table), int)
    # `Tasks` know their tasks without a column for them.
    by_task = table.grouped and (by if isinstance(by, list) else [by]) == learned.task_names
    if (group := table.owner if by_task else table.groups(by)[0]).min() < 0:
        raise DataError(
            f"{by!r} is missing in {table.where(np.argmin(group))}, so the row is in no "
            f"group. Fill it in, or drop the {count((group < 0).sum(), 'row')} like it."
        )
    return group


def _warn_of_unequal_trials(
    learned: Learned, rows: Rows, order: np.ndarray, owner: np.ndarray
) -> None:
    name, *_ = learned.schema.sources.get("trials") or [None]
    optional = name in query_defaults(learned.schema, False)
    if optional and np.diff(rows.columns["trials"][order])[np.diff(owner) == 0].any():
        warn(
            f"The rows differ in {name!r}, so it is their expected counts that are compared. To "
            "compare their rates, leave that column out."
        )


def require_rows(complete: np.ndarray) -> None:
    """Given the positions of the rows that have all their features."""
    if not len(complete):
        raise DataError("No row can be predicted: every row has a missing feature.")


def draw_expected(
    learned: Learned,
    query: Query,
    rows: Rows,
    chosen: np.ndarray | slice,
    argument: str,
    n: int,
    seed: int,
    *,
    searching: bool = False,
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Joint draws of the expected value at the `chosen` rows, in the model's units.

    Each batch is its place among the `n`, a (row, draw) array, and the typical variance of each
    row's observation. A draw at which the model fails is replaced by the row's median.
    """
    require_rows(places := np.arange(len(query.table))[chosen])
    if learned.needs_row_latents(argument):
        raise ModelError(
            f"{argument!r} is drawn anew in each row, so use predict or sample_predictive."
        )
    failures = np.zeros(len(places))
    for batch in draw_batches(learned, query, n, seed):
        compiled = partial(_draw, learned.on_device, argument, batch.size, searching, batch.seed)
        work = Work(argument, batch.seed, 2 * batch.size, batch.size)
        draws, noise = map_rows(compiled, learned, query, rows, work)
        if draws.ndim > 2:
            raise ModelError(f"{argument!r} has several numbers in a row, so rows have no order.")
        draws = draws[chosen, : batch.used]
        if (failed := ~np.isfinite(draws)).any():
            failures += failed.sum(axis=1)
            medians = np.ma.median(np.ma.array(draws, mask=failed), axis=1, keepdims=True)
            draws = np.where(failed, medians.filled(0), draws)
        yield batch.place, draws, noise[chosen]
    if failures.any():
        where = query.table.where(places[failures.argmax()])
        if failures.max() > n / 2:
            raise ModelError(f"The target has no finite expected value in {where}.")
        warn(f"Some draws are undefined (NaN), most in {where}: the model fails at their latents.")


@jit(1, 2, 3)
def _draw(
    fit: Fit, name: str, n: int, searching: bool, seed: int, tiles: Tile
) -> tuple[Array, Array]:
    def one(tile: Tile) -> tuple[Array, Array]:
        predictor = fit.predictor(tile.belief)
        predictor = predictor.for_search() if searching else predictor
        keys = jax.random.fold_in(jax.random.key(seed), tile.task), common_key(seed)
        mean, variance = targets.joint_expected(predictor, tile.rows, name, *keys, n, tile.position)
        # The geometric mean, which a prior's long tails do not dominate.
        return jnp.moveaxis(mean, 0, 1), jnp.exp(jnp.nanmean(jnp.log(variance + 1e-30), axis=0))

    with naming_site(fit.program, name):
        return jax.vmap(one)(tiles)
