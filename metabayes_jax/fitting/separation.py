"""A weak prior that keeps effects finite where a discrete likelihood has no maximum.

It is the log-F(1, 1) prior of Greenland and Mansournia (2015) on each effect's log-odds or
log-rate. That is Jeffreys's prior for a proportion, and weighs as much as one observation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.discrete import ZeroInflatedProbs
from scipy.linalg import solve_triangular

from ..data.tasks import Rows
from ..distributions import CLASSES, corrected, log_density
from ..kernels.axes import AnyArray, namespace
from ..model.program import Program, differentiably
from ..runtime.compilation import jit
from ..runtime.devices import total

_BLOCK = 1024
_MAX_JACOBIAN = 2**24  # rows times parameters; a larger table is sampled
_MOST_PARAMS = 4096
_RIDGE = 1e-10  # so that a redundant parameter has an effect of zero


def log_f(effects: AnyArray) -> float:
    """The log-density, up to a constant."""
    return -namespace([effects]).logaddexp(effects / 2, -effects / 2).sum()


def log_f_gradient(contrasts: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Of `log_f(contrasts @ shift)`, in `shift`."""
    return -np.tanh(contrasts @ shift / 2) @ contrasts / 2


def log_f_curvature(contrasts: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Minus its Hessian."""
    return contrasts.T * (1 - np.tanh(contrasts @ shift / 2) ** 2) / 4 @ contrasts


def link_contrasts(
    program: Program, rows: Rows, z: np.ndarray, phi: np.ndarray
) -> np.ndarray | None:
    """An upper-triangular matrix from changes in `z` and `phi` to effects on the link scale.

    Each parameter's slopes over the rows are made orthogonal to those before it, so the prior
    does not depend on where a feature's zero lies. Rows are then weighted by their squared
    slope, so that a rare indicator is measured where it is 1. None if no target is discrete,
    and for time series and latents in each row.
    """
    x, n = np.concatenate([z, phi]), len(rows.real)
    by_row = not (program.series or program.analysis.stepwise)
    if not (program.analysis.discrete and by_row) or len(phi) > _MOST_PARAMS:
        return None
    chosen = np.arange(0, n, -(-n * len(x) // _MAX_JACOBIAN))
    blocks = [_jacobian(program, x, block.columns) for block in rows.at(chosen).blocks(_BLOCK)]
    slopes = np.concatenate(blocks, dtype=float)[: len(chosen)].reshape(-1, len(x))
    weights = np.ones(n) if rows.frequencies is None else rows.frequencies
    weights = weights[chosen].repeat(len(slopes) // len(chosen))
    slopes *= np.sqrt(weights)[:, None]
    gram = total(slopes.T @ slopes)
    ridge = np.diag(np.where(np.diag(gram) > 0, _RIDGE * np.diag(gram), 1))
    factor = np.linalg.cholesky(gram + ridge)
    squares = solve_triangular(factor, slopes.T, lower=True, check_finite=False) ** 2
    written = np.append(
        np.arange(len(z)) >= len(z) - program.latents.kept.size,
        program.params.among(program.params.sampled),
    )
    return (np.sqrt(total(np.vecdot(squares, squares / weights))) * ~written)[:, None] * factor.T


@jit(0)
def _jacobian(program: Program, x: Array, columns: dict[str, Array]) -> Array:
    def natural(x: Array, columns: dict[str, Array]) -> Array:
        """`log P(k + 1) - log P(k)`: a binomial's log-odds and a Poisson's log-rate at k = 0."""
        fns = program.distributions(program.values(x[: program.size], x[program.size :]), columns)
        found = []
        for target in program.analysis.discrete:
            fn, zeros = corrected(fns[target]), jnp.zeros(columns[target].shape)
            values = jnp.arange(fn.probs.shape[-1] if isinstance(fn, CLASSES) else 2)
            if isinstance(inflated := fns[target], ZeroInflatedProbs):
                # From 0 to 1 the ratio would move with the rate itself, and not with its log.
                values += 1
                found.append((jax.scipy.special.logit(inflated.gate) + zeros).reshape(_BLOCK, -1))
            logs = jax.vmap(partial(log_density, fn), -1, -1)(zeros[..., None] + values)
            found.append(jnp.diff(logs).reshape(_BLOCK, -1))
        return jnp.hstack(found)

    slopes = jax.jacfwd(partial(differentiably, program, natural))(x, columns)
    return jnp.nan_to_num(slopes, posinf=0, neginf=0)
