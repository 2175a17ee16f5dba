"""From the linear predictor at some rows to the distribution of their target."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from ...distributions import Stack, stack
from ...distributions.box_cox import BoxCoxNormal, Rectified
from ...kernels.axes import take
from ...kernels.normal_points import normal_nodes
from ...model.likelihood import stack_moments
from ...model.program import Program, terms_of
from ..predictor import Columns
from . import working
from .bounds import Bounds
from .components import LogTransform
from .prior import ProcessPrior
from .process import find


class Target(NamedTuple):
    """Arrays are led by (atom, row). `draw` is each atom's draw of the hyperparameters."""

    program: Program
    prior: ProcessPrior
    bounds: Bounds

    def moments(
        self, columns: Columns, draw: Array, mean: Array, variance: Array, nodes: int
    ) -> tuple[Array, Array]:
        """Given a normal linear predictor, which under a link takes so many `nodes`."""
        moments = partial(stack_moments, self.program, shape=columns["y"].shape)
        if terms_of(self.program).noise is not None:
            return moments(self.normal(columns, draw, mean, variance))

        def at(node: Array) -> tuple[Array, Array]:
            return moments(self.linked(columns, mean + node * jnp.sqrt(variance)))

        standard, weights = normal_nodes(nodes)
        means, variances = jax.vmap(at)(jnp.asarray(standard))
        found = jnp.tensordot(weights, means, 1)
        return found, jnp.tensordot(weights, variances + (means - found) ** 2, 1)

    def linked(self, columns: Columns, at: Array) -> Stack:
        if (ceiling := self.bounds.ceiling) is not None:
            at = jnp.minimum(at, ceiling) + jnp.log1p(jnp.maximum(at - ceiling, 0.0))

        def distribution(predictor: Array) -> dist.Distribution:
            values = working.at_predictor(self.program, self.prior.params, predictor)
            return self.program.distributions(values, columns)["y"]

        return stack(distribution, at, self.program.analysis.families["y"])

    def normal(self, columns: Columns, draw: Array, mean: Array, variance: Array) -> Stack:
        """Normal distributions for the transformed target."""
        sd, offset = jnp.sqrt(variance), columns.get("offset", 0.0)
        if (transform := find(self.prior.with_stationary.components, LogTransform)) is None:
            return jax.vmap(dist.Normal)(mean + offset, sd)
        _, centre, unit, _, _ = take(transform.logarithm, 0)
        box_cox, offset = take(transform.box_cox, draw), jnp.divide(offset, unit)
        if (ceiling := self.bounds.ceiling) is not None:
            high = centre * jnp.exp(unit * (ceiling + offset))
            box_cox = box_cox._replace(high=jnp.minimum(box_cox.high[:, None], high))
        fns = jax.vmap(BoxCoxNormal)(mean + offset, sd, box_cox)
        if (resolution := self.bounds.resolution) is None:
            return fns
        return jax.vmap(Rectified, (0, None))(fns, resolution)
