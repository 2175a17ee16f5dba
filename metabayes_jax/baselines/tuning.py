"""Where training starts, and what `rate=None` works out from the data.

The start is the centre of the written prior, or a draw where that is a saddle: at the centre a
network's weights have zero gradients, or equal ones, and no gradient step breaks that symmetry.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..data.tasks import Rows
from ..errors import ModelError
from ..fitting.pooling import fit_pooled, pooled_derivatives
from ..fitting.training import Training
from ..model.program import Program
from ..model.written import written_gaussian
from ..runtime.devices import precision
from .points import Point, in_units, mean_loss, to_point, to_values

_STEPS = 8  # enough for a latent whose gradient is zero only until others have moved
_STEP_SIZE = 0.03  # in SDs of the narrowest prior
_PERTURBATION = 0.003  # in SDs: too small to revive a dead ReLU
_MEDIAN_ERROR = 0.25  # in SDs: a bound for a centre that is estimated from draws
_TOLERANCE = 1e-4  # relative, for rounding in float32
_SCALES = np.append(0.0, 4.0 ** np.arange(-6, 4))  # of a draw, at which convexity is checked
_SMALL = 64  # the most numbers in a model that is not treated as a network
_POWER_STEPS = 20


def first_point(
    program: Program, training: Training, rows: Rows, standardise: bool
) -> tuple[Point, Point]:
    """The start and, if it is standardised, its units. `rows` are the pooled rows.

    A standardised start is the pooled fit, unless there is to be no training.
    """
    if not program.latents and not program.params:
        raise ModelError("The model has no latents and no params, so there is nothing to learn.")
    phi = training.params.astype(float)
    z, drawn = _first_latents(program, training, rows)
    if not standardise:
        return to_point(program, np.append(z, phi)), {}
    with precision("float64"):
        sd = np.append(written_gaussian(program, phi, diagonal=True).root, np.ones(len(phi)))
        if training.steps != 0:
            z, phi, *_ = fit_pooled(program, rows, z, phi)
        x = np.append(z, phi)
        scatter = pooled_derivatives(program, rows, np.zeros(0), x).scatter
        information = np.nan_to_num(np.diag(np.asarray(scatter))) / rows.weights.sum()
    # In its unit, one row has unit Fisher information about a number. The bound is for a number
    # that the rows say nothing about. A saturated hidden unit among the latents that were drawn
    # matters again once it has moved, so its bound is tighter.
    largest = np.where(np.pad(drawn, (0, len(phi))), 1, 10) * (np.abs(x) + sd)
    unit = np.maximum(information, largest**-2.0) ** -0.5
    return to_point(program, x / unit), to_point(program, unit)


def _first_latents(
    program: Program, training: Training, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """`z`, and which of its entries were drawn because gradient steps could not separate them."""
    dtype, n, phi = jnp.result_type(float), program.size, training.params
    none = np.zeros(n, bool)
    if not program.latents:
        return np.zeros(0), none
    mean, sd, exact = written_gaussian(program, phi, diagonal=True)
    centre = np.where(exact | (np.abs(mean) > _MEDIAN_ERROR * sd), mean, 0.0)
    random = np.random.default_rng((training.seed, 1))  # apart from the methods' own draws
    weights = random.normal(size=(_STEPS, rows.real.size)).astype(dtype)

    def evaluate(vector: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(_losses(program, vector.astype(dtype), rows, weights))

    def degenerate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Along a short descent. Random weights on the rows stand for any task."""
        vector, size, gradients = np.append(z, phi), _STEP_SIZE * min(sd.min(), 1.0), []
        for step_weights in weights:
            gradients.append(evaluate(vector, step_weights)[1].astype(float))
            step = np.where(np.isfinite(gradients[-1]), gradients[-1], 0.0)
            vector = vector - size * step / (np.abs(step).max() or 1.0)
        return _zero_and_equal(np.array(gradients)[:, :n])

    def losses_along(shift: np.ndarray) -> np.ndarray:
        vectors = (np.append(centre + scale * shift, phi) for scale in _SCALES)
        return np.array([evaluate(vector, weights[0])[0] for vector in vectors])

    zero, equal = degenerate(centre)
    drawn = zero | equal
    if not drawn.any():
        return mean, none
    shift = drawn * sd * random.normal(size=n)
    # An unused or repeated column, or a dead unit, has such gradients away from the centre too.
    # At a saddle, most of some site's entries do not.
    freed = zero & ~degenerate(centre + _PERTURBATION * shift)[0]
    freed |= equal & ~degenerate(centre + shift)[1]
    site = np.repeat(np.arange(len(program.latents)), [s.size for s in program.latents.values()])
    if not np.any(np.bincount(site, freed) > np.bincount(site, drawn) / 2):
        return mean, none
    # Classes that these rows lack have equal gradients too, but a convex loss has no saddle.
    apart = drawn * (shift - shift[drawn].mean())
    if not np.any(freed & zero) and _is_convex(losses_along(apart)):
        return mean, none
    finite = np.isfinite(losses_along(shift)).all(axis=1)  # a draw of a vague prior may overflow
    z = np.where(drawn, centre + _SCALES[finite & (_SCALES <= 1)].max(initial=0.0) * shift, mean)
    return z, drawn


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
        return -program.log_likelihood(to_values(program, to_point(program, vector)), rows)

    values, pullback = jax.vjp(losses, vector)
    return values, pullback(weights.astype(values.dtype))[0]


def is_small(program: Program) -> bool:
    return program.size + program.params.size <= _SMALL


def stable_rate(
    program: Program, start: Point, units: Point, moving: list[str], rows: Rows
) -> float:
    """Half the step that would minimise the loss along its most curved direction."""
    random = np.random.default_rng(0)
    probe = {k: random.normal(size=start[k].shape).astype(start[k].dtype) for k in moving}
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
