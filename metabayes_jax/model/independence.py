"""A check that a row's likelihood does not depend on the other rows of its task.

Methods pad, split and reorder rows, which would silently change a model that couples them.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import corrected
from ..errors import ModelError
from .program import Program

_BLOCK_NUMBERS = 2**14
_BLOCKS = (16, 1024)  # the least and most rows in one call
_MADE_UP = 8


def require_independent_rows(program: Program, rows: Rows, phi: np.ndarray) -> None:
    """Every row is checked, since a dependence may show only after a rare event."""
    random = np.random.default_rng(0)
    z = random.normal(0.3, 0.3, program.size)
    phi = phi + random.normal(0, 0.1, len(phi))
    for block in _blocks(rows):
        *together, alone = jax.device_get(_together_and_alone(program, z, phi, block))
        tolerance = np.finfo(alone.dtype).eps ** 0.4
        if not np.allclose(together, alone, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise ModelError(
                "The likelihood of a row depends on the task's other rows (as with x - x.mean(), "
                "a cumulative sum or len(x)). Compute such features beforehand, as columns."
            )


def reference_values(program: Program, phi: np.ndarray) -> np.ndarray:
    """Log-likelihoods of made-up rows, by which a saved file recognises its model's function.

    The features span several orders of magnitude. The code is that compiled for the check above.
    """
    sizes, columns = np.geomspace(0.1, 3000, _MADE_UP), {}
    for i, (name, column) in enumerate(jax.device_get(program.example(_MADE_UP)).items()):
        whole = program.arguments[name].whole
        columns[name] = (column.T * (sizes * (1 + i / 7) + whole)).T.astype(column.dtype)
    rows = Rows(columns, {target: np.zeros(_MADE_UP, bool) for target in program.targets})
    z, block = 0.3 + 0.2 * np.cos(np.arange(program.size)), next(_blocks(rows))
    alone = np.asarray(_together_and_alone(program, z, np.asarray(phi), block), float)[-1]
    return alone.reshape(-1, len(block.real))[:, :_MADE_UP]


def _blocks(rows: Rows) -> Iterator[Rows]:
    row_size = sum(column[:1].size for column in rows.columns.values())
    return rows.blocks(int(np.clip(_BLOCK_NUMBERS // row_size, *_BLOCKS)))


@partial(jax.jit, static_argnums=0)
def _together_and_alone(program: Program, z: Array, phi: Array, rows: Rows) -> Array:
    """The rows' log-likelihoods as one task, as one task in reverse, and each by itself."""

    def at(level: int) -> Array:
        discrete = {
            k: jnp.full(s.shape, (s.levels or ())[level]) for k, s in program.discrete.items()
        }
        values, columns = program.values(z, phi, discrete), dict(rows.columns)
        for target, fn in program.distributions(values, columns).items():
            given = columns[target]  # a row to predict has none, so it gets a possible one
            possible = corrected(fn).support.feasible_like(given).astype(given.dtype)
            columns[target] = jnp.where(rows.seen[target], given.T, possible.T).T
        whole = Rows(columns, jax.tree.map(jnp.ones_like, rows.seen))
        likelihood = jax.vmap(partial(program.log_likelihood, values))
        order = jnp.arange(len(rows.real))
        forward, backward = likelihood(whole.at(jnp.stack([order, order[::-1]])))
        return jnp.stack([forward, backward[::-1], likelihood(whole.at(order[:, None]))[:, 0]])

    return jnp.hstack([at(level) for level in ((0, -1) if program.discrete else (0,))])
