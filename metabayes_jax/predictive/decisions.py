"""`compare` and `suggest`: which row is best, and which to measure next."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from ..data.chunks import chunks
from ..data.table import Table, Task, task_columns
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError, count, require_choice, require_count, warn
from ..kernels.acquisition import by_improvement, by_information
from ..model.reading import query_defaults
from .expected import draw_count, draw_expected, require_decidable
from .learned import Learned
from .prediction import PredictOptions, expected_means, predict_rows, warn_if_certain
from .query import Query
from .rows import query_rows, target_argument

MAX_SUGGESTED = 100
_DRAWS, _FEWER_DRAWS = 8192, 2048
_SPREAD_DRAWS, _BLOCK = 16, 2**20  # draws that give a row's rough size; numbers worked on at once
_LARGEST = float(np.finfo(np.float32).max)
_SIGNS = {"max": 1.0, "min": -1.0}


def compare(
    learned: Learned, query: Query, by: Task | None, best: str, options: PredictOptions
) -> dict[str, np.ndarray]:
    """The columns of `compare`. A row that cannot be predicted is NaN, and takes no part."""
    require_choice("best", best, _SIGNS)
    require_decidable(len(table := query.table))
    group, argument = _groups(learned, table, by), target_argument(learned, options.target)
    rows, complete = query_rows(learned, query, noise=False)
    most = _FEWER_DRAWS if learned.conditioner else _DRAWS  # each then reads the given rows
    order = np.flatnonzero(complete)[np.argsort(group[complete], kind="stable")]
    _, starts, owner = np.unique(group[order], return_index=True, return_inverse=True)
    if len(order) > 1 and len(starts) == len(order):
        warn(f"Each value of {by!r} has one row, so no row is compared with another.")
    _warn_of_unequal_trials(learned, rows, order, owner)
    n, wins, losses = draw_count(query, most), np.zeros(len(order)), np.zeros(len(order))
    for batch in draw_expected(learned, query, rows, order, argument, n, options.seed):
        won, lost = _contest(batch.draws, _SIGNS[best], starts, owner)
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
        columns[name] = np.full(len(table), np.nan)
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
    require_decidable(len(table := query.table))
    argument, learning = target_argument(learned, target), goal == "learn"
    if learning and argument not in learned.program.targets:
        raise ModelError(f"{target!r} is deterministic, so it cannot be measured to learn from.")
    rows, complete = query_rows(learned, query, noise=learning)
    rows = rows if learning else learned.schema.units.per_exposure(rows)
    usable, sign = np.flatnonzero(complete), _SIGNS.get(goal, 1.0)
    usable, size = (
        usable[np.argsort(table.owner[usable], kind="stable")],
        draw_count(query, _FEWER_DRAWS),
    )
    # Single precision halves the memory, and is enough for a row's deviations from its centre.
    deviations, log_noise = np.empty((len(usable), size), np.float32), np.zeros(len(usable))
    for place, draws, noise in draw_expected(learned, query, rows, usable, argument, size, seed):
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
    _, first, owner = np.unique(table.owner[usable], return_index=True, return_inverse=True)
    candidates = Rows({"row": np.arange(len(usable))}, {"row": np.ones(len(usable), bool)})
    (shift, scale), parts = learned.schema.units[:2], []
    if not learning:
        best = _incumbents(learned, query, query.which[usable[first]], argument, sign, seed)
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


def _groups(learned: Learned, table: Table, by: Task | None) -> np.ndarray:
    if (by := task_columns(by)) is None:
        return np.zeros(len(table), int)
    # `Tasks` know their tasks without a column for them.
    by_task = table.grouped and (by if isinstance(by, list) else [by]) == learned.task_names
    if (group := table.owner if by_task else table.groups(by)[0]).min() < 0:
        raise DataError(
            f"{by!r} is missing in {table.where(np.argmin(group))}, so the row has none to be "
            f"compared with. Fill it in, or drop the {count((group < 0).sum(), 'row')} like it."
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
    learned: Learned, query: Query, which: np.ndarray, argument: str, sign: float, seed: int
) -> np.ndarray:
    """For each belief, the best posterior mean among the rows measured; NaN if there are none."""
    found, given = np.full(len(which), np.nan), query.given
    if given is None or not len(known := np.flatnonzero((which >= 0) & (which < len(given)))):
        return found
    if not len(owner := (measured := given.take(which[known])).owner):
        return found
    table = Table({}, owner, measured.ids, pd.RangeIndex(len(owner)))
    asked = query._replace(table=table, which=which[known][owner])
    rows = learned.schema.units.per_exposure(measured.rows)
    means = np.where(rows.real, sign * expected_means(learned, asked, rows, argument, seed), np.nan)
    np.fmax.at(found, known[owner], means)
    return found
