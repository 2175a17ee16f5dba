"""A weak prior that keeps effects finite where a discrete likelihood has no maximum.

It is the log-F(1, 1) prior of Greenland and Mansournia (2015) on each effect's log-odds or
log-rate. That is Jeffreys's prior for a proportion, and weighs as much as one observation.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...devices import total
from ...distributions import corrected, log_density
from ...inputs.program import Program
from ...inputs.sites import constrained
from ...inputs.tasks import Rows

_BLOCK = 1024
_MOST_SLOPES = 2**24  # rows times parameters; a larger table is sampled


def log_f(shift: Any, xp: Any = np) -> Any:
    """The log-density, up to a constant."""
    return -xp.logaddexp(shift / 2, -shift / 2).sum()


def log_f_slopes(shift: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of `log_f(scale * shift)` in `shift`, and minus its Hessian."""
    tanh = np.tanh(scale * shift / 2)
    return -scale * tanh / 2, np.diag(scale**2 * (1 - tanh**2) / 4)


def link_scales(program: Program, rows: Rows, z: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """How far a unit of each latent and param moves the log-odds or log-rate of a row.

    Rows are weighted by their squared slope, so that a rare indicator is measured where it is 1.
    The scale is 0 for a constrained param, and throughout if no target is discrete.
    """
    x = np.concatenate([z, phi])
    if not program.analysis.discrete:
        return np.zeros(len(x))
    stride = -(-len(rows.real) * len(x) // _MOST_SLOPES)
    blocks = rows.at(slice(None, None, stride)).blocks(_BLOCK)
    second, fourth = total(sum(np.asarray(_powers(program, x, b.columns), float) for b in blocks))
    free = np.append(np.ones(len(z)), ~constrained(program.params))
    return free * np.sqrt(fourth / np.where(second > 0, second, 1))


@partial(jax.jit, static_argnums=0)
def _powers(program: Program, x: Array, columns: dict[str, Any]) -> Array:
    def natural(x: Array) -> Array:
        """`log P(1) - log P(0)`: the log-odds of a binomial, and the log-rate of a Poisson."""
        fns = program.distributions(program.values(x[: program.size], x[program.size :]), columns)
        found = []
        for target in program.analysis.discrete:
            fn, zeros = corrected(fns[target]), jnp.zeros(columns[target].shape)
            found.append(jnp.ravel(log_density(fn, zeros + 1) - log_density(fn, zeros)))
        return jnp.concatenate(found)

    squares = jnp.nan_to_num(jax.jacfwd(natural)(x), posinf=0, neginf=0) ** 2
    return jnp.stack([squares.sum(axis=0), (squares**2).sum(axis=0)])
