"""Learning a prior from tasks whose posteriors have several modes.

A fit that follows one mode of each task is checked by a search for others. If those matter, the
prior is learned again from an evidence that sums over them, with a new search after each round.
"""

from dataclasses import dataclass, replace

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
from ....kernels.multistart import missed_from_start
from ....model.program import Program
from ....model.written import written_gaussian
from ....runtime.compilation import jit
from ....runtime.devices import agreed
from ..inference.modes import ModeSearch, may_have_several
from ..prior import GaussianPrior
from .estimate import Estimate

SEVERAL_MODES = "Some tasks' posteriors have several modes, so the evidence sums over those."
_MISSED = 0.01  # nats for each task, that one mode may leave out of the evidence
_ERROR = 0.05  # nats for each task, by which approximations at the same modes may differ
_MODES, _POINTS = 8, 128  # for each task
_ROUNDS, _ROUND_STEPS = 8, 25
_WIDER = 1.5  # than the prior is the Gaussian that is searched, since the prior will move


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
        missed = sum_chunks(lambda chunk: self._search(prior, learned, chunk)[1], some.chunks)
        return bool(agreed(missed > _MISSED * some.tasks))

    def rounds(self, prior: GaussianPrior) -> Estimate:
        """Search under the prior and maximise the evidence, until that changes no more."""
        evidence, before, settled = SampledEvidence.of(self.program, _POINTS), -np.inf, False
        steps = self.training.steps or STEPS
        for _ in range(_ROUNDS):
            chunks = self.likelihood.chunks
            parts = preload(with_factors(c, self._search(prior, prior, c.rows)[0]) for c in chunks)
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

    def _search(
        self, prior: GaussianPrior, origin: GaussianPrior, chunk: Rows | tuple[Rows, Array]
    ) -> tuple[Factors, Array]:
        rows, design = (chunk, None) if isinstance(chunk, Rows) else chunk
        means, roots = [], []
        for each in (prior, origin):
            mean, root = each.flat().moments()
            shifts = 0 if design is None or each.effects is None else design @ each.effects.mean
            means.append(np.broadcast_to(mean + shifts, (rows.real.shape[0], len(mean))))
            roots.append(root)
        # It is widened by part of a unit too, as the prior may be singular.
        root = _WIDER * np.hstack([roots[0], 0.3 * self.likelihood.scaling.unit])
        return _search(self.program, rows, *means, root, prior.params)


@jit(0)
def _search(
    program: Program, chunk: Rows, means: Array, starts: Array, root: Array, phi: Array
) -> tuple[Factors, Array]:
    """Each task's factors, and the sum of the nats that are missed from its start."""
    _, factor = Gaussians.single(means[0], root).moments()

    def one(rows: Rows, mean: Array, start: Array) -> tuple[Factors, Array]:
        start = jax.scipy.linalg.solve_triangular(factor, start - mean, lower=True)
        search = ModeSearch.of(program, rows, (mean, factor, phi), start)
        missed = jnp.minimum(missed_from_start(search.modes), 100.0)
        return search.factors(_MODES), missed * rows.real.any()

    factors, missed = jax.vmap(one)(chunk, means, starts)
    return factors, missed.sum()
