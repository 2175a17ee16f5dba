"""Beliefs as tables and draws of the model's sites, under the user's names and units."""

from collections.abc import Container, Iterator
from functools import partial

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import ndtri

from ..errors import require_count
from ..kernels.axes import take
from ..methods.results import Atoms, Belief
from ..model.likelihood import deterministic
from ..model.program import has_network
from ..model.reading import attribute_terms
from ..model.sites import Values
from ..runtime.compilation import jit
from .batches import batches, collect, common_key, require_drawable
from .learned import Fit, Learned

_BATCH_NUMBERS = 2**22  # of one task's draws
COLUMNS = ["mean", "sd", "lower", "upper"]
_LISTED = 64  # a larger shared param, such as a network, is left to `Prior.params`
_ATOMS = 2048  # about the most that a belief has


def shared_values(learned: Learned) -> Values:
    reported = _report(learned, learned.estimates)
    values = {name: reported[name] for name in _shared_names(learned)}
    means = {label: effect[0] for label, effect in effects(learned, 0.9).items()}
    return jax.tree.map(lambda leaf: np.array(leaf)[()], values) | means


def effects(learned: Learned, level: float) -> dict[str, np.ndarray]:
    """The `COLUMNS` of each attribute's effect on each latent, on its unconstrained scale."""
    if (found := learned.population.effects()) is None:
        return {}
    program, z = learned.program, ndtri(0.5 + level / 2)
    latents = [
        k
        for name, site in program.latents.items()
        if name not in program.latents.kept
        for k in site.free_labels(name)
    ]
    return {
        f"{term}:{latent}": np.array([mean, sd, mean - z * sd, mean + z * sd]) / unit
        for (term, unit), *parts in zip(attribute_terms(learned.schema), found.mean, found.sd)
        for latent, mean, sd in zip(latents, *parts)
    }


def is_shared(learned: Learned, label: str) -> bool:
    """Whether a row of `site_table` belongs to a param."""
    names = _shared_names(learned)
    return label in names or label.rpartition("[")[0] in names


def site_table(
    learned: Learned,
    beliefs: Belief,
    level: float,
    *,
    winsorise: bool = False,
    above: float | None = None,
) -> tuple[list[str], np.ndarray]:
    """The label of each scalar in the sites, and a (task, scalar, statistic) array.

    After the `COLUMNS` comes the chance of exceeding `above`, if that is given.
    """
    labels: list[str] = []
    compiled, cost = partial(_atoms, learned.on_device), _ATOMS * (learned.program.size + 1)

    def of_chunk(part: Belief, _: np.ndarray) -> np.ndarray:
        labels[:], weights, values = scalars(learned, compiled(part))
        found = [summarise(weights, values, level, winsorise)]
        if above is not None:
            found.append((weights * (values > above)).sum(axis=2, keepdims=True).clip(0, 1))
        return np.concatenate(found, axis=2)

    return labels, learned.map_beliefs(of_chunk, beliefs, cost)


def summarise(weights: np.ndarray, values: np.ndarray, level: float, winsorise: bool) -> np.ndarray:
    """The `COLUMNS` of (task, scalar, atom) arrays, along the last axis."""
    moments = atom_moments(weights, _winsorised(weights, values) if winsorise else values)
    return np.concatenate([*moments, _interval(weights, values, level)], axis=2)


def atom_moments(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    heaviest = np.take_along_axis(values, weights.argmax(axis=2, keepdims=True), axis=2)
    gaps = np.where(weights > 0, values - heaviest, 0.0)  # a constant has an SD of exactly 0
    mean = (weights * gaps).sum(axis=2, keepdims=True)
    # Weighted before they are squared, or a huge value of negligible weight would overflow.
    deviations = np.sqrt(weights) * (gaps - mean)
    with np.errstate(over="ignore"):  # an SD too large to square is given as infinite
        return heaviest + mean, np.linalg.norm(deviations, axis=2, keepdims=True)


def _interval(weights: np.ndarray, values: np.ndarray, level: float) -> np.ndarray:
    order = np.argsort(values, axis=2)
    mass = np.take_along_axis(weights, order, axis=2).cumsum(axis=2)
    ranks = np.stack([(mass < tail).sum(axis=2) for tail in (0.5 - level / 2, 0.5 + level / 2)], 2)
    ends = np.take_along_axis(order, ranks.clip(max=order.shape[2] - 1), axis=2)
    return np.take_along_axis(values, ends, axis=2)


def _winsorised(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Clipped one width beyond the 90% interval, on the log scale if all values are positive.

    That is 4.9 SDs for a normal or log-normal, whose moments it leaves as they are.
    """
    low, high = np.split(_interval(weights, values, 0.9), 2, axis=2)
    positive = (values > 0).all(axis=2, keepdims=True)
    with np.errstate(all="ignore"):
        least = np.where(positive, low**2 / high, 2 * low - high)
        most = np.where(positive, high**2 / low, 2 * high - low)
    return np.where(high > low, values.clip(least, most), values)


def correlation(learned: Learned) -> pd.DataFrame:
    labels, weights, values = scalars(learned, _atoms(learned.on_device, learned.prior_belief))
    values = _winsorised(weights, values) if learned.population.has_tails() else values
    derived = [label.partition("[")[0] in learned.program.analysis.derived for label in labels]
    own = [i for i, label in enumerate(labels) if not (derived[i] or is_shared(learned, label))]
    covariance = np.atleast_2d(np.cov(values[0, own], aweights=weights[0, 0], ddof=0))
    sd = np.sqrt(np.maximum(np.diag(covariance), 1e-150))
    matrix, names = covariance / sd / sd[:, None], [labels[i] for i in own]
    np.fill_diagonal(matrix, 1.0)
    return pd.DataFrame(matrix, names, names)


def sample(learned: Learned, beliefs: Belief, n: int, seed: int) -> Values:
    """Draws of the latents, and of any params that are uncertain, led by (draw, task)."""
    require_count("n", n)
    program = learned.program
    size = n * (program.size + program.params.size * (not has_network(program)) + 1)
    require_drawable(size * len(jax.tree.leaves(beliefs)[0]))

    def parts() -> Iterator[tuple[slice, Values]]:
        for batch in batches(n, _BATCH_NUMBERS * n // size, seed):
            compiled = partial(_sample, learned.on_device, batch.size, batch.seed)
            found = learned.map_beliefs(compiled, beliefs, size // n * batch.size)
            used = take(found, np.s_[:, : batch.used])
            yield batch.place, jax.tree.map(lambda x: x.swapaxes(0, 1), used)

    drawn = collect(parts(), n)
    reported, fixed = _report(learned, learned.estimates | drawn), _shared_names(learned, drawn)
    return {name: value for name, value in reported.items() if name not in fixed}


def _shared_names(learned: Learned, without: Container[str] = ()) -> list[str]:
    """What the user calls the shared sites."""
    sites = learned.program.params | learned.estimates
    return learned.schema.shared_names(name for name in sites if name not in without)


def _report(learned: Learned, values: Values) -> Values:
    """In the model's own order, which `jit` loses."""
    sites = learned.program.latents | learned.program.params
    return learned.schema.report({name: values[name] for name in sites if name in values} | values)


def by_component(name: str, values: np.ndarray, lead: int = 1) -> dict[str, np.ndarray]:
    """Each number past the `lead` axes, under a label such as `name[0]`."""
    places = np.ndindex(values.shape[lead:])
    return {f"{name}{list(at) if at else ''}": values[..., *at] for at in places}


def scalars(learned: Learned, atoms: Atoms) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Labels, and the weights and values of a chunk's atoms as (task, scalar, atom) arrays."""
    atoms, lead, shared = jax.device_get(atoms), atoms.log_weights.shape, {*_shared_names(learned)}
    params = jax.tree.map(lambda leaf: np.broadcast_to(leaf, lead + leaf.shape), learned.estimates)
    found: dict[str, np.ndarray] = {}
    for name, value in _report(learned, params | atoms.values).items():
        if isinstance(value, np.ndarray) and not (name in shared and value[0, 0].size > _LISTED):
            found |= by_component(name, value, lead=2)
    values = np.array([*found.values()], float).reshape(-1, *lead).swapaxes(0, 1)
    weights = np.exp(atoms.log_weights, dtype=float)[:, None]
    return list(found), weights / weights.sum(axis=2, keepdims=True), values


@jit()
@partial(jax.vmap, in_axes=(None, 0))
def _atoms(fit: Fit, belief: Belief) -> Atoms:
    log_weights, values = fit.predictor(belief).atoms(jax.random.key(0))
    return Atoms(log_weights, with_derived(fit, values))


def with_derived(fit: Fit, values: Values) -> Values:
    if not fit.program.analysis.derived or not values:
        return values
    shared = fit.program.params.constrain(fit.params)
    return values | jax.vmap(lambda point: deterministic(fit.program, shared | point))(values)


@jit(1)
def _sample(fit: Fit, n: int, seed: int, beliefs: Belief, tasks: Array) -> Values:
    def one(belief: Belief, task: Array) -> Values:
        key = jax.random.fold_in(jax.random.key(seed), task)
        return with_derived(fit, fit.predictor(belief).draw(key, common_key(seed), n))

    return jax.vmap(one)(beliefs, tasks)
