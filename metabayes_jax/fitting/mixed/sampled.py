"""The marginal likelihood by importance sampling, from each task's Gaussian `Factors`."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...data.chunks import Chunk
from ...data.tasks import Rows
from ...model.program import Program
from ...runtime.devices import agreed
from .factors import Factored, Factors, Proposal, log_evidence
from .hyperprior import Scaling
from .marginal import MAX_HESSIAN, MarginalLikelihood, TaskEvidence

_STEP_TRIES = 6


def with_factors(chunk: Chunk, factors: Factors) -> Chunk:
    """A chunk of rows, and of any attributes, with its tasks' factors."""
    if isinstance(chunk.rows, Rows):
        return Chunk(chunk.places, Factored(chunk.rows, factors))
    return Chunk(chunk.places, (Factored(chunk.rows[0], factors), chunk.rows[1]))


@dataclass(frozen=True)
class SampledEvidence:
    """An `Evidence` for chunks that are `Factored`, from so many points for each task."""

    program: Program
    points: int

    @classmethod
    def of(cls, program: Program, least: int) -> "SampledEvidence":
        return cls(program, max(least, 2 ** (8 * program.size).bit_length()))

    def __call__(self, chunk: Factored, scaling: Scaling, *gaussian: Array) -> TaskEvidence:
        def one(task: Factored) -> TaskEvidence:
            whiten = jax.lax.stop_gradient(Proposal.of(task.factors, *gaussian).whiten[0])
            evidence = log_evidence(self.program, self.points, task, *gaussian)
            return TaskEvidence(evidence, jnp.sum(whiten**2) - len(whiten), task.rows.weights.sum())

        return jax.vmap(one)(chunk)


@dataclass(frozen=True)
class KinkedLikelihood(MarginalLikelihood):
    """For an evidence whose curvature lies in many small kinks, which a short step would miss."""

    _steps: dict[int, float] = field(default_factory=dict, init=False)

    def curvature(self, theta: np.ndarray) -> np.ndarray:
        """By central differences over about one standard error."""
        if len(theta) > MAX_HESSIAN:
            return super().curvature(theta)
        return np.array([self._row(theta, i) for i in range(len(theta))])

    def _row(self, theta: np.ndarray, axis: int) -> np.ndarray:
        direction, longest = np.eye(len(theta))[axis], max(abs(theta[axis]), 1.0) / 2
        for _ in range(_STEP_TRIES):
            step = self._steps.setdefault(axis, longest / 10)
            below, above = (self.log_posterior(theta + s * direction)[1] for s in (-step, step))
            row = agreed((below - above) / (2 * step))
            error = np.nan_to_num(abs(row[axis]) ** -0.5, posinf=longest)
            self._steps[axis] = min(np.clip(error, step / 30, step * 30), longest)
            if 1 / 3 < self._steps[axis] / step < 3:
                break
        return row
