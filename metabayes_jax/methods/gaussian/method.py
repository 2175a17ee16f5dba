"""What the methods with a Gaussian or mixture prior share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array

from ...errors import ModelError, require_count
from ...fitting.gaussians import FULL_RANK, Effects, Gaussians
from ...fitting.training import Training
from ...kernels.axes import AnyArray, merge_axes
from ...model.program import Program
from ...model.sites import Values
from ...model.written import written_gaussian
from ..abilities import Abilities, Ability
from ..base import Info, Method
from ..population import Draws, Moments, Population
from ..predictor import Predictor
from ..results import Atoms
from .inference.belief import GaussianBelief, population_of
from .prior import GaussianPrior, WrittenPrior, gaussian_sampler

_FEW_ATOMS = 64  # a density that rests on fewer may be off by a few hundredths of a nat


@dataclass(frozen=True, kw_only=True)
class GaussianMethod(Method):
    """A method that learns a Gaussian or mixture prior.

    Args:
        components: How many Gaussians the prior mixes.
        calibrate: Whether to allow for uncertainty in the prior, and for unusual tasks. False
            is plain maximum marginal likelihood.
    """

    components: int = 1
    calibrate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("components", self.components)

    def population(self, program: Program, state: GaussianPrior) -> Population:
        return GaussianPopulation(program, state)

    def _narrowed(self, abilities: Abilities) -> Abilities:
        """Without calibration, the model stays as it is written."""
        return abilities if self.calibrate else abilities.without(Ability.REFIT)


class GaussianPopulation(Population):
    state: GaussianPrior

    def given(self, attributes: Array | None) -> GaussianPrior:
        return self.state.given(attributes)

    def between_tasks(self) -> GaussianPrior:
        if (sample := self.state.sample) is None:
            return self.state
        return self.state.with_slopes(sample.params.mean(axis=0))

    def draws(self) -> Atoms:
        return population_of(self.program, self.state)

    def draws_are(self) -> Draws:
        has_errors = self.state.sample is None and self.state.mean_root is not None
        return Draws.SIGMA_POINTS if has_errors else Draws.POSTERIOR

    def effects(self) -> Effects | None:
        return self.state.effects

    def has_tails(self) -> bool:
        return len(self.state.tails.mean) > 0

    def is_written(self) -> bool:
        return self.state.written

    def moments(self, columns: Mapping[str, AnyArray]) -> Moments | None:
        if self.state.body.diagonal or self.program.size > FULL_RANK:
            return None
        return Moments(*merge_axes(self.state.with_slopes(self.state.params).body).moments())

    def sampler(self) -> Callable[[], Array | Values]:
        return gaussian_sampler(self.program, self.state)


class SampledPredictor(Predictor):
    """For a posterior that is approximated by a sample of weighted points."""

    state: GaussianPrior
    belief: GaussianBelief

    def poorly_sampled(self, sample_size: Array) -> Array | bool:
        # Random draws of a written prior are noisier than quasi-random ones.
        from_written = self.belief.from_written
        return (sample_size < _FEW_ATOMS) | (False if from_written is None else from_written)

    def log_importance(self) -> Array | None:
        return self.belief.log_importance


def require_latents(program: Program) -> None:
    if not program.latents:
        raise ModelError(
            "The model has no latents, so nothing differs by task. Draw some values with "
            "numpyro.sample, or use mb.baselines.MAML()."
        )


def keep_written(
    program: Program, training: Training, *, diagonal: bool = False
) -> tuple[GaussianPrior, Info]:
    """What `fit` returns for `steps=0`."""
    mean, root, is_gaussian = written_gaussian(program, training.params, diagonal=diagonal)
    kind = GaussianPrior if is_gaussian and not diagonal else WrittenPrior
    notes = ["This is the prior written in the model: nothing was learned."]
    notes += ["The shared sites are held near their written medians."] * bool(
        program.params.sampled
    )
    info = {"objective": np.zeros(0), "steps": 0, "converged": True, "notes": notes}
    return kind.of(training.params, Gaussians(np.zeros(1), mean[None], root[None])), info
