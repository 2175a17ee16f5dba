"""`Population`: a learned prior, as everything that its summary and its checks ask of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..fitting.gaussians import Effects
from ..kernels.axes import AnyArray
from ..model.likelihood import expected_value
from ..model.program import Program
from ..model.sites import Values
from .results import Atoms, State, shared_params

# It takes a task's columns if the model has `Terms`, and otherwise nothing.
Sampler = Callable[..., Array | Values]


class Moments(NamedTuple):
    """What the residual checks need of a prior: the mean of `z` and a root of its covariance.

    Attributes:
        shift, variance: Of what further terms add to the first latent in each row.
        correlated: Whether those terms are correlated from row to row of a task.
    """

    mean: np.ndarray
    root: np.ndarray
    shift: np.ndarray | float = 0.0
    variance: np.ndarray | float = 0.0
    correlated: bool = False


class Draws(Enum):
    """What the draws of a prior's own parameters stand for."""

    POSTERIOR = auto()  # they describe the shared values, and give all intervals
    SAMPLING = auto()  # a sampling distribution: they give intervals for the point estimates
    SIGMA_POINTS = auto()  # only their mean and covariance are right: they give standard errors


@dataclass(frozen=True, eq=False)
class Population:
    """What a method has learned of all tasks. A subclass overrides the answers that it has."""

    program: Program
    state: State

    def given(self, attributes: Array | None) -> State:
        """The state that `infer` gets for a task with these attributes."""
        return self.state

    def between_tasks(self) -> State:
        """The state with its shared slopes at their estimates, for the spread between tasks."""
        return self.state

    def draws(self) -> Atoms | None:
        """The prior as atoms led by (draw, atom), under many draws of its own parameters."""
        return None

    def draws_are(self) -> Draws:
        """What those `draws` stand for, and so how the summary reads them."""
        return Draws.POSTERIOR

    def expected(
        self, columns: Mapping[str, AnyArray], target: str, attributes: Array | None
    ) -> Array | None:
        """One row's expected value, averaged over tasks, under each of those `draws`."""
        if (atoms := self.draws()) is None:
            return None
        program = self.program
        params = program.params.constrain(shared_params(self.state))

        def mean(values: Values) -> Array:
            return expected_value(program, params | values, dict(columns), target)[0][0]

        return (jnp.exp(atoms.log_weights) * jax.vmap(jax.vmap(mean))(atoms.values)).sum(axis=1)

    def normal_sites(self) -> set[str]:
        """The sites whose mean has a normal sampling distribution, and so Wald's interval."""
        return set()

    def estimates(self) -> Values:
        """What tasks share beyond the program's params, for the schema to report."""
        return {}

    def effects(self) -> Effects | None:
        """The effects of attributes on the latents, if they are not among the `estimates`."""
        return None

    def has_tails(self) -> bool:
        """Whether the prior has tails so long that they would dominate its moments."""
        return False

    def is_written(self) -> bool:
        """Whether a task with no rows has the density that is written in the model."""
        return False

    def moments(self, columns: Mapping[str, AnyArray]) -> Moments | None:
        """For checking the residuals of these rows, which are of several tasks."""
        return None

    def sampler(self) -> Sampler | None:
        """A NumPyro function that samples `z`, or a dict of sites, from the prior."""
        return None
