"""What the methods with a Gaussian or mixture prior share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from ...errors import ModelError, require_count
from ...fitting.gaussians import FULL_RANK, Effects, Gaussians
from ...fitting.mixed.hyperprior import Scaling
from ...fitting.training import Earlier, Training
from ...kernels.axes import AnyArray, merge_axes, sigma_points, take
from ...model.program import Program, has_network
from ...model.sites import Values
from ...model.written import written_gaussian
from ..abilities import Abilities, Ability
from ..base import Info, Iteration, Method
from ..population import Draws, Moments, Population
from ..results import Atoms
from .learning.calibration import calibrate
from .learning.estimate import Estimate, with_standard_errors
from .prior import GaussianPrior, WrittenPrior, gaussian_sampler

if TYPE_CHECKING:
    import optax

    from .learning.em import EStep

_POINTS = 128  # of each Gaussian of a population
_FEW_LATENTS = 6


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

    def fit(self, program: Program, training: Training) -> tuple[GaussianPrior, Info]:
        if training.so_far:
            state, info = training.so_far
            training = replace(training, earlier=_earlier(state, info["tasks"], info["rows"]))
        return self._fit(program, training)

    @abstractmethod
    def _fit(self, program: Program, training: Training) -> tuple[GaussianPrior, Info]: ...

    def population(self, program: Program, state: GaussianPrior) -> Population:
        return GaussianPopulation(program, state)

    def _iteration(
        self,
        program: Program,
        training: Training,
        e_step: "EStep",
        scaling: Scaling | None,
        exact: bool,
        batch_size: int,
        optimizer: "optax.GradientTransformation | None" = None,
    ) -> Iteration:
        """EM with this E step. `scaling` is None for a diagonal prior."""
        from .learning.em import em_functions, first_prior  # Optax is slow to import

        start = first_prior(program, training, scaling, self.components, self.calibrate)
        functions = em_functions(program, training, e_step, start, batch_size, optimizer)

        def finish(at: tuple[GaussianPrior, object], rates: object) -> tuple[GaussianPrior, Info]:
            unit = at[0].body.root[0, 0] if scaling is None else scaling.unit
            return self._finished(
                program, Estimate(at[0], {}, np.asarray(unit)), training, 0, exact
            )

        return Iteration({"step_size": 1.0}, *functions, finish)

    def _narrowed(self, abilities: Abilities) -> Abilities:
        """Without calibration, the model stays as it is written."""
        return abilities if self.calibrate else abilities.without(Ability.REFIT)

    def _finished(
        self, program: Program, estimate: Estimate, training: Training, draws: int, exact: bool
    ) -> tuple[GaussianPrior, Info]:
        """What `fit` returns. `exact` says that the posteriors will be in closed form."""
        if self.calibrate:
            prior = calibrate(program, estimate, training, draws, exact)
        else:
            prior = with_standard_errors(estimate)
        return prior._replace(
            unit=estimate.unit if estimate.unit.ndim == 2 else None
        ), estimate.info


def _earlier(prior: GaussianPrior, tasks: int, rows: int) -> Earlier:
    point = Earlier(
        tasks, rows, prior.body, prior.params[None], prior.effects, prior.mean_root, prior.unit
    )
    if (sample := prior.sample) is not None:
        effects = prior.effects
        if effects is not None and sample.effects is not None:
            effects = effects._replace(draws=sample.effects)
        return point._replace(components=sample.components, params=sample.params, effects=effects)
    if (n := len(prior.body.mean)) == 1:
        return point
    # An older file has too few draws, so they give only a point and its standard errors.
    log_weights, mean, root = prior.body
    shares = softmax(log_weights, axis=1)
    values, axes = np.linalg.eigh(np.median(root @ root.mT, axis=0))
    median = axes * np.sqrt(values.clip(0))[:, None]
    components = Gaussians(np.log(shares.mean(axis=0)), mean.mean(axis=0), median)
    phis = np.tile(prior.params, (n, 1)) if prior.param_draws is None else prior.param_draws
    drawn = np.hstack([np.einsum("dc,dck->dk", shares, mean), phis])
    errors = (drawn - drawn.mean(axis=0)).T / np.sqrt(n)
    return point._replace(components=take(components, None), mean_root=errors)


class GaussianPopulation(Population):
    state: GaussianPrior

    def given(self, attributes: Array | None) -> GaussianPrior:
        return self.state.given(attributes)

    def between_tasks(self) -> GaussianPrior:
        if (sample := self.state.sample) is None:
            return self.state
        return self.state.with_slopes(sample.params.mean(axis=0))

    def draws(self) -> Atoms:
        """From the prior's sample, its standard errors or its draws."""
        program, prior = self.program, self.state
        body, phis = prior.body, prior.param_draws
        if prior.sample is not None:
            body, phis = prior.sample.components, prior.sample.params
        elif prior.mean_root is not None:
            body = jax.tree.map(lambda leaf: leaf.mean(axis=0, keepdims=True), body)
            shifts, phis = jnp.split(sigma_points(prior.mean_root), [program.size], axis=1)
            body, phis = take(body, np.zeros(len(shifts), int)), prior.params + phis
            body = body._replace(mean=body.mean + shifts[:, None])

        def of_component(component: Gaussians, phi: AnyArray) -> tuple[Array, Values]:
            which, standard, log_weights = (alone := take(component, None)).points(_POINTS)
            values = jax.vmap(program.values, (0, None))(alone.at(which, standard), phi)
            return log_weights + component.log_weights, values

        def of_draw(components: Gaussians, phi: AnyArray) -> Atoms:
            log_weights, values = merge_axes(jax.vmap(of_component, (0, None))(components, phi))
            return Atoms(jax.nn.log_softmax(log_weights), values)

        phis = jnp.tile(prior.params, (len(body.mean), 1)) if phis is None else phis
        return jax.vmap(of_draw)(body, phis)

    def expected(
        self, columns: Mapping[str, AnyArray], target: str, attributes: Array | None
    ) -> Array | None:
        """Only the draws of the prior's body have effects of attributes."""
        prior = self.state if attributes is None else self.given(attributes)._replace(sample=None)
        return Population.expected(replace(self, state=prior), columns, target, None)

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
        mean, root = merge_axes(self.state.with_slopes(self.state.params).body).moments()
        return Moments(np.asarray(mean), np.asarray(root))

    def sampler(self) -> Callable[[], Array | Values]:
        return gaussian_sampler(self.program, self.state)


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
    if program.params.sampled:
        notes.append("The shared sites are held near their written medians.")
    info = {"objective": np.zeros(0), "steps": 0, "converged": True, "notes": notes}
    return kind.of(training.params, Gaussians.single(mean, root)), info


def has_few_latents(program: Program) -> bool:
    """So few that unoptimised code is fast enough for a few rows."""
    return program.size <= _FEW_LATENTS and not has_network(program)
