"""One task's posterior under a Gaussian process prior: in closed form, given its scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ...data.tasks import Rows
from ...fitting.gaussians import Gaussians
from ...kernels import kalman
from ...kernels.axes import AnyArray, choose, normals
from ...kernels.scale_mixture import NODES
from .components import Coefficients, Modes, Scale
from .inputs import Columns, Inputs
from .levels import level_effects
from .linear_model import (
    SufficientStatistics,
    TaskPrior,
    latest_time,
    linear_model,
    without_means,
)
from .observations import Observed, Working
from .process import Process
from .regression import CoefficientPosterior, regress


class Marginals(NamedTuple):
    """At each row and node, the posterior of the linear predictor, and the noise's variance."""

    mean: Float[Array, "row node"]
    variance: Float[Array, "row node"]
    noise: Float[Array, "row node"]


class TaskPosterior(NamedTuple):
    """The linear predictor is `offset + design @ v` plus `errors`, as in a `LinearModel`.

    Attributes:
        common: Which coefficients are the same for all tasks.
        start: The filter's state before the rows, for the columns of `marginals`.
        latest: The time of the last row seen, which is minus infinity if there is none.
        common_noise: As for `LinearModel`.
    """

    coefficients: CoefficientPosterior
    offset: Float[Array, " row"]
    design: Float[Array, "row coefficient"]
    errors: kalman.StateSpace
    observed: Observed
    seen: Bool[Array, " row"]
    common: Bool[np.ndarray, " coefficient"]
    start: kalman.Filtered | None
    latest: Array
    time: Float[Array, " row"]
    common_noise: Float[Array, " row"]

    def marginals(self, widening: Array | float = 1.0) -> Marginals:
        """`widening` multiplies the SDs at each row and node."""
        (response, _, nugget, noise, white, *_), v = self.observed, self.coefficients
        columns = jnp.column_stack([self.design, response - self.offset])
        residuals, spread = kalman.smooth(self.errors, self.seen, columns, self.start)
        design, scale = residuals[:, :-1], jnp.exp(2 * v.log_scale)
        variance = scale * spread[:, None] + v.variances(design)
        # A row that was seen also tells of its own nugget.
        share = jnp.where(self.seen, 1 - nugget / white, 1.0)[:, None]
        mean = response[:, None] - share * (residuals[:, -1:] - v.means(design))
        variance = share**2 * variance + share * nugget[:, None]
        return Marginals(mean, widening**2 * variance, widening**2 * scale * noise[:, None])

    def sample(
        self, key: Array, shared: "SharedNormals", mean: Array, widening: Array, linked: bool
    ) -> tuple[Float[Array, "row draw"], Array]:
        """Joint draws of the linear predictor, by Matheron's rule; and the noise's variance.

        `mean` and `widening` are those of `marginals`. If `linked`, the overdispersion is left to
        the noise.
        """
        assert self.start is None
        (response, _, nugget, noise, white, weights, _), v = self.observed, self.coefficients
        keys, (rows, n) = jax.random.split(key, 4), shared.by_row.shape
        node = choose(keys[0], jax.nn.log_softmax(v.log_terms), n)
        own = normals(keys[1], shared.by_coefficient.shape)
        standard = jnp.where(self.common[:, None], shared.by_coefficient, own).T
        shrinkage, sd = v.shrinkage[node], jnp.sqrt(v.prior_variance[node, None])
        remaining = jnp.maximum(1 - shrinkage * (v.axes**2).sum(axis=0), 0.0)
        along = v.mean[node] - sd * shrinkage / (1 + jnp.sqrt(remaining)) * (standard @ v.axes)
        coefficients = along @ v.axes.T + sd * standard + v.shift[node]
        coefficients += v.level[node] * normals(jax.random.fold_in(key, 4), (n, 1))
        scale, standard = jnp.exp(v.log_scale[node]), normals(keys[3], (rows, n))
        prior = self.offset[:, None] + self.design @ coefficients.T
        prior += scale * kalman.simulate(self.errors, keys[2], n)
        gaps = response[:, None] - prior - scale * jnp.sqrt(white / weights)[:, None] * standard
        latent = prior + gaps - kalman.smooth(self.errors, self.seen, gaps)[0]
        # Only unseen rows are asked about, and their normals have had no other use.
        own_noise = jnp.maximum(nugget - linked * noise - self.common_noise, 0.0)
        latent += jnp.sqrt(own_noise)[:, None] * standard
        latent += jnp.sqrt(self.common_noise)[:, None] * shared.by_row
        mean, factor = mean[:, node], widening[:, node]
        return mean + factor * (latent - mean), (factor * scale) ** 2 * noise[:, None]

    def reversion(self, scale: Scale, time: Array) -> Float[Array, "row node"]:
        """The factor by which the task's scale has changed at each time after the last row seen."""
        v, lead = self.coefficients, jnp.maximum(time - self.latest, 0.0)
        nodes, log_weights = (x.reshape(-1, NODES) for x in (v.log_scale, v.log_terms))
        later = scale.reverted(nodes, log_weights, lead, v.widened)
        return jnp.exp(later - nodes).reshape(len(time), -1)


class SharedNormals(NamedTuple):
    """Standard normal draws that all tasks have, for what is common to them."""

    by_coefficient: Float[Array, "coefficient draw"]
    by_row: Float[Array, "row draw"]

    @classmethod
    def of(cls, key: Array, found: TaskPosterior, n: int) -> "SharedNormals":
        """Rows at one time get the same draws, whichever task they are of."""

        def drawn(key: Array, codes: Array) -> Array:
            return jax.vmap(lambda code: normals(jax.random.fold_in(key, code), (n,)))(codes)

        # Tasks differ in their numbers of coefficients, but not of common ones.
        codes = jnp.cumsum(found.common), found.time.astype(jnp.float32).view(jnp.uint32)
        return cls(*map(drawn, jax.random.split(key), codes))


def posterior(
    prior: TaskPrior,
    rows: Rows,
    working: Working | None,
    tail: AnyArray | None = None,
    earlier: SufficientStatistics | None = None,
    *,
    mixed: bool = True,
    may_widen: Array | bool = True,
) -> TaskPosterior:
    """`rows` are in time order. `tail`, `mixed` and `may_widen` are as for `regress`."""
    model = linear_model(prior, rows, working, earlier)
    start, n_rows, constant = None, model.observed.rows, model.observed.log_jacobian
    if earlier:
        # The task's means move each column by the same amount in every row.
        shift = jnp.zeros(())
        if prior.process.terms.means:
            plain = linear_model(prior, without_means(prior.process, rows), working, earlier)
            shift = model.columns[0] - plain.columns[0]
        root, mean = (x[:, :-1] + x[:, -1:] * shift for x in (earlier.root, earlier.filtered.mean))
        start = earlier.filtered._replace(mean=mean)
        n_rows, constant = n_rows + earlier.weight, constant + earlier.log_constant
    white, log_determinant, _ = model.whitened(rows.real, model.columns, start)
    white = jnp.vstack([root, white]) if start else white
    coefficients = regress(prior.process, white, model.further, n_rows, tail, mixed, may_widen)
    units = jnp.where(model.further, coefficients.width, 1.0)
    if start:
        start = start._replace(mean=jnp.hstack([mean[:, :-2] * units, mean[:, -1:]]))
    by_row = model.offset, model.columns[:, :-2] * units, model.errors, model.observed, rows.real
    log_terms = coefficients.log_terms + constant - log_determinant
    coefficients = coefficients._replace(log_terms=log_terms)
    in_time = latest_time(rows, earlier), prior.process.inputs(rows.columns).time
    return TaskPosterior(coefficients, *by_row, model.common, start, *in_time, model.common_noise)


def linear_coefficients(
    prior: TaskPrior, projection: AnyArray | None, columns: Columns, found: TaskPosterior
) -> Gaussians:
    """The task's intercept and slopes, and the coefficients of the shared columns."""
    (process, weights, levels), v, known = prior, found.coefficients, found.latest > -jnp.inf
    x = unit_inputs(process.inputs(columns), known)
    effects = level_effects(process, weights.mean, levels, x)
    linear, moderated = linear_design(process, x), x.linear[:, : x.terms.moderated]
    linear += 0.0 if projection is None else linear @ projection
    spread = jnp.exp(process.scale_prior.power * process.log_scale(x)[0])
    # The columns of `LinearModel`, of which only the first and the last bear on these.
    first = spread * process.get(Coefficients).own_design(x)
    of_attributes = known * jnp.sqrt(effects.nested) * moderated
    last = jnp.hstack([v.width * x.linear, of_attributes, linear @ weights.root])
    offset = linear @ weights.mean + (effects.mean * moderated).sum(axis=1)
    if modes := process.find(Modes):
        lines = modes.linearised()
        first, offset = jnp.hstack([first, spread * lines.own_design(x)]), offset + lines.offset(x)
    between = jnp.zeros((len(first), len(v.axes) - first.shape[1] - last.shape[1]))
    return v.linear(offset, jnp.hstack([first, between, last]))


def unit_inputs(x: Inputs, known: Array) -> Inputs:
    """Rows whose linear predictors are the task's coefficients, as each has one column alone.

    They are in no group, and have the task's attributes if those are `known`.
    """
    terms, own = x.terms, 1 + x.terms.features
    unit = jnp.eye(own + terms.shared)
    x = Inputs(terms, *(jnp.repeat(column[:1], len(unit), axis=0) for column in x[1:]))
    is_group = np.array([not label.attribute for label in terms.labels], bool)
    unseen = np.array([label.levels for label in terms.labels])
    return x.without_attributes(~known)._replace(
        intercept=unit[:, 0],
        features=unit[:, 1:own],
        shared=unit[:, own:],
        labels=jnp.where(is_group | ~known, unseen, x.labels),
        means=known * x.means,
    )


def linear_design(process: Process, x: Inputs) -> Float[Array, "row weight"]:
    """`X`, with zeros for all but the linear terms."""
    each = zip(process.components, process.sizes)
    n = len(x.time)
    return jnp.hstack([c.shared_design(x) if c.linear else jnp.zeros((n, k)) for c, k in each])
