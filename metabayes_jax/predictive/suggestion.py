"""`suggest`: which rows to measure next in each task."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.chunks import chunks
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, require_choice, require_count
from ..kernels.acquisition import by_improvement, by_information
from .decisions import (
    FEWER_DRAWS,
    SIGNS,
    SPREAD_DRAWS,
    by_group,
    draw_count,
    draw_expected,
    require_rows,
)
from .learned import Learned
from .prediction import searched_means
from .query import Query, query_rows

MAX_SUGGESTED = 100
_BLOCK = 2**21  # rows times draws, of the tasks that are drawn at once
_LARGEST = float(np.finfo(np.float32).max)


class _Request(NamedTuple):
    """`n` rows of each task, by `draws` of the target `argument`."""

    n: int
    goal: str
    argument: str
    draws: int
    seed: int


class _Candidates(NamedTuple):
    """Draws of some rows, signed so that higher is better, as deviations from their centres.

    Single precision halves the memory, and is enough for those. `noise` is each row's variance.
    """

    deviations: np.ndarray
    centres: np.ndarray
    noise: np.ndarray


def suggest(
    learned: Learned, query: Query, n: int, goal: str, target: Hashable, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The positions of the rows chosen, task by task; and their `order` and `gain`."""
    require_choice("goal", goal, ("learn", *SIGNS))
    require_count("n", n)
    if n > MAX_SUGGESTED:
        raise ModelError(f"n is {n:,}; the limit is {MAX_SUGGESTED}. Measure some, then ask again.")
    size, argument = draw_count(query, FEWER_DRAWS), learned.target_argument(target)
    if (learning := goal == "learn") and argument not in learned.program.targets:
        raise ModelError(f"{target!r} is not observed, so it cannot be measured to learn from.")
    rows, complete = query_rows(learned, query, noise=learning)
    rows = rows if learning else learned.schema.units.per_exposure(rows)
    request, parts, uncertain = _Request(n, goal, argument, size, seed), [], False
    usable, first, owner = by_group(query.table.owner, complete)
    require_rows(usable)
    block = first[owner] // max(_BLOCK // size, 1)
    for part in np.split(np.arange(len(usable)), np.flatnonzero(np.diff(block)) + 1):
        own, own_rows = query.at(usable[part], part[0]), rows.at(usable[part])
        candidates = _drawn(learned, own, own_rows, request)
        uncertain |= bool(candidates.deviations.any())
        for place, *rest in _chosen(learned, own, own_rows, candidates, request):
            parts.append((part[place], *rest))
    if learning and not uncertain:
        raise ModelError(
            f"{type(learned.method).__name__} has no uncertainty about these rows, so none would "
            "teach it more than another. Use a Bayesian method."
        )
    place, order, gain = map(np.concatenate, zip(*parts))
    by_task = np.lexsort((order, owner[place]))
    return usable[place[by_task]], {"order": order[by_task] + 1, "gain": gain[by_task]}


def _drawn(learned: Learned, query: Query, rows: Rows, request: _Request) -> _Candidates:
    _, goal, argument, size, seed = request
    n, sign = len(query.table), SIGNS.get(goal, 1.0)
    deviations, log_noise = np.empty((n, size), np.float32), np.zeros(n)
    for place, draws, noise in draw_expected(
        learned, query, rows, np.s_[:], argument, size, seed, searching=goal != "learn"
    ):
        if not place.start:
            centres = np.median(draws[:, :SPREAD_DRAWS], axis=1)
        draws -= centres[:, None]
        draws.clip(-_LARGEST, _LARGEST, out=deviations[:, place])
        log_noise += np.log(noise) * draws.shape[1] / size
    deviations *= sign
    return _Candidates(deviations, sign * centres, np.exp(log_noise))


def _chosen(
    learned: Learned, query: Query, rows: Rows, candidates: _Candidates, request: _Request
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each chunk of tasks: the positions of the rows chosen, their order and their gains."""
    (n, goal, argument, size, seed), (deviations, centres, noise) = request, candidates
    _, first, owner = np.unique(query.table.owner, return_index=True, return_inverse=True)
    (shift, scale), sign = learned.schema.units[:2], SIGNS.get(goal)
    if sign:
        best = _incumbents(learned, query.at(first), rows, argument, sign, seed)
        best = (best - sign * shift) / scale
    numbered = Rows({"row": np.arange(len(owner))}, {"row": np.ones(len(owner), bool)})
    tasks = Ragged.group(numbered, owner, pd.RangeIndex(len(first)))
    for places, padded in chunks(tasks, size):
        # Nothing here is compiled, so the padding that all tasks have is dropped.
        used = np.s_[: np.sum(places >= 0), : padded.real.sum(axis=1).max()]
        places, row, real = places[used[0]], padded.columns["row"][used], padded.real[used]
        # A long task's draws are too large to copy.
        draws = deviations[None, row.min() : row.max() + 1] if len(row) == 1 else deviations[row]
        most = min(n, row.shape[1])
        if sign:
            picks, gains = by_improvement(draws, best[places], real, most, centres[row])
            gains = gains * scale
        else:
            picks, gains = by_information(draws, noise[row], real, most)
        task, order = np.nonzero(gains > -np.inf)
        yield row[task, picks[task, order]], order, gains[task, order]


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


def searched_draws(learned: Learned, query: Query, target: Hashable) -> np.ndarray:
    """Joint draws of what a search goes by, led by (row, draw), in the user's units."""
    rows, complete = query_rows(learned, query, noise=False)
    argument, chosen = learned.target_argument(target), np.flatnonzero(complete)
    parts = draw_expected(learned, query, rows, chosen, argument, FEWER_DRAWS, 0, searching=True)
    shift, scale = learned.schema.units[:2]
    return np.hstack([draws for _, draws, _ in parts]) * scale + shift
