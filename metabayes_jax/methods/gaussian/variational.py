"""`Variational`: SVI on each task, alternating with the closed-form prior step."""

from dataclasses import dataclass
from functools import partial

import jax
import optax
from jax import Array
from numpyro.infer import autoguide

from ...data.tasks import Rows
from ...errors import ModelError, require_count
from ...fitting.gaussians import FULL_RANK
from ...fitting.mixed.earlier import continued
from ...fitting.mixed.factors import FEW_PARAMS
from ...fitting.mixed.hyperprior import Parameterisation, Scaling
from ...fitting.pooling import pooled_scaling
from ...fitting.training import Training, require_optimizer
from ...model.program import Program
from ..abilities import TABLE, Abilities, Ability, require_variant
from ..base import Infer, Info, Iteration
from ..predictor import Predictor
from ..results import Adapted, Atoms
from .inference import particles, variational
from .inference.belief import GaussianBelief, GaussianPredictor, or_written, points_of, sites_at
from .inference.importance import POINTS
from .inference.variational import Guide, GuideFit
from .learning.variational_em import VariationalEM
from .method import GaussianMethod, keep_written, require_latents
from .prior import GaussianPrior

_POINTS = (POINTS, 128)  # for a full-rank guide, and for a diagonal one
_POINT_GUIDES = (autoguide.AutoDelta, autoguide.AutoLaplaceApproximation)


@dataclass(frozen=True, kw_only=True)
class Variational(GaussianMethod):
    """Section III-C of the paper, for any differentiable model up to a Bayesian network.

    Args:
        guide: A NumPyro autoguide class. By default full-rank up to 32 latents, and mean-field
            (Bayes by Backprop) above. One that is not Gaussian is reduced to its two moments.
        optimizer: Any Optax optimiser for the guides; by default Adam with a decaying rate.
        inner_steps: SVI steps for each task.
        tasks_per_step: The mini-batch. By default up to 256 tasks, or 16 above 32 latents.
        shared_optimizer: For the params, if there are more than 64; fewer take Newton steps.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.Variational(calibrate=False))
        Prior(Variational, 17 tasks, 170 rows)
    """

    guide: Guide | None = None
    optimizer: optax.GradientTransformation | None = None
    inner_steps: int = 150
    tasks_per_step: int | None = None
    shared_optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("inner_steps", self.inner_steps)
        if self.tasks_per_step is not None:
            require_count("tasks_per_step", self.tasks_per_step)
        kind = self._svi.guide_class
        if not (kind is None or (isinstance(kind, type) and issubclass(kind, autoguide.AutoGuide))):
            raise ModelError(
                f"guide must be an autoguide class such as AutoNormal: {self.guide!r}."
            )
        require_optimizer(self.optimizer)
        require_optimizer(self.shared_optimizer, "shared_optimizer")

    @property
    def _svi(self) -> GuideFit:
        return GuideFit(self.guide, self.optimizer, self.inner_steps)

    @property
    def abilities(self) -> Abilities:
        return self._narrowed(TABLE["Variational"])

    def _fit(self, program: Program, training: Training) -> tuple[GaussianPrior, Info]:
        self._require_fit(program)
        if training.steps == 0:
            return keep_written(program, training, diagonal=program.size > FULL_RANK)
        scaling, batch = self._scaling(program, training), self._batch_size(program, training)
        options = (self.calibrate, batch, self.shared_optimizer)
        em = VariationalEM(self._svi, program, training, scaling, *options)
        return self._finished(program, em.estimate(self.components), training, 16, exact=False)

    def iteration(self, program: Program, training: Training) -> Iteration:
        self._require_fit(program)
        e_step = partial(variational.expectations, self._svi, program)
        scaling, batch = self._scaling(program, training), self._batch_size(program, training)
        given = e_step, scaling, False, batch, self.shared_optimizer
        return self._iteration(program, training, *given)

    def _batch_size(self, program: Program, training: Training) -> int:
        usual = 16 if program.size > FULL_RANK else 256
        return min(self.tasks_per_step or usual, training.n_tasks)

    def _require_fit(self, program: Program) -> None:
        require_latents(program)
        kind = self._svi.guide_class
        if isinstance(kind, type) and issubclass(kind, _POINT_GUIDES):
            raise ModelError(
                f"The guide {kind.__name__} trains as a single point, so it has no uncertainty to "
                "learn a prior or intervals from. Use mb.Laplace(), or a guide such as AutoNormal."
            )

    def _scaling(self, program: Program, training: Training) -> Scaling | None:
        """None for a diagonal prior."""
        large = program.size > FULL_RANK
        if large and training.attributes:
            raise ModelError(
                f"Variational takes attributes= only up to {FULL_RANK} latents. Use Laplace."
            )
        if training.earlier and (large or program.params.size > FEW_PARAMS):
            require_variant("Variational on a large model", program, {Ability.LEARN: ""})
        layout = Parameterisation.of(program, training, self.components, self.calibrate)
        return None if large else continued(pooled_scaling(program, training), layout, training)

    def infer(self, program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
        return variational.posterior(self._svi, program, state, rows, key)

    def refinements(self) -> dict[str, Infer]:
        return {"several modes": partial(particles.posterior, groups=variational.QUADRATURE[0])}

    def atoms(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief, key: Array
    ) -> Atoms:
        gaussian, z, log_weights = points_of(belief, _POINTS[state.body.diagonal])
        atoms = Atoms(log_weights, sites_at(program, state, gaussian, z))
        return or_written(program, state, belief, atoms, jax.random.key(0))

    def predictor(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief
    ) -> Predictor:
        return _VariationalPredictor(self, program, state, belief)

    def row_cost(self, state: GaussianPrior) -> int:
        return _POINTS[0] + 4 * (state.body.mean.size + state.tails.mean.size)


class _VariationalPredictor(GaussianPredictor):
    def poorly_sampled(self, sample_size: Array) -> Array | bool:
        # A diagonal guide gives only a lower bound on the evidence.
        return self.program.size <= FULL_RANK and super().poorly_sampled(sample_size)
