"""The search for the modes of a task's posterior, and whether one Gaussian can stand for them."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from scipy.special import chdtri

from ....data.tasks import Rows
from ....fitting.mixed.factors import (
    FEW_PARAMS,
    Factors,
    Proposal,
    semidefinite,
    shares_of,
    student_points,
    whitened_density,
)
from ....kernels.axes import AnyArray, concatenate, impossible_if_undefined, take
from ....kernels.multistart import Density, Modes, find_modes
from ....kernels.newton import SOLVER_STEP, expand
from ....model.program import Program
from ....model.series import map_points
from ....model.structure import linear_structure
from ....runtime.threads import on_one_cpu
from ...results import Adapted
from ..prior import GaussianPrior
from .belief import Particles
from .importance import POINTS

# Under a link, each of these has a likelihood with one mode in the linear predictor.
_UNIMODAL = {
    *("Normal", "LogNormal", "Gamma", "Beta", "Poisson", "NegativeBinomial2"),
    *("BernoulliLogits", "BinomialLogits", "CategoricalLogits"),
}
_NEGLIGIBLE, _ADDED_VARIANCE = 2e-3, 0.05  # the shares that other modes may add to the best
_PROBES, _REACH = 256, 1e-5  # points, and the tail of a Gaussian that counts as far
_FAR_SHARE = 0.015
_UNSEEN = 0.1  # the share of the mass that may be in modes which the search missed
_LOCAL = 9.0  # the least precision about a point on a ridge, where the prior has 1


@lru_cache(maxsize=64)
def may_have_several(program: Program) -> bool:
    """Whether the model's structure allows a posterior with several modes."""
    if program.traits.generalised_linear:
        return any(kind.__name__ not in _UNIMODAL for kind in program.analysis.families.values())
    return isinstance(linear_structure(program), str)


@dataclass(frozen=True)
class ModeSearch:
    """A task's modes under the Gaussian `z = mean + root @ w`, whose root is lower triangular.

    With `written`, that Gaussian only sets the coordinates.
    """

    program: Program
    rows: Rows
    mean: AnyArray
    root: AnyArray
    phi: AnyArray
    written: bool
    modes: Modes

    @classmethod
    def of(
        cls,
        program: Program,
        rows: Rows,
        gaussian: tuple[AnyArray, AnyArray, AnyArray],
        start: Array | None = None,
        *,
        written: bool = False,
    ) -> "ModeSearch":
        def search(
            rows: Rows, gaussian: tuple[AnyArray, AnyArray, AnyArray], start: Array
        ) -> Modes:
            return find_modes(
                partial(map_points, program, rows),
                whitened_density(program, rows, *gaussian, written=written),
                start,
                32 if program.size <= 16 else 8,
                SOLVER_STEP if program.analysis.has_solver else None,
            )

        start = jnp.zeros(program.size) if start is None else start
        rows, (mean, root, phi), start = given = stop_gradient((rows, gaussian, start))
        # Under `vmap`, every task would take as many rounds and steps as the slowest.
        modes = (sequential_vmap(search) if on_one_cpu() else search)(*given)
        return cls(program, rows, mean, root, phi, written, modes)

    def start(self, mean: Array, root: Array) -> Array:
        """For Newton's method under a Gaussian, as a long step from its mean may go astray."""
        found = Proposal.of(self._expansions(1), mean, root, self.phi).mean[0]
        return jnp.where(jnp.isfinite(self.modes.log_mass[0] + found.sum()), found, 0.0)

    @property
    def missed(self) -> Array:
        """Whether much of the mass may lie in modes that were not found, or were dropped.

        By Good and Turing, that is about the share of those which one start alone has reached.
        """
        modes = self.modes
        last = jnp.arange(len(modes.hits)) >= 0.75 * len(modes.hits)
        return modes.share((modes.hits < 2) | (last & jnp.isfinite(modes.log_mass[-1]))) > _UNSEEN

    def factors(self, most: int) -> Factors:
        """One for each of the first modes, and last a flat one, which stands for the prior."""

        def gradient(w: Array, phi: Array) -> Array:
            return jax.grad(self._density(phi))(w)

        found = self._expansions(most)
        if 0 < len(self.phi) <= FEW_PARAMS:
            mixed = jax.vmap(jax.jacfwd(gradient, 1), (0, None))(found.position, self.phi)
            found = found._replace(in_params=jnp.where(jnp.isfinite(mixed), mixed, 0.0))
        return found.with_flat(shares_of(self.modes.log_mass[:most]))

    def far_share(self) -> Array:
        """The share of the mass that a Gaussian at the best mode hardly reaches."""
        size, factors = len(self.mean), self._expansions(1).with_flat(jnp.array([0.5, 0.5]))
        w, log_weights = self._sample(factors, student_points(_PROBES, size))
        gaps = w - self.modes.position[0]
        far = (gaps @ self.modes.precision[0] * gaps).sum(axis=1) > chdtri(size, _REACH)
        return jax.nn.softmax(log_weights) @ far

    def extended(self, added: int) -> "ModeSearch":
        """With further points that count as modes, each the heaviest of a small importance sample.

        They follow a curved ridge (incremental mixture importance sampling; Raftery and Bao, 2010).
        """
        size, found, identity = len(self.mean), len(self.modes.value), jnp.eye(len(self.mean))

        def step(modes: Modes, given: tuple[Array, tuple[Array, Array]]) -> tuple[Modes, None]:
            place, points = given
            factors = replace(self, modes=modes)._expansions(found + added)
            factors = factors.with_flat(shares_of(modes.log_mass))
            w, log_weights = self._sample(factors, points)
            position = w[log_weights.argmax()]
            value, _, curvature = expand(self._density(self.phi), position)
            usable = jnp.isfinite(value + curvature.sum())
            curvature = jnp.where(usable, curvature - identity, 0.0)
            precision = _LOCAL * identity + semidefinite(curvature, 0 * position)
            value = jnp.where(usable, value, -jnp.inf)
            log_mass = value - jnp.linalg.slogdet(precision)[1] / 2
            new = Modes(position, precision, log_mass, value, jnp.ones(()), jnp.zeros((), bool))
            return jax.tree.map(lambda old, x: old.at[place].set(x), modes, new), None

        uniform, standard = student_points(added * _PROBES, size)
        points = uniform.reshape(added, -1), standard.reshape(added, -1, size)
        first = concatenate(self.modes, Modes.empty(added, size, self.mean.dtype))
        modes, _ = jax.lax.scan(step, first, (found + jnp.arange(added), points))
        return replace(self, modes=modes)

    def _density(self, phi: AnyArray) -> Density:
        gaussian = self.mean, self.root, phi
        return whitened_density(self.program, self.rows, *gaussian, written=self.written)

    def _sample(self, factors: Factors, points: tuple[Array, Array]) -> tuple[Array, Array]:
        proposal = Proposal.of(factors, self.mean, self.root, self.phi)
        _, w, log_proposal = proposal.sample(factors.shares, *points)
        densities = map_points(self.program, self.rows, self._density(self.phi), w)
        return w, impossible_if_undefined(densities - log_proposal)

    def _expansions(self, most: int) -> Factors:
        position, precision = take((self.modes.position, self.modes.precision), slice(most))
        identity = jnp.eye(len(self.mean))
        return Factors(
            mean=self.mean,
            whiten=solve_triangular(self.root, identity, lower=True),
            phi=self.phi,
            position=position,
            gradient=position,  # at a mode, it cancels the standard normal prior's
            curvature=semidefinite(precision - identity, position),
            in_params=jnp.zeros((*position.shape, 0)),
            shares=jax.nn.softmax(self.modes.log_mass[:most]),
        )


def search_under(program: Program, prior: GaussianPrior, rows: Rows) -> ModeSearch | None:
    """The search under one Gaussian that covers the prior, unless the model needs none."""
    if prior.body.diagonal or not (prior.written or may_have_several(program)):
        return None
    gaussian = *prior.flat().moments(), prior.params
    return ModeSearch.of(program, rows, gaussian, written=prior.written)


def flag_several_modes(
    adapted: Adapted, search: ModeSearch, prior: GaussianPrior, curved: Array | bool = False
) -> Adapted:
    """The result for one mode, with the flag `several modes` if particles should replace it."""
    modes, flags = search.modes, {"repair": jnp.zeros((), bool)} | (adapted.flags or {})
    gaps, others = modes.position - modes.position[0], jnp.arange(len(modes.hits)) > 0
    distances = jnp.where(jnp.isfinite(modes.value), (gaps @ modes.precision[0] * gaps).sum(1), 0)
    several = (modes.share(others) > _NEGLIGIBLE) | (modes.share(distances) > _ADDED_VARIANCE)
    several |= curved | (search.far_share() > _FAR_SHARE)
    if len(prior.tails.mean):  # which may give weight to a distant mode that fits the rows better
        likelihood = modes.value + (modes.position**2).sum(axis=1) / 2
        several |= likelihood.max() > likelihood[0] + 1
    several = search.rows.real.any() & (several | (flags["poor sample"] & ~flags["repair"]))
    flags |= {"repair": flags["repair"] & ~several, "several modes": several}
    flags["missed modes"] = search.rows.real.any() & search.missed
    z = jnp.zeros((POINTS, len(search.mean)))
    unused = Particles(jnp.zeros((), bool), jnp.zeros(POINTS, jnp.int32), z, jnp.zeros(POINTS))
    return Adapted(adapted.belief._replace(particles=unused), adapted.log_evidence, flags)
