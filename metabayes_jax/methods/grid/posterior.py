"""Bayes' rule on a grid, with flags for a grid that does not suit the task."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Float, Int

from ...data.tasks import Rows
from ...kernels import grid_posterior
from ...kernels.axes import choose_coupled
from ...model.likelihood import likelihood_table
from ...model.sites import Values
from ..predictor import Columns, Predictor, Stack
from ..results import Adapted, Atoms
from .points import GridLayout
from .prior import GridPrior

EDGE_MASS = 0.1
COARSE_SD = 0.3  # of a posterior, in cells
_OVERLAP = 0.2  # with itself moved by one cell: less than a Gaussian of that SD has
_CONFLICT = 1000.0  # the Bayes factor of the tail against the rest of the prior
_ATOMS = 2048  # a smaller grid repeats its points, each time with another draw of the params
_GOLDEN = 0.6180339887498949


class GridBelief(NamedTuple):
    """If the params are uncertain, `draws` says which of their draws go with each point."""

    log_weights: Float[Array, " point"]
    draws: Int[Array, "point copy"] | None = None


def posterior(layout: GridLayout, prior: GridPrior, rows: Rows) -> Adapted:
    table, draws = _likelihoods(layout, prior, rows)
    both = jnp.stack([prior.log_weights, prior.log_tail])
    log_weights, (evidence, tail_evidence) = grid_posterior(both, table)
    weights, informed = jnp.exp(log_weights), rows.real.any()
    edge = informed & (weights[0] @ prior.edge > EDGE_MASS)
    # It must be narrow under the tail too, or a concentrated prior would look like a coarse grid.
    narrow = jax.vmap(partial(_is_narrow, jnp.asarray(prior.cells)))(weights)
    share = prior.tail_weight
    flags = {
        "impossible": evidence == -jnp.inf,
        "edge": edge,
        "coarse": informed & ~edge & narrow.all(axis=0).any(),
        "conflict": jnp.exp(evidence - tail_evidence) < share + (1 - share) / _CONFLICT,
    }
    return Adapted(GridBelief(log_weights[0], draws), evidence, flags)


def copies(prior: GridPrior) -> int:
    """How many atoms a belief has at each point."""
    most = 1 if prior.param_draws is None else len(prior.param_draws)
    return min(2 ** (max(_ATOMS // len(prior.log_weights), 1).bit_length() - 1), most)


def atoms(layout: GridLayout, prior: GridPrior, belief: GridBelief) -> Atoms:
    if belief.draws is None:
        return Atoms(belief.log_weights, prior.points)
    points, n = belief.draws.shape
    phis = jnp.asarray(prior.param_draws)[belief.draws.ravel()]
    values = jax.vmap(partial(prior.sites_at, layout))(jnp.arange(points).repeat(n), phis)
    return Atoms(belief.log_weights.repeat(n) - np.log(n), values)


@dataclass(frozen=True, eq=False)
class GridPredictor(Predictor):
    state: GridPrior
    belief: GridBelief
    layout: GridLayout

    def joint_predictive(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> Stack:
        return self.distributions(self.draw(key, common, n), columns, target)

    def draw(self, key: Array, common: Array, n: int) -> Values:
        """Tasks with one `common` key agree on the params, as far as their own rows allow."""
        prior, belief = self.state, self.belief
        if belief.draws is None or prior.posterior is None:
            return super().draw(key, common, n)
        few, each = jnp.asarray(prior.param_draws), belief.draws.shape[1]
        order = jnp.argsort(draws := belief.draws.ravel())
        log_weights = (belief.log_weights.repeat(each) - np.log(each))[order]
        chosen = order[choose_coupled(key, common, log_weights, draws[order], len(few), n)]
        # The less the rows tell those few apart, the further a draw moves within the whole sample.
        mass = jax.ops.segment_sum(jnp.exp(log_weights), draws[order], len(few))
        free = jnp.clip(1 / (len(few) * mass @ mass), max=1.0)
        many = jnp.asarray(prior.posterior.sample.params)
        other = jax.random.choice(jax.random.fold_in(common, 1), many, (n,))
        own, centre = few[draws[chosen]], many.mean(axis=0)
        phis = centre + jnp.sqrt(1 - free) * (own - centre) + jnp.sqrt(free) * (other - centre)
        return jax.vmap(partial(prior.sites_at, self.layout))(chosen // each, phis)


def _likelihoods(layout: GridLayout, prior: GridPrior, rows: Rows) -> tuple[Array, Array | None]:
    """The log-likelihood at each point, averaged over any draws of the params; and `draws`."""
    program, n = layout.program, len(prior.log_weights)
    if prior.param_draws is None:
        return likelihood_table(program, prior.points, prior.params, rows.at(None))[0], None

    def under(phi: Array) -> Array:
        moved = jax.vmap(prior.sites_at, (None, 0, None))(layout, jnp.arange(n), phi)
        points = {name: moved[name] for name in program.latents}
        return likelihood_table(program, points, phi, rows.at(None))[0]

    tables, each = jax.lax.map(under, prior.param_draws), copies(prior)
    # Systematic resampling at each point, whose offsets are spread evenly over its neighbours.
    marks = ((np.arange(n) * _GOLDEN + 0.5) % 1)[:, None] + np.arange(each)
    running = jnp.cumsum(jax.nn.softmax(tables, axis=0), axis=0)[:-1, :, None]
    draws = (running < marks / each).sum(axis=0, dtype=jnp.uint8)
    return logsumexp(tables, axis=0) - np.log(len(tables)), draws


def _is_narrow(cells: Array, weights: Array) -> Array:
    """Along each axis. Several narrow modes have a large SD, but little overlap."""
    variance = weights @ (cells * 1.0) ** 2 - (weights @ cells) ** 2
    roots, strides = jnp.sqrt(jax.lax.stop_gradient(weights)), jnp.argmax(cells > 0, axis=0)
    overlap = jax.vmap(lambda stride: roots @ jnp.roll(roots, stride))(strides)
    return (variance < COARSE_SD**2) | (overlap < _OVERLAP)
