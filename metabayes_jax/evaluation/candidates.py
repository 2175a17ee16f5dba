"""The methods under comparison, and the standard ones that apply to any model."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..api.fitting import fit
from ..api.prior import Prior, learned_of
from ..data.table import Table
from ..errors import ModelError, require_choice
from ..methods.base import Method
from ..methods.conjugate import Conjugate
from ..methods.grid import Grid
from ..methods.laplace import Laplace
from ..methods.pooled import Pooled
from ..model.function import as_model
from ..model.structure import linear_structure
from ..model.terms import Roles
from ..runtime.devices import precision

OURS, NO_POOLING, POOLING, WRITTEN, MIXED = STANDARD = (
    "MetaBayes",
    "no pooling",
    "complete pooling",
    "written prior",
    "mixed model",
)


class Candidate(NamedTuple):
    """`method` is a `Method`, None for the automatic choice, or the name of a standard one."""

    model: Any
    method: Any


def candidates(model: Any, methods: Any) -> dict[Hashable, Candidate]:
    if methods is None:
        methods = STANDARD
    if isinstance(methods, Sequence) and all(isinstance(name, str) for name in methods):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not isinstance(methods, Mapping) or not methods:
        raise ModelError("methods must map labels to methods, as in {'grid': mb.Grid()}.")
    found = {}
    for label, entry in methods.items():
        own, method = entry if isinstance(entry, tuple) and len(entry) == 2 else (model, entry)
        if isinstance(method, str):
            require_choice("method", method, STANDARD)
        elif method is not None and not isinstance(method, Method):
            raise ModelError(
                f"methods[{label!r}] must be a method such as mb.Laplace(), None, or a "
                f"(model, method) pair, not {entry!r}."
            )
        found[label] = Candidate(own, None if method == OURS else method)
    return found


class Fitter:
    """Fits candidates to one fold's training data, doing the work that they share only once.

    Args:
        table: Any rows with the data's columns, from which to trace a sampler's model.
        options: Passed to `fit`.
    """

    def __init__(self, data: Any, table: Table, steps: int | None, **options: Any) -> None:
        self.data, self.table, self.steps, self.options = data, table, steps, options
        self._done: dict[tuple[int, str], tuple[Prior, float]] = {}

    def __call__(self, model: Any, method: Any) -> tuple[Prior, float]:
        """The prior, and the seconds that it would take to fit by itself."""
        if not isinstance(method, str):
            return self._fit(model, method, self.steps, check=True)
        if (id(model), method) not in self._done:
            self._done[id(model), method] = self._standard(model, method)
        return self._done[id(model), method]

    def _standard(self, model: Any, name: str) -> tuple[Prior, float]:
        if name == WRITTEN:
            return self._fit(model, None, 0)
        classical = as_model(model).classical(Roles(), mixed=False)[0]
        if name == POOLING:
            return self._fit(classical, Pooled(), self.steps)
        if name == MIXED:
            return self._fit(classical, self._plug_in(classical), self.steps)
        # No pooling: a task's latents owe nothing to other tasks, but shared params are learned.
        mixed, seconds = self(model, MIXED)
        learned = learned_of(mixed)
        method = mixed.method if learned.program.traits.generalised_linear else None
        written = learned_of(self._fit(classical, method, 0)[0])
        state = written.state._replace(params=learned.params)
        return Prior(replace(written, state=state)), seconds

    def _fit(
        self, model: Any, method: Any, steps: int | None, check: bool = False
    ) -> tuple[Prior, float]:
        options: Any = self.options | {"check": check, "columns": self._columns(model)}
        return timed(lambda: fit(model, self.data, method=method, steps=steps, **options))

    def _columns(self, model: Any) -> Any:
        return self.options["columns"] if as_model(model).maps_columns else None

    def _plug_in(self, model: Any) -> Method:
        """The method of maximum likelihood that a mixed-model library would use."""
        table = self.table if callable(self.data) else Table.of(self.data, self.options["task"])
        with precision("float64"):
            program = as_model(model).bind(table, self._columns(model)).program()
            linear = not isinstance(linear_structure(program), str)
        return (Grid if program.discrete else Conjugate if linear else Laplace)(calibrate=False)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started
