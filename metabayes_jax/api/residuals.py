"""Testing a fit's residuals for overdispersion, curvature and serial correlation.

The model is linearised at each task's posterior mode, and the task's own coefficients are
projected out of its Pearson residuals. What is left has a known distribution if the model is
right, whatever the prior. A finding must be both significant and large enough to matter.

With time, attributes or groups, their fitted effects are an offset. If the model already has serial
correlation, none is looked for, and the test for curvature takes only tasks as independent.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.sparse import csr_array
from scipy.special import chdtrc, fdtrc

from ..data.tasks import CENSORED, Ragged, Rows
from ..distributions import corrected, moments
from ..errors import listing
from ..fitting.pooling import from_owners
from ..kernels.axes import concatenate
from ..methods.population import Moments
from ..model.additions import Addition, Drift, Overdispersion
from ..model.program import Program
from ..model.protocol import Schema
from ..model.reading import numeric_features
from ..model.structure import roughness
from ..predictive.learned import Learned
from ..runtime.compilation import jit
from ..runtime.devices import epsilon, gather_plain, is_joint, span, total

_ROWS = 4096  # in the sample that is checked
_TASK_ROWS, _RUN = 512, 64  # a longer task gives this many rows, in runs of consecutive rows
_MOST_FEATURES = 64
_STEPS, _LONGEST_STEP = 40, 3.0  # of Gauss-Newton, in prior SDs
_Z, _P = 3.7, 1e-4  # the same level of significance
_COSINES = 4
_KNOTS = 13  # of a random walk
_LINK_UNIT = 0.3
# The sizes at which a finding is noted, and at which it is also a warning.
_DISPERSION = (1.25, 1.5)
_CURVED_SHARE = (0.05, 0.1)
_BINARY_SHARE = 0.3  # times those, as a yes or no is mostly noise
_CORRELATION = (0.3, 0.65)


class Finding(NamedTuple):
    """A fault of the model, in sentences.

    Attributes:
        addition: The term that would allow for it, which `allowance` describes.
        size: Of a serial correlation. Only the largest is allowed for.
    """

    fact: str
    advice: str
    serious: bool
    addition: Addition | None
    allowance: str
    size: float = 0.0


class _Target(NamedTuple):
    """`label` is its column. `prefix` keeps an added param's name apart from the model's own."""

    label: Hashable
    site: str
    prefix: str


def check_residuals(learned: Learned, tasks: Ragged) -> list[Finding]:
    """What a sample of all processes' tasks shows. Some methods and models have no check."""
    program = learned.program
    by_row = not (program.series or program.analysis.has_solver or program.analysis.weighted_sites)
    if not by_row or program.analysis.stepwise or CENSORED in program.model.arguments:
        return []
    sample, findings = _sample(_of_all_processes(tasks) if is_joint() else tasks), []
    if n := len(sample.owner):
        prior = learned.population.moments(sample.rows.at(np.resize(np.arange(n), _ROWS)).columns)
        if prior is not None and not roughness(program):
            with np.errstate(all="ignore"):
                findings = list(_findings(learned, prior, sample))
    return [_rebuilt(*finding) for finding in gather_plain(findings)[0]]


def _findings(learned: Learned, prior: Moments, sample: Ragged) -> Iterator[Finding]:
    schema, program = learned.schema, learned.program
    for argument, site in program.targets.items():
        is_vector = program.model.arguments[argument].shape
        if is_vector or (fit := _linearise(learned, argument, prior, sample)) is None:
            continue
        prefix = "" if program.traits.standardised else f"{site}_"
        target = _Target(schema.sources[argument][0], site, prefix)
        if fit.discrete and not fit.binary:
            yield from _overdispersion(fit, target)
        for name in numeric_features(schema, program)[:_MOST_FEATURES]:
            yield from _along(fit, target, schema, name, sample.rows)


def _rebuilt(
    fact: str, advice: str, serious: bool, term: list | None, allowance: str, size: float
) -> Finding:
    """From the plain lists in which findings pass between processes."""
    kind = Drift if len(term or ()) == len(Drift._fields) else Overdispersion
    addition = kind._make(tuple(x) if isinstance(x, list) else x for x in term) if term else None
    return Finding(fact, advice, serious, addition, allowance, size)


def _of_all_processes(tasks: Ragged) -> Ragged:
    """Each gives its share of the sample to all."""
    share = len(tasks.owner) / span(len(tasks.owner))[1]
    own = _sample(tasks, max(share * _ROWS, _TASK_ROWS))
    (first, n), (first_row, rows) = span(len(own)), span(len(own.owner))
    sizes, place = (
        total(np.pad(own.sizes, (first, n - first - len(own)))),
        np.arange(rows) - first_row,
    )
    mine = (place >= 0) & (place < len(own.owner))
    filled = concatenate(own.rows, tasks.rows.at([0])).at(np.where(mine, place, -1))
    return Ragged(from_owners(filled, mine), sizes, pd.RangeIndex(n))


def _sample(tasks: Ragged, rows: float = _ROWS) -> Ragged:
    """Random tasks of at least two rows, as many as fill `rows`."""
    order = np.random.default_rng(0).choice(len(tasks), min(len(tasks), 4 * _ROWS), replace=False)
    sizes = np.minimum(tasks.sizes[order], _TASK_ROWS) * (tasks.sizes[order] > 1)
    kept = (sizes > 0) & (np.cumsum(sizes) <= rows)
    return tasks.take(order[kept]).thinned(sizes[kept], _RUN)


@dataclass(frozen=True)
class _Linearised:
    """Arrays led by rows, task after task. Residuals have a last axis for several sets of them.

    Attributes:
        rows: Each row's position in the sample.
        basis: Orthonormal columns that span what the task's coefficients can fit.
        pearson: The residuals over the model's SD, before the projection.
        unit: The size of a typical error, on the scale of the family's link.
        correlated: Whether the model has serial correlation.
    """

    rows: np.ndarray
    owner: np.ndarray
    basis: np.ndarray
    pearson: np.ndarray
    unit: float
    discrete: bool
    binary: bool
    correlated: bool

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def project(self, values: np.ndarray) -> np.ndarray:
        return values - self._blocks @ (self._blocks.T @ values)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.owner, prepend=-1))

    @cached_property
    def _blocks(self) -> csr_array:
        return _block_diagonal(self.basis, self.owner)

    @cached_property
    def freedom(self) -> np.ndarray:
        return np.rint(self.sums(1 - (self.basis**2).sum(axis=1, keepdims=True)))

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.studentised(self.project(self.pearson))

    def studentised(self, values: np.ndarray) -> np.ndarray:
        """Over each task's own SD. The floor keeps a task that is fitted exactly from counting."""
        variance = self.sums(values**2) / np.maximum(self.freedom, 1)
        return values / np.sqrt(np.maximum(variance, 1 if self.discrete else 1e-6))[self.owner]


def _block_diagonal(matrix: np.ndarray, owner: np.ndarray) -> csr_array:
    """A (row, k) matrix with each task's rows in `k` columns of their own."""
    n, k = matrix.shape
    columns = owner[:, None] * k + np.arange(k)
    return csr_array((matrix.ravel(), columns.ravel(), k * np.arange(n + 1)))


def _linearise(learned: Learned, target: str, prior: Moments, sample: Ragged) -> _Linearised | None:
    """By Gauss-Newton steps on all tasks at once. One that does not converge is left out."""
    if not len(rows := np.flatnonzero(sample.rows.seen[target])):
        return None
    owner, padded = np.unique(sample.owner[rows], return_inverse=True)[1], np.resize(rows, _ROWS)
    columns, root, k = jax.device_put(sample.rows.at(padded).columns), prior.root, len(prior.mean)
    shift, variance = (
        np.broadcast_to(x, _ROWS)[padded, None] for x in (prior.shift, prior.variance)
    )
    mean = prior.mean + shift * (np.arange(k) == 0)
    u, previous = np.zeros((owner[-1] + 1, k)), np.zeros(0)
    for _ in range(_STEPS):
        z = mean + (u @ root.T)[np.resize(owner, _ROWS)]
        if (found := _pearson(learned.program, target, z, learned.params, columns)) is None:
            return None
        found = np.asarray(found, float)[: len(rows)]
        finite = np.bincount(owner, np.abs(found).sum(axis=1)) < 1e50  # and so are their squares
        sd, pearson, slopes = np.hsplit(np.where(finite[owner, None], found, 0), [1, 2])
        widening = np.sqrt(1 + variance[: len(rows)] * slopes[:, :1] ** 2)
        pearson, slopes = pearson / widening, slopes @ root / widening
        sums = _block_diagonal(slopes, owner).T @ np.hstack([pearson, slopes])
        sums = sums.reshape(-1, k, k + 1)
        if not np.array_equal(slopes, previous):  # a linear model's never change
            (values, vectors), previous = np.linalg.eigh(sums[..., 1:]), slopes
        score = np.einsum("tij,ti->tj", vectors, sums[..., 0] - u)
        step = np.einsum("tij,tj->ti", vectors, score / (1 + np.abs(values)))
        converged = finite & ((score**2 / (1 + np.abs(values))).sum(axis=1) < 0.01)
        if converged[finite].all():
            break
        u += step / np.maximum(np.linalg.norm(step, axis=1, keepdims=True) / _LONGEST_STEP, 1)
    if not (kept := converged[owner]).any():
        return None
    spanned = values > epsilon() ** 0.75 * values[:, -1:]
    whiten = vectors * np.where(spanned, values, np.inf)[:, None] ** -0.5
    basis = np.einsum("rk,rkj->rj", slopes, whiten[owner])
    discrete = target in learned.program.analysis.discrete
    binary = discrete and sample.rows.columns[target][rows].max() <= 1
    owner = np.unique(owner[kept], return_inverse=True)[1]
    in_own_units = learned.program.analysis.supports[target] == "Real"
    unit = float(np.median(sd[kept])) if in_own_units else _LINK_UNIT
    return _Linearised(
        rows[kept], owner, basis[kept], pearson[kept], unit, discrete, binary, prior.correlated
    )


@jit(0, 1)
def _pearson(
    program: Program, target: str, z: Array, phi: Array, columns: dict[str, Array]
) -> Array | None:
    """Each row's SD; then its residual and its mean's slopes in the row's `z`, over that SD."""

    def one(z: Array, row: dict[str, Array]) -> Array | None:
        def predicted(z: Array) -> tuple[Array | None, tuple[Array, Array] | None]:
            fn, y = program.distributions(program.values(z, phi), row)[target], row[target]
            if type(fn) is dist.LogNormal:
                fn, y = fn.base_dist, jnp.log(y)
            if (known := moments(corrected(fn))) is None:
                return None, None
            return jnp.ravel(known[0]), (y - known[0], known[1])

        slopes, rest = jax.jacfwd(predicted, has_aux=True)(z)
        if rest is None:
            return None
        sd = jnp.sqrt(rest[1]).ravel()
        return jnp.append(sd, jnp.append(rest[0], slopes) / sd)

    return jax.vmap(one)(z, jax.tree.map(lambda column: column[:, None], columns))


def _overdispersion(fit: _Linearised, target: _Target) -> Iterator[Finding]:
    """Each task's Pearson statistic as a normal score (Wilson and Hilferty), summed."""
    squares, freedom = fit.sums(fit.project(fit.pearson) ** 2), fit.freedom
    squares, freedom = squares[freedom > 0], freedom[freedom > 0]
    scores = (np.cbrt(squares / freedom) - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom))
    dispersion = squares.sum() / freedom.sum()
    if np.minimum(scores, 6).sum() > _Z * np.sqrt(len(scores)) and dispersion > _DISPERSION[0]:
        addition = Overdispersion(target.site, f"{target.prefix}concentration")
        yield Finding(
            f"{target.label!r} is overdispersed: within a task it has {dispersion:,.1f} times the "
            "variance that the likelihood allows.",
            "Intervals will be too narrow. For counts use family='negative_binomial', or its "
            "zero-inflated form; for a number out of so many trials, a BetaBinomial.",
            bool(dispersion > _DISPERSION[1]),
            addition,
            "The fit allows for that: a Poisson became a negative binomial, or a binomial a "
            f"beta-binomial, with the shared value {addition.param!r}.",
        )


def _along(
    fit: _Linearised, target: _Target, schema: Schema, name: Hashable, rows: Rows
) -> Iterator[Finding]:
    """Curvature that all tasks share, then serial correlation in what that curve leaves."""
    if (place := schema.variables[name].place) is None:
        return
    column = rows.columns[place[0]][fit.rows].astype(float)
    x = column.reshape(len(column), -1)[:, place[1]]
    _, level, counts = np.unique(x, return_inverse=True, return_counts=True)
    if len(counts) <= 2:
        return
    residuals = fit.residuals
    rank = ((np.cumsum(counts) - counts / 2) / len(x))[level]
    cosines = np.polynomial.chebyshev.chebvander(np.cos(np.pi * rank), _COSINES)[:, 1:]
    line = _orthonormal(fit.project(((x - x.mean()) / x.std())[:, None]))
    bends = fit.project(cosines)
    bends = _orthonormal(bends - line @ (line.T @ bends))
    explained, added = np.sum((bends.T @ residuals) ** 2), bends.shape[1]
    share = (explained - added) / np.sum(residuals**2)
    p_value = (
        _hotelling(fit.sums(bends * residuals)) if fit.correlated else chdtrc(added, explained)
    )
    noted, warned = np.array(_CURVED_SHARE) * (_BINARY_SHARE if fit.binary else 1)
    if curved := bool(added and p_value < _P and share > noted):
        curve = np.hstack([line, bends])
        residuals = fit.studentised(residuals - curve @ (curve.T @ residuals))
    correlation = 0.0 if fit.correlated else _serial_correlation(fit, level, residuals)
    knots = np.unique(np.quantile(x, np.linspace(0, 1, _KNOTS), method="inverted_cdf"))
    drift = Drift(target.site, target.prefix, *place, tuple(knots.tolist()), 2 * fit.unit, curved)
    serial = correlation > _CORRELATION[0]
    if curved:
        yield Finding(
            f"{target.label!r} curves along {name!r} in a way that the model does not: a curve "
            f"that all tasks share explains {share:.0%} of the residual variance.",
            "Predictions will be biased, most of all beyond the rows given. Add a column such as "
            "its square, or transform it or the target.",
            # Along time, each task's deviations take up the curve, and its intervals allow for it.
            bool(share > warned) and not (fit.correlated and name == schema.roles.time),
            drift if serial else None,
            f"The fit allows for that with the shared value '{target.prefix}drift_mean'.",
        )
    if serial:
        yield Finding(
            f"The residuals of {target.label!r} are serially correlated along {name!r} (about "
            f"{min(correlation, 0.9):.1f}{' or more' * bool(correlation > 0.95)} between "
            "neighbouring rows of a task), but the model takes rows as independent.",
            "Intervals will be too narrow beyond the rows given, as in a forecast. To measure "
            "that, evaluate with the split 'first'. A Regression allows for it if fit has time=.",
            bool(correlation > _CORRELATION[1]),
            drift,
            f"The fit allows for that: each task's level and slope also follow random walks along "
            f"{name!r}, whose sizes are the shared values {listing(drift.params)}.",
            correlation,
        )


def _orthonormal(terms: np.ndarray) -> np.ndarray:
    """A basis for the terms, which are of order 1 unless they are only rounding."""
    sizes, vectors = np.linalg.eigh(terms.T @ terms)
    return terms @ vectors[:, sizes > 1e-3] / np.sqrt(sizes[sizes > 1e-3])


def _hotelling(scores: np.ndarray) -> float:
    """The p-value of Hotelling's test that the tasks' scores have mean zero."""
    n, k = scores.shape
    if not 0 < k < n:
        return 1.0
    mean = scores.mean(axis=0)
    distance = mean @ np.linalg.pinv((scores - mean).T @ (scores - mean), hermitian=True) @ mean
    return float(fdtrc(k, n - k, n * (n - k) / k * distance))


def _serial_correlation(fit: _Linearised, level: np.ndarray, residuals: np.ndarray) -> float:
    """The AR(1) coefficient if Durbin and Watson's test, summed over tasks, finds one; else 0."""
    order = np.argsort(fit.owner * len(level) + level, kind="stable")
    after = np.append(order[1:], order[-1])
    paired = ((fit.owner[order] == fit.owner[after]) & (level[order] != level[after]))[:, None]
    paired &= (fit.freedom > 1)[fit.owner]
    overlap = np.einsum("rk,rk->r", fit.basis[order], fit.basis[after])
    expected = -fit.sums(paired * overlap[:, None])

    def excess(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each task's lag-one products beyond those that the projection makes, and their scale."""
        variance = fit.sums(values**2) / np.maximum(fit.freedom, 1)
        products = fit.sums(paired * values[order] * values[after])
        return products - variance * expected, variance * fit.sums(paired * 1.0)

    found, scale = excess(residuals)
    null_variance = np.sum(scale * fit.freedom / fit.sums(np.ones_like(residuals)))
    if not found.sum() > _Z * np.sqrt(max(null_variance, len(found) * found.var())):
        return 0.0
    # The projection hides much of a short task's correlation, so match it to simulated series.
    coefficients, copies = np.array([0, 0.3, 0.5, 0.7, 0.85, 0.99]), -(-_ROWS // len(level))
    noise = np.random.default_rng(0).normal(size=len(level) * copies + _TASK_ROWS - 1)
    series = [np.convolve(noise, rho ** np.arange(_TASK_ROWS), "valid") for rho in coefficients]
    simulated = np.reshape(series, (-1, len(level))).T[np.argsort(order)]
    parts = excess(fit.studentised(fit.project(simulated)))
    top, bottom = (part.reshape(-1, len(coefficients), copies).sum(axis=(0, 2)) for part in parts)
    curve = np.maximum.accumulate(top / bottom)
    return float(np.interp(found.sum() / scale.sum(), curve, coefficients))
