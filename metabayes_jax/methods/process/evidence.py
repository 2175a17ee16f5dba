"""The evidence of all tasks under a Gaussian process prior, and its gradient.

The shared weights couple the tasks. Given a Gaussian posterior for those, tasks are independent
again, so the evidence is found as a variational lower bound, in two passes over them: one for that
posterior and one for the gradient. The bound is the evidence itself if all tasks have one scale
and every label is dense.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import logsumexp
from jaxtyping import Float

from ...data.tasks import Rows
from ...kernels import kalman
from ...kernels.scale_mixture import Shift, Spectrum
from ...model.terms import Terms
from ...runtime.compilation import jit
from .hyperprior import Hyperprior
from .posterior import Working, observe
from .prior import Basis, Levels, Process, SharedWeights, level_sums


class Setting(NamedTuple):
    """What stays fixed during a fit.

    Attributes:
        level_rows: The number of rows at each level of the sparse labels.
        probes: Random unit vectors, for Hutchinson's estimate of what their variances add.
    """

    basis: Basis
    hyperprior: Hyperprior
    level_rows: Float[Any, " level"]
    probes: Float[Any, "level probe"]


class Form(NamedTuple):
    """`penalised` is False for plain maximum likelihood, with fixed effects and no hyperprior."""

    terms: Terms
    penalised: bool

    def unpack(self, setting: Setting, theta: Array) -> tuple[Process, Levels, Array]:
        """The model, and the levels' posterior with its divergence from their prior.

        After the hyperparameters, `theta` has each level's mean and log SD, roughly whitened.
        """
        terms, n = self.terms, len(setting.level_rows)
        h, mean, log_sd = jnp.split(theta, [len(theta) - 2 * n, len(theta) - n])
        process = Process(terms, setting.basis, setting.hyperprior.at(h))
        if not n:
            return process, Levels(mean, log_sd), jnp.zeros(())
        pairs, effect = terms.sparse_effects, effect_of_levels(terms)
        prior = level_sds(process)
        # A row's information: about that of its noise for a group, and less for an attribute.
        between = jnp.exp(2 * process.h["coefficient_sd"])
        nested = jnp.stack([terms.labels[i].attribute * between[j] for i, j in pairs])[effect]
        variance = jnp.exp(2 * process.h.get("noise", -np.inf)) if terms.noise else 2.0
        variance += 0.5 * terms.known_noise
        variance += jnp.exp(2 * process.h["drift_sd"]) if terms.time else 0.0
        variance += nested
        unit = jax.lax.rsqrt(1 + prior**2 * setting.level_rows / variance)
        mean, sd = unit * mean, unit * jnp.exp(log_sd / 2**0.5)
        divergence = ((mean**2 + sd**2 - 1) / 2 - jnp.log(sd)).sum()
        return process, Levels(prior * mean, prior * sd), divergence

    def random(self, size: int) -> np.ndarray:
        """Which of the weights have a prior."""
        terms = self.terms
        fixed = 1 + terms.features + terms.shared + terms.attributes * terms.moved
        return self.penalised | (np.arange(size) >= fixed)


def effect_of_levels(terms: Terms) -> np.ndarray:
    """For each entry of `Levels`, its position in `Terms.sparse_effects`."""
    sizes = [terms.labels[i].levels for i, _ in terms.sparse_effects]
    return np.repeat(np.arange(len(sizes)), sizes)


def level_sds(process: Process) -> Float[Array, " level"]:
    """Under the prior."""
    sds = [process.label_sds(i)[j] for i, j in process.terms.sparse_effects]
    return jnp.stack(sds)[effect_of_levels(process.terms)]


class Scales(NamedTuple):
    """Each task's posterior of the log of its scale, on quadrature nodes."""

    nodes: Float[Any, "*task node"]
    weights: Float[Any, "*task node"]


class Whitened(NamedTuple):
    """One task's columns, whitened against its processes in time and its noise.

    Attributes:
        own: `Z`, or a matrix with the same `Z Z'`.
        shared: `X` beside the response.
        errors: The rounding error, after probes of the uncertainty in the sparse labels' levels.
        shift: `Z a`, if the coefficients are correlated with the scale.
        scatter: The squares of the rounding errors between copies of a row.
        constant: The evidence's other terms.
    """

    own: Float[Array, "row coefficient"]
    shared: Float[Array, "row weight"]
    errors: Float[Array, "row probe"]
    shift: Float[Array, " row"] | None
    scatter: Array
    constant: Array

    def rotated(self, process: Process, scales: Scales) -> tuple[Array, Array, Array]:
        """`Z` in its eigenvectors; and at each node the precision, and its shrinkage along each.

        `inv(V)` is the sum over nodes of `precision I - Z diag(shrinkage) Z'`.
        """
        eigenvalues, axes = jnp.linalg.eigh(self.own.T @ self.own)
        precision = scales.weights * jnp.exp(-2 * scales.nodes)
        shrinkage = process.scale_prior.shrinkage(scales.nodes, jnp.abs(eigenvalues))
        return self.own @ axes, precision, precision[:, None] * shrinkage


def whitened(
    process: Process, levels: Levels, setting: Setting, rows: Rows, working: Working | None
) -> Whitened:
    columns, terms = rows.columns, process.terms
    observed = observe(process, rows, working, jnp.zeros(()))
    response, probes = observed.response, jnp.zeros((len(rows.real), 0))
    if terms.sparse:
        response -= level_sums(terms, columns, levels.mean[:, None])[:, 0]
        probes = level_sums(terms, columns, levels.sd[:, None] * setting.probes)
    own, shared = process.own_design(columns), process.shared_design(columns)
    model = process.state_space(columns, observed.variance / observed.weights)
    error, scatter = process.rounding_error(rows.weights)
    stacked = jnp.column_stack([own, shared, response, probes, error])
    white, log_determinant, _ = kalman.whiten(model, rows.real, stacked)
    own, shared, errors = jnp.split(white, np.cumsum([own.shape[1], shared.shape[1] + 1]), axis=1)
    loadings = process.scale_loadings()
    shift = None if loadings is None else own[:, : len(loadings)] @ loadings
    if len(own) < own.shape[1]:  # only `Z Z'` matters, and a square root of it is smaller
        gram = own @ own.T
        jitter = 100 * jnp.finfo(gram.dtype).eps * jnp.diag(jnp.diag(gram) + 1)
        own = jnp.linalg.cholesky(gram + jitter)
    scatter, constant = (scatter / observed.variance).sum(), observed.log_jacobian - log_determinant
    return Whitened(own, shared, errors, shift, scatter, constant)


@jit(0)
def normal_equations(
    form: Form, setting: Setting, theta: Array, rows: Rows, working: Working | None, scales: Scales
) -> Array:
    """A chunk's `X' inv(V) [X y]`, averaged over its tasks' scales, with one more row."""
    process, levels, _ = form.unpack(setting, theta)

    def one(rows: Rows, working: Working | None, scales: Scales) -> tuple[Array, Array, Array]:
        found = whitened(process, levels, setting, rows, working)
        shared, (own, precision, shrinkage) = found.shared, found.rotated(process, scales)
        along, moved = own.T @ shared, jnp.zeros(shared.shape[1])
        if found.shift is not None:
            moved = (scales.nodes @ precision) * (found.shift @ shared)
            moved -= ((scales.nodes @ shrinkage) * (found.shift @ own)) @ along
        explained = jnp.sqrt(shrinkage.sum(axis=0))[:, None] * along
        return jnp.sqrt(precision.sum()) * shared, explained, moved

    *parts, moved = jax.vmap(one)(rows, working, scales)
    whole, explained = (x.reshape(-1, x.shape[2]) for x in parts)
    return (whole.T @ whole - explained.T @ explained).at[:, -1].add(-moved.sum(axis=0))


@jit(0)
def solve(
    form: Form, setting: Setting, theta: Array, gram: Array
) -> tuple[SharedWeights, Any, Array]:
    """The weights' posterior; its `mean_root`; and the bound's terms that belong to no task, with
    a gradient.
    """
    random = form.random(len(gram) - 1)
    both, identity = random & random[:, None], jnp.eye(len(random))

    def terms(theta: Array) -> tuple[Array, tuple[Array, SharedWeights, Any]]:
        process, _, divergence = form.unpack(setting, theta)
        prior = process.precision() * both
        precision = gram[:-1, :-1] + stop_gradient(prior)
        precision += 100 * jnp.finfo(gram.dtype).eps * identity * (jnp.diag(precision) + 1)
        mean = cho_solve((whole := jnp.linalg.cholesky(precision), True), gram[:-1, -1])
        mean_root = None if form.penalised else solve_triangular(whole, identity, lower=True).T
        factor = jnp.linalg.cholesky(jnp.where(both, precision, identity))
        root = solve_triangular(factor, identity * random, lower=True).T
        prior_factor = jnp.linalg.cholesky(jnp.where(both, prior, identity))
        divergence += (mean @ prior @ mean + (root * (prior @ root)).sum() - random.sum()) / 2
        divergence += jnp.log(jnp.diag(factor) / jnp.diag(prior_factor)).sum()
        penalty = form.penalised * setting.hyperprior.log_density(process.h)
        return penalty - divergence, (penalty, SharedWeights(mean, root), mean_root)

    (value, (penalty, weights, mean_root)), gradient = jax.value_and_grad(terms, has_aux=True)(
        theta
    )
    return weights, mean_root, jnp.concatenate([jnp.stack([penalty, value]), gradient])


@jit(0)
def task_terms(
    form: Form,
    setting: Setting,
    theta: Array,
    weights: SharedWeights,
    rows: Rows,
    working: Working | None,
) -> tuple[Array, Scales]:
    """A chunk's terms of the bound, followed by their gradient; and its tasks' scales."""
    # The expected square of `y - X beta` is the squared norm of `[X y] @ moments`.
    moments = jax.scipy.linalg.block_diag(weights.root, jnp.ones((1, 1)))
    moments = moments.at[:-1, -1].set(-weights.mean)

    def one(process: Process, levels: Levels, rows: Rows, working: Working | None) -> Any:
        own, shared, errors, shift, scatter, constant = whitened(
            process, levels, setting, rows, working
        )
        residuals, gram = jnp.hstack([errors, shared @ moments]), own.T @ own
        # Eigenvectors have no derivative where eigenvalues tie. So they are held fixed, and the
        # change in the matrix, which is zero in value, enters to first order.
        eigenvalues, axes = jnp.linalg.eigh(stop_gradient(gram))
        change = axes.T @ (gram - stop_gradient(gram)) @ axes
        projected = axes.T @ (own.T @ residuals)
        cross, eigenvalues = projected @ projected.T, jnp.abs(eigenvalues) + jnp.diag(change)
        squares = (residuals**2).sum() + scatter
        task = Spectrum(rows.weights.sum() * 1.0, squares, eigenvalues, jnp.diag(cross))
        if shift is not None:
            along, response = axes.T @ (own.T @ shift), projected[:, -1]
            task = task._replace(
                shift=Shift(shift @ residuals[:, -1], shift @ shift, response, along)
            )
        nodes, log_terms = process.scale_prior.quadrature(task)
        shrinkage = process.scale_prior.shrinkage(nodes, eigenvalues) * jnp.exp(-nodes)[:, None]
        off_diagonal = change * (1 - jnp.eye(len(change)))
        log_terms -= ((shrinkage @ (cross * off_diagonal)) * shrinkage).sum(axis=1) / 2
        if shift is not None:
            moved = nodes[:, None] * along
            both = ((shrinkage * moved) @ off_diagonal) * shrinkage * (moved - 2 * response)
            log_terms -= both.sum(axis=1) / 2
        value = jnp.where(rows.real.any(), logsumexp(log_terms) + constant, 0.0)
        return value, Scales(nodes, jax.nn.softmax(log_terms))

    def summed(theta: Array) -> tuple[Array, Scales]:
        values, scales = jax.vmap(partial(one, *form.unpack(setting, theta)[:2]))(rows, working)
        return values.sum(), scales

    (value, scales), gradient = jax.value_and_grad(summed, has_aux=True)(theta)
    return jnp.append(value, gradient), scales
