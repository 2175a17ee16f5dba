"""`Laplace`: Newton's method on each task, for any smooth model of a few latents."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..data.chunks import chunks, preload
from ..data.tasks import Rows
from ..inference import laplace
from ..inference.gaussian import GaussianBelief, atoms_of, or_written
from ..inference.results import Adapted, Atoms, Belief
from ..learning.calibration import calibrate
from ..learning.empirical_bayes import estimate_prior
from ..learning.hyperprior import Parameterisation, Scaling
from ..learning.marginal import MarginalLikelihood, TaskEvidence
from ..learning.pooling import pooled_scaling
from ..learning.training import Training
from ..model.program import Program
from ..priors.gaussian import GaussianPrior
from .gaussian import GaussianMethod, is_poorly_sampled, keep_written

MAX_LATENTS = 128


@dataclass(frozen=True, kw_only=True)
class Laplace(GaussianMethod):
    """A Gaussian at each task's mode, found by safeguarded Newton steps.

    The prior maximises the Laplace evidence, differentiating through the modes. When adapting,
    importance sampling from each Gaussian restores most of the true posterior's skew, and corrects
    its evidence.
    """

    def fit(self, program: Program, training: Training) -> tuple[GaussianPrior, dict[str, Any]]:
        self.require_continuous(program, MAX_LATENTS)
        if training.steps == 0:
            return keep_written(program, training)
        scaling, size = pooled_scaling(program, training), program.size
        parts = preload(chunks(training.tasks, 4 * (size + 1), size**2))
        form = Parameterisation(size, self.components, self.calibrate)
        likelihood = MarginalLikelihood(_Evidence(program), parts, scaling, form, True)
        estimate = estimate_prior(likelihood, training)
        info = estimate.info | {"coefficients": size}
        if not self.calibrate:
            return estimate.prior, info
        return calibrate(program, estimate, training, draws=32 if size <= 16 else 8), info

    def infer(self, program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
        return laplace.posterior(program, state, rows)

    def atoms(self, program: Program, state: GaussianPrior, belief: Belief, key: Array) -> Atoms:
        values = atoms_of(program, state, belief.flat(), laplace.POINTS).values
        atoms = Atoms(belief.log_importance, values)
        return or_written(program, state, belief, atoms, jax.random.key(0))

    def low_sample_size(self, program: Program, belief: GaussianBelief, sample_size: Any) -> Any:
        return is_poorly_sampled(belief, sample_size)

    def row_cost(self, state: GaussianPrior) -> int:
        return laplace.POINTS + state.body.root.size + state.tails.root.size


@dataclass(frozen=True)
class _Evidence:
    program: Program

    def __call__(self, chunk: Rows, scaling: Scaling, *gaussian: Array) -> TaskEvidence:
        def one(rows: Rows) -> TaskEvidence:
            evidence, curvature = laplace.evidence(self.program, rows, *gaussian)
            return TaskEvidence(evidence, jnp.trace(curvature) - len(curvature), rows.real.sum())

        return jax.vmap(one)(chunk)
