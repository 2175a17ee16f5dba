"""`Prior` and `Posterior`: what `fit` and `adapt` return."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.labels import type_mismatch
from ..data.screening import warn_of_repeated_rows
from ..data.table import Table, Task
from ..data.tasks import Ragged, Rows, Tasks
from ..errors import ModelError, count, listing, require_count, require_level, warn
from ..inference.results import Belief
from ..kernels.axes import concatenate, take
from ..methods.base import Method
from ..model.program import Values
from ..predictive import prediction, summaries
from ..predictive.draws import draw_rows
from ..predictive.functions import Functions, functions
from ..predictive.learned import Learned
from ..predictive.query import Query
from ..storage import files
from .diagnosis import adapt_and_warn, task_diagnostics

Data: TypeAlias = pd.DataFrame | Tasks


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """What many tasks have in common. It holds no training rows; `print` it for a diagnosis."""

    _learned: Learned

    @property
    def model(self) -> Any:
        return self._learned.schema.model

    @property
    def method(self) -> Method:
        return self._learned.method

    @property
    def task(self) -> Task | None:
        """The name of the task column, or a list if several name a task together."""
        return copy.copy(self._learned.task)

    @property
    def time(self) -> Hashable | None:
        return self._learned.schema.roles.time

    @property
    def attributes(self) -> list[Hashable]:
        return list(self._learned.schema.roles.attributes)

    @property
    def info(self) -> dict[str, Any]:
        """How the fit went: the method, its objective at each step, convergence and notes."""
        return copy.deepcopy(self._learned.info)

    @property
    def params(self) -> dict[str, Any]:
        """The values that all tasks share."""
        with self._learned.computing():
            return summaries.shared_values(self._learned)

    def adapt(self, data: Data) -> Posterior:
        """The posterior of each task in `data`, given its rows."""
        with self._learned.computing():
            tasks = self._learned.tasks(data)
            return Posterior(self, tasks, *_adapt(self._learned, tasks))

    def predict(
        self, data: Data, *, level: float | None = 0.9, target: Any = None, seed: int = 0
    ) -> pd.DataFrame:
        """Predict for tasks of which nothing is known yet. See `Posterior.predict`."""
        with self._learned.computing():
            return _frame(self._learned, self._query(data), level, target, seed)

    def _query(self, data: Data) -> Query:
        learned = self._learned
        columns = {*data, *data.index.names} if isinstance(data, pd.DataFrame) else set()
        table = Table.of(data, learned.task if columns >= {*learned.task_names} else None)
        return Query.of(learned, table, None, None)

    def log_evidence(self, data: Data) -> pd.Series:
        """The log marginal likelihood of each task's rows."""
        learned = self._learned
        with learned.computing():
            tasks = learned.tasks(data)
            evidence = adapt_and_warn(learned, tasks, conflicts=False).log_evidence
        if evidence is None:
            raise ModelError(f"{type(self.method).__name__} has no evidence. Use predict instead.")
        values = np.asarray(evidence, float) - tasks.sizes * np.log(learned.schema.units()[1])
        return pd.Series(values, learned.labelled(tasks.ids), name="log_evidence")

    def summary(self, *, level: float = 0.9) -> pd.DataFrame:
        """A row for each site: its mean, SD and central interval over tasks.

        `scope` is `task` for a latent and `shared` for a param. A calibrated prior has very
        long tails, so its mean and SD are winsorised. The diagnosis in words is in the frame's
        `attrs["notes"]`, and in `info["notes"]`.
        """
        require_level(level)
        learned = self._learned
        with learned.computing():
            sites, (values,) = summaries.statistics(
                learned, learned.prior_belief, level, winsorise=self.method.has_tails(learned.state)
            )
        frame = pd.DataFrame(values, columns=summaries.STATISTICS)
        frame.insert(0, "site", sites)
        frame["scope"] = ["shared" if summaries.is_shared(learned, s) else "task" for s in sites]
        for site, effect in summaries.effects(learned, level).items():
            frame.loc[len(frame)] = [site, *effect, "shared"]
        frame.attrs["notes"] = list(learned.info["notes"])
        return frame

    def correlation(self) -> pd.DataFrame:
        """How the latents vary together from task to task."""
        with self._learned.computing():
            return summaries.correlation(self._learned)

    def sample(self, n: int, seed: int = 0) -> dict[str, Any]:
        """The latents of `n` simulated tasks by site, with the params if those are uncertain."""
        with self._learned.computing():
            draws = summaries.sample(self._learned, self._learned.prior_belief, n, seed)
        return {name: take(values, np.s_[:, 0]) for name, values in draws.items()}

    def numpyro_model(self) -> Callable[..., Any]:
        """The model with this prior in place of the written one, for NUTS, SVI and Predictive."""
        learned, program = self._learned, self._learned.program
        if (sample_prior := self.method.sample_prior(program, learned.state)) is None:
            raise ModelError(f"{type(self.method).__name__} learns no prior to put in a model.")

        def sample() -> Values:
            drawn, phi = sample_prior(), jnp.asarray(learned.params, float)
            by_site = isinstance(drawn, dict)
            return program.shared(phi) | drawn if by_site else program.values(drawn, phi)

        return learned.schema.numpyro_model(program, sample)

    def functions(self) -> Functions:
        """Pure `adapt`, `predict` and `draw` for one task, for `jit`, `vmap`, `grad` and `scan`.

        They compute in the precision that JAX is set to, and check no values.
        """
        return functions(self._learned)

    def with_method(self, method: Method) -> Prior:
        """The same fit, adapting under other options of its method, as `load(method=)` gives."""
        if type(method) is not type(self.method):
            raise ModelError(f"The prior was fitted with {type(self.method).__name__}: {method!r}.")
        return Prior(replace(self._learned, method=method))

    def save(self, path: str | os.PathLike[str]) -> None:
        files.write(path, self._learned)

    def __repr__(self) -> str:
        info = self._learned.info
        source = f"{count(info['tasks'], 'task')}, {count(info['rows'], 'row')}"
        return f"Prior({info['method']}, {source})"

    def __str__(self) -> str:
        table = self.summary().to_string(index=False, float_format="{:.5g}".format, max_rows=60)
        return "\n".join([repr(self), "", table, "", *self._learned.info["notes"]])


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A prior adapted to a batch of tasks. It holds their rows, so `update` is exact."""

    prior: Prior
    _tasks: Ragged
    _beliefs: Belief
    _conflict: np.ndarray

    @property
    def tasks(self) -> pd.Index:
        """The ids, in the order of `sample`'s task axis."""
        return self.prior._learned.labelled(self._tasks.ids)

    @property
    def conflicts(self) -> pd.Index:
        """The tasks whose rows conflict with the prior."""
        return self.tasks[self._conflict]

    def update(self, data: Data) -> Posterior:
        """Add rows, of these tasks or new ones."""
        learned, known = self.prior._learned, len(self._tasks)
        with learned.computing():
            added = learned.tasks(data, self._tasks)
            held, new = (part.observed() for part in (self._tasks, added))
            warn_of_repeated_rows(held, new, not learned.program.analysis.discrete)
            if hint := type_mismatch(self._tasks.ids, added.ids):
                warn(f"The added rows are taken to be of new tasks ({listing(added.ids)}).{hint}")
            tasks = self._tasks.join(added)
            touched = tasks.ids.get_indexer(added.ids)
            fresh = _adapt(learned, tasks.take(touched))
        source = np.arange(len(tasks))
        source[touched] = known + np.arange(len(touched))
        merged = take(concatenate((self._beliefs, self._conflict), fresh), source)
        return Posterior(self.prior, tasks, *merged)

    def predict(
        self, data: Data, *, level: float | None = 0.9, target: Any = None, seed: int = 0
    ) -> pd.DataFrame:
        """Predict a new observation at each row of `data`, keeping its index and order.

        The columns are the task, `n_rows` (the rows adapted on), `mean`, `median`, `sd`,
        `lower`, `upper`, and `log_prob` if `data` has the target. A categorical target has a
        `p_<class>` column for each class instead.

        Args:
            level: The probability between `lower` and `upper`. None skips the quantiles.
            target: Which one to predict, if the model observes several; or a deterministic site.
            seed: Matters only where a method or family must be sampled.
        """
        learned = self.prior._learned
        with learned.computing():
            return _frame(learned, self._query(data), level, target, seed)

    def sample_predictive(
        self, data: Data, n: int, seed: int = 0, *, target: Any = None
    ) -> np.ndarray:
        """Draws led by (draw, row). They are joint within a task, so they can be summed."""
        require_count("n", n)
        learned = self.prior._learned
        with learned.computing():
            return prediction.sample_predictive(learned, self._query(data), n, target, seed)

    def summary(self, *, level: float = 0.9) -> pd.DataFrame:
        """A row for each task and latent, and whether the task conflicts with the prior."""
        require_level(level)
        learned = self.prior._learned
        with learned.computing():
            labels, values = summaries.statistics(learned, self._beliefs, level)
        kept = [i for i, label in enumerate(labels) if not summaries.is_shared(learned, label)]
        sites = [labels[i] for i in kept]
        frame = pd.DataFrame(values[:, kept].reshape(-1, 4), columns=summaries.STATISTICS)
        frame["conflict"] = self._conflict.repeat(len(sites))
        frame.insert(0, "site", sites * len(self._tasks))
        return _led_by_task(frame, self.tasks.repeat(len(sites)).to_frame())

    def diagnostics(self) -> pd.DataFrame:
        """For each task: whether inference `converged`, and the `effective_size` and `pareto_k`
        of its importance sample. Those two are missing where the method takes none.
        """
        learned = self.prior._learned
        with learned.computing():
            frame = task_diagnostics(learned, self._tasks)
        return _led_by_task(frame, self.tasks.to_frame())

    def sample(self, n: int, seed: int = 0) -> dict[str, Any]:
        """Draws of the latents, and of any uncertain params, by site and led by (draw, task)."""
        with self.prior._learned.computing():
            return summaries.sample(self.prior._learned, self._beliefs, n, seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior and these tasks' rows."""
        tasks = self._tasks
        saved = {"rows": tuple(tasks.rows), "sizes": tasks.sizes, "ids": tasks.ids}
        files.write(path, self.prior._learned, saved | {"attributes": tasks.attributes})

    def _query(self, data: Data) -> Query:
        learned = self.prior._learned
        table = Table.of(data, learned.task)
        new = table.ids[self._tasks.ids.get_indexer(table.ids) < 0]
        if unseen := [*new, *[None] * bool(table.owner.min() < 0)]:
            warn(
                f"The posterior has no rows for {count(len(unseen), 'task')} ({listing(unseen)}), "
                f"so the prior alone predicts there.{type_mismatch(self._tasks.ids, new)}"
            )
        return Query.of(learned, table, self._tasks, self._beliefs)

    def __repr__(self) -> str:
        source = f"{count(len(self._tasks), 'task')}, {count(self._tasks.counts.sum(), 'row')}"
        conflicts = f"; conflicts: {listing(self.conflicts)}" * bool(self._conflict.any())
        return f"Posterior({self.prior._learned.info['method']}, {source}{conflicts})"


def load(
    path: str | os.PathLike[str], *, model: Any = None, method: Method | None = None
) -> Prior | Posterior:
    """Read a saved prior or posterior. The file never causes code to be imported or run.

    Args:
        model: The NumPyro function or other model that it was fitted on. `Regression` and
            `Curves` need none.
        method: Needed only if it was fitted with a method, guide or optimiser of your own.
    """
    learned, saved = files.read(path, model, method)
    if saved is None:
        return Prior(learned)
    tasks = Ragged(Rows(*saved["rows"]), saved["sizes"], saved["ids"], saved.get("attributes"))
    tasks = tasks.as_series(learned.program.series)
    with learned.computing():
        return Posterior(Prior(learned), tasks, *_adapt(learned, tasks, quiet=True))


def learned_of(fitted: Prior | Posterior) -> Learned:
    """For the layers above this one."""
    return (fitted.prior if isinstance(fitted, Posterior) else fitted)._learned


def independent_draws(fitted: Prior | Posterior, data: Data, *options: Any) -> np.ndarray:
    """`draw_rows` for the rows of `data`."""
    with (learned := learned_of(fitted)).computing():
        return draw_rows(learned, fitted._query(data), *options)


def _adapt(learned: Learned, tasks: Ragged, *, quiet: bool = False) -> tuple[Belief, np.ndarray]:
    adapted = learned.adapt(tasks) if quiet else adapt_and_warn(learned, tasks)
    conflict = (adapted.flags or {}).get("conflict", np.zeros(len(tasks), bool))
    return adapted.belief, np.asarray(conflict)


def _frame(
    learned: Learned, query: Query, level: float | None, target: Any, seed: int
) -> pd.DataFrame:
    table = query.table
    columns = {"n_rows": query.n_rows} | prediction.predict(learned, query, level, target, seed)
    frame = pd.DataFrame(columns, index=table.index)
    if not isinstance(table.source, pd.DataFrame):
        return _led_by_task(frame, learned.labelled(table.ids)[table.owner].to_frame())
    indexed = {*table.index.names} - {None} if learned.task is not None else set()
    named = {
        name: table.column(name) if name in table else table.index.get_level_values(name)
        for name in learned.task_names
        if name in table or name in indexed
    }
    return _led_by_task(frame, named)


def _led_by_task(frame: pd.DataFrame, columns: Any) -> pd.DataFrame:
    for place, (name, ids) in enumerate(columns.items()):
        # Tasks are often called sites, as a summary's latents are.
        other = "task" if len([*columns]) == 1 else f"task_{name}"
        frame.insert(place, other if name in frame else name, ids.array)
    return frame
