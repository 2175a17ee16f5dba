"""The methods under comparison, and the standard ones that apply to any model."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import numpy as np

from ..api.fitting import fit
from ..api.preparation import TaskSampler
from ..api.prior import Prior, learned_of
from ..data.seasons import AUTO, Period
from ..data.table import Data, Table
from ..errors import ModelError, require_choice
from ..methods.base import Method
from ..methods.gaussian.conjugate import Conjugate
from ..methods.gaussian.laplace import Laplace
from ..methods.grid.method import Grid
from ..methods.pooled import Pooled
from ..methods.process.method import GaussianProcess
from ..model.function import as_model
from ..model.protocol import ModelLike, Required
from ..model.structure import linear_structure
from ..model.terms import Roles
from ..runtime.devices import precision
from ..tabular.curves import Curves
from .naive import NAIVE, SEASONAL

OURS, NO_POOLING, POOLING, WRITTEN, MIXED = STANDARD = (
    "MetaBayes",
    "no pooling",
    "complete pooling",
    "written prior",
    "mixed model",
)


Entry: TypeAlias = Method | str | None
Methods: TypeAlias = Mapping[Hashable, Entry | tuple[ModelLike, Entry]] | Sequence[str] | Method
_Form: TypeAlias = tuple[ModelLike, Roles]
Result = TypeVar("Result")


class Candidate(NamedTuple):
    """`method` is a `Method`, None for the automatic choice, or the name of a standard one."""

    model: ModelLike
    method: Entry
    required: Required


def seasons_of(model: ModelLike) -> Sequence[Period]:
    """Those that seasonal naive chooses from."""
    return cast(Sequence[Period], model.season) if isinstance(model, Curves) else [AUTO]


def standard(
    model: ModelLike, roles: Roles, split: str, required: Required, seasonal: bool = True
) -> list[str]:
    """The names of the standard methods that apply."""
    model = as_model(model)
    forecasts = roles.time is not None and split != "random" and required.support is not None
    names = [name for name in STANDARD if name != WRITTEN or not model.has_terms(roles)]
    return [*names, *(name for name in NAIVE * forecasts if seasonal or name != SEASONAL)]


def candidates(
    model: ModelLike,
    methods: Methods | None,
    roles: Roles,
    split: str,
    required: Callable[[ModelLike], Required],
    seasonal: bool,
) -> dict[Hashable, Candidate]:
    if methods is None:
        methods = standard(model, roles, split, required(model), seasonal)
    elif isinstance(methods, Method):  # in place of the automatic choice
        names = standard(model, roles, split, required(model), seasonal)
        methods = {name: methods if name == OURS else name for name in names}
    if isinstance(methods, Sequence) and all(isinstance(name, str) for name in methods):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not isinstance(methods, Mapping) or not methods:
        raise ModelError("methods must map labels to methods, as in {'grid': mb.Grid()}.")
    found = {}
    for label, entry in methods.items():
        own, method = entry if isinstance(entry, tuple) and len(entry) == 2 else (model, entry)
        if isinstance(method, str):
            require_choice("method", method, standard(own, roles, split, required(own)))
        elif method is not None and not isinstance(method, Method):
            raise ModelError(
                f"methods[{label!r}] must be a method such as mb.Laplace(), None, or a "
                f"(model, method) pair, not {entry!r}."
            )
        found[label] = Candidate(own, None if method == OURS else method, required(own))
    if next(iter(found.values())).method in NAIVE:
        raise ModelError(
            "The first of methods is what the others are compared with: not a naive one."
        )
    return found


@dataclass
class Fitter:
    """Fits candidates to one fold's training data, doing the work that they share only once.

    Attributes:
        table: Any rows with the data's columns, from which to trace a sampler's model.
        options: Passed to `fit`.
    """

    data: Data | TaskSampler
    table: Table
    steps: int | None
    roles: Roles
    options: dict[str, Any]
    _done: dict[tuple[int, bool], tuple[Prior, float]] = field(default_factory=dict)

    def __call__(self, model: ModelLike, method: Entry) -> tuple[Prior, float]:
        """The prior, and the seconds that it would take to fit by itself."""
        if not isinstance(method, str):
            return self._fit((model, self.roles), method, self.steps, check=True)
        prior, seconds = self._standard(model, method)
        return _for_adapting(prior), seconds

    def _standard(self, model: ModelLike, method: str) -> tuple[Prior, float]:
        if method == WRITTEN:
            return self._fit((model, self.roles), None, 0)
        plain = as_model(model).classical(self.roles, mixed=False)
        if method == MIXED:
            return self._mixed(model, as_model(model).classical(self.roles, mixed=True) != plain)
        if method == POOLING:
            return self._fit(plain, Pooled(), self.steps)
        # No pooling: a task's latents owe nothing to other tasks, but shared params are learned.
        mixed, seconds = self._mixed(model, False)
        learned = learned_of(mixed)
        same = mixed.method if learned.program.traits.generalised_linear else None
        written = learned_of(self._fit(plain, same, 0)[0])
        pieces = learned.program.params.split(learned.params)
        leaves = jax.tree.leaves([pieces[name] for name in written.program.params])
        params = np.concatenate([learned.params[:0], *map(np.ravel, leaves)])
        return Prior(replace(written, state=written.state._replace(params=params))), seconds

    def _mixed(self, model: ModelLike, whole: bool) -> tuple[Prior, float]:
        """`whole` keeps the attributes and groups."""
        if (key := (id(model), whole)) not in self._done:
            form = as_model(model).classical(self.roles, mixed=whole)
            self._done[key] = self._fit(form, self._plug_in(*form), self.steps)
        return self._done[key]

    def _fit(
        self, form: _Form, method: Method | None, steps: int | None, check: bool = False
    ) -> tuple[Prior, float]:
        model, roles = form
        options = self.options | roles._asdict()
        options.update(check=check, columns=self._columns(model))
        return timed(lambda: fit(model, self.data, method=method, steps=steps, **options))

    def _columns(self, model: ModelLike) -> Mapping[str, object] | None:
        return self.options["columns"] if as_model(model).maps_columns else None

    def _plug_in(self, model: ModelLike, roles: Roles) -> Method:
        """The method of maximum likelihood that a mixed-model library would use."""
        if as_model(model).has_terms(roles):
            return GaussianProcess(calibrate=False)
        table = self.table if callable(self.data) else Table.of(self.data, self.options["task"])
        with precision("float64"):
            schema = as_model(model).bind_roles(table, self._columns(model), roles)
            program = replace(schema, keeps_nested=True).program()
            linear = not isinstance(linear_structure(program), str)
        method = Grid if program.latents.discrete else Conjugate if linear else Laplace
        return method(calibrate=False)


def _for_adapting(prior: Prior) -> Prior:
    """Without what only fits and reports read, so that Gaussian baselines share compiled code."""
    learned = learned_of(prior)
    if not isinstance(method := learned.method, Conjugate | Laplace):
        return prior
    state = learned.state._replace(mean_root=None, unit=None)
    return Prior(replace(learned, method=replace(method, calibrate=False), state=state))


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started
