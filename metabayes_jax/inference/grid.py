"""Bayes' rule on a grid, with flags for a grid that does not suit the task."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data.tasks import Rows
from ..kernels import grid_posterior
from ..model.likelihood import likelihood_table
from ..model.program import Program
from ..priors.grid import GridPrior
from .results import Adapted

EDGE_MASS = 0.1
COARSE_SD = 0.3  # of a posterior, in cells
_CONFLICT = 1000.0  # the Bayes factor of the tail against the rest of the prior


class GridBelief(NamedTuple):
    log_weights: Float[Array, " point"]


def posterior(program: Program, prior: GridPrior, rows: Rows) -> Adapted:
    table = likelihood_table(program, prior.points, prior.params, rows.at(None))[0]
    both = jnp.stack([prior.log_weights, prior.log_tail])
    log_weights, (evidence, tail_evidence) = grid_posterior(both, table)
    weights, cells, informed = jnp.exp(log_weights), prior.cells * 1.0, rows.real.any()
    edge = informed & (weights[0] @ prior.edge > EDGE_MASS)
    # It must be narrow under the tail too, or a concentrated prior would look like a coarse grid.
    narrow = weights @ cells**2 - (weights @ cells) ** 2 < COARSE_SD**2
    share = prior.tail_weight
    flags = {
        "impossible": evidence == -jnp.inf,
        "edge": edge,
        "coarse": informed & ~edge & narrow.all(axis=0).any(),
        "conflict": jnp.exp(evidence - tail_evidence) < share + (1 - share) / _CONFLICT,
    }
    return Adapted(GridBelief(log_weights[0]), evidence, flags)
