"""What the methods with a Gaussian or mixture prior share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from ...errors import ModelError, listing, require_count
from ...fitting.gaussians import FULL_RANK, Gaussians
from ...fitting.training import Training
from ...kernels.axes import merge_axes
from ...model.program import Program, Values
from ...model.written import written_gaussian
from ..base import Method
from ..results import Atoms, Belief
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
    learns_prior: ClassVar[bool] = True
    hierarchical: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("components", self.components)

    def require_continuous(self, program: Program, most: int | None = None) -> None:
        name = type(self).__name__
        if program.discrete:
            raise ModelError(
                f"{name} cannot take the discrete {listing(program.discrete)}. Use Grid."
            )
        if not program.latents:
            raise ModelError(
                "The model has no latents, so nothing differs by task. Draw some values with "
                "numpyro.sample, or use mb.baselines.MAML()."
            )
        if most is not None and program.size > most:
            raise ModelError(
                f"The model has {program.size:,} latents; {name} takes {most}. Use Variational."
            )

    def takes_additions(self, program: Program) -> bool:
        return self.calibrate and self.hierarchical and not program.has_network

    def task_prior(self, state: GaussianPrior, attributes: Array | None) -> GaussianPrior:
        return state.given(attributes)

    def population(self, program: Program, state: GaussianPrior) -> Atoms | None:
        return population_of(program, state)

    def between_tasks(self, state: GaussianPrior) -> GaussianPrior:
        return (
            state if state.sample is None else state.with_slopes(state.sample.params.mean(axis=0))
        )

    def draw(
        self, program: Program, state: GaussianPrior, belief: Belief, key: Array, n: int
    ) -> Values:
        return self.joint_draw(program, state, belief, key, jax.random.fold_in(key, 3), n)

    def log_importance(self, belief: Any) -> Any:
        return getattr(belief, "log_importance", None)

    def has_tails(self, state: GaussianPrior) -> bool:
        return len(state.tails.mean) > 0

    def sample_prior(self, program: Program, state: GaussianPrior) -> Callable[[], Any]:
        return gaussian_sampler(program, state)

    def prior_moments(self, program: Program, state: GaussianPrior) -> tuple[Any, Any] | None:
        small = not state.body.diagonal and program.size <= FULL_RANK
        return merge_axes(state.with_slopes(state.params).body).moments() if small else None


def keep_written(
    program: Program, training: Training, *, diagonal: bool = False
) -> tuple[GaussianPrior, dict[str, Any]]:
    """What `fit` returns for `steps=0`."""
    mean, root, is_gaussian = written_gaussian(program, training.params, diagonal=diagonal)
    kind = GaussianPrior if is_gaussian and not diagonal else WrittenPrior
    notes = ["This is the prior written in the model: nothing was learned."]
    notes += ["The shared sites are held near their written medians."] * bool(program.shared_sites)
    info = {"objective": np.zeros(0), "steps": 0, "converged": True, "notes": notes}
    return kind.of(training.params, Gaussians(np.zeros(1), mean[None], root[None])), info


def is_poorly_sampled(belief: GaussianBelief, sample_size: Any) -> Any:
    """For `low_sample_size`. Random draws of a written prior are noisier than quasi-random ones."""
    return (sample_size < _FEW_ATOMS) | (
        False if belief.from_written is None else belief.from_written
    )
