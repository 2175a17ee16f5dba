"""Learning a prior from tasks whose posteriors have several modes.

A fit that follows one mode of each task is checked by a search for others. If those matter, the
prior is learned again from an evidence that sums over them, with a new search after each round.
The last rounds also follow any curved ridge, such as the funnel of a multilevel model. Far from the
best prior, that would give the evidence many small local maxima.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....data.chunks import preload, sum_chunks
from ....data.tasks import Rows
from ....fitting.gaussians import Gaussians
from ....fitting.mixed.empirical_bayes import STEPS, find_optimum
from ....fitting.mixed.factors import Factors
from ....fitting.mixed.marginal import MarginalLikelihood
from ....fitting.mixed.sampled import SampledEvidence, with_factors
from ....fitting.training import Training
from ....kernels.axes import AnyArray, take
from ....kernels.multistart import Modes, missed_from_start
from ....model.program import Program
from ....model.written import written_gaussian
from ....runtime.compilation import effort, jit
from ....runtime.devices import agreed
from ..inference.modes import ModeSearch, may_have_several
from ..prior import GaussianPrior
from .estimate import Estimate

SEVERAL_MODES = "Some tasks' posteriors have several modes, so the evidence sums over those."
_MISSED = 0.01  # nats for each task, that one mode may leave out of the evidence
_ERROR = 0.05  # nats for each task, by which approximations at the same modes may differ
_MODES, _RIDGE_POINTS, _POINTS = 8, 8, 256  # for each task
_ROUNDS, _ROUND_STEPS = 8, 25
_WIDER = 1.5  # modes are sought under this multiple of the prior's SD, since it will move

_Chunk = Rows | tuple[Rows, Array]  # with any attributes


class _Searched(NamedTuple):
    """Some tasks, and the Gaussians under which their modes are sought."""

    rows: Rows
    means: AnyArray
    root: np.ndarray
    phi: AnyArray

    @property
    def factor(self) -> AnyArray:
        """A triangular root."""
        return Gaussians.single(self.means[0], self.root).moments()[1]


def with_all_modes(
    program: Program, training: Training, likelihood: MarginalLikelihood, estimate: Estimate
) -> Estimate:
    """`estimate`, or a better one if it overlooked modes. `likelihood` has chunks of rows."""
    if not may_have_several(program):
        return estimate
    fit, learned = _MultimodalFit(program, training, likelihood), estimate.prior
    # A fit may also have taken the tasks' differences for noise, and hide the modes that way.
    mean, root, _ = written_gaussian(program, learned.params)
    written = GaussianPrior.of(learned.params, Gaussians.single(mean, root))
    overlooked, elsewhere = (fit.misses(prior, learned) for prior in (learned, written))
    if not overlooked and not elsewhere:
        return estimate
    near, far = fit.rounds(learned), fit.rounds(written)
    gain = near.info["log_evidence"] - estimate.info["log_evidence"]
    if agreed(np.array(far.info["log_evidence"] - near.info["log_evidence"] > fit.tolerance)):
        near = far
    elif not overlooked and not agreed(np.array(gain > fit.tolerance + _ERROR * likelihood.tasks)):
        return estimate
    near = fit.rounds(near.prior, ridges=True)
    notes = [*near.info.get("notes", []), SEVERAL_MODES]
    return near._replace(info=estimate.info | near.info | {"notes": notes})


@dataclass(frozen=True)
class _MultimodalFit:
    program: Program
    training: Training
    likelihood: MarginalLikelihood

    @property
    def tolerance(self) -> float:
        """In nats. Two samples' evidences differ by about this much."""
        return 0.5 + 0.15 * self.likelihood.tasks**0.5

    def misses(self, prior: GaussianPrior, learned: GaussianPrior) -> bool:
        """Whether, under `prior`, much is lost by following one mode from the mean of `learned`."""
        some = self.likelihood.subsample or self.likelihood
        missed = sum_chunks(partial(self._missed, prior, learned), some.chunks)
        return bool(agreed(missed > _MISSED * some.tasks))

    @effort(small=False)  # each task has hundreds of points
    def rounds(self, prior: GaussianPrior, *, ridges: bool = False) -> Estimate:
        """Search under the prior and maximise the evidence, until that changes no more."""
        evidence, before, settled = SampledEvidence.of(self.program, _POINTS), -np.inf, False
        steps = self.training.steps or STEPS
        for _ in range(_ROUNDS):
            chunks = self.likelihood.chunks
            parts = preload(with_factors(c, self._factors(prior, c.rows, ridges)) for c in chunks)
            likelihood = replace(self.likelihood, evidence=evidence, chunks=parts)
            # Far from the prior that they were taken under, the factors are poor guides.
            limit = steps if np.isfinite(before) else min(steps, _ROUND_STEPS)
            training = replace(self.training, steps=limit, checkpoint=None)
            optimum = find_optimum(likelihood, training, mixture=prior.flat(), phi=prior.params)
            found = Estimate.of(optimum)
            prior, change = found.prior, found.info["log_evidence"] - before
            if settled := bool(agreed(np.array(abs(change) < self.tolerance))):
                break
            before = found.info["log_evidence"]
        return found.with_info(converged=settled and found.info["converged"])

    def _missed(self, prior: GaussianPrior, origin: GaussianPrior, chunk: _Chunk) -> Array:
        return _search(self.program, self._searched(prior, chunk), _means(origin, chunk))[1]

    def _factors(self, prior: GaussianPrior, chunk: _Chunk, ridges: bool) -> Factors:
        searched = self._searched(prior, chunk)
        modes, _ = _search(self.program, searched, searched.means)
        return _factors(self.program, searched, modes, ridges)

    def _searched(self, prior: GaussianPrior, chunk: _Chunk) -> _Searched:
        # It is widened by part of a unit too, as the prior may be singular.
        root = _WIDER * np.hstack([prior.flat().moments()[1], 0.3 * self.likelihood.scaling.unit])
        rows = chunk if isinstance(chunk, Rows) else chunk[0]
        return _Searched(rows, _means(prior, chunk), root, prior.params)


def _means(prior: GaussianPrior, chunk: _Chunk) -> np.ndarray:
    rows, design = (chunk, None) if isinstance(chunk, Rows) else chunk
    mean = prior.flat().moments()[0]
    shifts = 0 if design is None or prior.effects is None else design @ prior.effects.mean
    return np.broadcast_to(mean + shifts, (rows.real.shape[0], len(mean)))


@jit(0)
def _search(program: Program, searched: _Searched, starts: Array) -> tuple[Modes, Array]:
    """Each task's heaviest modes, and the sum of the nats that are missed from its start."""
    factor = searched.factor

    def one(rows: Rows, mean: AnyArray, start: Array) -> tuple[Modes, Array]:
        start = jax.scipy.linalg.solve_triangular(factor, start - mean, lower=True)
        modes = ModeSearch.of(program, rows, (mean, factor, searched.phi), start).modes
        missed = jnp.minimum(missed_from_start(modes), 100.0)
        return take(modes, slice(_MODES)), missed * rows.real.any()

    modes, missed = jax.vmap(one)(searched.rows, searched.means, starts)
    return modes, missed.sum()


@jit(0)
def _factors(program: Program, searched: _Searched, modes: Modes, ridges: bool) -> Factors:
    """Without `ridges` their factors propose no points, so that one compilation serves."""
    factor, used = searched.factor, (jnp.arange(_MODES + _RIDGE_POINTS) < _MODES) | ridges

    def one(rows: Rows, mean: AnyArray, modes: Modes) -> Factors:
        search = ModeSearch(program, rows, mean, factor, searched.phi, False, modes)
        modes = search.extended(_RIDGE_POINTS).modes
        modes = modes._replace(log_mass=jnp.where(used, modes.log_mass, -jnp.inf))
        return replace(search, modes=modes).factors(len(used))

    return jax.vmap(one)(searched.rows, searched.means, modes)
