"""`Prior` and `Posterior`: what `fit` and `adapt` return."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.dtypes import positions
from ..data.frames import as_pandas, backend_of, to_backend
from ..data.labels import type_mismatch
from ..data.screening import warn_of_repeated_rows
from ..data.table import Table, Task
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, count, listing, require_finite, require_level, warn
from ..kernels.axes import concatenate, take
from ..methods.base import Method
from ..methods.results import Adapted, Belief
from ..model.program import Values
from ..predictive import streaming, summaries
from ..predictive.draws import draw_rows
from ..predictive.functions import Functions, functions
from ..predictive.learned import Learned
from ..predictive.population import between_tasks, prior_summary
from ..predictive.prediction import warn_if_certain
from ..predictive.query import Query
from ..predictive.streaming import Kept
from .answers import Answers, led_by_task
from .diagnosis import adapt_and_warn, checked, task_diagnostics
from .exports import as_arviz, as_html, reading

Data: TypeAlias = Any  # a pandas, Polars or Arrow frame, or `Tasks`


@dataclass(frozen=True, eq=False, repr=False)
class Prior(Answers):
    """What many tasks have in common. It holds no training rows; `print` it for a diagnosis.

    Its `predict`, `compare` and `suggest` are for tasks of which nothing is known yet.
    """

    _learned: Learned
    _backend: Any = None  # the kind of frame that it was fitted on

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
            adapted = adapt_and_warn(self._learned, tasks)
        return Posterior(self, tasks, *_beliefs(adapted, len(tasks)), backend_of(data))

    def _query(self, data: Data) -> Query:
        learned, data = self._learned, as_pandas(data)
        columns = {*data, *data.index.names} if isinstance(data, pd.DataFrame) else set()
        table = Table.of(data, learned.task if columns >= {*learned.task_names} else None)
        return Query.of(learned, table, None, None)

    def log_evidence(self, data: Data) -> Any:
        """The log marginal likelihood of each task's rows: a Series, or a frame if not pandas."""
        learned = self._learned
        with learned.computing():
            tasks = learned.tasks(data)
            evidence = adapt_and_warn(learned, tasks, conflicts=False).log_evidence
        if evidence is None:
            raise ModelError(f"{type(self.method).__name__} has no evidence. Use predict instead.")
        jacobian = tasks.sums(tasks.rows.density_weights) * np.log(learned.schema.units()[1])
        values = np.asarray(evidence, float) - jacobian
        found = pd.Series(values, learned.labelled(tasks.ids), name="log_evidence")
        backend = backend_of(data)
        return found if backend is None else to_backend(found.reset_index(), backend)

    def summary(self, *, level: float = 0.9) -> Any:
        """A row for each site: its mean, SD and central interval over tasks; and intervals for
        that mean and that SD, in `mean_lower`, `mean_upper`, `sd_lower` and `sd_upper`.

        `scope` is `task` for a latent and `shared` for a param. A calibrated prior has very
        long tails, so its mean and SD are winsorised. The diagnosis in words is in the frame's
        `attrs["notes"]`, and in `info["notes"]`.
        """
        return to_backend(self._summary(level), self._backend)

    def _summary(self, level: float = 0.9) -> pd.DataFrame:
        require_level(level)
        with self._learned.computing():
            frame = prior_summary(self._learned, level)
        frame.attrs["notes"] = list(self._learned.info["notes"])
        return frame

    def correlation(self) -> Any:
        """How the latents vary together from task to task."""
        with self._learned.computing():
            found = summaries.correlation(between_tasks(self._learned))
        if self._backend is None:
            return found
        return to_backend(led_by_task(found, {"site": found.index}), self._backend)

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
        return Prior(replace(self._learned, method=method), self._backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        _files().write(path, self._learned)

    def __repr__(self) -> str:
        info = self._learned.info
        source = f"{count(info['tasks'], 'task')}, {count(info['rows'], 'row')}"
        return f"Prior({info['method']}, {source})"

    def __str__(self) -> str:
        table = self._summary().to_string(index=False, float_format="{:.5g}".format, max_rows=60)
        return "\n".join([repr(self), "", table, "", *self._learned.info["notes"]])

    def _repr_html_(self) -> str:
        return as_html(repr(self), self._summary(), [reading(0.9), *self._learned.info["notes"]])


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Answers):
    """A prior adapted to a batch of tasks. It holds their rows, so `update` loses nothing."""

    prior: Prior
    _tasks: Ragged
    _beliefs: Belief
    _conflict: np.ndarray
    _backend: Any = None  # the kind of frame that it was adapted on
    _kept: Kept = field(default_factory=dict)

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
        """Add rows, of these tasks or new ones.

        With normal noise and independent rows or `Curves`, the cost does not grow with the rows
        held, as long as a task's rows come in time order.
        """
        learned, known = self._learned, len(self._tasks)
        with learned.computing():
            added = learned.tasks(data, self._tasks)
            held, new = (part.observed() for part in (self._tasks, added))
            warn_of_repeated_rows(held, new, not learned.program.analysis.discrete)
            if hint := type_mismatch(self._tasks.ids, added.ids):
                warn(f"The added rows are taken to be of new tasks ({listing(added.ids)}).{hint}")
            tasks = self._tasks.join(added)
            touched = positions(tasks.ids, added.ids)
            if streamed := streaming.update(learned, tasks, touched, added, self._kept):
                adapted, kept = checked(streamed[0], added.ids), streamed[1]
            else:
                adapted = adapt_and_warn(learned, tasks.take(touched))
                kept = streaming.without(self._kept, touched)
            fresh = _beliefs(adapted, len(touched))
        source = np.arange(len(tasks))
        source[touched] = known + np.arange(len(touched))
        merged = take(concatenate((self._beliefs, self._conflict), fresh), source)
        return Posterior(self.prior, tasks, *merged, backend_of(data), kept)

    def summary(self, *, level: float = 0.9, above: float | None = None) -> Any:
        """A row for each task and latent, and whether the task conflicts with the prior.

        `above` adds `p_above`, the chance that the latent exceeds it.
        """
        require_level(level)
        if above is not None:
            require_finite("above", above)
        learned = self._learned
        with learned.computing():
            labels, values = summaries.statistics(learned, self._beliefs, level, above=above)
        kept = [i for i, label in enumerate(labels) if not summaries.is_shared(learned, label)]
        sites = [labels[i] for i in kept]
        names = summaries.STATISTICS + ["p_above"] * (above is not None)
        frame = pd.DataFrame(values[:, kept].reshape(-1, len(names)), columns=names)
        if above is not None:
            warn_if_certain(learned, frame["sd"].to_numpy())
        frame["conflict"] = self._conflict.repeat(len(sites))
        frame.insert(0, "site", sites * len(self._tasks))
        return to_backend(
            led_by_task(frame, self.tasks.repeat(len(sites)).to_frame()), self._backend
        )

    def diagnostics(self) -> Any:
        """For each task: whether inference `converged`, and the `effective_size` and `pareto_k`
        of its importance sample. Those two are missing where the method takes none.
        """
        learned = self._learned
        with learned.computing():
            frame = task_diagnostics(learned, self._tasks)
        return to_backend(led_by_task(frame, self.tasks.to_frame()), self._backend)

    def sample(self, n: int, seed: int = 0) -> dict[str, Any]:
        """Draws of the latents, and of any uncertain params, by site and led by (draw, task)."""
        with self._learned.computing():
            return summaries.sample(self._learned, self._beliefs, n, seed)

    def to_arviz(self, n: int = 1000, seed: int = 0) -> Any:
        """The draws of `sample` as one chain for ArviZ, with a dimension of tasks."""
        return as_arviz(self.sample(n, seed), self.tasks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior and these tasks' rows."""
        tasks = self._tasks
        saved = {"rows": tuple(tasks.rows), "sizes": tasks.sizes, "ids": tasks.ids}
        _files().write(path, self._learned, saved | {"attributes": tasks.attributes})

    def _query(self, data: Data) -> Query:
        learned = self._learned
        table = Table.of(data, learned.task)
        new = table.ids[positions(self._tasks.ids, table.ids) < 0]
        if unseen := [*new, *[None] * bool(table.owner.min() < 0)]:
            warn(
                f"The posterior has no rows for {count(len(unseen), 'task')} ({listing(unseen)}), "
                f"so the prior alone predicts there.{type_mismatch(self._tasks.ids, new)}"
            )
        return Query.of(learned, table, self._tasks, self._beliefs)._replace(kept=self._kept)

    def __repr__(self) -> str:
        source = f"{count(len(self._tasks), 'task')}, {count(self._tasks.counts.sum(), 'row')}"
        conflicts = f"; conflicts: {listing(self.conflicts)}" * bool(self._conflict.any())
        return f"Posterior({self._learned.info['method']}, {source}{conflicts})"


def load(
    path: str | os.PathLike[str], *, model: Any = None, method: Method | None = None
) -> Prior | Posterior:
    """Read a saved prior or posterior. The file never causes code to be imported or run.

    Args:
        model: The NumPyro function or other model that it was fitted on. `Regression` and
            `Curves` need none.
        method: Needed only if it was fitted with a method, guide or optimiser of your own.
    """
    learned, saved = _files().read(path, model, method)
    if saved is None:
        return Prior(learned)
    tasks = Ragged(Rows(*saved["rows"]), saved["sizes"], saved["ids"], saved.get("attributes"))
    tasks = tasks.as_series(learned.program.series)
    with learned.computing():
        return Posterior(Prior(learned), tasks, *_beliefs(learned.adapt(tasks), len(tasks)))


def _files() -> ModuleType:
    from ..storage import files  # which imports every method

    return files


def learned_of(fitted: Prior | Posterior) -> Learned:
    """For the layers above this one."""
    return fitted._learned


def independent_draws(fitted: Prior | Posterior, data: Data, *options: Any) -> np.ndarray:
    """`draw_rows` for the rows of `data`."""
    with (learned := learned_of(fitted)).computing():
        return draw_rows(learned, fitted._query(data), *options)


def _beliefs(adapted: Adapted, n: int) -> tuple[Belief, np.ndarray]:
    """And which of the `n` tasks conflict with the prior."""
    return adapted.belief, np.asarray((adapted.flags or {}).get("conflict", np.zeros(n, bool)))
