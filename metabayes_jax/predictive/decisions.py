"""`compare` and `suggest`: which row is best, and which to measure next."""

from collections.abc import Hashable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import chunks
from ..data.table import Table, Task, task_columns
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError, count, require_choice, require_count, warn
from ..kernels.acquisition import by_improvement, by_information
from ..model.reading import query_defaults
from ..runtime.compilation import jit
from . import targets
from .batches import common_key
from .learned import Fit, Learned
from .prediction import PredictOptions, predict_rows, searched_means, warn_if_certain
from .query import Query, query_rows
from .tiles import Tile, Work, draw_batches, map_rows, naming_site

MAX_ROWS, MAX_SUGGESTED = 250_000, 100
_DRAWS, _FEWER_DRAWS, _FEWEST_DRAWS = 8192, 2048, 512
_NUMBERS = 2**25  # to save time, the draws are made fewer to stay under this
_SPREAD_DRAWS, _BLOCK = 16, 2**20  # draws that give a row's rough size; numbers worked on at once
_LARGEST = float(np.finfo(np.float32).max)
_SIGNS = {"max": 1.0, "min": -1.0}


def compare(
    learned: Learned, query: Query, by: Task | None, best: str, options: PredictOptions
) -> dict[str, np.ndarray]:
    """The columns of `compare`. A row that cannot be predicted is NaN, and takes no part."""
    require_choice("best", best, _SIGNS)
    # Each of a conditioner's draws reads the given rows.
    n = draw_count(query, _FEWER_DRAWS if learned.conditioner else _DRAWS)
    group, argument = row_groups(learned, query.table, by), learned.target_argument(options.target)
    rows, complete = query_rows(learned, query, noise=False)
    order, starts, owner = _by_group(group, complete)
    if len(order) > 1 and len(starts) == len(order):
        warn(f"Each value of {by!r} has one row, so no row is compared with another.")
    _warn_of_unequal_trials(learned, rows, order, owner)
    wins, losses = np.zeros((2, len(order)))
    for _, draws, _ in draw_expected(learned, query, rows, order, argument, n, options.seed):
        won, lost = _contest(draws, _SIGNS[best], starts, owner)
        wins, losses = wins + won, losses + lost
    found = predict_rows(learned, query, rows, complete, options)
    columns = {name: found[name] for name in ("mean", "lower", "upper")}
    warn_if_certain(learned, found["sd"][complete])
    rank = pd.Series(-_SIGNS[best] * found["mean"][order]).groupby(owner).rank(method="min")
    for name, values in {
        "p_best": wins / n,
        "rank": rank.to_numpy(),
        "expected_loss": losses / n * learned.schema.units.scale,
    }.items():
        columns[name] = np.full(len(complete), np.nan)
        columns[name][order] = values
    return columns | ({"rank": columns["rank"].astype(int)} if complete.all() else {})


def _contest(
    draws: np.ndarray, sign: float, starts: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many draws it wins in its group, and the sum of its shortfalls."""
    # Rows that are the same but for rounding share a win.
    lower, upper = np.quantile(draws[:, :_SPREAD_DRAWS], [0.25, 0.75], axis=1)
    rounding = 1e-6 * (upper - lower) + 16 * np.finfo(draws.dtype).eps * np.abs(upper)
    wins, losses = np.zeros((2, len(draws)))
    for part in np.array_split(draws, min(1 + draws.size // _BLOCK, draws.shape[1]), axis=1):
        loss = np.maximum.reduceat(sign * part, starts)[owner] - sign * part
        tied = loss <= rounding[:, None]
        wins += (tied / np.add.reduceat(tied, starts, dtype=float)[owner]).sum(axis=1)
        losses += loss.sum(axis=1, dtype=float)
    return wins, losses


def suggest(
    learned: Learned, query: Query, n: int, goal: str, target: Hashable, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The positions of the rows chosen, task by task; and their `order` and `gain`."""
    require_choice("goal", goal, ("learn", *_SIGNS))
    require_count("n", n)
    if n > MAX_SUGGESTED:
        raise ModelError(f"n is {n:,}; the limit is {MAX_SUGGESTED}. Measure some, then ask again.")
    size, sign = draw_count(query, _FEWER_DRAWS), _SIGNS.get(goal, 1.0)
    argument, learning = learned.target_argument(target), goal == "learn"
    if learning and argument not in learned.program.targets:
        raise ModelError(f"{target!r} is not observed, so it cannot be measured to learn from.")
    rows, complete = query_rows(learned, query, noise=learning)
    rows = rows if learning else learned.schema.units.per_exposure(rows)
    usable, first, owner = _by_group(query.table.owner, complete)
    # Single precision halves the memory, and is enough for a row's deviations from its centre.
    deviations, log_noise = np.empty((len(usable), size), np.float32), np.zeros(len(usable))
    for place, draws, noise in draw_expected(
        learned, query, rows, usable, argument, size, seed, searching=not learning
    ):
        if not place.start:
            centres = np.median(draws[:, :_SPREAD_DRAWS], axis=1)
        draws -= centres[:, None]
        deviations[:, place] = draws.clip(-_LARGEST, _LARGEST, out=draws)
        log_noise += np.log(noise) * draws.shape[1] / size
    deviations *= sign
    if learning and not deviations.any():
        raise ModelError(
            f"{type(learned.method).__name__} has no uncertainty about these rows, so none would "
            "teach it more than another. Use a Bayesian method."
        )
    candidates = Rows({"row": np.arange(len(usable))}, {"row": np.ones(len(usable), bool)})
    (shift, scale), parts = learned.schema.units[:2], []
    if not learning:
        best = _incumbents(learned, query.at(usable[first]), rows, argument, sign, seed)
        best = (best - sign * shift) / scale
    for places, padded in chunks(Ragged.group(candidates, owner, pd.RangeIndex(len(first))), size):
        row, real = padded.columns["row"], padded.real
        if len(places) == 1:  # a long task's draws are too large to copy
            row, real = row[real][None], real[real][None]
        draws = deviations[None, row.min() : row.max() + 1] if len(places) == 1 else deviations[row]
        position, most = usable[row], min(n, int(real.sum(axis=1).max()))
        if learning:
            picks, gains = by_information(draws, np.exp(log_noise[row]), real, most)
        else:
            picks, gains = by_improvement(draws, best[places], real, most, sign * centres[row])
            gains = gains * scale
        task, order = np.nonzero(gains > -np.inf)
        parts.append((places[task], position[task, picks[task, order]], order, gains[task, order]))
    task, position, order, gain = map(np.concatenate, zip(*parts))
    by_task = np.lexsort((order, task))
    return position[by_task], {"order": order[by_task] + 1, "gain": gain[by_task]}


def searched_draws(learned: Learned, query: Query, target: Hashable, seed: int) -> np.ndarray:
    """Joint draws of what a search goes by, led by (row, draw), in the user's units."""
    rows, complete = query_rows(learned, query, noise=False)
    argument, chosen = learned.target_argument(target), np.flatnonzero(complete)
    parts = draw_expected(
        learned, query, rows, chosen, argument, _FEWER_DRAWS, seed, searching=True
    )
    shift, scale = learned.schema.units[:2]
    return np.hstack([draws for _, draws, _ in parts]) * scale + shift


def draw_count(query: Query, most: int) -> int:
    if (rows := len(query.table)) > MAX_ROWS:
        raise DataError(f"That is {rows:,} rows; the limit is {MAX_ROWS:,}. Take them in parts.")
    while most > _FEWEST_DRAWS and most * rows > _NUMBERS:
        most //= 4
    return most


def _by_group(group: np.ndarray, complete: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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


def _incumbents(
    learned: Learned, tasks: Query, like: Rows, argument: str, sign: float, seed: int
) -> np.ndarray:
    """For each row's task, the best posterior mean among its given rows; NaN if it has none."""
    found, measured = np.full(len(tasks.which), np.nan), tasks.held(tasks.which, like)
    if len(owner := measured.owner):
        rows = learned.schema.units.per_exposure(measured.rows)
        means = sign * searched_means(learned, tasks.at(owner), rows, argument, seed)
        np.fmax.at(found, owner, np.where(rows.real, means, np.nan))
    return found


def draw_expected(
    learned: Learned,
    query: Query,
    rows: Rows,
    chosen: np.ndarray,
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
    if not len(chosen):
        raise DataError("No row can be predicted: every row has a missing feature.")
    if learned.needs_row_latents(argument):
        raise ModelError(
            f"{argument!r} is drawn anew in each row, so use predict or sample_predictive."
        )
    failures = np.zeros(len(chosen))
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
        where = query.table.where(chosen[failures.argmax()])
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
