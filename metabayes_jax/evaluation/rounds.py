"""The rounds of an evaluation: what each fit sees, and what it is then scored on."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..api.preparation import TaskSampler
from ..data.dtypes import positions
from ..data.table import Data, Table, Task
from ..errors import DataError, MetaBayesWarning, count, listing, warn
from ..model.protocol import ModelLike
from . import backtest, splits
from .splits import Cut, Split, Times


class Round(NamedTuple):
    """`training` makes the table, so that only one round's is in memory at a time."""

    training: Callable[[], Data | TaskSampler]
    cuts: list[Cut]


class Shots(NamedTuple):
    """The options of `evaluate` that are for held-out tasks."""

    shots: list[int]
    queries: int | None
    split: str
    folds: int
    seed: int


class HeldOut(NamedTuple):
    """The table to score on. Each method gives its rounds, and says in words what they hold out.

    Attributes:
        rows, unscored: As `usable_rows` gives them.
    """

    table: Table
    task: Task | None
    rows: np.ndarray
    unscored: np.ndarray
    times: Times | None
    models: list[ModelLike]

    def at_origins(self, horizon: int, origins: int) -> tuple[list[Round], str]:
        table, times = self.table, self.times
        assert times is not None
        time = times.encoding.name
        cuts = backtest.rolling_cuts(table, time, times, self.rows, horizon, origins)
        seen = (backtest.until_origin(times, cut, self.unscored) for cut in cuts)
        training = [partial(splits.subset, table, rows) for rows in seen]
        readable = self._readable(training, [cut.asked for cut in cuts])
        each = zip(training, cuts, readable)
        rounds = [Round(make, [cut.only(kept)]) for make, cut, kept in each if kept.any()]
        cuts = [cut for _, (cut,) in rounds]
        ends = [table.raw(time).iloc[cut.given[times.values[cut.given].argmax()]] for cut in cuts]
        where = listing([str(end).removesuffix(" 00:00:00") for end in ends]).replace("'", "")
        text = (
            f"This is a backtest from {count(len(cuts), 'origin')} ({where}). Each fit saw no "
            f"row of any task after its origin, and forecast the next {count(horizon, 'step')} of "
            "the same tasks."
        )
        return rounds, text

    def by_task(self, data: Data | TaskSampler | None, options: Shots) -> tuple[list[Round], str]:
        """With `data` to train on, or else by cross-validation."""
        table, rows, (shots, queries, split, folds, seed) = self.table, self.rows, options
        random = np.random.default_rng(seed)
        order, owner = splits.ordering(table, self.times, split, random)
        fold = splits.assign_folds(owner[rows], folds, random) if data is None else 0 * rows

        def without(k: int) -> Data | TaskSampler:
            if data is not None:
                return data
            kept = splits.with_same_tasks(table, rows[fold != k], self.unscored)
            return splits.subset(table, kept)

        training = [partial(without, k) for k in range(fold.max() + 1)]
        parts = [rows[fold == k] for k in range(len(training))]
        if not callable(data):
            parts = [held[kept] for held, kept in zip(parts, self._readable(training, parts))]
        ranked = [splits.split_rows(held, table.owner, order, shots) for held in parts]
        _check_sizes(ranked, shots, len(np.unique(table.owner[rows])))
        times = self.times if split == "first" else None
        cuts = (
            [x.cut(n, queries, times) for n in shots if np.any(x.max_shots >= n)] for x in ranked
        )
        which = "its first rows" if split == "first" else "a few of its rows, at random"
        text = f"{self._which_tasks(data)} Each was adapted on {which}, and scored on the others."
        return [Round(*each) for each in zip(training, cuts) if each[1]], text

    def _which_tasks(self, data: Data | TaskSampler | None) -> str:
        if data is None:
            return "The tasks were held out from fitting, fold by fold."
        ids = self.table.ids
        known = 0 if callable(data) else np.sum(positions(Table.of(data, self.task).ids, ids) >= 0)
        if not known:
            return "The test table's tasks were held out from fitting."
        return (
            f"The test table's tasks are not all new: the training table also has rows under "
            f"{known:,} of their {len(ids):,} ids, and the prior was fitted on those."
        )

    def _readable(self, training: list[partial], asked: list[np.ndarray]) -> list[np.ndarray]:
        """Which of the rows asked in each round have only categories that its training has."""
        with warnings.catch_warnings(action="ignore", category=MetaBayesWarning):
            frames = ((make(), splits.subset(self.table, x)) for make, x in zip(training, asked))
            views = ([Table.of(frame, self.task) for frame in pair] for pair in frames)
            unseen = [splits.unseen_categories(self.models, *pair) for pair in views]
        if lost := sum(found.any(axis=1).sum() for found in unseen):
            names = dict.fromkeys(name for found in unseen for name in found if found[name].any())
            if lost == sum(map(len, asked)):
                raise DataError(
                    f"No row can be scored: each has a category in {listing(names)} that is not "
                    "among the training rows. Merge rare categories, or leave that column out."
                )
            warn(
                f"Left out {count(lost, 'held-out row')} whose category in {listing(names)} is in "
                "no training task. Merge rare categories to have them scored."
            )
        return [~found.any(axis=1).to_numpy() for found in unseen]


def _check_sizes(cuts: list[Split], shots: list[int], held_out: int) -> None:
    scored = {n: sum(len(np.unique(cut.owner[cut.query(n, 1)])) for cut in cuts) for n in shots}
    if not scored[shots[-1]]:
        largest = max(int(cut.rank.max(initial=-1)) for cut in cuts) + 1
        raise DataError(
            f"No task has a row left to score after {count(shots[-1], 'shot')}: the largest has "
            f"{count(largest, 'usable row')}. Ask for fewer shots, at most {max(largest - 1, 0)}."
        )
    short = [f"{held_out - k:,} at {count(n, 'shot')}" for n, k in scored.items() if k < held_out]
    if short:
        warn(
            f"Of {count(held_out, 'task')}, some have no row left to score and are skipped: "
            f"{', '.join(short)}."
        )
