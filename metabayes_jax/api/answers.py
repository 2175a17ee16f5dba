"""What a prior and a posterior can both be asked about some rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..data.frames import backend_of, like, to_backend
from ..data.table import Data, Task, task_columns
from ..errors import require_count, require_level
from ..predictive import decisions, draws, prediction, suggestion, totals
from ..predictive import sequential as one_by_one
from ..predictive.learned import Learned
from ..predictive.prediction import PredictOptions
from ..predictive.query import Query, with_own_targets
from .exports import input_names

if TYPE_CHECKING:
    from pandas.api.extensions import ExtensionArray

_Named: TypeAlias = pd.DataFrame | Mapping[Hashable, pd.Series | pd.Index]


class Answers(ABC):
    """`data` is a pandas, Polars or Arrow frame, or `Tasks`. A result is a frame of that kind."""

    _learned: Learned

    @abstractmethod
    def _query(self, data: Data, of_tasks: bool = True) -> Query:
        """Unless the answer is to be `of_tasks`, the rows need name none."""

    def _about(self, data: Data, target: Hashable) -> Query:
        query, learned = self._query(data), self._learned
        return with_own_targets(learned, query) if learned.needs_row_latents(target) else query

    def predict(
        self,
        data: Data,
        *,
        level: float | None = 0.9,
        quantiles: Sequence[float] = (),
        above: Hashable = None,
        noise: bool = True,
        target: Hashable = None,
        sequential: bool = False,
        seed: int = 0,
    ) -> Any:
        """Predict a new observation at each row of `data`.

        A row with a missing feature or an unseen category is NaN, and is counted in a warning.
        A task that a posterior has not seen gets the prior's prediction, and a warning.

        Args:
            level: The probability between `lower` and `upper`. None leaves out those and the
                median, which is much faster. Bounds for counts are whole numbers.
            quantiles: Probabilities such as 0.99, each of which adds a column such as `q0.99`.
            above: A number or a column's name. It adds `p_above`, the chance of exceeding that.
            noise: False describes the expected value, and not a new observation.
            target: Which one to predict, if the model observes several. It may also be a
                deterministic site, or a latent that has a value in each row.
            sequential: Whether each row is also given the targets in `data` that come before it,
                in time or else in the frame. A task's `log_prob` then sums to a ratio of evidences.
            seed: Matters only where a method or family must be sampled.

        Returns:
            A frame with the index and order of `data`. It has the task columns, `n_rows` (the
                rows adapted on), `mean`, `median`, `sd`, `lower` and `upper`. `log_prob` is there
                if `data` has the target. A vector target has `mean[0]` and so on. A categorical
                target has only `p_<class>`, which an ordinal or labelled binary one adds. A task
                column with one of these names becomes `task`, or `task_<name>` among several.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.

        Examples:
            >>> posterior.predict(later).columns.tolist()
            ['Subject', 'n_rows', 'mean', 'median', 'sd', 'lower', 'upper', 'log_prob']
        """
        learned = self._learned
        noise = noise or learned.needs_row_latents(target)
        options = PredictOptions(level, quantiles, above, noise, target, seed, sequential)
        with learned.computing():
            if sequential:
                found = one_by_one.predict(learned, query := self._query(data), options)
            else:
                found = prediction.predict(learned, query := self._about(data, target), options)
        frame = _by_row(learned, query, {"n_rows": query.n_rows} | found)
        return like(frame, data, {*learned.task_names} - {"n_rows", *found})

    def sample_predictive(
        self, data: Data, n: int, seed: int = 0, *, target: Hashable = None
    ) -> np.ndarray:
        """Return an array with the axes (draw, row) first. Draws are joint over all rows.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.

        Examples:
            >>> posterior.sample_predictive(later, 1000).shape
            (1000, 7)
        """
        require_count("n", n)
        with self._learned.computing():
            return draws.sample_predictive(
                self._learned, self._about(data, target), n, target, seed
            )

    def total(
        self,
        data: Data,
        *,
        by: Task | None = None,
        weights: Hashable | ArrayLike = None,
        noise: bool = True,
        population: bool = False,
        level: float | None = 0.9,
        quantiles: Sequence[float] = (),
        above: float | None = None,
        target: Hashable = None,
        seed: int = 0,
    ) -> Any:
        """Predict the sum of the rows of `data`, allowing for all that they have in common.

        Args:
            by: A column, or a list of them. There is one sum for each of its values.
            weights: A column, or a number for each row. Weights of 1 and -1 give a contrast.
            population: Whether to sum each row's expected value averaged over all tasks. That
                gives marginal means and average treatment effects, which have no noise.
            noise, level, quantiles, above, target, seed: As for `predict`.

        Returns:
            A frame with `by` in order, the number of `rows` summed, and the columns of `predict`.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.

        Examples:
            >>> posterior.total(later, by="Subject").columns.tolist()
            ['Subject', 'rows', 'mean', 'median', 'sd', 'lower', 'upper']
        """
        learned = self._learned
        noise = noise or learned.needs_row_latents(target)
        options = PredictOptions(level, quantiles, above, noise, target, seed)
        with learned.computing():
            query = self._query(data, of_tasks=False) if population else self._about(data, target)
            group, keys = _sorted_groups(learned, query, task_columns(by))
            found = totals.total(learned, query, group, weights, population, options)
        keys = keys.rename(columns=lambda name: f"by_{name}" if name in found else name)
        return to_backend(keys.assign(**found), backend_of(data))

    def compare(
        self,
        data: Data,
        *,
        by: Task | None = None,
        best: str = "max",
        level: float = 0.9,
        target: Hashable = None,
        seed: int = 0,
    ) -> Any:
        """Rank the rows of `data` by their expected values.

        Args:
            by: A column, or a list of them. Rows are compared within each of its values.
            best: Whether the best is the `max` or the `min`.

        Returns:
            A frame with the index and order of `data`. It has the task columns, `by`, and the
                expected value's `mean`, `lower` and `upper`. `p_best` is the chance that the row is
                the best, `rank` counts from 1, and `expected_loss` is its expected shortfall.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.

        Examples:
            >>> posterior.compare(later, best="max")["rank"].tolist()
            [7, 6, 5, 4, 3, 2, 1]
        """
        require_level(level)
        learned = self._learned
        options = PredictOptions(level, noise=False, target=target, seed=seed)
        with learned.computing():
            found = decisions.compare(learned, query := self._query(data), by, best, options)
        names = [by] if isinstance(by, Hashable) else list(by)
        copied = [k for k in names if k in query.table and k not in learned.task_names]
        groups = {f"by_{k}" if k in found else k: query.table.raw(k).array for k in copied}
        frame = _by_row(learned, query, groups | found)
        return like(frame, data, {*learned.task_names, *copied} - {*found})

    def suggest(
        self,
        candidates: Data,
        *,
        n: int = 1,
        goal: str = "learn",
        target: Hashable = None,
        seed: int = 0,
    ) -> Any:
        """Return the `n` rows of `candidates` to measure next in each task, with two more columns.

        `order` counts from 1, and `gain` is what a row is expected to add to those before it.

        Args:
            goal: `learn` chooses the rows with the most expected information; the gain
                is in nats. `max` and `min` seek the best row, by expected improvement on the best
                that has been measured; the gain is in the target's units.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.

        Examples:
            >>> posterior.suggest(later, n=1)["order"].tolist()
            [1]
        """
        learned = self._learned
        with learned.computing():
            query = self._query(candidates)
            rows, found = suggestion.suggest(learned, query, n, goal, target, seed)
        if not isinstance(source := query.table.source, pd.DataFrame):
            source = _by_row(learned, query, {k: [*v] for k, v in source.items()})
        found = {f"suggested_{k}" if k in source else k: values for k, values in found.items()}
        return like(source.iloc[rows].assign(**found), candidates, source, rows)


def _sorted_groups(
    learned: Learned, query: Query, by: Task | None
) -> tuple[np.ndarray, pd.DataFrame]:
    """Each row's group, and the groups' values of `by`."""
    if by is None:
        return np.zeros(len(query.table), int), pd.DataFrame(index=[0])
    decisions.row_groups(learned, table := query.table, by)  # which refuses a missing value
    names, tasks = by if isinstance(by, list) else [by], _by_row(learned, query, {})
    columns = {k: (tasks[k] if k in tasks else table.values(k)).array for k in names}
    groups = pd.DataFrame(columns).groupby(names, observed=True)
    return groups.ngroup().to_numpy(), groups.size().index.to_frame(index=False)


def _by_row(
    learned: Learned, query: Query, columns: Mapping[Any, np.ndarray | list[object]]
) -> pd.DataFrame:
    table = query.table
    if isinstance(table.source, pd.DataFrame):
        named = {
            name: table.raw(name) if name in table else table.index.get_level_values(name)
            for name in learned.task_names
            if name in table or name in table.index.names
        }
    else:
        named = learned.labelled(table.ids)[table.owner].to_frame()
    return pd.DataFrame({**_task_columns(named, columns), **columns}, index=table.index, copy=False)


def with_results(rows: pd.DataFrame, found: pd.DataFrame, first: str = "n_rows") -> pd.DataFrame:
    """The query's columns, then the results."""
    found = found.loc[:, first:]
    return pd.concat([rows.rename(columns=input_names(rows.columns, found)), found], axis=1)


def led_by_task(frame: pd.DataFrame, columns: _Named) -> pd.DataFrame:
    for place, (name, ids) in enumerate(_task_columns(columns, frame).items()):
        frame.insert(place, name, ids)
    return frame


def _task_columns(columns: _Named, taken: Container[Hashable]) -> dict[Hashable, ExtensionArray]:
    """Renamed if need be: tasks are often called sites, as a summary's latents are."""
    other = "task" if len([*columns]) == 1 else "task_{}"
    return {other.format(k) if k in taken else k: ids.array.copy() for k, ids in columns.items()}
