"""Choosing rows to measure, from joint draws of their expected values. On the host.

Arrays are led by (task, candidate). Both functions return each task's `n` positions in the order
chosen, and what each adds to those before it. Past a task's last `real` candidate that is -inf.
"""

import numpy as np
from jaxtyping import Bool, Float

_TARGETS = 128  # the most candidates that the mean is taken over
_EXCHANGED, _PASSES = 10, 2
_WINSORISED = 0.005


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
    cannot dominate. A greedy design is improved by coordinate exchange.
    """
    draws = np.clip(draws, *np.quantile(draws, [_WINSORISED, 1 - _WINSORISED], 2, keepdims=True))
    draws = (draws - draws.mean(axis=2, keepdims=True)) / np.sqrt(draws.shape[2])
    variance, task, sizes = (draws**2).sum(axis=2), np.arange(len(draws))[:, None], real.sum(axis=1)
    noise = noise + 1e-6 * variance + np.finfo(float).tiny ** 0.25
    slot, counted = np.arange(min(real.shape[1], _TARGETS)), np.clip(sizes, 1, _TARGETS)[:, None]
    targets = np.minimum((slot + 0.5) * sizes[:, None] // counted, sizes[:, None] - 1).astype(int)
    weights = (slot < counted) / counted / (variance + noise)[task, targets]
    cross = draws @ draws[task, targets].mT

    def best(
        chosen: np.ndarray, columns: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The candidate that adds most to `chosen`, whose covariances with all are `columns`."""
        own = columns[task, chosen] + noise[task, chosen, None] * np.eye(chosen.shape[1])
        slopes = np.linalg.solve(own, columns.mT).mT
        left = variance + noise - (slopes * columns).sum(axis=2)
        shares = (cross - slopes @ columns[task, targets].mT) ** 2 @ weights[..., None]
        gain = np.where(allowed, shares[..., 0] / left, -np.inf)
        gain[task, chosen] = -np.inf
        pick = gain.argmax(axis=1)[:, None]
        return pick, draws @ draws[task, pick].mT, gain[task, pick]

    def in_nats(shares: np.ndarray) -> np.ndarray:
        bound = -np.log1p(-shares.clip(0).cumsum(axis=1)) / 2
        return np.where(shares > -np.inf, np.diff(bound, prepend=0), -np.inf)

    def greedy(allowed: np.ndarray) -> tuple[np.ndarray, ...]:
        found: tuple[np.ndarray, ...] = (task[:, :0], draws[..., :0], noise[:, :0])
        for _ in range(n):
            added = best(found[0], found[1], allowed)
            found = tuple(np.concatenate(pair, axis=-1) for pair in zip(found, added))
        return found

    chosen, columns, gains = greedy(real)
    if not 1 < n <= _EXCHANGED:
        return chosen, in_nats(gains)
    for i in np.tile(np.arange(n), _PASSES):
        pick, column, _ = best(np.delete(chosen, i, 1), np.delete(columns, i, 2), real)
        chosen[:, [i]], columns[..., [i]] = pick, column
    kept = np.zeros_like(real)
    kept[task, chosen] = True
    chosen, _, gains = greedy(real & (kept | (sizes <= n)[:, None]))
    return chosen, in_nats(gains)


def by_improvement(
    draws: Float[np.ndarray, "task candidate draw"],
    incumbent: Float[np.ndarray, " task"],
    real: Bool[np.ndarray, "task candidate"],
    n: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The expected improvement on `incumbent` (Jones and others, 1998) and on earlier choices.

    Where that is NaN, the highest mean among the candidates stands for it.
    """
    task, mean, allowed = np.arange(len(draws)), draws.mean(axis=2), real.copy()
    best = np.where(np.isnan(incumbent), np.where(real, mean, -np.inf).max(axis=1), incumbent)
    best, chosen, gains = np.tile(best[:, None], draws.shape[2]), [], []
    for _ in range(n):
        excess = draws - best[:, None]
        gain = np.maximum(excess, 0).mean(axis=2)
        # Of those that no draw improves on, the one that comes nearest.
        pick = np.where(allowed, np.where(gain > 0, gain, excess.max(axis=2)), -np.inf).argmax(1)
        chosen.append(pick)
        gains.append(np.where(allowed[task, pick], gain[task, pick], -np.inf))
        best, allowed[task, pick] = np.maximum(best, draws[task, pick]), False
    return np.stack(chosen, axis=1), np.stack(gains, axis=1)
