"""What `rate=None` works out from the data, since gradient steps depend on a model's units."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax import Array

from ..data.tasks import Rows
from ..model.program import Program
from ..model.written import written_gaussian
from ..runtime.devices import precision
from .points import Point, mean_loss, to_point, to_values, to_vector

SMALL = 64  # the most numbers in a model that is not treated as a network
_POWER_STEPS = 20


def is_small(program: Program) -> bool:
    return program.size + program.param_size <= SMALL


def standardise(
    program: Program, point: Point, drawn: np.ndarray, rows: Rows, pool: bool
) -> tuple[Point, Point]:
    """A start, and for each number a unit in which one row has unit Fisher information.

    With `pool` the start is the best fit to all rows, and otherwise `point`. The latents that
    were `drawn` keep their written prior, centred on the draw: the rows do not identify them, and
    an unpenalised fit gives a network huge weights that cancel.
    """
    z, phi = (to_vector(program, point, sites) for sites in (program.latents, program.params))
    vector, spread = np.concatenate([z, phi]), np.ones(len(z) + len(phi))
    if program.latents:
        spread[: len(z)] = written_gaussian(program, phi.astype(_dtype()), diagonal=True).root
    drawn, first = np.pad(drawn, (0, len(phi))), vector
    penalty = drawn / (len(rows.real) * spread**2)

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, _ = jax.device_get(_scores(program, vector, rows))
        pull = penalty * (vector - first)
        loss, gradient = loss + pull @ (vector - first) / 2, gradient + pull
        finite = np.isfinite(loss) and np.isfinite(gradient).all()
        return (float(loss), gradient.astype(float)) if finite else (1e30, np.zeros_like(vector))

    with precision("float64"):
        if pool:
            vector = scipy.optimize.minimize(objective, vector, jac=True, method="BFGS").x
        information = np.nan_to_num(np.asarray(_scores(program, vector, rows)[2]))
    # The bound holds for a number that the rows say nothing about. A saturated hidden unit
    # matters again once it has moved, so its bound is tighter.
    largest = np.where(drawn, 1, 10) * (np.abs(vector) + spread)
    unit = np.maximum(information, largest**-2.0) ** -0.5
    start, units = (
        to_point(program, *np.split(v.astype(_dtype()), [len(z)])) for v in (vector / unit, unit)
    )
    return start, units


def _dtype() -> Any:
    return jnp.result_type(float)


@partial(jax.jit, static_argnums=0)
def _scores(program: Program, vector: Array, rows: Rows) -> tuple[Array, Array, Array]:
    def losses(vector: Array) -> Array:
        point = to_point(program, vector[: program.size], vector[program.size :])
        return -program.log_likelihood(to_values(program, point), rows)

    scores = jax.jacfwd(losses)(vector)
    return losses(vector).mean(), scores.mean(axis=0), (scores**2).mean(axis=0)


def stable_rate(program: Program, start: Point, units: Point, moving: Any, rows: Rows) -> float:
    """Half the step that would minimise the loss along its most curved direction."""
    random = np.random.default_rng(0)
    probe = {k: random.normal(size=start[k].shape).astype(_dtype()) for k in moving}
    curvature = float(_curvature(program, start, units, probe, rows))
    return 0.5 / curvature if curvature > 0 else 1.0


@partial(jax.jit, static_argnums=0)
def _curvature(program: Program, start: Point, units: Point, probe: Point, rows: Rows) -> Array:
    def loss(moved: Point) -> Array:
        point = {k: value * units.get(k, 1.0) for k, value in (start | moved).items()}
        return mean_loss(program, point, rows)

    def power(_: Array, vector: Point) -> Point:
        vector = optax.tree.scale(1 / optax.tree.norm(vector), vector)
        return jax.jvp(jax.grad(loss), ({k: start[k] for k in probe},), (vector,))[1]

    return optax.tree.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, probe))
