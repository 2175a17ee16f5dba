"""The mode of one task's posterior, and the Laplace approximation around it.

Under `vmap`, Optax's L-BFGS takes about 8 times as long (`python -m experiments.optimisers`), and
does not give the Hessian.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .normal_points import normal_nodes
from .sweep import log_determinant, small_cholesky, sweep

_STEPS, _SOLVER_STEPS = 100, 30
# In whitened coordinates the prior alone has curvature 1. With far less the density is nearly
# flat, and the approximation's evidence would be unbounded.
_LEAST_CURVATURE = 0.2
SOLVER_STEP = 3.0  # in prior SDs: the usual `longest`
_SOLVER_ERROR = 1e-3  # nats, by which a step may seem to lose


class Mode(NamedTuple):
    position: Array
    value: Array
    covariance: Array
    converged: Array


class _Best(NamedTuple):
    """The highest point so far, with the Newton step from it and twice that step's gain."""

    value: Array
    position: Array
    direction: Array
    gain: Array
    covariance: Array


_Carry = tuple[Array, Array, Array, _Best]  # the steps taken, the next trial and its step's length


def expand(log_density: Callable[[Array], Array], u: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient and minus the Hessian."""

    def slope(u: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(log_density)(u)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(u)
    return value, gradient, -hessian


def invert(curvature: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant, after making the matrix definite if it is not."""
    swept, pivots = sweep(curvature, len(curvature), _LEAST_CURVATURE)
    return -swept, log_determinant(pivots)


def solve(matrix: Array, right: Array) -> Array:
    """With a small positive definite matrix."""
    return -sweep(matrix, len(matrix))[0] @ right


def find_mode(
    log_density: Callable[[Array], Array], start: Array, longest: ArrayLike | None = None
) -> Mode:
    """Newton's method. A step that lowers the density is shortened (backtracking).

    `longest` is for a density that comes from solving an ODE: the most that a step may move a
    coordinate, as the ODE may be stiff further off.
    """
    eps = jnp.finfo(start.dtype).eps
    steps, least = (_STEPS, eps**0.75) if longest is None else (_SOLVER_STEPS, eps**0.6)
    return ascend(log_density, start, longest, steps, least)[0]


def ascend(
    log_density: Callable[[Array], Array],
    start: Array,
    longest: ArrayLike | None,
    steps: int,
    least: ArrayLike,
) -> tuple[Mode, Array]:
    """`find_mode`, until a step's gain or length is under `least`; and whether it got so far.

    At a kink it stops by the length alone, and the mode does not count as converged.
    """
    eps, solver = jnp.finfo(start.dtype).eps, longest is not None
    # At a logit of exactly 0, the derivatives of NumPyro's Bernoulli are wrong.
    start += 1e-4 * jnp.cos(jnp.arange(len(start), dtype=start.dtype))

    def step(carry: _Carry) -> _Carry:
        i, trial, length, best = carry
        value, gradient, curvature = expand(log_density, trial)
        inverse, _ = invert(curvature)
        newton = inverse @ gradient
        least_value = best.value - 8 * eps * jnp.abs(best.value) - solver * _SOLVER_ERROR
        better = (value >= least_value) & jnp.isfinite(newton).all()
        found = _Best(value, trial, newton, gradient @ newton, inverse)
        best = jax.tree.map(partial(jnp.where, better), found, best)
        length = jnp.where(better, jnp.minimum(4 * length, 1.0), length / 4)
        if longest is not None:
            length = jnp.minimum(length, longest / jnp.abs(best.direction).max())
        return i + 1, best.position + length * best.direction, length, best

    def unfinished(carry: _Carry) -> Array:
        i, _, length, best = carry
        return (i < steps) & (best.gain > least) & (length > least)

    infinity, identity = jnp.array(jnp.inf, start.dtype), jnp.eye(len(start), dtype=start.dtype)
    nothing = _Best(-infinity, start, 0 * start, infinity, identity)
    first = (jnp.array(0), start, jnp.ones((), start.dtype), nothing)
    taken, _, _, best = jax.lax.while_loop(unfinished, step, first)
    converged = best.gain < 1e-2
    return Mode(best.position, best.value, best.covariance, converged), converged | (taken < steps)


def differentiable(log_density: Callable[[Array], Array], mode: Mode) -> tuple[Mode, Array, Array]:
    """The mode, with the curvature there and its log-determinant, by the implicit function theorem.

    Find `mode` under `stop_gradient`. One more Newton step carries its derivative.
    """
    gradient = jax.grad(log_density)(mode.position)
    u = mode.position + mode.covariance @ (gradient - jax.lax.stop_gradient(gradient))
    value, _, curvature = expand(log_density, u)
    inverse, log_det = invert(jax.lax.stop_gradient(curvature))
    change = curvature - jax.lax.stop_gradient(curvature)
    moved = Mode(u, value, inverse - inverse @ change @ inverse, mode.converged)
    return moved, curvature, log_det + jnp.vdot(inverse, change)


def quadrature_evidence(
    log_density: Callable[[Array], Array], mode: Mode, nodes: int
) -> tuple[Array, Array]:
    """`log` of the integral of `exp(log_density)` over `(2 pi)^(k/2)`, and the curvature.

    By adaptive Gauss-Hermite quadrature with `nodes` on each axis. One is Laplace's approximation.
    """
    mode, curvature, log_det = differentiable(log_density, mode)
    if nodes == 1:
        return mode.value - log_det / 2, curvature
    (points, weights), k = normal_nodes(nodes), len(curvature)
    grid = np.indices([nodes] * k).reshape(k, -1).T
    log_weights = (np.log(weights) + points**2 / 2)[grid].sum(axis=1)
    u = mode.position + points[grid] @ small_cholesky(mode.covariance).T
    return jax.nn.logsumexp(log_weights + jax.vmap(log_density)(u)) - log_det / 2, curvature
