"""Refusing the parts of a model that a fit or a prediction would otherwise ignore."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import corrected
from ..errors import ModelError, warn
from .program import Program

_BLOCK_NUMBERS = 2**14
_BLOCKS = (16, 1024)  # the least and most rows in one call
_MADE_UP = 8


def require_fittable(program: Program, learns_prior: bool) -> None:
    """These are not checked on loading, so that any saved file opens."""
    analysis = program.analysis
    for name in program.latents:
        if name in analysis.scaled:
            raise ModelError(
                f"Latent {name!r} is under handlers.scale, so its prior is not a distribution. "
                "Write the prior that you mean, and scale only the observed sites."
            )
        if program.latents[name].describe().startswith("Circular"):
            warn(
                f"Latent {name!r} is an angle, but is treated as a number from -pi to pi. Results "
                "will be wrong for tasks near those ends: rotate the data away from them."
            )
        # A bound that depends on another latent is kept, since the latent is mapped into it.
        parents = analysis.sources("prior", name, "site") - analysis.sources("bounds", name, "site")
        if learns_prior and (parents := parents & program.latents.keys() - {name}):
            raise ModelError(
                f"The prior of {name!r} depends on the latent {min(parents)!r}, which a learned "
                "prior would lose. Write it non-centred: for b ~ Normal(mu, tau), sample raw ~ "
                "Normal(0, 1) and set b = mu + tau * raw. steps=0 keeps the prior as written."
            )
    for part, name in analysis.uses:
        if part in ("prior", "likelihood") and analysis.sources(part, name, "key"):
            raise ModelError(
                f"Site {name!r} depends on random numbers that no numpyro.sample site draws, as "
                "with numpyro.prng_key() or dropout. Make them a latent, or turn them off."
            )


def require_unweighted(program: Program, method: str) -> None:
    """For a method that counts each row of a class once."""
    for name in program.weighted_sites:
        raise ModelError(f"{method} cannot use the factor, scale or mask at site {name!r}.")


def require_predictable(program: Program) -> None:
    for name in program.analysis.factors:
        raise ModelError(
            f"Factor {name!r} changes the likelihood but is no distribution of the target, so "
            "nothing can be predicted or drawn. adapt, summary and log_evidence do count it. To "
            "predict, write it into the target's distribution, such as a TruncatedNormal."
        )


def require_independent_rows(program: Program, rows: Rows, phi: np.ndarray) -> None:
    """Methods pad, split and reorder rows. All are checked, as a dependence may be rare."""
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
    return rows.blocks(int(np.clip(_BLOCK_NUMBERS // rows.row_size, *_BLOCKS)))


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
