"""`Laplace`: Newton's method on each task, for any smooth model of a few latents."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...data.chunks import chunks, preload
from ...data.tasks import Rows
from ...errors import ModelError, count, require_count
from ...fitting.mixed.earlier import continued
from ...fitting.mixed.empirical_bayes import find_optimum, warn_if_unconverged
from ...fitting.mixed.hyperprior import Parameterisation
from ...fitting.mixed.marginal import MarginalLikelihood
from ...fitting.pooling import pooled_scaling
from ...fitting.training import Training
from ...model.program import Program
from ...runtime.compilation import SMALL_ROWS
from ...runtime.devices import gather
from ..abilities import TABLE, Abilities
from ..base import Compilation, Infer, Info
from ..predictor import Predictor
from ..results import Adapted, Atoms
from .inference import laplace, particles
from .inference.belief import GaussianBelief, GaussianPredictor, or_written, points_of, sites_at
from .inference.importance import POINTS
from .learning.estimate import Estimate
from .learning.modes import with_all_modes
from .method import GaussianMethod, has_few_latents, keep_written, require_latents
from .prior import GaussianPrior

_MAX_AXIS, _MAX_NODES = 100, 20_000
_NODES = {1: 15, 2: 7, 3: 5, 4: 3}  # by the number of latents
_FEW_ROWS = 16  # for each latent


@dataclass(frozen=True, kw_only=True)
class Laplace(GaussianMethod):
    """A Gaussian at each task's mode, found by safeguarded Newton steps.

    The prior maximises the Laplace evidence, differentiating through the modes. When adapting,
    importance sampling from each Gaussian restores most of the true posterior's skew, and corrects
    its evidence.

    Args:
        quadrature: The prior maximises the evidence by adaptive Gauss-Hermite quadrature, with
            this many nodes for each latent, as under lme4's `nAGQ`. 1 is Laplace's approximation.
            None is 1, except when calibrating on binary rows, few to a task, of up to 4 latents.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.Laplace(calibrate=False))
        Prior(Laplace, 17 tasks, 170 rows)
    """

    quadrature: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quadrature is not None:
            require_count("quadrature", self.quadrature)

    @property
    def abilities(self) -> Abilities:
        return self._narrowed(TABLE["Laplace"])

    def _fit(self, program: Program, training: Training) -> tuple[GaussianPrior, Info]:
        require_latents(program)
        if training.steps == 0:
            return keep_written(program, training)
        size, nodes = program.size, self._nodes(program, training)
        scaling, per_row = pooled_scaling(program, training), 12 * (size + 1) + nodes**size - 1
        parts = preload(training.with_attributes(chunks(training.tasks, per_row, size**2)))
        layout = Parameterisation.of(program, training, self.components, self.calibrate)
        scaling = continued(scaling, layout, training)
        evidence = laplace.LaplaceEvidence(program, nodes)
        likelihood = MarginalLikelihood(
            evidence, parts, scaling, layout, approximate=True, iterative=True
        )
        estimate = Estimate.of(find_optimum(likelihood, training))
        estimate = with_all_modes(program, training, likelihood, estimate)
        warn_if_unconverged(estimate.info, training)
        estimate = estimate.with_info(coefficients=size, quadrature=nodes)
        return self._finished(program, estimate, training, 32 if size <= 16 else 8, exact=False)

    def _nodes(self, program: Program, training: Training) -> int:
        if self.quadrature is None:
            targets = (training.tasks.rows.columns[name].max() for name in program.targets)
            binary = len(program.analysis.discrete) == len(program.targets)
            binary = binary and gather(np.array(max(targets, default=np.inf), float)).max() <= 1
            few = training.task_size <= _FEW_ROWS * program.size
            return _NODES.get(program.size, 1) if self.calibrate and binary and few else 1
        if self.quadrature > _MAX_AXIS or self.quadrature**program.size > _MAX_NODES:
            raise ModelError(
                f"quadrature={self.quadrature} is too many for {count(program.size, 'latent')}. "
                f"The limits are {_MAX_AXIS} for each, and {_MAX_NODES:,} in their product."
            )
        return self.quadrature

    def infer(self, program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
        return laplace.posterior(program, state, rows)

    def refinements(self) -> dict[str, Infer]:
        return {"repair": _repaired, "several modes": partial(particles.posterior, groups=POINTS)}

    def atoms(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief, key: Array
    ) -> Atoms:
        gaussian, z, log_weights = points_of(belief, POINTS)
        assert belief.log_importance is not None
        # Truncated importance sampling: no weight is over 1 / sqrt(n), which bounds the variance.
        truncated = jnp.minimum(belief.log_importance, -np.log(POINTS) / 2)
        if belief.particles is not None:
            truncated = jnp.where(belief.particles.used, log_weights, truncated)
        atoms = Atoms(jax.nn.log_softmax(truncated), sites_at(program, state, gaussian, z))
        return or_written(program, state, belief, atoms, jax.random.key(0))

    def predictor(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief
    ) -> Predictor:
        return _LaplacePredictor(self, program, state, belief)

    def row_cost(self, state: GaussianPrior) -> int:
        return POINTS + state.body.root.size + state.tails.root.size

    def compilation(self, program: Program) -> Compilation:
        quick = program.traits.builtin and has_few_latents(program)
        return Compilation(SMALL_ROWS, SMALL_ROWS // 8) if quick else Compilation()


class _LaplacePredictor(GaussianPredictor):
    def _draw_latents(self, key: Array, common: Array, n: int) -> tuple[Array, Array]:
        """From the atoms, whose importance weights correct the Gaussians."""
        gaussian, z, _ = points_of(self.belief, POINTS)
        chosen = self._choose(self.atoms(key).log_weights, gaussian, key, common, n)
        return gaussian[chosen], z[chosen]


def _repaired(program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
    return laplace.posterior(program, state, rows, repair=True)
