"""A task's predictions under the process, from what its rows say of each row that is asked for."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ...fitting.gaussians import Gaussians
from ...kernels.axes import choose, merge_axes
from ...model.program import terms_of
from ...model.sites import Values
from ..predictor import Columns, Predictor, Stack
from . import sites
from .bounds import Bounds
from .components import Noise, Shocks
from .posterior import Marginals
from .prior import ProcessPrior
from .process import find
from .sites import ProcessBelief
from .target import Target

POINTS = 2048
_LINK_NODES = np.linspace(-5.5, 5.5, 192)  # SDs of the linear predictor
_FEW_NODES, _NOISE_NODES = 3.0, 9
_PRECISION_NODES = np.linspace(-9.0, 2.25, 16)  # the log of Student-t noise's precision


class RowMarginals(NamedTuple):
    """Each row's linear predictor by itself, under each member of the prior and each node."""

    bounds: Bounds
    log_weights: Float[Array, "row member_and_node"]
    marginals: Marginals


class RowDraws(NamedTuple):
    """Joint draws of the linear predictor, and the variance of the white noise about it.

    Attributes:
        draw: The draw of the hyperparameters that each one is under.
        errors: Standard normal draws of that noise, where it comes before a link.
    """

    bounds: Bounds
    draw: Int[Array, "row n"]
    predictor: Float[Array, "row n"]
    noise: Float[Array, "row n"]
    errors: Float[Array, "row n"] | None


class SitePredictor(Predictor):
    """For the task's coefficients."""

    state: ProcessPrior
    belief: ProcessBelief

    def draw(self, key: Array, common: Array, n: int) -> Values:
        log_weights, mean, _ = merge_axes(self.belief.coefficients)
        keys = jax.random.split(key, 3)
        standard = jax.random.normal(keys[0], (n, mean.shape[1]))
        which = choose(keys[1], log_weights, n)
        return sites.of_belief(self.program, self.state, self.belief, which, standard, keys[2])


@dataclass(frozen=True, eq=False)
class _RowPredictor(Predictor):
    """From the linear predictor at each row to the target's distribution."""

    state: ProcessPrior
    belief: RowMarginals | RowDraws
    medians: bool = False  # in place of expected values

    @property
    def _has_link(self) -> bool:
        return terms_of(self.program).noise is None

    def for_search(self) -> Self:
        """Under a transform it goes by the median. The mean of skewed noise is set by its long
        tail, which a search for the best row has no use for.
        """
        return self if self.state.logarithm is None else replace(self, medians=True)

    @property
    def _target(self) -> Target:
        return Target(self.program, self.state, self.belief.bounds)

    def _moments(
        self, columns: Columns, draw: Array, predictor: Array, noise: Array
    ) -> tuple[Array, Array]:
        """The target's mean and variance, given its linear predictor less the white noise."""
        if self.medians:
            fns = self._target.normal(columns, draw, predictor, noise)
            return jax.vmap(lambda fn: fn.median)(fns), jnp.zeros_like(predictor)
        nodes = _NOISE_NODES if find(self.state.components, Noise) else 1
        return self._target.moments(columns, draw, predictor, noise, nodes)


class MarginalPredictor(_RowPredictor):
    """For each row by itself."""

    belief: RowMarginals

    def predictive(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        log_weights, draw, (mean, variance, noise) = self._nodes()
        if self._has_link:
            predictor = mean[:, None] + jnp.sqrt(variance[:, None]) * _LINK_NODES.copy()[:, None]
            log_weights = log_weights[:, None] + jax.nn.log_softmax(-(_LINK_NODES**2) / 2)
            return log_weights.ravel(), self._target.linked(columns, merge_axes(predictor))
        if terms_of(self.program).noise == "student_t":
            half = self.params["df"] / 2
            # The nodes close up as the degrees of freedom grow.
            nodes = _PRECISION_NODES.copy() * jnp.minimum(1, (2 / half) ** 0.6)
            mixing = jax.nn.log_softmax(half * (nodes - jnp.exp(nodes)))
            log_weights = (log_weights[:, None] + mixing).ravel()
            noise = merge_axes(noise[:, None] * jnp.exp(-nodes)[:, None])
            mean, variance, draw = (x.repeat(len(nodes), axis=0) for x in (mean, variance, draw))
        return log_weights, self._target.normal(columns, draw, mean, variance + noise)

    def expected(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack | Array]:
        log_weights, draw, (mean, variance, noise) = self._nodes()
        if self._has_link:
            variance = jnp.maximum(variance - noise, 0.0)
        elif self.state.logarithm is None:
            return log_weights, self._target.normal(columns, draw, mean, variance + 1e-24)
        ones = jnp.ones((len(mean), 1))
        which, standard, log_weights = Gaussians(log_weights, 0 * ones, ones).points(POINTS)
        predictor = mean[which] + jnp.sqrt(variance[which]) * standard
        return log_weights, self._moments(columns, draw[which], predictor, noise[which])[0]

    def poorly_sampled(self, sample_size: Array) -> Array | bool:
        return self._has_link and sample_size < _FEW_NODES

    def _nodes(self) -> tuple[Array, Array, Marginals]:
        """The log-weight of each node, its draw of the hyperparameters, and its `Marginals`.

        Under a link each node costs a quadrature, so they become one normal with their moments.
        Rare shocks stay apart, or they would widen every interval.
        """
        _, log_weights, marginals = self.belief
        draws = self.state.members[0]
        mean, variance, noise = (x.reshape(len(x), -1).T for x in marginals)
        if not self._has_link:
            draw = jnp.repeat(draws, len(mean) // len(draws))
            return log_weights[0], draw, Marginals(mean, variance, noise)
        groups = np.ones((1, len(mean)), bool)
        if find(self.state.components, Shocks):  # the last node of each member is for a shock
            shocked = np.arange(1, len(mean) + 1) % (len(mean) // len(draws)) == 0
            groups = np.stack([~shocked, shocked])
        log_weights = jnp.where(groups, log_weights[0], -jnp.inf)
        centre = (weights := jax.nn.softmax(log_weights)) @ mean
        between = (weights[..., None] * (mean - centre[:, None]) ** 2).sum(axis=1)
        merged = Marginals(centre, weights @ variance + between, weights @ noise)
        return jax.nn.logsumexp(log_weights, 1), jnp.zeros(len(groups), int), merged


class JointPredictor(_RowPredictor):
    """For all of a task's rows together. The belief already holds the draws."""

    belief: RowDraws

    def joint_predictive(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> Stack:
        _, draw, predictor, noise, errors = self.belief
        if errors is not None:
            return self._target.linked(columns, (predictor + jnp.sqrt(noise) * errors).T)
        return self._target.normal(columns, draw[0], predictor.T, noise.T)

    def joint_expected(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> tuple[Array, Array]:
        _, draw, predictor, noise, _ = self.belief
        return self._moments(columns, draw[0], predictor.T, noise.T)


PREDICTORS: dict[type, type[Predictor]] = {
    ProcessBelief: SitePredictor,
    RowMarginals: MarginalPredictor,
    RowDraws: JointPredictor,
}
