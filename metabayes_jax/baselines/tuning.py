"""Where training starts, and what `rate=None` works out from the data.

The start is the centre of the written prior, or a draw where that is a saddle: at the centre a
network's weights have zero gradients, or equal ones, and no gradient step breaks that symmetry.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..data.tasks import Rows
from ..fitting.episodes import pooled_rows
from ..fitting.pooling import fit_pooled, pooled_derivatives
from ..fitting.training import Training
from ..model.program import Program
from ..model.written import written_gaussian
from ..runtime.devices import precision
from .points import Point, in_units, mean_loss, to_point, to_values, to_vector, written_point

_STEPS = 8  # enough for a latent whose gradient is zero only until others have moved
_STEP_SIZE = 0.03  # in SDs of the narrowest prior
_PERTURBATION = 0.003  # in SDs: too small to revive a dead ReLU
_MEDIAN_ERROR = 0.25  # in SDs: a bound for a centre that is estimated from draws
_TOLERANCE = 1e-4  # relative, for rounding in float32
_SCALES = np.append(0.0, 4.0 ** np.arange(-6, 4))  # of a draw, at which convexity is checked
SMALL = 64  # the most numbers in a model that is not treated as a network
_POWER_STEPS = 20


def first_point(program: Program, training: Training) -> tuple[Point, np.ndarray]:
    """`written_point`, with the latents that gradient steps could not separate drawn at random.

    Returns:
        The point, and which entries of `z` were drawn.
    """
    point, none = written_point(program, training.params), np.zeros(program.size, bool)
    if not program.latents:
        return point, none
    dtype, n, rows = jnp.result_type(float), program.size, pooled_rows(training)
    phi = to_vector(program, point, program.params).astype(dtype)
    mean, sd, exact = written_gaussian(program, training.params, diagonal=True)
    centre = np.where(exact | (np.abs(mean) > _MEDIAN_ERROR * sd), mean, 0.0)
    random = np.random.default_rng((training.seed, 1))  # apart from the methods' own draws
    weights = random.normal(size=(_STEPS, rows.real.size)).astype(dtype)

    def evaluate(vector: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(_losses(program, vector.astype(dtype), rows, weights))

    def degenerate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = _STEP_SIZE * min(sd.min(), 1.0)
        return _zero_and_equal(_gradients(evaluate, np.append(z, phi), weights, size)[:, :n])

    def losses_along(shift: np.ndarray) -> np.ndarray:
        vectors = (np.append(centre + scale * shift, phi) for scale in _SCALES)
        return np.array([evaluate(vector, weights[0])[0] for vector in vectors])

    zero, equal = degenerate(centre)
    drawn = zero | equal
    if not drawn.any():
        return point, none
    shift = drawn * sd * random.normal(size=n)
    # An unused or repeated column, or a dead unit, has such gradients away from the centre too.
    # At a saddle, most of some site's entries do not.
    freed = zero & ~degenerate(centre + _PERTURBATION * shift)[0]
    freed |= equal & ~degenerate(centre + shift)[1]
    site = np.repeat(np.arange(len(program.latents)), [s.size for s in program.latents.values()])
    if not np.any(np.bincount(site, freed) > np.bincount(site, drawn) / 2):
        return point, none
    # Classes that these rows lack have equal gradients too, but a convex loss has no saddle.
    apart = drawn * (shift - shift[drawn].mean())
    if not np.any(freed & zero) and _is_convex(losses_along(apart)):
        return point, none
    finite = np.isfinite(losses_along(shift)).all(axis=1)  # a draw of a vague prior may overflow
    z = np.where(drawn, centre + _SCALES[finite & (_SCALES <= 1)].max(initial=0.0) * shift, mean)
    return to_point(program, z.astype(dtype), phi), drawn


def _gradients(
    evaluate: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    vector: np.ndarray,
    weights: np.ndarray,
    size: float,
) -> np.ndarray:
    """The gradients along a short descent. Random weights on the rows stand for any task."""
    gradients = []
    for step_weights in weights:
        gradients.append(evaluate(vector, step_weights)[1].astype(float))
        step = np.where(np.isfinite(gradients[-1]), gradients[-1], 0.0)
        vector = vector - size * step / (np.abs(step).max() or 1.0)
    return np.array(gradients)


def _zero_and_equal(gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that are zero or undefined, and those that equal another up to sign."""
    columns = np.where(np.isfinite(gradients).all(axis=0), np.abs(gradients), 0.0)
    sizes = columns.sum(axis=0)
    order, equal = np.argsort(sizes), np.zeros(len(sizes), bool)
    pairs = np.abs(np.diff(columns[:, order])).sum(axis=0) < _TOLERANCE * sizes[order[1:]]
    equal[order[1:][pairs]] = equal[order[:-1][pairs]] = True
    return sizes == 0, equal


def _is_convex(path: np.ndarray) -> bool:
    """Whether each row's loss at `_SCALES` lies below its chords from 0 to the next scale."""
    first, middle, last = path[0], path[1:-1], path[2:]
    share = (_SCALES[1:-1] / _SCALES[2:])[:, None]
    with np.errstate(invalid="ignore"):
        chord = (1 - share) * first + share * last
        below = middle <= chord + _TOLERANCE * (1 + np.abs(chord))
    return bool(below[np.isfinite(middle) & np.isfinite(last)].all())


@partial(jax.jit, static_argnums=0)
def _losses(program: Program, vector: Array, rows: Rows, weights: Array) -> tuple[Array, Array]:
    """Each row's loss, and the gradient of their weighted sum."""

    def losses(vector: Array) -> Array:
        point = to_point(program, vector[: program.size], vector[program.size :])
        return -program.log_likelihood(to_values(program, point), rows)

    values, pullback = jax.vjp(losses, vector)
    return values, pullback(weights.astype(values.dtype))[0]


def is_small(program: Program) -> bool:
    return program.size + program.params.size <= SMALL


def standardise(
    program: Program, point: Point, drawn: np.ndarray, rows: Rows, pool: bool
) -> tuple[Point, Point]:
    """A start, and for each number a unit in which one row has unit Fisher information.

    With `pool` the start is the pooled fit under a prior centred on `point`, and else `point`.
    """
    z, phi = (to_vector(program, point, sites) for sites in (program.latents, program.params))
    with precision("float64"):
        sd = np.append(written_gaussian(program, phi, diagonal=True).root, np.ones(len(phi)))
        x = np.concatenate(fit_pooled(program, rows, z, phi)[:2] if pool else (z, phi))
        scatter = pooled_derivatives(program, rows, np.zeros(0), x)[3]
        information = np.nan_to_num(np.diag(np.asarray(scatter))) / rows.real.size
    # The bound is for a number that the rows say nothing about. A saturated hidden unit among
    # the latents that were `drawn` matters again once it has moved, so its bound is tighter.
    largest = np.where(np.pad(drawn, (0, len(phi))), 1, 10) * (np.abs(x) + sd)
    unit = np.maximum(information, largest**-2.0) ** -0.5
    start, units = (
        to_point(program, *np.split(v.astype(_dtype()), [len(z)])) for v in (x / unit, unit)
    )
    return start, units


def _dtype() -> np.dtype:
    return jnp.result_type(float)


def stable_rate(
    program: Program, start: Point, units: Point, moving: list[str], rows: Rows
) -> float:
    """Half the step that would minimise the loss along its most curved direction."""
    random = np.random.default_rng(0)
    probe = {k: random.normal(size=start[k].shape).astype(_dtype()) for k in moving}
    curvature = float(_curvature(program, start, units, probe, rows))
    return 0.5 / curvature if curvature > 0 else 1.0


@partial(jax.jit, static_argnums=0)
def _curvature(program: Program, start: Point, units: Point, probe: Point, rows: Rows) -> Array:
    def loss(moved: Point) -> Array:
        return mean_loss(program, in_units(start | moved, units), rows)

    def power(_: Array, vector: Point) -> Point:
        vector = optax.tree.scale(1 / optax.tree.norm(vector), vector)
        return jax.jvp(jax.grad(loss), ({k: start[k] for k in probe},), (vector,))[1]

    return optax.tree.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, probe))
