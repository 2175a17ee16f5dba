"""Which parts of a written prior the data cannot tell from the params.

In `mu + tau * z`, a change in the mean or SD of `z` is undone by one in `mu` or `tau`. Every row's
score in the one is then the same multiple of its score in the other. So such a symmetry is a null
vector of the scores' Gram matrix, however the model is written.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import qr

from ..data.tasks import Ragged, Rows
from ..errors import listing
from ..model.program import Program, has_network
from ..model.structure import Linear, linear_structure, roughness
from ..model.written import Written, written_gaussian
from ..runtime.devices import agreed, epsilon, total
from .gaussians import FULL_RANK
from .mixed.marginal import MAX_HESSIAN
from .pooling import ROWS, fit_pooled, pooled_derivatives, sample_rows
from .training import Confounding

_SPREAD = 0.3  # of the latents at which scores are taken, in units of one row's information


def confounding(program: Program, tasks: Ragged, phi: np.ndarray) -> Confounding:
    if not _may_be_confounded(program):
        return Confounding()
    size, rows = program.size, sample_rows(tasks, ROWS)
    written = written_gaussian(program, phi, diagonal=True)
    fit = fit_pooled(program, rows, written.mean, phi)
    x = np.append(fit.z, fit.params)
    information = np.diag(pooled_derivatives(program, rows, np.zeros(0), x).scatter)[:size]
    spread = _SPREAD * (np.nan_to_num(information) / rows.weights.sum() + written.root**-2) ** -0.5
    gram, random = np.zeros((size + len(x),) * 2), np.random.default_rng(0)
    every_row = () if tasks.series else tasks.rows.blocks(ROWS)
    # More values of the latents, or more rows, can only break a symmetry. Most models have none.
    for blocks in ([rows] * 3, [rows] * (2 * size + 5), every_row):
        each = (_gram(program, x, spread * random.normal(size=size), block) for block in blocks)
        gram += total(sum(each, 0 * gram))
        if not agreed(np.array(len(_symmetries(gram, np.ones(2 * size, bool))))):
            return Confounding()
    return _to_keep(program, agreed(gram), written, fit.z)


def notes(program: Program, found: Confounding) -> Iterator[str]:
    """For `info["notes"]`."""
    labels = [label for name, site in program.latents.items() for label in site.free_labels(name)]
    if found.latents:
        yield (
            f"The data cannot tell the SD of {listing(found.latents)} from the shared values, so "
            "the whole written prior is kept there."
        )
    if found.means:
        yield (
            f"The data cannot tell the mean of {listing(labels[i] for i in found.places(program))} "
            "from the shared values, so the written mean is kept there."
        )


def _may_be_confounded(program: Program) -> bool:
    """A network's weights have no meaning of their own, and a ready model is identified."""
    if program.traits.standardised or program.latents.discrete or roughness(program):
        return False
    if not (0 < program.size <= FULL_RANK and 0 < program.params.size <= MAX_HESSIAN):
        return False
    linear = linear_structure(program)
    only_noise = isinstance(linear, Linear) and linear.fixed and linear.noise is None
    return not (only_noise or (has_network(program) and not program.params.sampled))


def _gram(program: Program, x: np.ndarray, gaps: np.ndarray, rows: Rows) -> np.ndarray:
    """Of the scores in the latents' shifts, their stretches and the params, `gaps` from `x`."""
    size, params = len(gaps), len(x) - len(gaps)
    found = pooled_derivatives(program, rows, np.zeros(0), x + np.pad(gaps, (0, params))).scatter
    columns, factors = np.r_[:size, : len(x)], np.r_[np.ones(size), gaps, np.ones(params)]
    gram = np.asarray(found, float)[np.ix_(columns, columns)] * factors * factors[:, None]
    return gram if np.isfinite(gram).all() else np.zeros_like(gram)


def _null_space(gram: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Orthonormal rows, in units in which every column of scores has length 1."""
    among = among & (np.diag(gram) > 0)
    lengths = np.sqrt(np.diag(gram)[among])
    values, vectors = np.linalg.eigh(gram[np.ix_(among, among)] / lengths / lengths[:, None])
    found = np.zeros((len(values), len(gram)))
    found[:, among] = vectors.T
    return found[values < 300 * epsilon() * values.max(initial=0)]


def _symmetries(gram: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The null vectors that join params to the shifts and stretches `among`, as rows."""
    params = np.arange(len(gram)) >= len(among)
    latents = np.pad(among, (0, params.sum()))
    found = _null_space(gram, latents | params)
    for alone in (_null_space(gram, latents), _null_space(gram, params)):
        found = found - found @ alone.T @ alone
    _, lengths, rows = np.linalg.svd(found, full_matrices=False)
    return rows[lengths > 0.5]


def _involved(symmetries: np.ndarray) -> np.ndarray:
    return np.linalg.norm(symmetries, axis=0) > epsilon() ** (1 / 3)


def _to_keep(program: Program, gram: np.ndarray, written: Written, z: np.ndarray) -> Confounding:
    """A latent keeps its whole prior if its scale is confounded, and either its mean is too or it
    is written as standard. Any other symmetry is broken by keeping one written mean.
    """
    size, sites = program.size, program.latents | program.params
    places = [(name, i) for name, site in sites.items() for i in range(site.size)]
    owner = np.array([name for name, _ in places])
    involved = _involved(_symmetries(gram, np.ones(2 * size, bool)))
    shifted = _involved(_symmetries(gram, np.arange(2 * size) < size))[:size]
    standard = (np.abs(written.mean) < 0.2) & (np.abs(written.root - 1) < 0.2)
    whole = involved[size : 2 * size] & (shifted | standard)
    latents = tuple(
        k for k in program.latents if k in owner[:size][whole] and k not in program.latents.kept
    )
    free = ~np.isin(owner[:size], [*latents, *program.latents.kept])
    # A stretch about zero moves a mean unless that is zero, so keeping the mean breaks it too.
    lengths = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    rest = _symmetries(gram, np.tile(free, 2)) / lengths
    moves = rest[:, :size] + rest[:, size : 2 * size] * (written.mean - z)
    r, pivots = qr(moves * lengths[:size], mode="r", pivoting=True) if len(moves) else (moves, [])
    held = [i for i, pivot in zip(pivots, np.diag(r)) if abs(pivot) > epsilon() ** (1 / 3)]
    means = tuple((*place, float(written.mean[i])) for i, place in enumerate(places) if i in held)
    scaling = _involved(_symmetries(gram, np.tile(~free, 2)))
    params = owner[size:][scaling[2 * size :]] if scaling[size : 2 * size].any() else []
    return Confounding(latents, means, tuple(dict.fromkeys(map(str, params))))
