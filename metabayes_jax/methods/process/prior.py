"""A Gaussian process prior on each task, about a mean that all tasks share.

With `z` the transformed target or the linear predictor, and `s` the task's scale,

    z = X beta + (levels' effects) + Z (a log s + s^power v) + s (processes in time + noise)

`X` holds linear terms, the effects of attributes and labels, and a basis for the shared curve.
`Z` holds the task's own intercept and slopes, and a basis for its departure; `v` is N(0, I).
`a` correlates the intercept and first slope with the scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from ...distributions.box_cox import BoxCox
from ...kernels.axes import namespace
from ...kernels.kalman import StateSpace, state_space
from ...kernels.scale_mixture import ScalePrior
from ...model.terms import Terms
from .task_means import TaskMeans

# By name, as `methods/process/hyperprior.py` lists them. SDs and ranges are logarithms.
Hyperparameters = dict[str, Any]
Columns = dict[str, Any]
SCORES = np.linspace(-4.0, 4.0, 33)
BUMPS = 5  # Gaussian basis functions, for how the noise changes along the first feature
_BEYOND = np.geomspace(0.02, 2.0, 6)  # further knots on each side, in widths of the times seen
HEADROOM = 1.5  # times the greatest target seen, beyond which an inverse transform is linear
_MOST_STRETCH = 4.0
_JITTER = 1e-5
_LEAST_NOISE = 1e-5
_CONTRAST_SD = 2.5
_FURTHEST = 2.5  # SDs of an input, beyond which the noise changes no more


class Basis(NamedTuple):
    """What the training rows fix before any fitting.

    Attributes:
        knots, inducing, own_inducing: The inducing points of the shared curve in time, of the
            shared surface over all inputs, and of a task's departure over its other features.
        span: The mean time from a task's first row to its last.
        rounding: An error that every target is taken to have, so that no variance can reach zero.
        box_cox: Its power is a hyperparameter. None if the target is not transformed.
        ceiling: Under a logarithm, the linear predictor above which forecasts rise only linearly.
    """

    knots: Float[Any, "point 1"]
    inducing: Float[Any, "point input"]
    own_inducing: Float[Any, "point feature"]
    span: Any
    rounding: Any
    box_cox: BoxCox | None
    ceiling: np.ndarray | None = None


class SharedWeights(NamedTuple):
    """The Gaussian posterior of `beta`."""

    mean: Float[Any, "*draw weight"]
    root: Float[Any, "*draw weight weight"]


class Levels(NamedTuple):
    """Independent Gaussian posteriors for the levels of `Terms.sparse_effects`, end to end."""

    mean: Float[Any, " level"]
    sd: Float[Any, " level"]


class Uncertainty(NamedTuple):
    """The posterior of the hyperparameters and then `phi`, as one vector: a Gaussian copula.

    Attributes:
        root: Of the correlation matrix.
        quantiles: Of each coordinate, at the normal quantiles `SCORES`.
    """

    root: Float[Any, "coordinate coordinate"]
    quantiles: Float[Any, "coordinate score"]

    def at(self, standard: Float[Any, "draw coordinate"]) -> Float[Any, "draw coordinate"]:
        """Draws, from standard normal ones."""
        xp, step = namespace([self.root, standard]), SCORES[1] - SCORES[0]
        place = xp.clip((standard @ self.root.T - SCORES[0]) / step, 0, len(SCORES) - 1.001)
        whole, coordinate = place.astype(int), np.arange(len(self.root))
        below, above = (self.quantiles[coordinate, whole + i] for i in (0, 1))
        return below + (place - whole) * (above - below)


class LevelEffects(NamedTuple):
    """What `X` leaves out: the sparse labels' effects, and the spread of any unseen level.

    Attributes:
        mean: In each coefficient that attributes move.
        sd: In the same coefficients, due to the task's attributes and means.
        variances: Due to the row's level of each group, by its position in `Terms.labels`.
    """

    mean: Float[Array, "row coefficient"]
    sd: Float[Array, "row coefficient"]
    variances: dict[int, Float[Array, " row"]]


class ProcessPrior(NamedTuple):
    """`hyperparameters` and `weights` are led by draws from the hyperparameters' posterior.

    Attributes:
        params: The program's `phi`.
        tail: The weight of a component with much wider coefficients. None if it is not
            calibrated, and so makes no allowance for unusual tasks.
        mean_root: Under maximum likelihood, the root that `weights` would have if the fixed
            effects were not taken as known.
        uncertainty: None in older files.
        projection: For `Curves`, what each weight adds to the best linear fit to the shared curve
            over the training rows. Older files report the linear weights alone.
    """

    params: Any
    basis: Basis
    hyperparameters: Hyperparameters
    weights: SharedWeights
    levels: Levels
    tail: Any = None
    means: TaskMeans | None = None
    mean_root: Any = None
    uncertainty: Uncertainty | None = None
    projection: Float[Any, "draw weight weight"] | None = None

    @property
    def reported_weights(self) -> SharedWeights:
        """With the linear part of the shared curve counted among the linear terms."""
        if (projection := self.projection) is None:
            return self.weights
        mean, root = self.weights
        return SharedWeights(
            mean + (projection @ mean[..., None])[..., 0], root + projection @ root
        )


class Process(NamedTuple):
    """The model at one value of its hyperparameters. Its methods take one task's columns."""

    terms: Terms
    basis: Basis
    h: Hyperparameters

    @property
    def box_cox(self) -> BoxCox | None:
        found = self.basis.box_cox
        if found is None or "power" not in self.h:
            return found
        high = found.centre * (found.high / found.centre) ** jax.nn.sigmoid(self.h["linear_from"])
        # A power above 1 stretches the lower tail without limit, which would ruin the mean.
        low = found.centre * _MOST_STRETCH ** (-1 / jnp.maximum(self.h["power"] - 1, 0.05))
        return found._replace(power=self.h["power"], low=jnp.maximum(found.low, low), high=high)

    @property
    def scale_prior(self) -> ScalePrior:
        sd = jnp.exp(self.h["scale_sd"]) if self.terms.scale_by_task else None
        return ScalePrior(sd, self.h.get("scale_power", 0.0))

    def transformed(self, columns: Columns) -> tuple[Array, Array]:
        """The target less any offset, on the model's scale; and each row's log-Jacobian."""
        y = columns["y"]
        y, log_jacobian = (y, jnp.zeros_like(y)) if self.box_cox is None else self.box_cox(y)
        return y - self.offset(columns), log_jacobian

    def offset(self, columns: Columns) -> Any:
        """On the model's scale. The only transformation that goes with one is the log."""
        box_cox = self.basis.box_cox
        return columns.get("offset", 0.0) / (1.0 if box_cox is None else box_cox.unit)

    def shared_design(self, columns: Columns) -> Float[Array, "row weight"]:
        """`X`."""
        terms, basis, h = self
        parts = [self.linear_design(coefficient_design(columns), columns)]
        parts += [_indicators(terms, columns, i) for i in terms.dense(attribute=False)]
        if len(basis.inducing):
            parts.append(_matern(inputs(terms, columns), basis.inducing, h["surface_range"]))
        parts.append(_fourier(terms, columns))
        if len(basis.knots):
            parts.append(_hats(columns["features"][:, :1], basis.knots))
        return jnp.hstack(parts)

    def extrapolation(self, columns: Columns) -> tuple[Array, Float[Array, "row point"], Array]:
        """The shared curve beyond the times in training, given its values at the knots.

        Returns `X`, continued there; a basis with standard normal weights; and the variance that
        this leaves out.
        """
        knots, h, shared = self.basis.knots, self.h, self.shared_design(columns)
        if not (n := len(knots)):
            return shared, shared[:, :0], jnp.zeros(len(shared))
        time, first, last = columns["features"][:, :1], knots[0], knots[-1]
        reach = (last - first) * _BEYOND.copy()[:, None]
        points = jnp.vstack([knots, first - reach, last + reach])
        root = jnp.linalg.cholesky(self._curve_covariance(points, n))
        variance, beyond = jnp.exp(2 * h["curve_sd"]), (time < first - 1e-5) | (time > last + 1e-5)
        white = solve_triangular(
            root, variance * _matern(points, time, h["curve_range"]), lower=True
        )
        regression = solve_triangular(root[:n, :n].T, white[:n]).T - _hats(time, knots)
        left = jnp.maximum(variance - (white**2).sum(axis=0), 0.0) + jnp.exp(2 * h["shock_sd"])
        return shared.at[:, -n:].add(beyond * regression), beyond * white[n:].T, beyond[:, 0] * left

    def _curve_covariance(self, points: Array, knots: int) -> Array:
        """Each knot also has a shock of its own, which all tasks feel."""
        shocks = jnp.exp(2 * self.h["shock_sd"]) * np.diag(np.arange(len(points)) < knots)
        return jnp.exp(2 * self.h["curve_sd"]) * _gram(points, self.h["curve_range"]) + shocks

    def rounding_error(self, weights: Array, earlier: Array | float = 0.0) -> tuple[Array, Array]:
        """Each row's mean error, and the sum of squares of its copies' errors about that.

        The signs alternate from copy to copy, so that no smooth part of the model can fit it.
        Without the second term, rows of weight 2 would prove that there is no noise.
        """
        counts = earlier + jnp.cumsum(weights := 1.0 * weights)
        signs = jnp.abs(counts % 2 - 1) - jnp.abs((counts - weights) % 2 - 1)
        mean = signs / jnp.where(weights > 0, weights, 1.0)
        scatter = weights * jnp.maximum(1 - mean**2, 0.0)
        return self.basis.rounding * mean, self.basis.rounding**2 * scatter

    def linear_design(self, coefficients: Array, columns: Columns) -> Array:
        """The first columns of `X`: mean coefficients, `shared`, attributes and task means."""
        attributes = attribute_design(self.terms, columns)
        effects = attributes[:, :, None] * coefficients[:, None, : self.terms.moved]
        effects = effects.reshape(len(effects), self.terms.attribute_terms * self.terms.moved)
        means = matrix(columns, "means") * coefficients[:, :1]
        return jnp.hstack([coefficients, matrix(columns, "shared"), effects, means])

    def precision(self) -> Float[Array, "weight weight"]:
        """Of the prior on `beta`."""
        terms, basis, h = self
        slopes = np.full(terms.features + terms.shared, 1.0 if terms.curves else 10.0)
        sds = [jnp.array([10.0, *slopes]), self._effect_sds().ravel()]
        sds += [jnp.exp(h["between_sd"])] if terms.means else []
        sds += [
            jnp.full(terms.labels[i].levels, jnp.exp(h["label_sd"][i]))
            for i in terms.dense(attribute=False)
        ]
        blocks = [jnp.diag(jnp.concatenate(sds) ** -2)]
        if len(basis.inducing):
            blocks.append(_gram(basis.inducing, h["surface_range"]) * jnp.exp(-2 * h["surface_sd"]))
        blocks.append(jnp.diag(self._fourier_sds("season") ** -2))
        if n := len(basis.knots):
            root = jnp.linalg.cholesky(self._curve_covariance(basis.knots, n))
            blocks.append(cho_solve((root, True), jnp.eye(n)))
        return jax.scipy.linalg.block_diag(*blocks)

    def own_design(self, columns: Columns) -> Float[Array, "row coefficient"]:
        """`Z`."""
        terms, basis, h = self
        parts = [coefficient_design(columns) @ self.coefficient_root()]
        if len(points := basis.own_inducing):
            cross = _matern(columns["features"][:, int(terms.time) :], points, h["own_range"])
            inverse = jnp.linalg.inv(jnp.linalg.cholesky(_gram(points, h["own_range"])))
            parts.append(jnp.exp(h["own_sd"]) * cross @ inverse.T)
        parts.append(_fourier(terms, columns) * self._fourier_sds("own_season"))
        return (
            jnp.hstack(parts) * jnp.exp(self.scale_prior.power * self.log_scale(columns))[:, None]
        )

    def coefficient_root(self) -> Array:
        """A root of the covariance of the intercept and slopes between tasks."""
        size = 1 + self.terms.features
        factor = jnp.eye(size).at[np.tril_indices(size, -1)].set(self.h["correlation"])
        return (
            factor * (jnp.exp(self.h["coefficient_sd"]) / jnp.linalg.norm(factor, axis=1))[:, None]
        )

    def scale_loadings(self) -> Float[Array, " coefficient"] | None:
        """The first entries of `a`."""
        loadings = self.h.get("scale_loadings")
        return None if loadings is None else loadings * jnp.exp(-self.h["scale_sd"])

    def log_scale(self, columns: Columns) -> Float[Array, " row"]:
        """How far the attributes move the log of the task's scale."""
        if "scale_effects" not in self.h:
            return jnp.zeros_like(columns["y"])
        attributes = attribute_design(self.terms, columns, centred=True)
        return jnp.clip(attributes, -_FURTHEST, _FURTHEST) @ self.h["scale_effects"]

    def white_noise(self, columns: Columns) -> Float[Array, " row"]:
        """Its variance, for a task of scale 1."""
        if self.terms.known_noise:
            return columns["se"] ** 2
        if "noise" not in self.h:
            return jnp.full_like(columns["y"], _LEAST_NOISE**2 if self.terms.noise else 0.0)
        log_sd = self.h["noise"] + self.log_scale(columns)
        if "noise_slopes" in self.h:
            x = jnp.hstack([matrix(columns, "features"), matrix(columns, "shared")])
            log_sd += jnp.clip(x, -_FURTHEST, _FURTHEST) @ self.h["noise_slopes"]
        if "noise_bumps" in self.h:
            log_sd += _bumps(columns) @ self.h["noise_bumps"]
        return jnp.exp(2 * log_sd) + _LEAST_NOISE**2

    def state_space(self, columns: Columns, noise: Array, since: Array | None = None) -> StateSpace:
        h, log_sd = self.h, self.log_scale(columns)
        if "drift_bumps" in h:
            log_sd += _bumps(columns) @ h["drift_bumps"]
        exponential, matern = (
            (jnp.exp(h[f"{name}_sd"] + log_sd), jnp.exp(h[f"{name}_range"]))
            if f"{name}_sd" in h
            else None
            for name in ("drift", "smooth")
        )
        return state_space(columns.get("time", log_sd), noise, exponential, matern, since)

    def level_effects(
        self, weights: SharedWeights, levels: Levels, columns: Columns
    ) -> LevelEffects:
        terms, shape = self.terms, (len(columns["y"]), self.terms.moved)
        mean, nested, crossed = jnp.zeros(shape), jnp.zeros(shape), {}
        for i, label in enumerate(terms.labels):
            unseen = columns["labels"][:, i, None] >= label.levels
            variance = unseen * self.label_sds(i) ** 2
            if i in terms.sparse:
                own = np.flatnonzero([k == i for k, _ in terms.sparse_effects])
                at = level_positions(terms, columns)[:, own]
                mean = mean.at[:, : len(own)].add(~unseen * levels.mean[at])
                variance = variance.at[:, : len(own)].add(~unseen * levels.sd[at] ** 2)
            if label.attribute:
                nested += variance
            else:
                crossed[i] = variance[:, 0]
        if "attribute_variance" in columns:
            effects = weights.mean[1 + terms.features + terms.shared :]
            effects = effects[: terms.attributes * terms.moved].reshape(-1, terms.moved)
            nested += columns["attribute_variance"] @ effects**2
        if "means_variance" in columns:
            between = weights.mean[terms.linear - terms.means : terms.linear]
            nested = nested.at[:, 0].add(columns["means_variance"] @ between**2)
        return LevelEffects(mean, jnp.sqrt(nested), crossed)

    def label_sds(self, i: int) -> Float[Array, " coefficient"]:
        """For the intercept, and for the slopes that it moves."""
        sloped, sd = self.terms.sloped, jnp.exp(self.h["label_sd"][i, None])
        if i not in sloped:
            return jnp.pad(sd, (0, self.terms.moved - 1))
        return jnp.append(sd, jnp.exp(self.h["label_slope_sd"][sloped.index(i)]))

    def _effect_sds(self) -> Float[Array, "attribute coefficient"]:
        terms = self.terms
        contrast = np.isin(np.arange(terms.attributes), terms.contrasts)[:, None]
        by_label = [
            jnp.tile(self.label_sds(i), (terms.labels[i].levels, 1))
            for i in terms.dense(attribute=True)
        ]
        by_number = jnp.where(contrast, _CONTRAST_SD, jnp.exp(self.h["effect_sd"]))
        return jnp.vstack([by_number, *by_label])

    def _fourier_sds(self, name: str) -> Array:
        """They fall as a power of the frequency."""
        sds = [
            jnp.exp(self.h[f"{name}_sd"][i] - self.h[f"{name}_decay"][i] * np.log1p(np.arange(n)))
            for i, n in enumerate(self.terms.harmonics)
        ]
        return jnp.concatenate([jnp.zeros(0), *sds, *sds])


def matrix(columns: Columns, name: str) -> Array:
    """An argument that the model may lack."""
    return columns.get(name, np.zeros((len(columns["y"]), 0)))


def ceilings(columns: Columns, box_cox: BoxCox | None) -> Float[Array, " row"]:
    """Under a logarithm, the linear predictor of each row's target, or of somewhat more
    if that is transformed. A count of zero gives minus infinity.
    """
    xp = namespace([y := columns["y"]])
    logs = xp.where(y > 0, xp.log(xp.where(y > 0, y, 1.0)), -np.inf)
    logs -= columns.get("offset", 0.0)
    return logs if box_cox is None else (logs + xp.log(HEADROOM / box_cox.centre)) / box_cox.unit


def coefficient_design(columns: Columns) -> Array:
    return jnp.hstack([jnp.ones_like(columns["y"])[:, None], matrix(columns, "features")])


def attribute_design(terms: Terms, columns: Columns, centred: bool = False) -> Array:
    """The numeric attributes, and an indicator for each level of the dense labels among them."""
    parts = [_indicators(terms, columns, i) for i in terms.dense(attribute=True)]
    parts = [part - centred * part.mean(axis=1, keepdims=True) for part in parts]
    return jnp.hstack([matrix(columns, "attributes"), *parts])


def inputs(terms: Terms, columns: Columns) -> Float[Array, "row input"]:
    attributes = attribute_design(terms, columns, centred=True)
    return jnp.hstack([matrix(columns, "features"), matrix(columns, "shared"), attributes])


def level_positions(terms: Terms, columns: Columns) -> Any:
    """Each row's place in `Levels`, for each of `Terms.sparse_effects`."""
    labels = np.array([i for i, _ in terms.sparse_effects])
    sizes = np.array([terms.labels[i].levels for i in labels])
    return np.cumsum(sizes) - sizes + columns["labels"][:, labels].astype(int).clip(max=sizes - 1)


def level_sums(
    terms: Terms, columns: Columns, values: Float[Array, "level column"]
) -> Float[Array, "row column"]:
    """What effects of the sparse labels' levels add to the linear predictor."""
    design = coefficient_design(columns)[:, np.array([j for _, j in terms.sparse_effects])]
    return (design[:, :, None] * values[level_positions(terms, columns)]).sum(axis=1)


def _indicators(terms: Terms, columns: Columns, i: int) -> Array:
    found = columns["labels"][:, i, None] == np.arange(terms.labels[i].levels)
    return found.astype(columns["y"].dtype)


def _matern(x: Array, points: Array, log_range: Array) -> Array:
    """The Matern 3/2 correlation, with a range for each input."""
    x, points = x * jnp.exp(-log_range), points * jnp.exp(-log_range)
    if x.shape[1] == 1:
        distance = 3**0.5 * jnp.abs(x - points.T)
    else:
        squares = (x**2).sum(axis=1)[:, None] + (points**2).sum(axis=1) - 2 * x @ points.T
        distance = jnp.sqrt(3 * jnp.maximum(squares, 0.0) + 1e-12)
    return (1 + distance) * jnp.exp(-distance)


def _hats(time: Array, knots: Array) -> Array:
    """Linear interpolation. A basis that changed with the range would bias its estimate."""
    places = np.arange(len(knots), dtype=time.dtype)
    return jnp.maximum(1 - jnp.abs(jnp.interp(time, knots[:, 0], places) - places), 0.0)


def _gram(points: Array, log_range: Array) -> Array:
    return _matern(points, points, log_range) + _JITTER * jnp.eye(len(points))


def _fourier(terms: Terms, columns: Columns) -> Array:
    season = np.repeat(np.arange(len(terms.harmonics)), terms.harmonics).astype(int)
    order = np.array([k + 1 for n in terms.harmonics for k in range(n)])
    angles = matrix(columns, "phases")[:, season] * order
    return jnp.hstack([jnp.cos(angles), jnp.sin(angles)])


def typical_log_noise(h: Hyperparameters) -> Any:
    """Averaged along the first feature. Without a nugget, the noise is the serial part."""
    log_sd = h.get("noise", h.get("drift_sd", 0.0))
    if "noise_bumps" in h:
        log_sd += h["noise_bumps"] @ _bumps({"features": np.linspace(-1.5, 1.5, 16)[:, None]}).mean(
            0
        )
    return log_sd


def _bumps(columns: Columns) -> Array:
    x = jnp.clip(columns["features"][:, :1], -_FURTHEST, _FURTHEST)
    return jnp.exp(-((x - np.linspace(-1.7, 1.7, BUMPS)) ** 2))
