"""The posterior of a task's coefficients and scale, from its whitened rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from jaxtyping import Bool, Float

from ...fitting.conflict import in_conflict, p_value_of_furthest
from ...fitting.gaussians import Gaussians
from ...kernels.axes import AnyArray, merge_axes
from ...kernels.scale_mixture import Level, Shift, Spectrum
from .process import Process

_LEAST_EXPLAINED = 0.1
_TAIL_WIDTH = 5.0
# The priors that are tried in turn for a task in conflict: a further SD for its intercept and
# slopes, in SDs of the target; and their weight, over that of the tail.
_WIDTHS = np.array([0.0, 0.0, *8.0 ** np.arange(-1, 8)])
_WIDE_WEIGHT, _WIDE_SCALE_SD = 0.1, 1.5


class CoefficientPosterior(NamedTuple):
    """A mixture over nodes, each a value of the task's scale in the prior's body or tail.

    Attributes:
        log_terms: Their sum is the evidence.
        axes: The eigenvectors of `Z'Z`, each times the root of its eigenvalue.
        prior_variance: Of each coefficient.
        mean, shrinkage, shift, level: `v` has the mean `axes @ mean + shift`, and the covariance
            `prior_variance * (I - axes @ diag(shrinkage) @ axes.T) + outer(level, level)`.
        width: The SD of the further intercept and slopes.
        widened: Whether the prior was replaced by a wider one.
        p_value: Under the prior itself, the chance of coefficients or a scale as far out.
    """

    log_terms: Float[Array, " node"]
    log_scale: Float[Array, " node"]
    prior_variance: Float[Array, " node"]
    axes: Float[Array, "coefficient rank"]
    mean: Float[Array, "node rank"]
    shrinkage: Float[Array, "node rank"]
    shift: Float[Array, "node coefficient"]
    level: Float[Array, "node coefficient"]
    width: Array
    widened: Array
    p_value: Array

    @property
    def weights(self) -> Float[Array, " node"]:
        return jax.nn.softmax(self.log_terms)

    def means(self, design: Array) -> Float[Array, "row node"]:
        """Of `design @ v`."""
        return design @ self.axes @ self.mean.T + design @ self.shift.T

    def variances(self, design: Array) -> Float[Array, "row node"]:
        """Of `design @ v`."""
        left = (design**2).sum(axis=1, keepdims=True) - (design @ self.axes) ** 2 @ self.shrinkage.T
        return self.prior_variance * jnp.maximum(left, 0.0) + (design @ self.level.T) ** 2

    def linear(self, offset: Array, design: Array) -> Gaussians:
        """The posterior of `offset + design @ v`."""
        along, gram = design @ self.axes, design @ design.T
        covariance = gram - jnp.einsum("ir,nr,jr->nij", along, self.shrinkage, along)
        level = self.level @ design.T / self.prior_variance[:, None] ** 0.5
        covariance += level[:, None] * level[..., None]
        jitter = 1e3 * jnp.finfo(gram.dtype).eps * (jnp.diag(gram) + level**2 + 1e-12)
        root = jnp.linalg.cholesky(covariance + jax.vmap(jnp.diag)(jitter))
        root *= self.prior_variance[:, None, None] ** 0.5
        return Gaussians(self.log_terms, offset + self.means(design).T, root)


def tail_mixture(process: Process, tail: AnyArray | None) -> Float[Array, "2 component"]:
    """Each component's multiple of the coefficients' SDs, and its weight.

    Under a link there is no tail, as it would dominate the mean of every task that has few rows.
    """
    if tail is None or process.terms.noise is None:
        return jnp.ones((2, 1))
    return jnp.array([[1.0, _TAIL_WIDTH], [1 - tail, tail]])


def regress(
    process: Process,
    white: Float[Array, "row column"],
    further: Bool[np.ndarray, " coefficient"],
    n_rows: Array,
    tail: AnyArray | None,
    mixed: bool,
    may_widen: Array | bool,
) -> CoefficientPosterior:
    """Of a `LinearModel`'s whitened columns. `tail` is the prior weight of much wider coefficients.

    With a tail, a task in conflict gets a wider prior and the `further` coefficients, if
    `may_widen`. If `mixed`, the tail is also a component.
    """
    mixture = tail_mixture(process, tail if mixed else None)
    solve = partial(_solve, process, white, further, n_rows, mixture, tail)
    return solve(jnp.zeros((), int)) if tail is None else _widened_in_conflict(solve, may_widen)


def _solve(
    process: Process,
    white: Array,
    further: np.ndarray,
    n_rows: Array,
    mixture: Float[Array, "2 component"],
    tail: AnyArray | None,
    stage: Array,
) -> CoefficientPosterior:
    """Under the prior at stage 0, and a wider one at each later stage."""
    width, widened, prior = jnp.asarray(_WIDTHS.copy())[stage], stage > 0, process.scale_prior
    design = white[:, :-2] * jnp.where(further, width, 1.0)
    left, singular, right = jnp.linalg.svd(design, full_matrices=False)
    (error, rotated), axes = white[:, -2:].T @ left, right.T * singular
    squares, projections = (white[:, -2:] ** 2).sum(), singular**2 * (error**2 + rotated**2)
    spectrum = Spectrum(n_rows, squares, singular**2, projections)
    loadings = _padded(process.scale_loadings, design.shape[1]) * ~widened
    (direction,) = _padded(process.level_loadings, design.shape[1])
    shifted, levelled = loadings @ axes, direction @ axes
    if process.scale_loadings is not None:
        products = shifted @ rotated, shifted @ shifted.T
        spectrum = spectrum._replace(shift=Shift(*products, singular * rotated, singular * shifted))
    if process.level_loadings is not None:
        columns = jnp.column_stack([levelled, shifted.T, error, rotated])
        spectrum = spectrum._replace(level=Level(levelled @ columns, singular[:, None] * columns))
    if prior.sd is not None:
        prior = prior._replace(sd=jnp.maximum(prior.sd, widened * _WIDE_SCALE_SD))

    def nodes(times: Array, share: Array) -> tuple[Array, ...]:
        one = prior._replace(width=times)
        log_scale, log_terms = one.quadrature(spectrum)
        shrinkage = one.shrinkage(log_scale, singular**2)
        shifts, (b, sd) = one.shifts(log_scale, len(shifted)), one.level(log_scale, spectrum)
        mean = shrinkage * (rotated - shifts @ shifted - b[:, None] * levelled)
        shift = shifts @ loadings + b[:, None] * direction
        level = sd[:, None] * (direction - (shrinkage * levelled) @ axes.T)
        variance = one.coefficient_variance(log_scale)
        return log_terms + jnp.log(share), log_scale, variance, mean, shrinkage, shift, level, b

    log_terms, log_scale, variance, *by_node, b = merge_axes(jax.vmap(nodes)(*mixture))
    if tail is not None:
        log_terms += widened * jnp.log(_WIDE_WEIGHT * tail)
    fields = log_terms, log_scale, variance, axes, *by_node, width, widened, jnp.ones(())
    found = CoefficientPosterior._make(fields)
    of_level = 2 * ndtr(-jnp.abs(found.weights @ b))
    return found._replace(p_value=jnp.minimum(_p_value(process, found), of_level))


def _padded(loadings: AnyArray | None, size: int) -> Float[Array, "loading coefficient"]:
    loadings = jnp.atleast_2d(0.0 if loadings is None else loadings)
    return jnp.pad(loadings, [(0, 0), (0, size - loadings.shape[1])])


_Search = tuple[Array, Array, CoefficientPosterior]  # the stage, whether to go on, and the best


def _widened_in_conflict(
    solve: Callable[[Array], CoefficientPosterior], may_widen: Array | bool
) -> CoefficientPosterior:
    """The prior, unless the task conflicts with it; then the wider one of greatest evidence.

    The loop costs a single pass unless some task in the batch is in conflict.
    """

    def step(carry: _Search) -> _Search:
        stage, _, best = carry
        found = solve(stage)
        found = found._replace(p_value=jnp.where(stage == 0, found.p_value, best.p_value))
        better = (stage == 0) | (logsumexp(found.log_terms) > logsumexp(best.log_terms))
        # A width far short of the task's distance gains nothing, so the first few are all tried.
        more = in_conflict(found.p_value) & (better | (stage < 5)) & (stage + 1 < len(_WIDTHS))
        return stage + 1, more & may_widen, jax.tree.map(partial(jnp.where, better), found, best)

    stage, solve = jnp.zeros((), int), jax.jit(solve)  # so that it is traced once
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, stage))
    return jax.lax.while_loop(lambda carry: carry[1], step, (stage, jnp.array(True), nothing))[2]


def _p_value(process: Process, found: CoefficientPosterior) -> Array:
    weights = found.weights
    # Each posterior mean, in units of its SD over the tasks that the prior's body would give.
    eigenvalues = (found.axes**2).sum(axis=0)
    explained = weights @ (found.shrinkage * eigenvalues)
    squares = (weights @ found.mean) ** 2 * eigenvalues
    variance = process.scale_prior.coefficient_variance(found.log_scale) @ weights
    p_value = p_value_of_furthest(squares / (variance * explained), explained > _LEAST_EXPLAINED)
    if (sd := process.scale_prior.sd) is None:
        return p_value
    return jnp.minimum(p_value, 2 * ndtr(-(weights @ found.log_scale) / sd))
