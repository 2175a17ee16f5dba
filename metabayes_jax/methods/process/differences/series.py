"""How series differ if not in shape: in their variance components, and by rare, large shocks.

The shocks are found given each task's kind, and the kinds are learned given the shocks.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from ....data.chunks import GENEROUS_PADDING, Chunk, chunks
from ....data.tasks import Ragged, Rows
from ....fitting.training import Training
from ....kernels.axes import AnyArray, take
from ....model.program import Program
from ....runtime.compilation import jit
from ....runtime.devices import agreed, shard, span, total
from ....runtime.threads import in_parallel
from .. import working
from ..components import Shocks, VarianceKinds
from ..components.base import Components
from ..hyperprior import Hyperprior
from ..inputs import TrainingSet
from ..linear_model import TaskPrior
from ..maximum import RUN, Maximum, find_maximum, sample
from ..objective import ROW_COST
from .variances import Fixed, Mixture, evidences, improved, pruned

_FEWEST_ROWS = (10, 256)  # in a task on average, and in all
_SAMPLE_ROWS, _TASK_ROWS = 16_384, 128
_LEAST_GAIN = 8.0  # nats
# The rates and sizes of shocks before any is seen, and how many shocks that guess is worth.
_RATES, _SIZE, _WORTH = np.array([0.004, 0.002]), 5.0, 1.0
_KINDS = (
    "The tasks are of {} kinds, which differ in how much noise, drift, trend and season they have."
)
_SHOCKS = "About {:.2%} of the rows have a one-off shock, and {:.2%} start a level shift."


class Series(NamedTuple):
    """What was learned from a sample of the tasks. `gain` is in nats per row."""

    search: "_Search"
    mixture: Mixture
    shocks: Shocks | None
    gain: float

    @property
    def kinds(self) -> int:
        return int(np.sum(self.mixture.logits > -np.inf))

    @property
    def notes(self) -> list[str]:
        found = [_KINDS.format(self.kinds)] if self.kinds > 1 else []
        return [*found, _SHOCKS.format(*self.shocks.rates)] if self.shocks else found

    def refitted(self, training: Training, data: TrainingSet, stationary: Maximum) -> Maximum:
        """All hyperparameters again, with each task's shocks and a kind from its posterior."""
        search, tasks, mixture = self.search, data.tasks, self.mixture
        if self.kinds > 1:
            thinned = tasks.thinned(np.minimum(tasks.sizes, _TASK_ROWS), RUN)
            parts = search.converged(mixture._replace(log_factors=0 * mixture.log_factors), thinned)
            given = _as_given(parts) if self.shocks else _without_shocks(parts)
            tasks = with_kinds(tasks, search.drawn_kinds(mixture, given, len(tasks)))
        if self.shocks:
            tasks = with_shocks(tasks, search.converged(mixture, tasks))
        centre = stationary.whole.objective.problem.hyperprior.centre
        counts = training.n_tasks * np.exp(mixture.logits)
        kinds = VarianceKinds(mixture.log_factors, counts) if self.kinds > 1 else None
        added = [part for part in (kinds, self.shocks) if part]
        start = jax.device_get((*Hyperprior(centre).at(mixture.theta), *added))
        hyperprior = Hyperprior((*centre, *added))
        return find_maximum(search.program, training, tasks, hyperprior, True, (start, stationary))

    def for_new_tasks(self, draws: Components) -> Components:
        """Draws of the components of `refitted`, without the kinds that are gone."""
        kept = np.s_[:, : self.kinds]
        return tuple(take(x, kept) if isinstance(x, VarianceKinds) else x for x in draws)

    def padded(self, draws: Components, like: Components) -> Components:
        """The stationary fit with the same components, so that one compilation serves."""
        kinds, *shocks = take(like[len(draws) :], slice(1))
        assert isinstance(kinds, VarianceKinds)
        return *draws, replace(kinds, log_factors=0 * kinds.log_factors), *shocks


def learn_series(
    program: Program, data: TrainingSet, stationary: Maximum, several_kinds: bool
) -> Series | None:
    """None if the tasks are too short to show either, or neither gains."""
    (objective, theta), tasks = stationary.whole, data.tasks
    if objective.rows < max(_FEWEST_ROWS[0] * span(len(tasks))[1], _FEWEST_ROWS[1]):
        return None
    tasks = sample(tasks, _SAMPLE_ROWS, _TASK_ROWS)
    rows, search = total(np.array(len(tasks.owner))), _Search.of(program, data, stationary)
    size, varying = len(search.fixed.free), sum(bool(x.by_kind) for x in stationary.components)
    mixture = Mixture.start(theta[:size], varying)
    one_kind = mixture._replace(log_factors=0 * mixture.log_factors)

    def evidence(mixture: Mixture, parts: list[Chunk]) -> float:
        joint = evidences(search.fixed, mixture, parts, len(tasks)) + log_softmax(mixture.logits)
        return float(total(logsumexp(joint, axis=1).sum()))

    parts = search.converged(one_kind, tasks)
    before = evidence(one_kind, _without_shocks(parts))
    mixture = mixture if several_kinds else one_kind
    if several_kinds:
        mixture = improved(search.fixed, mixture, _as_given(parts), rows)
        tasks = with_kinds(tasks, search.drawn_kinds(mixture, _as_given(parts), len(tasks)))
    search = search.given(parts, rows)
    parts = search.converged(mixture, tasks)
    log_prior = total(sum(x.rows[1].shocks.log_prior[x.places >= 0].sum() for x in parts))
    given, plain = _as_given(parts), _without_shocks(parts)
    shocks: Shocks | None = search.given(parts, rows).shocks
    if evidence(mixture, given) + log_prior - evidence(mixture, plain) < _LEAST_GAIN:
        given, shocks, log_prior = plain, None, 0.0
    mixture = improved(search.fixed, mixture, given, rows) if several_kinds else mixture
    mixture, after = pruned(mixture, evidences(search.fixed, mixture, given, len(tasks)), rows)
    search = replace(search, shocks=shocks or search.shocks)
    found = Series(search, agreed(mixture), shocks, (after + log_prior - before) / rows)
    return found if (found.kinds > 1 or shocks) and found.gain * rows > _LEAST_GAIN else None


@dataclass(frozen=True)
class _Search:
    """For each task's shocks and working rows, about the stationary fit's shared mean."""

    program: Program
    phi: np.ndarray
    fixed: Fixed
    shocks: Shocks

    @classmethod
    def of(cls, program: Program, data: TrainingSet, stationary: Maximum) -> "_Search":
        objective, theta = stationary.whole
        problem, levels = objective.problem, objective.unpack(theta)[1]
        shocks = Shocks(_RATES, np.full(2, _SIZE), np.array(data.gap), np.array(data.span))
        hyperprior = Hyperprior((*problem.hyperprior.centre, shocks))
        problem = replace(problem, hyperprior=hyperprior, probes=problem.probes[:, :0])
        weights = jax.device_get(objective.solved.weights)
        fixed = Fixed(problem, weights._replace(root=weights.root[:, :0]), levels)
        return cls(program, objective.phi, fixed, shocks)

    def converged(self, mixture: Mixture, tasks: Ragged) -> list[Chunk]:
        """Each chunk's rows, beside what they converge to under the kinds that they have."""
        tasks = tasks if "kind" in tasks.rows.columns else with_kinds(tasks, 0 * tasks.sizes)
        parts = [*chunks(tasks, ROW_COST, free_padding=GENEROUS_PADDING)]
        compiled = partial(_converge, self.program, self.phi, self.fixed, mixture, self.shocks)
        found = in_parallel(compiled, (shard(part.rows) for part in parts))
        return [Chunk(part.places, each) for part, each in zip(parts, found)]

    def given(self, parts: list[Chunk], rows: float) -> "_Search":
        """With the rates and sizes of the shocks in these chunks."""
        found = [part.rows[1].shocks for part in parts]
        counts = total(sum(x.shares.sum(axis=(0, 2)) for x in found)) + _WORTH
        log_sizes = total(sum(x.log_sizes.sum(axis=(0, 2)) for x in found)) + _WORTH * np.log(_SIZE)
        rates, sizes = counts / (rows + _WORTH / _RATES), np.exp(log_sizes / counts)
        return replace(self, shocks=replace(self.shocks, rates=rates, sizes=sizes))

    def drawn_kinds(self, mixture: Mixture, parts: list[Chunk], n: int) -> np.ndarray:
        joint = evidences(self.fixed, mixture, parts, n) + mixture.logits
        return draw_kinds(softmax(joint, axis=1))


@jit(0)
def _converge(
    program: Program, phi: AnyArray, fixed: Fixed, mixture: Mixture, shocks: Shocks, rows: Rows
) -> tuple[Rows, working.Converged]:
    """The rows with their shocks, and all else that was found."""
    process = fixed.process(mixture)
    parts = (shocks if isinstance(x, Shocks) else x for x in process.components)
    process = process._replace(components=tuple(parts))

    def one(rows: Rows) -> tuple[Rows, working.Converged]:
        prior = TaskPrior(process.of_kind(rows.columns["kind"][0]), fixed.weights, fixed.levels)
        return working.with_found_shocks(program, prior, phi, rows)

    return jax.vmap(one)(rows)


def _as_given(parts: list[Chunk]) -> list[Chunk]:
    """With the rows beside their working rows alone."""
    return [Chunk(places, (rows, found.working)) for places, (rows, found) in parts]


def _without_shocks(parts: list[Chunk]) -> list[Chunk]:
    def plain(rows: Rows) -> Rows:
        return rows._replace(columns=rows.columns | {"shocks": 0 * rows.columns["shocks"]})

    return [Chunk(places, (plain(rows), rest)) for places, (rows, rest) in _as_given(parts)]


def draw_kinds(chances: np.ndarray) -> np.ndarray:
    """One for each task, from its chance of each kind, by stratified sampling."""
    start, size = span(n := len(chances))
    uniform = (np.random.default_rng(0).permutation(size)[start : start + n] + 0.5) / size
    return (chances.cumsum(axis=1)[:, :-1] < uniform[:, None]).sum(axis=1)


def with_kinds(tasks: Ragged, kinds: np.ndarray) -> Ragged:
    return tasks.with_columns({"kind": kinds[tasks.owner]})


def with_shocks(tasks: Ragged, parts: list[Chunk]) -> Ragged:
    column = np.zeros((len(tasks.owner), 2))
    for places, (rows, _) in parts:
        task, row = np.nonzero(rows.real)
        column[tasks.starts[places[task]] + row] = rows.columns["shocks"][task, row]
    return tasks.with_columns({"shocks": column})
