"""Choosing rows to measure, from joint draws of their expected values. On the host.

Arrays are led by (task, candidate). Both functions return each task's `n` positions in the order
chosen, and what each adds to those before it. Past a task's last `real` candidate that is -inf.
The work goes by blocks of candidates, so that it takes less memory than the draws themselves.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

_TARGETS = 128  # the most candidates that the mean is taken over
_EXCHANGED, _PASSES = 10, 2
_WINSORISED = 0.005
_BLOCK = 2048


def _blocks(draws: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, draws.shape[1], _BLOCK))


def _products(draws: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`draws @ others.mT`, in double precision."""
    found = np.empty((*draws.shape[:2], others.shape[1]))
    for part in _blocks(draws):
        found[:, part] = draws[:, part].astype(float) @ others.astype(float).mT
    return found


def by_information(
    draws: Float[np.ndarray, "task candidate draw"],
    noise: Float[np.ndarray, "task candidate"],
    real: Bool[np.ndarray, "task candidate"],
    n: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The expected information about a new observation at a random candidate, in nats.

    With all taken to be jointly normal, that is the mean of `-log(1 - R^2) / 2` over candidates,
    where `R^2` is the share of a candidate's variance that the rows chosen explain. This maximises
    Jensen's lower bound, the same function of the mean `R^2`, which a few rows of very low noise
    cannot dominate. A greedy design is improved by coordinate exchange. `draws` is overwritten.
    """
    variance, task, sizes = np.empty(real.shape), np.arange(len(draws))[:, None], real.sum(axis=1)
    extreme = int(_WINSORISED * draws.shape[2])
    for part in _blocks(draws):
        block, ordered = draws[:, part], np.sort(draws[:, part])
        block.clip(ordered[..., extreme, None], ordered[..., -1 - extreme, None], out=block)
        block -= block.mean(axis=2, keepdims=True, dtype=float)
        block /= draws.shape[2] ** 0.5
        variance[:, part] = np.einsum("tcd,tcd->tc", block, block, dtype=float)
    noise = noise + 1e-6 * variance + np.finfo(float).tiny ** 0.25
    slot, counted = np.arange(min(real.shape[1], _TARGETS)), np.clip(sizes, 1, _TARGETS)[:, None]
    targets = np.minimum((slot + 0.5) * sizes[:, None] // counted, sizes[:, None] - 1).astype(int)
    weights = (slot < counted) / counted / (variance + noise)[task, targets]
    cross = _products(draws, draws[task, targets])

    def best(
        chosen: np.ndarray, columns: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The candidate that adds most to `chosen`, whose covariances with all are `columns`."""
        own = columns[task, chosen] + noise[task, chosen, None] * np.eye(chosen.shape[1])
        gain, at_targets = np.empty(real.shape), columns[task, targets].mT
        for part in _blocks(draws):
            slopes = np.linalg.solve(own, columns[:, part].mT).mT
            left = variance[:, part] + noise[:, part] - (slopes * columns[:, part]).sum(axis=2)
            shares = (cross[:, part] - slopes @ at_targets) ** 2 @ weights[..., None]
            gain[:, part] = np.where(allowed[:, part], shares[..., 0] / left, -np.inf)
        gain[task, chosen] = -np.inf
        pick = gain.argmax(axis=1)[:, None]
        return pick, _products(draws, draws[task, pick]), gain[task, pick]

    def in_nats(shares: np.ndarray) -> np.ndarray:
        bound = -np.log1p(-shares.clip(0).cumsum(axis=1)) / 2
        return np.where(shares > -np.inf, np.diff(bound, prepend=0), -np.inf)

    def greedy(allowed: np.ndarray) -> tuple[np.ndarray, ...]:
        chosen, gains = np.empty((len(draws), n), int), np.empty((len(draws), n))
        columns = np.empty((*real.shape, n))
        for i in range(n):
            found = best(chosen[:, :i], columns[..., :i], allowed)
            chosen[:, [i]], columns[..., [i]], gains[:, [i]] = found
        return chosen, columns, gains

    chosen, columns, gains = greedy(real)
    if not 1 < n <= _EXCHANGED:
        return chosen, in_nats(gains)
    for i in np.tile(np.arange(n), _PASSES):
        pick, column, _ = best(np.delete(chosen, i, 1), np.delete(columns, i, 2), real)
        chosen[:, [i]], columns[..., [i]] = pick, column
    in_design = np.zeros_like(real)
    in_design[task, chosen] = True
    chosen, _, gains = greedy(real & (in_design | (sizes <= n)[:, None]))
    return chosen, in_nats(gains)


def by_improvement(
    draws: Float[np.ndarray, "task candidate draw"],
    incumbent: Float[np.ndarray, " task"],
    real: Bool[np.ndarray, "task candidate"],
    n: int,
    centres: Float[np.ndarray, "task candidate"] | float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """The expected improvement on `incumbent` (Jones and others, 1998) and on earlier choices.

    Where that is NaN, the first choice is the candidate with the highest mean, and that mean stands
    for it. `centres` are added to the draws.
    """
    task, allowed, centres = np.arange(len(draws)), real.copy(), centres + np.zeros(real.shape)
    mean, (gain, nearest) = centres + draws.mean(axis=2, dtype=float), np.empty((2, *real.shape))
    best = np.where(np.isnan(incumbent), np.where(real, mean, -np.inf).max(axis=1), incumbent)
    best, chosen, gains = np.tile(best[:, None], draws.shape[2]), list[np.ndarray](), []
    for _ in range(n):
        for part in _blocks(draws):
            excess = draws[:, part] + centres[:, part, None] - best[:, None]
            gain[:, part], nearest[:, part] = np.maximum(excess, 0).mean(axis=2), excess.max(axis=2)
        # Of those that no draw improves on, the one that comes nearest.
        merit = np.where(gain > 0, gain, nearest)
        merit = merit if chosen else np.where(np.isnan(incumbent)[:, None], mean, merit)
        pick = np.where(allowed, merit, -np.inf).argmax(1)
        chosen.append(pick)
        gains.append(np.where(allowed[task, pick], gain[task, pick], -np.inf))
        best = np.maximum(best, draws[task, pick] + centres[task, pick, None])
        allowed[task, pick] = False
    return np.stack(chosen, axis=1), np.stack(gains, axis=1)
