"""The result of a fit, and the compiled calls that map its method over tasks."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self, TypeVar

import jax
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import NARROWEST, Chunk, blocks, chunk_length, chunks, map_tasks
from ..data.screening import Ranges
from ..data.steps import Steps
from ..data.table import DEFAULT_TASK, Data, Table, Task
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, listing, require_choice, warn
from ..kernels.axes import mapped, take
from ..methods.base import Compilation, Conditioner, Info, Method, Streaming
from ..methods.population import Population
from ..methods.predictor import Predictor
from ..methods.results import Adapted, Belief, State, shared_params
from ..model.analysis import watched
from ..model.likelihood import deterministic
from ..model.program import Program, placeholder
from ..model.protocol import Schema
from ..model.reading import attribute_design, read_tasks
from ..model.rules import require_imputable, require_predictable, require_row_rules
from ..model.sites import Values
from ..runtime.compilation import SMALL_CALLS, effort, jit
from ..runtime.devices import precision

Result = TypeVar("Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Fit:
    """What compiled code takes of a `Learned`. It is a pytree, whose leaves are the state's."""

    method: Method = field(metadata={"static": True})
    program: Program = field(metadata={"static": True})
    state: State

    @property
    def params(self) -> np.ndarray:
        return shared_params(self.state)

    @property
    def row_cost(self) -> int:
        return self.method.row_cost(self.state)

    @property
    def conditioner(self) -> Conditioner | None:
        return self.method.conditioner(self.program)

    @property
    def streaming(self) -> Streaming | None:
        return self.method.streaming(self.program, self.state)

    @property
    def population(self) -> Population:
        return self.method.population(self.program, self.state)

    def given(self, attributes: Array | None) -> Self:
        """With the prior of a task that has these attributes."""
        return replace(self, state=self.population.given(attributes))

    def predictor(self, belief: Belief) -> Predictor:
        return self.method.predictor(self.program, self.state, belief)


@dataclass(frozen=True, eq=False)
class Learned(Fit):
    """The contents of a `Prior`. Call its methods inside `with learned.computing():`."""

    schema: Schema
    info: Info
    task: Task | None = None
    ranges: Ranges = field(default_factory=dict)
    reference: np.ndarray | None = None  # see `reference_values`
    steps: Steps | None = None  # of the training times, if they are regular

    def __post_init__(self) -> None:
        """An option that the method leaves open is what the fit chose for it."""
        chosen = self.info.get("chosen", {})
        if left := {name: x for name, x in chosen.items() if getattr(self.method, name) is None}:
            object.__setattr__(self, "method", replace(self.method, **left))

    @contextmanager
    def computing(self) -> Iterator[None]:
        program = self.program
        may_change = not program.traits.builtin
        check = watched(program.model, program.analysis) if may_change else nullcontext()
        with precision(self.method.precision), check:
            yield

    def effort(self, rows: int, *, loops: bool = False) -> AbstractContextManager[None]:
        """For compiling work on so many rows. Many small calls add up to a larger job.

        `loops` says that its time goes on series or continued fractions.
        """
        small = rows <= self.compilation.asked_rows
        return effort(small=small and next(self._calls) < SMALL_CALLS, large=loops)

    @cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count()

    @property
    def task_names(self) -> list[Hashable]:
        if isinstance(self.task, list):
            return self.task
        return [DEFAULT_TASK if self.task is None else self.task]

    def labelled(self, ids: pd.Index) -> pd.Index:
        """Task ids under their column's name, with a level for each of several columns."""
        names = self.task_names
        if len(names) == 1:
            return ids.rename(names[0])
        if all(isinstance(label, tuple) and len(label) == len(names) for label in ids):
            return pd.MultiIndex.from_tuples(ids, names=names)
        return ids.rename(DEFAULT_TASK)  # they came from Tasks, which has no such columns

    def target_argument(self, target: Hashable) -> str:
        """The argument that a target's column, argument or site names; or another site's name."""
        targets, analysis = self.program.targets, self.program.analysis
        others = [*analysis.deterministic, *analysis.row_latents]
        if target not in others or target in targets:
            require_predictable(self.program)
        if target is None:
            if len(targets) > 1:
                raise ModelError(f"The model observes {listing(targets)}. Name one with target=.")
            return next(iter(targets))
        names: dict[Hashable, str] = {name: name for name in others}
        names |= {site: argument for argument, site in targets.items()} | {k: k for k in targets}
        names |= {self.schema.sources[argument][0]: argument for argument in targets}
        require_choice("target", target, names)
        return names[target]

    def needs_row_latents(self, target: Hashable) -> bool:
        """Whether it names a latent of each row, or a deterministic site that depends on one."""
        analysis, name = self.program.analysis, self.target_argument(target)
        if name not in analysis.deterministic or name in self.program.targets:
            return name in analysis.row_latents
        return not analysis.sources("deterministic", name, "site").isdisjoint(analysis.row_latents)

    @property
    def compilation(self) -> Compilation:
        return self.method.compilation(self.program)

    @property
    def between_tasks(self) -> "Learned":
        """The prior without what is unknown of the shared slopes, which all tasks have alike."""
        return self._between_tasks or self

    @cached_property
    def _between_tasks(self) -> "Learned | None":
        state = self.population.between_tasks()
        return None if state is self.state else replace(self, state=state)

    @cached_property
    def estimates(self) -> Values:
        """The params in their own units, and the method's other estimates."""
        with effort(small=True):
            return jax.device_get(_estimates(self.on_device))

    def tasks(self, data: Data | Table, held: Ragged | None = None) -> Ragged:
        table = data if isinstance(data, Table) else Table.of(data, self.task)
        tasks = read_tasks(replace(self.schema, held=held), self.program, table)
        if self.program.analysis.may_couple:  # in a way that the training rows did not show
            require_row_rules(self.program, tasks, self.params)
        return tasks

    @cached_property
    def on_device(self) -> Fit:
        return Fit(self.method, self.program, jax.device_put(self.state))

    def __getstate__(self) -> dict[str, object]:
        """Pickling would round JAX's arrays to float32."""
        return {k: value for k, value in vars(self).items() if k not in ("on_device", "_calls")}

    def adapt(self, tasks: Ragged) -> Adapted:
        """Every task's posterior, as host arrays led by the task axis."""
        require_imputable(self.program, tasks)
        adapted = self._adapt(tasks, None)
        for flag in self.method.refinements():
            if len(poor := np.flatnonzero((adapted.flags or {}).get(flag, False))):
                refined = self._adapt(tasks.take(poor), flag)
                for whole, part in zip(jax.tree.leaves(adapted), jax.tree.leaves(refined)):
                    whole[poor] = part
        return adapted

    @cached_property
    def statistics_size(self) -> int:
        """How many numbers a task's sufficient statistics are; 0 if the method has none."""
        if (streaming := self.streaming) is None:
            return 0
        shapes = jax.eval_shape(streaming.statistics, self.state, self._unseen_rows(1), None)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    def _unseen_rows(self, n: int) -> Rows:
        unseen = dict.fromkeys(self.program.model.observed, np.zeros(n, bool))
        return Rows(jax.device_get(self.program.model.example(n)), unseen)

    def design(self, attributes: np.ndarray | None) -> np.ndarray | None:
        """Each task's row for `Population.given`."""
        return (attribute_design(self.schema, attributes) or (None,))[0]

    def _adapt(self, tasks: Ragged, flag: str | None) -> Adapted:
        compiled = partial(_adapt_tasks, self.on_device, flag)
        design, free_padding = self.design(tasks.attributes), self.compilation.free_padding
        parts = (
            Chunk(places, (rows, take(design, places)))
            for places, rows in chunks(tasks, self.row_cost, free_padding=free_padding)
        )
        with self.effort(np.maximum(tasks.sizes, NARROWEST).sum()):
            return map_tasks(lambda chunk: compiled(*chunk.rows), parts, len(tasks))

    @cached_property
    def prior_belief(self) -> Belief:
        """The prior itself: the belief of one task that has no rows, and average attributes."""
        return self.priors(None)

    def priors(self, attributes: np.ndarray | None) -> Belief:
        """The beliefs of tasks that have these attributes, and no rows."""
        if self.population.is_written() and (improper := self.program.analysis.improper):
            warn(
                f"The written prior of {listing(improper)} is improper, so results for a task "
                "with no rows have no meaning. Learn a prior, or write a proper one."
            )
        rows = self._unseen_rows(n := 1 if attributes is None else len(attributes))
        tasks = Ragged(rows, np.ones(n, int), pd.RangeIndex(n), attributes, self.program.series)
        return self.adapt(tasks).belief

    def map_beliefs(
        self, fn: Callable[[Belief, np.ndarray], Result], beliefs: Belief, cost: int
    ) -> Result:
        """Collect `fn(beliefs, their positions)` over chunks of tasks."""
        n = len(jax.tree.leaves(beliefs)[0]) if jax.tree.leaves(beliefs) else 1
        length = chunk_length(n, cost + self.row_cost)
        parts = (Chunk(index, take(beliefs, index)) for index in blocks(np.arange(n), length))
        return map_tasks(lambda chunk: fn(chunk.rows, chunk.places), parts, n)


@jit()
def _estimates(fit: Fit) -> Values:
    program, sources = fit.program, fit.program.analysis.sources
    values = program.params.constrain(fit.params)
    latents, derived = program.latents.keys(), program.analysis.derived
    if shared := [k for k in derived if not sources("deterministic", k, "site") & latents]:
        found = deterministic(program, placeholder(program) | values)
        values |= {name: found[name] for name in shared}
    return values | fit.population.estimates()


@jit(1)
def _adapt_tasks(fit: Fit, flag: str | None, rows: Rows, design: Array | None) -> Adapted:
    """By `infer`, or by the method's refinement for that flag."""
    infer = fit.method.infer if flag is None else fit.method.refinements()[flag]

    def one(rows: Rows, attributes: Array | None) -> Adapted:
        # One key for all, so that a task's posterior does not depend on the other tasks.
        adapted = infer(fit.program, fit.given(attributes).state, rows, jax.random.key(0))
        if shape := getattr(adapted.log_evidence, "shape", ()):
            raise ModelError(
                f"{type(fit.method).__name__}.infer gave a log-evidence of shape {shape}. It must "
                "be one number for the task: sum the log-likelihoods of the rows."
            )
        return adapted

    return mapped(one, rows, design)
