"""From fitted weights, which are spiky and too sure, to a prior whose intervals hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import softmax

from ...kernels.grid import smooth
from ...model.program import Program, Values
from ...priors.lattice import Lattice
from ...runtime.devices import gather, span, total
from .table import Table, systematic

_CENTRES = (16, 32)  # the kernels that stand for the weights, in blocks
_CROSS_VALIDATED = 20  # the fewest tasks that choose their own bandwidth
_WIDTHS = (3.0, 2.0, 1.5, 1.2)  # of the wide component, in SDs of the prior
_GROWING = (
    dist.Exponential,
    dist.Gamma,
    dist.GammaPoisson,
    dist.LogNormal,
    dist.Poisson,
    dist.Weibull,
    dist.ZeroInflatedPoisson,
)


class Shape(NamedTuple):
    """The weights' mean in each point's group, and their covariance about those means."""

    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, lattice: Lattice, weights: np.ndarray) -> Shape:
        by_group = weights.reshape(lattice.groups[-1] + 1, -1) + 1e-300
        places = lattice.places.reshape(*by_group.shape, lattice.places.shape[1])
        means = np.einsum("gk,gkd->gd", by_group, places) / by_group.sum(axis=1, keepdims=True)
        centred = lattice.places - means[lattice.groups]
        return cls(means[lattice.groups], centred.T * weights @ centred)


class Sizes(NamedTuple):
    """How much tasks differ, and how vaguely a typical task's own rows place it: covariances."""

    spread: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, table: Table, log_weights: np.ndarray, log_vague: np.ndarray) -> Sizes:
        lattice, n = table.lattice, span(len(table.tasks))[1]
        spread = Shape.of(lattice, np.exp(log_weights)).covariance
        own = table.moments(log_vague, lattice.places).covariances + _cell(lattice)
        # Information adds up even where no single task pins down every latent.
        information = total(np.linalg.inv(spread + own).sum(axis=0)) / n
        return cls(spread, np.linalg.inv(information) - spread)


def calibrate(
    table: Table,
    log_weights: np.ndarray,
    sizes: Sizes,
    refit: Callable[[np.ndarray], np.ndarray],
    seed: int,
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Smooth the weights, widen them by what the tasks leave unknown, and add a wide component.

    Args:
        refit: Gives the log-weights learned from the tasks in a mask.

    Returns:
        The calibrated log-weights, those of the wide component, and facts for `info`.
    """
    lattice, n = table.lattice, span(len(table.tasks))[1]
    core, facts = np.exp(log_weights), {"wide_weight": 1 / (n + 1)}
    if d := len(sizes.spread):
        blur = partial(_blur, lattice, _doubt(*sizes, n) + unseen_directions(*sizes, n))
        usual = n ** (-1 / (d + 4))
        bandwidths = np.unique(np.minimum([usual / 4, usual / 2, usual, 2 * usual, 1.0], 1.0))
        shares = (bandwidths == 1.0) * 1.0
        if n >= _CROSS_VALIDATED:
            fold = _folds(table.evidence(log_weights), seed)
            shares = _held_out_shares(table, refit, blur, bandwidths, fold)
        core = sum(share * blur(core, h) for share, h in zip(shares, bandwidths) if share)
        facts["bandwidth"] = float(shares @ bandwidths)
    log_wide = _tame(table, core, n)
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log(n * core), log_wide) - np.log(n + 1), log_wide, facts


def _doubt(spread: np.ndarray, noise: np.ndarray, n: int) -> np.ndarray:
    """What `n` tasks leave unknown about the prior's mean and spread, as a covariance."""
    return 2 / n * spread + (1 / n + 0.3 / n**0.5) * noise


def unseen_directions(spread: np.ndarray, noise: np.ndarray, n: int) -> np.ndarray:
    """Spread for the directions that `n` tasks are too few to span.

    It has the shape of one task's `noise`, so it does not depend on how latents are coded.
    """
    d = len(spread)
    ratio = np.trace(np.linalg.solve(noise, spread)) / d
    return min((2 * (d - 1) / n) ** 3, 1.0) * ratio * noise


def wide(lattice: Lattice, weights: np.ndarray, width: float = _WIDTHS[0]) -> np.ndarray:
    """The log-weights of a wider Gaussian, with each group's mass as the model wrote it."""
    mean = weights @ lattice.places
    centred = lattice.places - mean
    covariance = width**2 * (centred.T * weights @ centred + _cell(lattice))
    return lattice.log_gaussian(mean, covariance) + lattice.log_masses(lattice.log_written)


def _cell(lattice: Lattice) -> np.ndarray:
    """The covariance of a point within the smallest cell."""
    return np.diag([np.diff(np.unique(axis)).min() ** 2 / 12 for axis in lattice.places.T])


def _blur(lattice: Lattice, extra: np.ndarray, weights: np.ndarray, h: float) -> np.ndarray:
    """Smooth with a kernel of `h` SDs that keeps the mean and covariance, and then with `extra`.

    Centres are drawn in to make room for the kernel, so `h` = 1 gives a Gaussian.
    """
    shape, groups = Shape.of(lattice, weights), lattice.groups
    chosen = systematic(weights[None], int(np.prod(_CENTRES))).reshape(_CENTRES)
    means = shape.means[chosen]
    centres = means + np.sqrt(1 - h**2) * (lattice.places[chosen] - means)
    kernel = h**2 * shape.covariance + extra + _cell(lattice) / 4
    whiten = np.linalg.inv(np.linalg.cholesky(kernel)).T
    log_volumes = np.where(lattice.log_written > -np.inf, lattice.log_volumes, -np.inf)
    arrays = lattice.places @ whiten, log_volumes, groups, centres @ whiten, groups[chosen]
    blurred = np.asarray(_smooth(*arrays), float)
    wanted, got = np.bincount(groups, weights)[groups], np.bincount(groups, blurred)[groups]
    return np.where(got > 0, blurred * wanted / np.maximum(got, 0.5), weights)


_smooth = jax.jit(smooth)


def _folds(scores: np.ndarray, seed: int) -> np.ndarray:
    """A random half of the tasks, the same whatever their ids, order and process."""
    first, n = span(len(scores))
    everyone = total(np.pad(scores, (first, n - first - len(scores))))
    fold = np.empty(n, bool)
    fold[np.argsort(everyone, kind="stable")] = np.random.default_rng(seed).permutation(n) % 2
    return fold[first : first + len(scores)]


def _held_out_shares(
    table: Table, refit: Any, blur: Any, bandwidths: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """Weigh each bandwidth by how well the prior from half the tasks predicts the other half."""
    scores, n = np.zeros(len(bandwidths)), span(len(fold))[1]
    for used in (fold, ~fold):
        weights = np.exp(refit(used))
        floor = np.exp(wide(table.lattice, weights)) / n + 1e-300
        for i, h in enumerate(bandwidths):
            scores[i] += table.evidence(np.log(blur(weights, h) + floor))[~used].sum()
    shares = softmax(total(scores))
    shares[shares < 0.02] = 0.0
    return shares / shares.sum()


def _tame(table: Table, core: np.ndarray, n: int) -> np.ndarray:
    """The widest component that raises no predicted mean by over a third, as a log link would."""
    columns = table.tasks.rows.columns
    lows = gather({name: column.min(axis=0) for name, column in columns.items()})
    highs = gather({name: column.max(axis=0) for name, column in columns.items()})
    extremes = {k: np.stack([lows[k].min(axis=0), highs[k].max(axis=0)]) for k in columns}
    means = np.asarray(_growing_means(table.program, table.lattice.points, table.phi, extremes))
    means = np.nan_to_num(means, posinf=np.finfo(means.dtype).max ** 0.5)
    for width in _WIDTHS:
        log_wide = wide(table.lattice, core, width)
        if np.all(np.exp(log_wide) @ means <= (1 + (n + 1) / 3) * core @ means):
            break
    return log_wide


@partial(jax.jit, static_argnums=0)
def _growing_means(program: Program, points: Values, phi: Array, columns: Any) -> Array:
    def at(point: Values) -> Array:
        fns = program.distributions(program.shared(phi) | point, columns).values()
        means = [jnp.ravel(fn.mean) for fn in fns if isinstance(fn, _GROWING)]
        return jnp.concatenate([jnp.zeros(0), *means])

    return jax.vmap(at)(points)
