"""`Conjugate`: exact posteriors for any model that is linear-Gaussian in its latents."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from ...data.tasks import Rows
from ...errors import ModelError, require_count
from ...fitting.gaussians import Gaussians
from ...fitting.mixed.hyperprior import Parameterisation
from ...fitting.pooling import pooled_scaling
from ...fitting.training import Training, require_optimizer
from ...kernels.axes import merge_axes
from ...model.program import Program, has_network
from ...runtime.compilation import SMALL_ROWS
from ..abilities import TABLE, VARIANTS, Abilities, Ability, hierarchy_needs, require_variant
from ..base import Compilation, Info, Iteration, Streaming
from ..predictor import Columns, Predictor, Stack
from ..results import Adapted, Atoms
from .inference import exact
from .inference.belief import GaussianBelief, GaussianPredictor, sites_at
from .learning.linear import estimate_linear
from .method import GaussianMethod, has_few_latents, keep_written, require_latents
from .prior import GaussianPrior

if TYPE_CHECKING:
    import optax

_POINTS = 2048
_EPISODES = "Conjugate on episodes"


@dataclass(frozen=True, kw_only=True)
class Conjugate(GaussianMethod):
    """Closed-form posteriors, where a Normal or LogNormal has a mean linear in the latents.

    The noise may be fixed, a param, or one positive latent, which is integrated by quadrature.
    With `calibrate=False` and shared noise this is the linear mixed model by maximum likelihood.

    A model with a network in its params, or any model given `shots`, is trained on episodes.

    Args:
        shots: The support rows of an episode. None scores all of its rows from the prior.
        tasks_per_step: The episodes in a step.
        optimizer: Any Optax optimiser for those steps; by default Adam with a decaying rate.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.Conjugate(calibrate=False))
        Prior(Conjugate, 17 tasks, 170 rows)
    """

    shots: int | None = None
    tasks_per_step: int = 25
    optimizer: "optax.GradientTransformation | None" = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("tasks_per_step", self.tasks_per_step)
        require_optimizer(self.optimizer)
        if self.shots is not None:
            require_count("shots", self.shots)

    @property
    def abilities(self) -> Abilities:
        return self._narrowed(TABLE["Conjugate"]) if self.shots is None else VARIANTS[_EPISODES]

    def _fit(self, program: Program, training: Training) -> tuple[GaussianPrior, Info]:
        require_latents(program)
        linear = exact.require_linear(program)
        if training.steps == 0:
            prior, info = keep_written(program, training)
            if prior.written:
                raise ModelError(
                    "With steps=0, Conjugate needs written priors that are Normal, or LogNormal "
                    "for the noise. Use Laplace."
                )
            return prior, info
        layout = Parameterisation.of(program, training, self.components, self.calibrate)
        if self.shots is not None or has_network(program):
            needs = hierarchy_needs(program, bool(training.attributes), bool(program.traits.fixed))
            needs |= {Ability.NESTED: ""} if program.latents.kept else {}
            needs |= {Ability.LEARN: ""} if training.earlier else {}
            require_variant(_EPISODES, program, needs)
            from .learning.features import estimate_features  # Optax is slow to import

            estimate = estimate_features(
                program, linear, training, layout, self.shots, self.tasks_per_step, self.optimizer
            )
        else:
            estimate = estimate_linear(program, linear, training, layout)
        draws = 64 if len(linear.coefficients(program.size)) <= 16 else 8
        return self._finished(program, estimate, training, draws, exact=True)

    def iteration(self, program: Program, training: Training) -> Iteration:
        from .inference.variational import Expectations, expectations_under  # slow to import

        require_latents(program)
        exact.require_linear(program)
        if self.shots is not None or has_network(program):
            require_variant(_EPISODES, program, {Ability.STEPS: ""})
        if program.params.sampled:
            raise ModelError("The closed-form step has no prior for shared= sites. Use mb.fit.")

        def e_step(rows: Rows, key: Array, mean: Array, root: Array, phi: Array) -> Expectations:
            prior = GaussianPrior.of(phi, Gaussians.single(mean, root))
            belief, evidence, _ = exact.posterior(program, prior, rows)
            centre, factor = map(jnp.asarray, exact.smoothed(program, belief).moments())
            return expectations_under(
                program, rows, key, centre, factor, phi, jnp.asarray(evidence)
            )

        scaling = pooled_scaling(program, training)
        return self._iteration(program, training, e_step, scaling, True, training.n_tasks)

    def infer(self, program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
        return exact.posterior(program, state, rows)

    def atoms(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief, key: Array
    ) -> Atoms:
        posterior = exact.smoothed(program, belief)
        which, standard, log_weights = posterior.points(_POINTS)
        gaussian, z = state.source(posterior, which), posterior.at(which, standard)
        return Atoms(log_weights, sites_at(program, state, gaussian, z))

    def predictor(
        self, program: Program, state: GaussianPrior, belief: GaussianBelief
    ) -> Predictor:
        return _ExactPredictor(self, program, state, belief)

    def streaming(self, program: Program, state: GaussianPrior) -> Streaming | None:
        if program.series or type(self).infer is not Conjugate.infer:
            return None
        return Streaming(partial(exact.statistics, program), partial(exact.posterior, program))

    def row_cost(self, state: GaussianPrior) -> int:
        return (state.body.root.size + state.tails.root.size) * exact.NODES // 2

    def compilation(self, program: Program) -> Compilation:
        return Compilation(SMALL_ROWS, SMALL_ROWS) if has_few_latents(program) else Compilation()


class _ExactPredictor(GaussianPredictor):
    def _gaussians(self) -> Gaussians:
        return exact.smoothed(self.program, self.belief)

    def poorly_sampled(self, sample_size: Array) -> bool:
        return False

    def predictive(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        return merge_axes(exact.predictive(self.program, self.state, self.belief, columns, target))

    def expected(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        given = self.program, self.state, self.belief, columns, target
        return merge_axes(exact.predictive(*given, noisy=False))
