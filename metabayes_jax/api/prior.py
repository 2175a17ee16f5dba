"""`Prior` and `Posterior`: what `fit` and `adapt` return."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.dtypes import positions
from ..data.frames import as_pandas, backend_of, to_backend
from ..data.labels import type_mismatch
from ..data.screening import warn_of_repeated_rows
from ..data.steps import Step
from ..data.table import Data, Table, Task
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, count, listing, require_finite, require_level, warn
from ..kernels.axes import concatenate, take
from ..methods.abilities import Ability, refusal
from ..methods.base import Info, Method
from ..methods.results import Adapted, Belief
from ..model.protocol import ModelLike
from ..model.sites import Values
from ..predictive import streaming, summaries
from ..predictive.decisions import searched_draws
from ..predictive.draws import draw_rows
from ..predictive.functions import Functions, functions
from ..predictive.learned import Learned
from ..predictive.population import prior_summary
from ..predictive.prediction import warn_if_certain
from ..predictive.query import Query
from ..predictive.streaming import Cache
from .answers import Answers, led_by_task, with_results
from .diagnosis import adapt_and_warn, report_flags, task_diagnostics
from .exports import as_arviz, as_html, reading
from .future import future_rows, last_rows

if TYPE_CHECKING:
    from narwhals import Implementation


@dataclass(frozen=True, eq=False, repr=False)
class Prior(Answers):
    """What many tasks have in common, as `fit` returns it. `print` it for a table and a diagnosis.

    It is immutable and holds no training rows. Its `predict`, `sample_predictive`, `compare` and
    `suggest` are for tasks of which nothing is known yet, so they need no task column.

    Examples:
        >>> isinstance(prior, mb.Prior), prior.task, prior.info["converged"]
        (True, 'Subject', True)
    """

    _learned: Learned
    _backend: Implementation | None = None  # the kind of frame that it was fitted on

    @property
    def model(self) -> Any:
        """The model that was fitted."""
        return self._learned.schema.model

    @property
    def method(self) -> Method:
        """The method that fitted it, with its options."""
        return self._learned.method

    @property
    def task(self) -> Task | None:
        """The name of the task column, or a list if several name a task together."""
        return copy.copy(self._learned.task)

    @property
    def time(self) -> Hashable | None:
        """The name of the time column, or None."""
        return self._learned.schema.roles.time

    @property
    def attributes(self) -> list[Hashable]:
        """The names of the attribute columns."""
        return list(self._learned.schema.roles.attributes)

    @property
    def info(self) -> Info:
        """How the fit went.

        The keys are `method`, `tasks`, `rows`, `steps`, `objective` (at each step), `converged`,
        `seconds` and `notes`. Some methods add `log_evidence` (at the most probable prior),
        `quadrature`, `between_share` and `rows_worth`.
        """
        return copy.deepcopy(self._learned.info)

    @property
    def params(self) -> Values:
        """The values that all tasks share."""
        with self._learned.computing():
            return summaries.shared_values(self._learned)

    def adapt(self, data: Data) -> Posterior:
        """Return the `Posterior` of every task in `data`, given its rows.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.

        Examples:
            >>> prior.adapt(first)
            Posterior(Conjugate, 1 task, 3 rows)
        """
        with self._learned.computing():
            tasks = self._learned.tasks(table := Table.of(data, self.task))
            adapted = adapt_and_warn(self._learned, tasks)
        last = last_rows(self._learned, table, None)
        return Posterior(self, tasks, *_beliefs(adapted, len(tasks)), last, backend_of(data))

    def _query(self, data: Data, of_tasks: bool = True) -> Query:
        learned, data = self._learned, as_pandas(data)
        columns = {*data, *data.index.names} if isinstance(data, pd.DataFrame) else set()
        table = Table.of(data, learned.task if columns >= {*learned.task_names} else None)
        return Query.of(learned, table, None, None)

    def log_evidence(self, data: Data) -> Any:
        """Return each task's log marginal likelihood: a Series, or a frame if not pandas.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: The method has no marginal likelihood.

        Examples:
            >>> prior.log_evidence(first).index.tolist()
            [309]
        """
        learned = self._learned
        with learned.computing():
            tasks = learned.tasks(data)
            evidence = adapt_and_warn(learned, tasks, conflicts=False).log_evidence
        if evidence is None:
            raise refusal(type(self.method).__name__, Ability.EVIDENCE)
        jacobian = tasks.sums(tasks.rows.density_weights) * np.log(learned.schema.units.scale)
        values = np.asarray(evidence, float) - jacobian
        found = pd.Series(values, learned.labelled(tasks.ids), name="log_evidence")
        backend = backend_of(data)
        return found if backend is None else to_backend(found.reset_index(), backend)

    def summary(self, *, level: float = 0.9) -> Any:
        """Return a frame with a row for each site, and the diagnosis in `attrs["notes"]`.

        `scope` is `task` for a latent and `shared` for a param. `mean`, `sd`, `lower` and `upper`
        describe the site over tasks, and a calibrated prior's mean and SD are winsorised.
        `mean_lower` and `mean_upper` bound that mean. `sd_lower` and `sd_upper` bound that SD.

        Raises:
            ModelError: `level` is not between 0 and 1.

        Examples:
            >>> prior.summary(level=0.95)["site"].tolist()
            ['intercept', 'Days', 'noise']
        """
        return to_backend(self._summary(level), self._backend)

    def _summary(self, level: float = 0.9) -> pd.DataFrame:
        require_level(level)
        with self._learned.computing():
            frame = prior_summary(self._learned, level)
        frame.attrs["notes"] = list(self._learned.info["notes"])
        return frame

    def correlation(self) -> Any:
        """Return a frame of the latents' correlations between tasks.

        Examples:
            >>> prior.correlation().shape
            (3, 3)
        """
        with self._learned.computing():
            found = summaries.correlation(self._learned.between_tasks)
        if self._backend is None:
            return found
        return to_backend(led_by_task(found, {"site": found.index}), self._backend)

    def sample(self, n: int, seed: int = 0) -> Values:
        """Return the latents of `n` simulated tasks by site, with any uncertain params.

        Raises:
            ModelError: `n` is not a positive whole number, or asks for too many numbers.

        Examples:
            >>> prior.sample(100)["Days"].shape
            (100,)
        """
        with self._learned.computing():
            draws = summaries.sample(self._learned, self._learned.prior_belief, n, seed)
        return {name: take(values, np.s_[:, 0]) for name, values in draws.items()}

    def numpyro_model(self) -> Callable[..., object]:
        """Return the model with this prior in place of the written one, for NUTS or SVI.

        Raises:
            ModelError: The method has no prior that a NumPyro model can hold.

        Examples:
            >>> simulate = numpyro.infer.Predictive(prior.numpyro_model(), num_samples=5)
            >>> simulate(jax.random.key(0), Days=np.arange(3.0))["Reaction"].shape
            (5, 3)
        """
        learned, program = self._learned, self._learned.program
        if (sample_prior := learned.population.sampler()) is None:
            raise refusal(type(self.method).__name__, Ability.NUMPYRO)

        def sample(*columns: Values) -> Values:
            drawn, phi = sample_prior(*columns), jnp.asarray(learned.params, float)
            if isinstance(drawn, dict):
                return program.params.constrain(phi) | drawn
            return program.values(drawn, phi)

        return learned.schema.numpyro_model(program, sample)

    def functions(self) -> Functions:
        """Return pure `adapt`, `predict` and `draw` for one task, for `jit`, `vmap` and `grad`.

        They compute in the precision that JAX is set to, and check no values.

        Examples:
            >>> adapt, predict, draw = prior.functions()
            >>> belief = adapt({"Days": np.arange(2.0), "Reaction": np.array([223.0, 205.0])})
            >>> predict(belief, {"Days": np.arange(2.0, 6.0)}).mean.shape
            (4,)
        """
        return functions(self._learned)

    def with_method(self, method: Method) -> Prior:
        """Return the same fit, set to adapt under other options of its method.

        Raises:
            ModelError: `method` is of another class than the one that was fitted.

        Examples:
            >>> prior.with_method(mb.Conjugate(precision="float32")).method.precision
            'float32'
        """
        if type(method) is not type(self.method):
            raise ModelError(f"The prior was fitted with {type(self.method).__name__}: {method!r}.")
        return Prior(replace(self._learned, method=method), self._backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior to a file for `load`, and return None.

        Raises:
            OSError: The file cannot be written.
            DataError: An id or a column's name is of a type that cannot be saved.

        Examples:
            >>> prior.save("prior.safetensors")
        """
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
            fresh = _beliefs(adapted, len(touched))
        source = np.arange(len(tasks))
        source[touched] = known + np.arange(len(touched))
        merged = take(concatenate((self._beliefs, self._conflict), fresh), source)
        last = None if self._last is None else last_rows(learned, table, self._last)
        return Posterior(self.prior, tasks, *merged, last, backend_of(data), cache)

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
        return to_backend(with_results(rows, self.predict(rows, **options)), self._backend)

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
        tasks, rows = self._tasks, self._tasks.rows
        saved = {"rows": (rows.columns, rows.seen), "sizes": tasks.sizes, "ids": tasks.ids}
        _files().write(
            path, self._learned, saved | {"attributes": tasks.attributes, "last": self._last}
        )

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


def load(
    path: str | os.PathLike[str], *, model: ModelLike | None = None, method: Method | None = None
) -> Prior | Posterior:
    """Return the saved `Prior` or `Posterior`. The file never causes code to be imported or run.

    Args:
        model: The model that it was fitted on. `Regression` and `Curves` need none.
        method: Needed only if it was fitted with a method, guide or optimiser of your own.

    Raises:
        OSError: The file cannot be read.
        DataError: The file is damaged, foreign or of a newer version.
        ModelError: `model` or `method` is needed, or is not the one that was fitted.

    Examples:
        >>> prior.save("prior.safetensors")
        >>> mb.load("prior.safetensors")
        Prior(Conjugate, 17 tasks, 170 rows)
    """
    learned, saved = _files().read(path, model, method)
    if saved is None:
        return Prior(learned)
    tasks = Ragged(Rows(*saved["rows"]), saved["sizes"], saved["ids"], saved.get("attributes"))
    tasks = tasks.as_series(learned.program.series)
    with learned.computing():
        beliefs = _beliefs(learned.adapt(tasks), len(tasks))
    return Posterior(Prior(learned), tasks, *beliefs, saved.get("last"))


def _files() -> ModuleType:
    from ..storage import files  # which imports every method

    return files


def learned_of(fitted: Prior | Posterior) -> Learned:
    """For the layers above this one."""
    return fitted._learned


def noiseless_draws(prior: Prior, data: Data, target: Hashable) -> np.ndarray:
    """`searched_draws` for the rows of `data`."""
    with prior._learned.computing():
        return searched_draws(prior._learned, prior._query(data), target, 0)


def independent_draws(
    fitted: Prior | Posterior, data: Data, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    """`draw_rows` for the rows of `data`."""
    with (learned := learned_of(fitted)).computing():
        return draw_rows(learned, fitted._query(data), argument, seed, random)


def _beliefs(adapted: Adapted, n: int) -> tuple[Belief, np.ndarray]:
    """And which of the `n` tasks conflict with the prior."""
    return adapted.belief, np.asarray((adapted.flags or {}).get("conflict", np.zeros(n, bool)))
