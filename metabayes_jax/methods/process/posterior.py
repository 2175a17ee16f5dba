"""One task's posterior under a Gaussian process prior: in closed form, given its scale."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from jaxtyping import Bool, Float

from ...data.tasks import WEIGHTS, Rows
from ...fitting.gaussians import Gaussians
from ...kernels import kalman
from ...kernels.axes import choose, merge_axes, normals
from ...kernels.scale_mixture import NODES, Shift, Spectrum
from ...model.terms import Label
from .prior import Columns, Levels, Process, SharedWeights, coefficient_design, matrix

CONFLICT = 1e-3  # the prior's chance of a task as far out, below which they conflict
_LEAST_EXPLAINED = 0.1
_TAIL_WIDTH = 5.0
# The priors that are tried in turn for a task in conflict: a further SD for its intercept and
# slopes, in SDs of the target; and their weight, over that of the tail.
_WIDTHS = np.array([0.0, 0.0, *8.0 ** np.arange(-1, 8)])
_WIDE_WEIGHT, _WIDE_SCALE_SD = 0.1, 1.5
_RECURRING = 16  # the most levels of a group whose errors are common to a task's rows
_REVERSION = 0.4  # the most by which a task's log scale loses correlation with its past


class Working(NamedTuple):
    """The Gaussian rows that stand in for a likelihood which is not Gaussian.

    Attributes:
        weight: Multiplies the precision of Student-t noise. Under a link it is the precision.
        response: Under a link, the working response of iteratively reweighted least squares.
    """

    weight: Float[Array, " row"]
    response: Float[Array, " row"] | None = None


class Marginals(NamedTuple):
    """At each row and node, the posterior of the linear predictor, and the noise's variance."""

    mean: Float[Array, "row node"]
    variance: Float[Array, "row node"]
    noise: Float[Array, "row node"]


class Observed(NamedTuple):
    """Rows as a Gaussian likelihood.

    Attributes:
        log_jacobian: With what the `weights` add, which is no function of the linear predictor.
        nugget: The variance of the linear predictor's own white noise.
        noise: That of the observation about the linear predictor, before any `Working` weight.
            Under a link it is the overdispersion, and part of the nugget.
        variance: All that is white noise in one row. The filter takes it over the row's weight.
    """

    response: Array
    log_jacobian: Array
    nugget: Array
    noise: Array
    variance: Array
    weights: Array


def observe(process: Process, rows: Rows, working: Working | None, nugget: Array) -> Observed:
    white, seen = process.white_noise(rows.columns), rows.real
    if process.terms.noise is None:
        assert working is not None and working.response is not None
        response, nugget = jnp.where(seen, working.response, 0.0), nugget + white
        log_jacobian, variance = jnp.zeros_like(white), nugget + 1 / working.weight
    else:
        transformed = process.transformed(rows.columns)
        response, log_jacobian = (jnp.where(seen, x, 0.0) for x in transformed)
        variance = nugget + (white if working is None else white / working.weight)
    if WEIGHTS not in rows.columns:
        return Observed(response, log_jacobian.sum(), nugget, white, variance, jnp.ones(()))
    weights = jnp.where(seen, rows.columns[WEIGHTS], 1.0)
    constant = weights * log_jacobian - ((weights - 1) * jnp.log(variance) + jnp.log(weights)) / 2
    return Observed(response, constant.sum(), nugget, white, variance, weights)


class Past(NamedTuple):
    """Sufficient statistics of a task's rows, for rows that come no earlier. Zeros stand for none.

    Their columns are those of `_Regression`, with the task's means at zero, and a column of ones.

    Attributes:
        root: The R of a QR decomposition of the whitened columns.
        rows, weight: The number of rows, and the sum of their weights.
    """

    filtered: kalman.Filtered
    root: Float[Array, "column column"]
    time: Array
    rows: Array
    weight: Array
    log_constant: Array


class Posterior(NamedTuple):
    """A mixture over nodes, each a value of the task's scale in the prior's body or tail.

    The coefficients `v` are the task's own, then the shared curve's beyond the training times,
    those of its groups' levels, a further intercept and slopes for a task in conflict, those of
    its attributes' levels, and the shared weights in units of their uncertainty, which the task's
    rows update too.

    Attributes:
        log_terms: Their sum is the evidence.
        axes: The eigenvectors of `Z'Z`, each times the root of its eigenvalue.
        prior_variance: Of each coefficient.
        mean, shrinkage: `v` has the mean `axes @ mean + loadings * log_scale`, and the covariance
            `prior_variance * (I - axes @ diag(shrinkage) @ axes.T)`.
        width: The SD of the further intercept and slopes.
        widened: Whether the prior was replaced by a wider one.
        p_value: Under the prior itself, the chance of coefficients or a scale as far out.
        offset, design: The linear predictor is `offset + design @ v` plus the processes.
        common: Which coefficients are the same for all tasks.
        start: The filter's state before the rows, for the columns of `marginals`.
        latest: The time of the last row seen, which is minus infinity if there is none.
    """

    log_terms: Float[Array, " node"]
    log_scale: Float[Array, " node"]
    prior_variance: Float[Array, " node"]
    axes: Float[Array, "coefficient rank"]
    mean: Float[Array, "node rank"]
    shrinkage: Float[Array, "node rank"]
    loadings: Float[Array, " coefficient"]
    width: Array
    widened: Array
    p_value: Array
    offset: Float[Array, " row"]
    design: Float[Array, "row coefficient"]
    model: kalman.StateSpace
    observed: Observed
    seen: Bool[Array, " row"]
    common: Bool[np.ndarray, " coefficient"]
    start: kalman.Filtered | None
    latest: Array

    def marginals(self, widening: Any = 1.0) -> Marginals:
        """`widening` multiplies the SDs at each row and node."""
        response, _, nugget, noise, white, _ = self.observed
        columns = jnp.column_stack([self.design, response - self.offset])
        residuals, spread = kalman.smooth(self.model, self.seen, columns, self.start)
        design, scale = residuals[:, :-1], jnp.exp(2 * self.log_scale)
        along = design @ self.axes
        left = (design**2).sum(axis=1, keepdims=True) - along**2 @ self.shrinkage.T
        variance = scale * spread[:, None] + self.prior_variance * jnp.maximum(left, 0.0)
        # A row that was seen also tells of its own nugget.
        kept = jnp.where(self.seen, 1 - nugget / white, 1.0)[:, None]
        mean = response[:, None] - kept * (residuals[:, -1:] - self._means(design))
        variance = kept**2 * variance + kept * nugget[:, None]
        return Marginals(mean, widening**2 * variance, widening**2 * scale * noise[:, None])

    def _means(self, design: Array) -> Float[Array, "row node"]:
        """Of `design @ v`."""
        return design @ self.axes @ self.mean.T + jnp.outer(design @ self.loadings, self.log_scale)

    def sample(
        self, key: Array, n: int, widening: Any, shared: Array, linked: bool
    ) -> tuple[Float[Array, "row draw"], Array]:
        """Joint draws of the linear predictor, by Matheron's rule; and the noise's variance.

        `shared` is a key that all tasks have, for the coefficients that are common to them. If
        `linked`, the overdispersion is left to the noise.
        """
        assert self.start is None
        keys = jax.random.split(key, 4)
        node = choose(keys[0], jax.nn.log_softmax(self.log_terms), n)
        response, _, nugget, noise, white, weights = self.observed
        # The coefficients are many, so their normals are projected before anything else is done.
        loadings, rows = jnp.hstack([self.design.T, self.axes]), len(response)
        own, common = np.flatnonzero(~self.common), np.flatnonzero(self.common)
        projected = normals(keys[1], (n, len(own))) @ loadings[own]
        projected += normals(shared, (n, len(common))) @ loadings[common]
        shrinkage, sd = self.shrinkage[node], jnp.sqrt(self.prior_variance[node, None])
        remaining = jnp.maximum(1 - shrinkage * (self.axes**2).sum(axis=0), 0.0)
        along = self.mean[node] - sd * shrinkage / (1 + jnp.sqrt(remaining)) * projected[:, rows:]
        prior = (
            self.offset[:, None] + self.design @ self.axes @ along.T + (sd * projected[:, :rows]).T
        )
        prior += jnp.outer(self.design @ self.loadings, self.log_scale[node])
        scale, standard = jnp.exp(self.log_scale[node]), normals(keys[3], (rows, n))
        prior += scale * kalman.simulate(self.model, keys[2], n)
        gaps = response[:, None] - prior - scale * jnp.sqrt(white / weights)[:, None] * standard
        latent = prior + gaps - kalman.smooth(self.model, self.seen, gaps)[0]
        # Only unseen rows are asked about, and their normals have had no other use.
        latent += jnp.sqrt(jnp.maximum(nugget - linked * noise, 0.0))[:, None] * standard
        mean = self.marginals().mean
        mean, widening = mean[:, node], jnp.broadcast_to(widening, mean.shape)[:, node]
        return mean + widening * (latent - mean), (widening * scale) ** 2 * noise[:, None]

    def reversion(self, process: Process, time: Array) -> Float[Array, "row node"]:
        """How the scale changes after the last row seen, as in a stochastic volatility model.

        Its logarithm reverts part of the way to the prior, so a calm past promises less. That of
        a task in conflict with the prior has nowhere to revert to.
        """
        lead = jnp.maximum(time - self.latest, 0.0)
        correlation = 1 + _REVERSION * jnp.expm1(-4 * lead / process.basis.span)[:, None, None]
        nodes = self.log_scale.reshape(-1, NODES)  # the prior's body, and its tail
        weights = jax.nn.softmax(self.log_terms.reshape(nodes.shape), axis=1)
        mean = (weights * nodes).sum(axis=1, keepdims=True)
        variance = (weights * (nodes - mean) ** 2).sum(axis=1, keepdims=True)
        innovation = (1 - correlation**2) * jnp.exp(2 * process.h["scale_sd"])
        stretch = jnp.sqrt(correlation**2 + innovation / jnp.maximum(variance, 1e-12))
        later = jnp.where(self.widened, 1.0, correlation) * mean + stretch * (nodes - mean)
        return jnp.exp(later - nodes).reshape(len(time), -1)

    def linear(self, offset: Array, design: Array) -> Gaussians:
        """The posterior of `offset + design @ v`."""
        along, gram = design @ self.axes, design @ design.T
        covariance = gram - jnp.einsum("ir,nr,jr->nij", along, self.shrinkage, along)
        jitter = 1e3 * jnp.finfo(gram.dtype).eps * jnp.diag(jnp.diag(gram) + 1e-12)
        root = jnp.linalg.cholesky(covariance + jitter) * self.prior_variance[:, None, None] ** 0.5
        return Gaussians(self.log_terms, offset + self._means(design).T, root)


class _Regression(NamedTuple):
    """Rows as a linear model with correlated errors.

    `columns` are the design, the rounding error, and the response less the offset.

    Attributes:
        further: Which coefficients are those for a task in conflict.
        scatter: The root of the whitened squares of rounding errors between copies of a row.
    """

    offset: Float[Array, " row"]
    columns: Float[Array, "row column"]
    common: Bool[np.ndarray, " coefficient"]
    further: Bool[np.ndarray, " coefficient"]
    model: kalman.StateSpace
    observed: Observed
    scatter: Array

    def whitened(
        self, seen: Array, columns: Array, start: kalman.Filtered | None
    ) -> tuple[Array, Array, kalman.Filtered]:
        """`kalman.whiten` of columns that begin with its own, and one more row for the scatter."""
        white, log_determinant, end = kalman.whiten(self.model, seen, columns, start)
        last = self.scatter * (np.arange(columns.shape[1]) == len(self.common))
        return jnp.vstack([white, last]), log_determinant, end


def _regression(
    process: Process,
    weights: SharedWeights,
    levels: Levels,
    rows: Rows,
    working: Working | None,
    past: Past | None,
) -> _Regression:
    columns, (since, count) = rows.columns, (past.time, past.weight) if past else (None, 0.0)
    effects = process.level_effects(weights, levels, columns)
    shared, beyond, left_out = process.extrapolation(columns)
    of_groups, variances = [beyond[:, :0]], dict(effects.variances)
    for i in process.terms.groups:
        recurring, variances[i] = _recurring_levels(process.terms.labels[i], i, rows, variances[i])
        of_groups.append(recurring)
    observed = observe(process, rows, working, sum(variances.values(), left_out))
    linear = coefficient_design(columns)
    moved = linear[:, : process.terms.moved]
    offset = shared @ weights.mean + (effects.mean * moved).sum(axis=1)
    parts = [process.own_design(columns), beyond, jnp.hstack(of_groups), linear]
    parts += [effects.sd * moved, shared @ weights.root]
    part = np.repeat(np.arange(len(parts)), [x.shape[1] for x in parts])
    model = process.state_space(columns, observed.variance / observed.weights, since)
    error, scatter = process.rounding_error(rows.weights, count)
    stacked = jnp.column_stack([*parts, error, observed.response - offset])
    scatter = jnp.sqrt((scatter / observed.variance).sum())
    return _Regression(offset, stacked, np.isin(part, [1, 5]), part == 3, model, observed, scatter)


def _recurring_levels(label: Label, i: int, rows: Rows, variance: Array) -> tuple[Array, Array]:
    """A column for each level of a group, since its error is the same in all of its rows; and the
    variance of the rows that are left, which counts as white noise.

    In a long task, the levels with the most variance in the rows seen get the columns. A known
    level that is seen only once gets none, lest a training row should count twice towards it.
    """
    codes, n = rows.columns["labels"][:, i], len(variance)
    level = jnp.unique(codes, return_inverse=True, size=n)[1]
    seen = jax.ops.segment_sum(1.0 * rows.weights, level, n)[level]
    named = (codes > label.levels) | (codes < label.levels) & ((seen == 0) | (seen > 1))
    shares = jax.ops.segment_sum(named * variance * (rows.weights + 1e-6 / n), level, n)
    chosen = named[:, None] & (level[:, None] == jax.lax.top_k(shares, min(n, _RECURRING))[1])
    return chosen * jnp.sqrt(variance)[:, None], ~chosen.any(axis=1) * variance


def _without_means(process: Process, rows: Rows) -> Rows:
    zeros = jnp.zeros((len(rows.real), process.terms.means))
    return rows._replace(columns=rows.columns | {"means": zeros, "means_variance": zeros})


def _latest(rows: Rows, past: Past | None) -> Array:
    latest = jnp.where(rows.real, rows.columns.get("time", 0.0), -jnp.inf).max()
    return jnp.maximum(latest, jnp.where(past.rows > 0, past.time, -jnp.inf)) if past else latest


def extended(
    process: Process, weights: SharedWeights, levels: Levels, rows: Rows, past: Past | None
) -> Past:
    """`past` with further rows, which are in time order and have normal noise."""
    found = _regression(process, weights, levels, _without_means(process, rows), None, past)
    columns = jnp.pad(found.columns, [(0, 0), (0, 1)], constant_values=1.0)
    white, log_determinant, end = found.whitened(rows.real, columns, past and past.filtered)
    root = past.root if past else jnp.zeros((columns.shape[1],) * 2)
    added = rows.real.sum(), rows.weights.sum(), found.observed.log_jacobian - log_determinant
    sums = jnp.array(added) + jnp.array(past[3:] if past else 0.0)
    return Past(end, jnp.linalg.qr(jnp.vstack([root, white]), "r"), _latest(rows, past), *sums)


def posterior(
    process: Process,
    weights: SharedWeights,
    levels: Levels,
    rows: Rows,
    working: Working | None,
    tail: Array | None = None,
    past: Past | None = None,
    *,
    mixed: bool = True,
) -> Posterior:
    """`rows` are in time order. `tail` is the prior weight of much wider coefficients.

    With a tail, a task in conflict gets a wider prior. If `mixed`, the tail is also a component.
    """
    regression = partial(_regression, process, weights, levels, working=working, past=past)
    offset, columns, common, further, model, observed, _ = linear = regression(rows)
    start, weight, constant = None, rows.weights.sum() * 1.0, observed.log_jacobian
    if past:
        # The task's means move each column by the same amount in every row.
        shift: Any = 0.0
        if process.terms.means:
            shift = columns[0] - regression(_without_means(process, rows)).columns[0]
        root, mean = (x[:, :-1] + x[:, -1:] * shift for x in (past.root, past.filtered.mean))
        start = past.filtered._replace(mean=mean)
        weight, constant = weight + past.weight, constant + past.log_constant
    white, log_determinant, _ = linear.whitened(rows.real, columns, start)
    white = jnp.vstack([root, white]) if start else white
    # Under a link, the tail would dominate the mean of every task that has few rows.
    single = not mixed or process.terms.noise is None
    mixture = [[1.0], [1.0]] if tail is None or single else [[1.0, _TAIL_WIDTH], [1 - tail, tail]]
    solve = partial(_solve, process, white, further, weight, jnp.array(mixture), tail)
    found = solve(jnp.zeros((), int)) if tail is None else _widened_in_conflict(solve)
    units = jnp.where(further, found.width, 1.0)
    if start:
        start = start._replace(mean=jnp.hstack([mean[:, :-2] * units, mean[:, -1:]]))
    found = found._replace(log_terms=found.log_terms + constant - log_determinant)
    by_row = offset, columns[:, :-2] * units, model, observed, rows.real
    return Posterior._make((*found, *by_row, common, start, _latest(rows, past)))


class _Solution(NamedTuple):
    """The first fields of `Posterior`."""

    log_terms: Array
    log_scale: Array
    prior_variance: Array
    axes: Array
    mean: Array
    shrinkage: Array
    loadings: Array
    width: Array
    widened: Array
    p_value: Array


def _solve(
    process: Process,
    white: Array,
    further: np.ndarray,
    weight: Array,
    mixture: Float[Array, "2 component"],
    tail: Array | None,
    stage: Array,
) -> _Solution:
    """Of whitened columns, under the prior at stage 0 and a wider one at each later stage.

    `mixture` has each component's multiple of the coefficients' SDs, and its weight.
    """
    width, widened, prior = jnp.asarray(_WIDTHS.copy())[stage], stage > 0, process.scale_prior
    design = white[:, :-2] * jnp.where(further, width, 1.0)
    left, singular, right = jnp.linalg.svd(design, full_matrices=False)
    error, rotated = white[:, -2:].T @ left
    squares, projections = (white[:, -2:] ** 2).sum(), singular**2 * (error**2 + rotated**2)
    spectrum = Spectrum(weight, squares, singular**2, projections)
    loadings, moved = jnp.zeros(len(further)), jnp.zeros_like(singular)
    if (first := process.scale_loadings()) is not None:
        loadings = loadings.at[: len(first)].set(~widened * first)
        moved = singular * (right @ loadings)
        shift = Shift(moved @ rotated, moved @ moved, singular * rotated, singular * moved)
        spectrum = spectrum._replace(shift=shift)
    if prior.sd is not None:
        prior = prior._replace(sd=jnp.maximum(prior.sd, widened * _WIDE_SCALE_SD))

    def nodes(times: Array, share: Array) -> tuple[Array, ...]:
        one = prior._replace(width=times)
        log_scale, log_terms = one.quadrature(spectrum)
        shrinkage = one.shrinkage(log_scale, spectrum.eigenvalues)
        return log_terms + jnp.log(share), log_scale, one.coefficient_variance(log_scale), shrinkage

    log_terms, log_scale, variance, shrinkage = merge_axes(jax.vmap(nodes)(*mixture))
    if tail is not None:
        log_terms += widened * jnp.log(_WIDE_WEIGHT * tail)
    mean = shrinkage * (rotated - log_scale[:, None] * moved)
    by_node = log_terms, log_scale, variance, right.T * singular, mean, shrinkage
    found = _Solution(*by_node, loadings, width, widened, jnp.ones(()))
    return found._replace(p_value=_p_value(process, found))


def _widened_in_conflict(solve: Callable[[Array], _Solution]) -> _Solution:
    """The prior, unless the task conflicts with it; then the wider one of greatest evidence.

    The loop costs a single pass unless some task in the batch is in conflict.
    """

    def step(carry: tuple[Array, Array, _Solution]) -> tuple[Array, Array, _Solution]:
        stage, _, best = carry
        found = solve(stage)
        found = found._replace(p_value=jnp.where(stage == 0, found.p_value, best.p_value))
        better = (stage == 0) | (logsumexp(found.log_terms) > logsumexp(best.log_terms))
        # A width far short of the task's distance gains nothing, so the first few are all tried.
        more = (found.p_value < CONFLICT) & (better | (stage < 5)) & (stage + 1 < len(_WIDTHS))
        return stage + 1, more, jax.tree.map(partial(jnp.where, better), found, best)

    stage = jnp.zeros((), int)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, stage))
    return jax.lax.while_loop(lambda carry: carry[1], step, (stage, jnp.array(True), nothing))[2]


def _p_value(process: Process, found: _Solution) -> Array:
    weights = jax.nn.softmax(found.log_terms)
    # Each posterior mean, in units of its SD over the tasks that the prior's body would give.
    eigenvalues = (found.axes**2).sum(axis=0)
    explained = weights @ (found.shrinkage * eigenvalues)
    squares = (weights @ found.mean) ** 2 * eigenvalues
    variance = process.scale_prior.coefficient_variance(found.log_scale) @ weights
    tested = explained > _LEAST_EXPLAINED
    furthest = jnp.sqrt(jnp.max(jnp.where(tested, squares / (variance * explained), 0.0)))
    p_value = 2 * ndtr(-furthest) * jnp.maximum(tested.sum(), 1)  # Bonferroni
    if (sd := process.scale_prior.sd) is None:
        return p_value
    return jnp.minimum(p_value, 2 * ndtr(-(weights @ found.log_scale) / sd))


def coefficients(
    process: Process,
    weights: SharedWeights,
    projection: Array | None,
    levels: Levels,
    columns: Columns,
    found: Posterior,
) -> Gaussians:
    """The task's intercept and slopes, and the coefficients of `shared`."""
    terms = process.terms
    own, n = 1 + terms.features, 1 + terms.features + terms.shared
    # Each is the linear predictor of a row that has that column alone.
    unit = jnp.eye(n)
    at = jax.tree.map(lambda column: jnp.repeat(column[:1], n, axis=0), columns)
    at |= {"shared": unit[:, own:]}
    known = found.latest > -jnp.inf
    if terms.labels:
        groups = jnp.array([not label.attribute for label in terms.labels])
        unseen = jnp.array([label.levels for label in terms.labels])
        at["labels"] = jnp.where(groups | ~known, unseen, at["labels"])
    at |= {name: known * matrix(at, name) for name in ("attributes", "means")}
    effects, moved = process.level_effects(weights, levels, at), unit[:, : terms.moved]
    linear = process.linear_design(unit[:, :own], at)
    linear = jnp.pad(linear, [(0, 0), (0, len(weights.mean) - linear.shape[1])])
    linear += 0.0 if projection is None else linear @ projection
    spread = jnp.exp(process.scale_prior.power * process.log_scale(at)[0])
    first = spread * unit[:, :own] @ process.coefficient_root()
    further = found.width * unit[:, :own]
    last = jnp.hstack([further, known * effects.sd * moved, linear @ weights.root])
    between = jnp.zeros((n, len(found.axes) - own - last.shape[1]))
    offset = linear @ weights.mean + (effects.mean * moved).sum(axis=1)
    return found.linear(offset, jnp.hstack([first, between, last]))


def in_time_order(rows: Rows) -> tuple[Rows, Array]:
    """The rows, and where each has gone."""
    if "time" not in rows.columns:
        return rows, jnp.arange(len(rows.real))
    order = jnp.argsort(rows.columns["time"])
    return rows.at(order), jnp.argsort(order)
