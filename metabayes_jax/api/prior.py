"""`Prior`: what `fit` returns, and what `load` reads."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.frames import Stored, as_pandas, backend_of, date_columns, to_backend
from ..data.table import Data, Table, Task
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, count, require_level
from ..kernels.axes import take
from ..methods.abilities import Ability, refusal
from ..methods.base import Info, Method
from ..model.protocol import ModelLike
from ..model.sites import Values
from ..predictive import summaries
from ..predictive.draws import draw_rows
from ..predictive.functions import Functions, functions
from ..predictive.learned import Learned
from ..predictive.population import prior_summary
from ..predictive.query import Query
from ..predictive.suggestion import searched_draws
from .answers import Answers, led_by_task
from .diagnosis import adapt_and_warn
from .exports import as_html, summary_caption
from .future import last_rows
from .learning import learn
from .posterior import Posterior, beliefs_of

if TYPE_CHECKING:
    from narwhals import Implementation


@dataclass(frozen=True, eq=False, repr=False)
class Prior(Answers):
    """What many tasks have in common, as `fit` returns it. `print` it for a table and a diagnosis.

    It is immutable and holds no training rows. Its `predict`, `sample_predictive`, `total`,
    `compare` and `suggest` are for tasks of which nothing is known yet, so they need no task
    column.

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
        `quadrature`, `between_share`, `rows_worth` and `chosen` (the options that held-out tasks
        chose).
        """
        return copy.deepcopy(self._learned.info)

    @property
    def params(self) -> Values:
        """The values that all tasks share."""
        with self._learned.computing():
            return summaries.shared_values(self._learned)

    @property
    def forecast(self) -> NoReturn:
        """Only a `Posterior` can forecast, so `adapt` first."""
        raise AttributeError(
            "A prior holds no rows to forecast from. Adapt it first, as in "
            "prior.adapt(data).forecast(horizon)."
        )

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
        beliefs = beliefs_of(adapted, len(tasks))
        return Posterior(self, tasks, *beliefs, last, backend_of(data), date_columns(data))

    def learn(self, data: Data, *, joint: bool | None = None) -> Prior:
        """Return the prior after the further tasks in `data`. It needs none of the earlier rows.

        The prior holds no ids, so a task that is given again counts again.

        Args:
            joint: As for `fit`.

        Raises:
            DataError: A column is missing, or holds values that the model cannot use.
            ModelError: The method cannot learn in this way.

        Examples:
            >>> prior.learn(first)
            Prior(Conjugate, 18 tasks, 173 rows)
        """
        return Prior(learn(self._learned, data, joint), self._backend)

    def write_predictions(
        self,
        path: str | os.PathLike[str],
        data: Stored,
        *,
        given: Stored | None = None,
        **options: Any,
    ) -> None:
        """Predict a data set that may be larger than memory, write a Parquet file, and return None.

        The file has the rows of `data` in order, with its columns and then those of `predict`.

        Args:
            data: A Parquet file or folder, an Arrow data set or a lazy frame.
            given: Another of those, with the rows that each task is adapted on.
            options: Those of `predict`.

        Raises:
            DataError: A table cannot be read, or holds values that the model cannot use.
            ModelError: An option is invalid, or the model cannot answer it.
            OSError: The file cannot be written.

        Examples:
            >>> first.to_parquet("first.parquet"), later.to_parquet("later.parquet")
            (None, None)
            >>> prior.write_predictions("out.parquet", "later.parquet", given="first.parquet")
        """
        from .batched_predictions import write_stored  # Arrow's data sets are slow to import

        def answer(rows: pd.DataFrame, known: pd.DataFrame | None) -> pd.DataFrame:
            return (self if known is None else self.adapt(known)).predict(rows, **options)

        write_stored(path, self._learned, data, given, answer)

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
        return as_html(
            repr(self), self._summary(), [summary_caption(0.9), *self._learned.info["notes"]]
        )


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
        beliefs = beliefs_of(learned.adapt(tasks), len(tasks))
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
        return searched_draws(prior._learned, prior._query(data), target)


def independent_draws(
    fitted: Prior | Posterior, data: Data, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    """`draw_rows` for the rows of `data`."""
    with (learned := learned_of(fitted)).computing():
        return draw_rows(learned, fitted._query(data), argument, seed, random)
