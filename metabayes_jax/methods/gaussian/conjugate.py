"""`Conjugate`: exact posteriors for any model that is linear-Gaussian in its latents."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from ...data.tasks import Rows
from ...errors import ModelError, require_count
from ...fitting.mixed.hyperprior import Parameterisation
from ...fitting.training import Training, require_optimizer
from ...kernels.axes import merge_axes
from ...model.program import Program, Values
from ...model.rules import require_independent
from ..results import Adapted, Atoms
from .inference import exact
from .inference.belief import atoms_of, draws_of
from .inference.exact import ExactBelief
from .learning.calibration import calibrate
from .learning.linear import estimate_linear
from .learning.standard_errors import with_standard_errors
from .method import GaussianMethod, keep_written
from .prior import GaussianPrior

MAX_LATENTS, _FEW_LATENTS = 256, 6
_POINTS = 2048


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
    optimizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("tasks_per_step", self.tasks_per_step)
        require_optimizer(self.optimizer)
        if self.shots is not None:
            require_count("shots", self.shots)

    @property
    def hierarchical(self) -> bool:  # type: ignore[override]
        return self.shots is None

    def fit(self, program: Program, training: Training) -> tuple[GaussianPrior, dict[str, Any]]:
        self.require_continuous(program, MAX_LATENTS)
        linear = exact.require_linear(program)
        if training.steps == 0:
            prior, info = keep_written(program, training)
            if prior.written:
                raise ModelError(
                    "With steps=0, Conjugate needs written priors that are Normal, or LogNormal "
                    "for the noise. Use Laplace."
                )
            return prior, info
        if self.shots is not None or program.has_network:
            require_independent(program, "Training on episodes")
            if training.attributes or program.shared_sites or program.kept:
                raise ModelError("Training on episodes takes no attributes=, shared= or fixed=.")
            from .learning.features import estimate_features  # Optax is slow to import

            estimate = estimate_features(self, program, linear, training)
        else:
            form = Parameterisation.of(program, training, self.components, self.calibrate)
            estimate = estimate_linear(program, linear, training, form)
        if not self.calibrate:
            return with_standard_errors(estimate), estimate.info
        draws = 64 if len(linear.coefficients(program.size)) <= 16 else 8
        return calibrate(program, estimate, training, draws, closed_form=True), estimate.info

    def infer(self, program: Program, state: GaussianPrior, rows: Rows, key: Array) -> Adapted:
        return exact.posterior(program, state, rows)

    def has_statistics(self, program: Program) -> bool:
        return program.series is None and type(self).infer is Conjugate.infer

    def statistics(self, program: Program, state: GaussianPrior, rows: Rows, earlier: Any) -> Any:
        return exact.statistics(program, state, rows, earlier)

    def infer_after(
        self, program: Program, state: GaussianPrior, rows: Rows, earlier: Any
    ) -> Adapted:
        return exact.posterior(program, state, rows, earlier)

    def predictive(
        self,
        program: Program,
        state: GaussianPrior,
        belief: ExactBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        return merge_axes(exact.predictive(program, state, belief, columns, target))

    def expected(
        self,
        program: Program,
        state: GaussianPrior,
        belief: ExactBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        return merge_axes(exact.predictive(program, state, belief, columns, target, noisy=False))

    def joint_predictive(
        self,
        program: Program,
        state: GaussianPrior,
        belief: ExactBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        n: int,
    ) -> Any:
        shared, draws = program.shared(state.params), self.draw(program, state, belief, key, n)
        return jax.vmap(lambda drawn: program.distributions(shared | drawn, columns)[target])(draws)

    def atoms(
        self, program: Program, state: GaussianPrior, belief: ExactBelief, key: Array
    ) -> Atoms:
        return atoms_of(program, state, exact.smoothed(program, belief), _POINTS)

    def joint_draw(
        self,
        program: Program,
        state: GaussianPrior,
        belief: ExactBelief,
        key: Array,
        shared: Array,
        n: int,
    ) -> Values:
        return draws_of(program, state, exact.smoothed(program, belief), key, n, shared)

    def runs_quickly(self, program: Program) -> bool:
        return program.size <= _FEW_LATENTS and not program.has_network

    def row_cost(self, state: GaussianPrior) -> int:
        return (state.body.root.size + state.tails.root.size) * exact.NODES // 2
