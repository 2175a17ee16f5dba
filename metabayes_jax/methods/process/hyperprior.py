"""Where the fit of a Gaussian process starts: its inducing points, and its hyperprior."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ...data.tasks import WEIGHTS, Ragged
from ...distributions.box_cox import BoxCox
from ...model.terms import DENSE_LEVELS, Terms
from ...runtime.compilation import jit
from ...runtime.devices import epsilon, gather, mean_and_sd, total
from .prior import BUMPS, HEADROOM, Basis, Hyperparameters, ceilings, inputs

FURTHEST = 12.0  # of any hyperparameter from its centre
_KNOTS = 32
_ROUNDING, _LEAST_ROUNDING = 0.02, 1e-4  # of the change from row to row, and of the SD
_INDUCING, _OWN_INDUCING = (32, 48), 12
_CLUSTERED, _LLOYD_STEPS = 2048, 10
_HEAVY_TAILED, _DF = ("scale_effects",), 3.0  # most are near zero, and a few may be large


class Hyperprior(NamedTuple):
    """Independent normals. `theta` is the hyperparameters less `centre`, as one vector."""

    centre: Hyperparameters
    sd: Hyperparameters

    @property
    def scales(self) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self.sd)])

    @property
    def names(self) -> list[str]:
        """Of each coordinate of `theta`."""
        return [name for name in sorted(self.sd) for _ in range(self.sd[name].size)]

    @property
    def origin(self) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self.centre)])

    def at(self, theta: Array) -> Hyperparameters:
        centre, unravel = ravel_pytree(self.centre)
        return unravel(centre + theta)

    def log_density(self, h: Hyperparameters) -> Array:
        squares = {k: ((h[k] - self.centre[k]) / self.sd[k]) ** 2 for k in h}
        for name in squares.keys() & _HEAVY_TAILED:
            squares[name] = (_DF + 1) * jnp.log1p(squares[name] / _DF)
        return -sum((part.sum() for part in squares.values()), jnp.zeros(())) / 2


def hyperprior(terms: Terms, basis: Basis, tasks: Ragged, calibrate: bool) -> Hyperprior:
    """For standardised columns. `tasks` are in time order."""
    k, zeros, seasons = terms.features, np.zeros, len(terms.harmonics)
    table: dict[str, tuple[Any, Any]] = {
        "coefficient_sd": (np.array([-0.7] + [-2.0] * k), 1.5),
        "correlation": (zeros(k * (k + 1) // 2), 0.7),
        "effect_sd": (np.tile([-2.0] + [-3.0] * (terms.moved - 1), (terms.attributes, 1)), 1.2),
        "label_sd": (zeros(len(terms.labels)) - 1.7, 1.2),
        "label_slope_sd": (zeros((len(terms.sloped), terms.moved - 1)) - 3.0, 1.2),
    }
    if terms.means:
        table["between_sd"] = (zeros(terms.means) - 2.0, 1.2)
    if terms.nugget or (calibrate and terms.fixed_dispersion):
        table["noise"] = (-1.7 if terms.time else -0.9, 1.5)
    if terms.scale_by_task:
        table["scale_sd"] = (np.log(0.35), 0.3)
        table["scale_effects"] = (zeros(terms.attribute_terms), 0.1)
    if terms.transform == "auto":
        table["power"] = (0.6, 0.6)
        table["linear_from"] = (0.5, 1.5)
    if terms.time:
        gap, span = _gap_and_span(tasks)
        only_serial = terms.noise and not (terms.nugget or terms.known_noise)
        table["drift_sd"] = (0.0 if only_serial else -2.0, 1.5)
        table["drift_range"] = (np.log(1.4 * (gap * span) ** 0.5), 1.5)
    # Forecasts from a line are too sure if tasks bend smoothly. A pure AR(1) stays as it is.
    if terms.time and (terms.curves or (calibrate and not only_serial)):
        table |= {"smooth_sd": (-2.0, 1.5), "smooth_range": (np.log(span / 2), 1.2)}
    if terms.curves and terms.time:
        table |= {"curve_sd": (-1.5, 1.5), "curve_range": (0.3, 1.2), "shock_sd": (-4.0, 1.5)}
        table["drift_bumps"] = (zeros(BUMPS), 0.2)
    if terms.curves and terms.scale_by_task:
        table["scale_power"] = (0.7, 0.4)
        table["scale_loadings"] = (zeros(terms.moved), np.array([0.6, 0.15])[: terms.moved])
        table["noise_slopes"] = (zeros(k + terms.shared), 0.3)
        table["noise_bumps"] = (zeros(BUMPS), 0.4)
    if not k:
        table.pop("noise_bumps", None)
    if len(basis.inducing):
        ranges = zeros(terms.inputs) + max(1.0, np.log(terms.inputs) / 2)
        table |= {"surface_sd": (-2.0, 1.5), "surface_range": (ranges, 1.2)}
    if len(basis.own_inducing):
        table |= {"own_sd": (-2.0, 1.5), "own_range": (zeros(k - terms.time) + 0.7, 1.2)}
    for name, sd in (("season", -1.5), ("own_season", -2.5)) if seasons else ():
        table[f"{name}_sd"] = (zeros(seasons) + sd, 1.5)
        table[f"{name}_decay"] = (zeros(seasons) + 1.0, 0.7)
    centre = {name: np.array(mean, float) for name, (mean, _) in table.items()}
    return Hyperprior(centre, {k: np.full(centre[k].shape, sd) for k, (_, sd) in table.items()})


def _gap_and_span(tasks: Ragged) -> tuple[float, float]:
    """The mean time between a task's rows, and from its first to its last."""
    time = tasks.rows.columns["time"]
    gaps = np.diff(time)[np.diff(tasks.owner) == 0]
    spans = time[tasks.starts + tasks.sizes - 1] - time[tasks.starts]
    whole, steps, n = total(np.array([spans.sum(), np.sum(gaps > 0), np.sum(spans > 0)]))
    return (whole / steps, whole / n) if steps else (1.0, 1.0)


def choose_basis(terms: Terms, tasks: Ragged, penalised: bool) -> Basis:
    """The same whatever the order of the rows."""
    columns = tasks.rows.columns
    knots = inducing = own = np.zeros((0, 1))
    if terms.curves and terms.inputs:
        points = _spread_inputs(terms, columns)
        if terms.time:
            ends = gather(np.array([columns["time"].min(), columns["time"].max()]))
            times = np.unique(np.append(points[:, 0], ends.round(6)))
            knots = _knots(times)[:, None]
        if terms.inputs > terms.time:
            inducing = _cluster(points, _INDUCING[terms.features + terms.shared > 3])
        if terms.features > terms.time:
            own = _cluster(points[:, int(terms.time) : terms.features], _OWN_INDUCING)
    rounded = terms.noise and not terms.known_noise and (penalised or _has_copies(tasks))
    rounding = np.array(_rounding(tasks) if rounded else 0.0)
    span = np.array(_gap_and_span(tasks)[1] if terms.time else 1.0)
    return Basis(
        knots,
        inducing,
        own,
        span,
        rounding,
        box_cox := _box_cox(terms, columns["y"], columns.get(WEIGHTS)) if terms.transform else None,
        _ceiling(terms, columns, box_cox) if penalised else None,
    )


def _ceiling(
    terms: Terms, columns: dict[str, np.ndarray], box_cox: BoxCox | None
) -> np.ndarray | None:
    """The linear predictor of a target somewhat above the greatest in training."""
    if not (terms.log_link or terms.transform == "log"):
        return None
    highest = gather(np.array(ceilings(columns, box_cox).max())).max()
    if not np.isfinite(highest):  # every count is zero, so allow for one event
        highest = gather(np.array(ceilings(columns | {"y": columns["y"] + 1}, None).max())).max()
    return np.array(highest)


def _knots(times: np.ndarray) -> np.ndarray:
    """Quantiles of the distinct times. If those are few, the widest gaps are halved."""
    n = DENSE_LEVELS if _KNOTS < len(times) <= DENSE_LEVELS else _KNOTS
    if len(times) > n:
        return np.quantile(times, np.linspace(0, 1, n))
    times = times if len(times) > 1 else times + np.array([0.0, 1.0])
    while len(times) < n:
        widest = np.diff(times).round(4).argmax()
        times = np.insert(times, widest + 1, times[widest : widest + 2].mean())
    return times


def _has_copies(tasks: Ragged) -> bool:
    """Whether a row recurs at one time, so that the likelihood has no maximum without rounding."""
    if "time" not in (columns := tasks.rows.columns):
        return False
    same = (np.diff(tasks.owner) == 0) & (np.diff(columns["time"]) == 0)
    copies = (tasks.rows.weights - 1).sum() + (same & (np.diff(columns["y"]) == 0)).sum()
    copies, others = total(np.array([copies, (same & (np.diff(columns["y"]) != 0)).sum()], float))
    return bool(copies > 0 and not others)


def _rounding(tasks: Ragged) -> float:
    """In SDs of the target."""
    y, time = tasks.rows.columns["y"], tasks.rows.columns.get("time", 0 * tasks.owner)
    steps = np.abs(np.diff(y))
    # The copies of a row count once, as a weighted row does.
    steps = steps[(np.diff(tasks.owner) == 0) & ((steps > 0) | (np.diff(time) > 0))]
    sd = mean_and_sd(y, tasks.rows.columns.get(WEIGHTS))[1]
    return max(_ROUNDING * mean_and_sd(steps)[0] / (sd or 1.0), _LEAST_ROUNDING)


def _spread_inputs(terms: Terms, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The inputs of a systematic sample of each process's rows."""
    names = [name for name in ("features", "shared", "attributes", "labels") if name in columns]
    order = np.lexsort(np.hstack([columns[name] for name in names]).round(6).T[::-1])
    weights = columns.get(WEIGHTS, np.ones(len(order)))[order]
    marks = np.linspace(0, weights.sum() - min(weights.min(), 1), _CLUSTERED)
    chosen = order[np.searchsorted(weights.cumsum()[:-1], marks, "right")]
    found = np.asarray(_inputs(terms, {name: column[chosen] for name, column in columns.items()}))
    return np.vstack(gather(found.astype(float).round(6)))


_inputs = jit(0)(inputs)


def _cluster(points: np.ndarray, n: int) -> np.ndarray:
    """The centres of k-means. They repeat if the points are few, so that their number is fixed."""
    from scipy.cluster.vq import vq  # slow to import

    points = np.unique(points, axis=0)
    centres = points[np.resize(np.random.default_rng(0).permutation(len(points)), n)]
    for _ in range(_LLOYD_STEPS):
        members = vq(points, centres)[0] == np.arange(n)[:, None]
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ points / np.maximum(sizes, 1), centres)
    return centres


def _box_cox(terms: Terms, y: np.ndarray, weights: np.ndarray | None) -> BoxCox:
    mean_log, sd_log = mean_and_sd(np.log(y), weights)
    centre = np.exp(mean_log)
    relative = mean_and_sd(y, weights)[1] / centre
    unit = max(min(sd_log, relative), 100 * epsilon()) if relative else 1e-6
    ends = gather(np.array([y.min(), y.max()]))
    below, above = (1e-30, 100.0) if terms.transform == "log" else (0.25, HEADROOM)
    parts = (0.0, centre, unit, below * ends.min(), above * ends.max())
    return BoxCox(*map(np.array, parts))
