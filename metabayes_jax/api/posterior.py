"""`Posterior`: what `adapt` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..data.dtypes import positions
from ..data.frames import backend_of, date_columns, to_backend
from ..data.labels import type_mismatch
from ..data.screening import warn_of_repeated_rows
from ..data.steps import Step
from ..data.table import Data, Table
from ..data.tasks import Ragged
from ..errors import count, listing, require_finite, require_level, warn
from ..kernels.axes import concatenate, take
from ..methods.results import Adapted, Belief
from ..model.sites import Values
from ..predictive import streaming, summaries
from ..predictive.learned import Learned
from ..predictive.prediction import warn_if_certain
from ..predictive.query import Query
from ..predictive.streaming import Cache
from .answers import Answers, led_by_task, with_results
from .diagnosis import adapt_and_warn, report_flags, task_diagnostics
from .exports import as_arviz
from .future import future_rows, last_rows

if TYPE_CHECKING:
    from narwhals import Implementation

    from .prior import Prior


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Answers):
    """A prior adapted to a batch of tasks, as `adapt` returns it.

    It is immutable and holds the tasks' rows. Its attribute `prior` is the prior that it came from.

    Examples:
        >>> isinstance(posterior, mb.Posterior), posterior.tasks.tolist()
        (True, [309])
    """

    prior: Prior
    _tasks: Ragged
    _beliefs: Belief
    _conflict: np.ndarray
    _last: pd.DataFrame | None  # see `last_rows`
    _backend: Implementation | None = None  # the kind of frame that it was adapted on
    _dates: tuple[str, ...] = ()  # that frame's columns of dates without a time of day
    _cache: Cache = field(default_factory=dict)

    @property
    def _learned(self) -> Learned:  # type: ignore[override]
        return self.prior._learned

    @property
    def tasks(self) -> pd.Index:
        """The ids, in the order of `sample`'s task axis."""
        return self._learned.labelled(self._tasks.ids)

    @property
    def conflicts(self) -> pd.Index:
        """The tasks whose rows conflict with the prior."""
        return self.tasks[self._conflict]

    def update(self, data: Data) -> Posterior:
        """Return the posterior after more rows, of these tasks or of new ones.

        The result is that of `adapt` on all the rows. Rows that it seems to hold get a warning.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.

        Examples:
            >>> posterior.update(later[:1])
            Posterior(Conjugate, 1 task, 4 rows)
        """
        learned, known = self._learned, len(self._tasks)
        with learned.computing():
            added = learned.tasks(table := Table.of(data, learned.task), self._tasks)
            held, new = (part.observed() for part in (self._tasks, added))
            warn_of_repeated_rows(held, new, not learned.program.analysis.discrete)
            if hint := type_mismatch(self._tasks.ids, added.ids):
                warn(f"The added rows are taken to be of new tasks ({listing(added.ids)}).{hint}")
            tasks = self._tasks.join(added)
            touched = positions(tasks.ids, added.ids)
            if streamed := streaming.update(learned, tasks, touched, added, self._cache):
                adapted, cache = streamed
                report_flags(adapted, added.ids)
            else:
                adapted = adapt_and_warn(learned, tasks.take(touched))
                cache = streaming.without(self._cache, touched)
            fresh = beliefs_of(adapted, len(touched))
        source = np.arange(len(tasks))
        source[touched] = known + np.arange(len(touched))
        merged = take(concatenate((self._beliefs, self._conflict), fresh), source)
        last = None if self._last is None else last_rows(learned, table, self._last)
        return Posterior(
            self.prior, tasks, *merged, last, backend_of(data), date_columns(data), cache
        )

    def forecast(
        self, horizon: int, *, future: Data | None = None, step: Step | None = None, **options: Any
    ) -> Any:
        """Predict the next `horizon` steps after each task's last row.

        Args:
            future: A frame of any features at those times. It needs the task's columns only if
                they differ by task.
            step: By default that of the training times, on the calendar for dates. Give a number,
                or for dates a `Timedelta` or a name from `"hour"` to `"year"`.
            options: Those of `predict`.

        Returns:
            A frame with the task, attribute and time columns, those of `future`, and all that
                `predict` gives.

        Raises:
            DataError: A feature is missing, the step is not known, or the horizon is too long.
            ModelError: The prior has no time, or an option is invalid.

        Examples:
            >>> curves = mb.fit(mb.Curves("Reaction"), history, task="Subject", time="Days")
            >>> curves.adapt(first).forecast(2)["Days"].tolist()
            [3, 4]
        """
        rows = future_rows(self._learned, self._last, horizon, future, step)
        found = with_results(rows, self.predict(rows, **options))
        return to_backend(found, self._backend, self._dates)

    def summary(self, *, level: float = 0.9, above: float | None = None) -> Any:
        """Return a frame with a row for each task and latent, and a `conflict` flag.

        `above` adds `p_above`, the chance that the latent exceeds that number.

        Raises:
            ModelError: `level` is not between 0 and 1, or `above` is not finite.

        Examples:
            >>> posterior.summary(above=0).columns.tolist()
            ['Subject', 'site', 'mean', 'sd', 'lower', 'upper', 'p_above', 'conflict']
        """
        require_level(level)
        if above is not None:
            require_finite("above", above)
        learned = self._learned
        with learned.computing():
            labels, values = summaries.site_table(learned, self._beliefs, level, above=above)
        own = [i for i, label in enumerate(labels) if not summaries.is_shared(learned, label)]
        sites = [labels[i] for i in own]
        names = summaries.COLUMNS + ["p_above"] * (above is not None)
        frame = pd.DataFrame(values[:, own].reshape(-1, len(names)), columns=names)
        if above is not None:
            warn_if_certain(learned, frame["sd"].to_numpy())
        frame["conflict"] = self._conflict.repeat(len(sites))
        frame.insert(0, "site", sites * len(self._tasks))
        tasks = self.tasks.repeat(len(sites))
        return to_backend(led_by_task(frame, tasks.to_frame()), self._backend)

    def diagnostics(self) -> Any:
        """Return a frame that says for each task whether inference `converged`.

        `effective_size` and `pareto_k` describe its importance sample, if the method takes one.

        Examples:
            >>> posterior.diagnostics()["converged"].tolist()
            [True]
        """
        learned = self._learned
        with learned.computing():
            frame = task_diagnostics(learned, self._tasks)
        return to_backend(led_by_task(frame, self.tasks.to_frame()), self._backend)

    def sample(self, n: int, seed: int = 0) -> Values:
        """Return the latents and any uncertain params by site, with the axes (draw, task) first.

        Raises:
            ModelError: `n` is not a positive whole number, or asks for too many numbers.

        Examples:
            >>> posterior.sample(100)["Days"].shape
            (100, 1)
        """
        with self._learned.computing():
            return summaries.sample(self._learned, self._beliefs, n, seed)

    def to_arviz(self, n: int = 1000, seed: int = 0) -> Any:
        """Return the draws of `sample` as one chain for ArviZ, with a dimension of tasks.

        Raises:
            ImportError: ArviZ is not installed. The extra `arviz` has it.

        Examples:
            >>> posterior.to_arviz(100).posterior["Days"].shape
            (1, 100, 1)
        """
        return as_arviz(self.sample(n, seed), self.tasks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior and these tasks' rows to a file for `load`, and return None.

        Raises:
            OSError: The file cannot be written.
            DataError: An id or a column's name is of a type that cannot be saved.

        Examples:
            >>> posterior.save("posterior.safetensors")
        """
        from ..storage import files  # which imports every method

        tasks, rows = self._tasks, self._tasks.rows
        saved = {"rows": (rows.columns, rows.seen), "sizes": tasks.sizes, "ids": tasks.ids}
        saved |= {"attributes": tasks.attributes, "last": self._last}
        files.write(path, self._learned, saved)

    def _query(self, data: Data, of_tasks: bool = True) -> Query:
        learned = self._learned
        if not of_tasks:
            return self.prior._query(data)
        table = Table.of(data, learned.task)
        new = table.ids[positions(self._tasks.ids, table.ids) < 0]
        if unseen := [*new, *[None] * bool(table.owner.min() < 0)]:
            warn(
                f"The posterior has no rows for {count(len(unseen), 'task')} ({listing(unseen)}), "
                f"so the prior alone predicts there.{type_mismatch(self._tasks.ids, new)}"
            )
        return Query.of(learned, table, self._tasks, self._beliefs)._replace(cache=self._cache)

    def __repr__(self) -> str:
        source = f"{count(len(self._tasks), 'task')}, {count(self._tasks.counts.sum(), 'row')}"
        conflicts = f"; conflicts: {listing(self.conflicts)}" * bool(self._conflict.any())
        return f"Posterior({self._learned.info['method']}, {source}{conflicts})"


def beliefs_of(adapted: Adapted, n: int) -> tuple[Belief, np.ndarray]:
    """And which of the `n` tasks conflict with the prior."""
    return adapted.belief, np.asarray((adapted.flags or {}).get("conflict", np.zeros(n, bool)))
