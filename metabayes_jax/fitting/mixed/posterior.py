"""The posterior of the prior's own parameters: a few draws to adapt under, and many to report."""

from typing import NamedTuple

import numpy as np

from ...model.program import Program
from ..gaussians import Gaussians, PosteriorSample
from ..matrices import definite_inverse, upper_root
from ..training import Confounding
from . import resampling
from .marginal import MarginalLikelihood

_ASYMPTOTIC = 200  # tasks, past which the posterior of `theta` is taken to be Gaussian
_SAMPLED_ROWS = 50_000  # likewise
_SAMPLE, _SAMPLE_NUMBERS = 1024, 2**20
_MOST_DRAWS = 128
_EFFECTIVE_SIZE = (256, 1024)  # the least and most that importance sampling aims at
_WORK = 2**20  # between those: the effective size times the rows and the latents
_SOLVER_COST = 64


class ParameterDraws(NamedTuple):
    """Draws from the posterior of `theta`.

    Attributes:
        sample: Many, for reports.
        body, params, effects: Under a few, the prior's components, `phi` and the attributes'
            effects. Each is None if there are no such draws, or nothing to draw.
    """

    sample: PosteriorSample
    body: Gaussians | None = None
    params: np.ndarray | None = None
    effects: np.ndarray | None = None


@np.errstate(all="ignore")
def sample_posterior(
    program: Program,
    likelihood: MarginalLikelihood,
    mode: np.ndarray,
    draws: int,
    confounding: Confounding,
) -> ParameterDraws:
    """Draw `theta` from its posterior, whose maximum is `mode`.

    `draws` is how many to adapt under, and may be 0. Many tasks lower it, and many slopes raise it.
    """
    layout, scaling = likelihood.layout, likelihood.scaling
    slopes = _slopes(program, confounding)[: len(scaling.params)]
    if draws:
        draws = draws if likelihood.tasks <= _ASYMPTOTIC else min(draws, 16)
        # A task's posterior is regressed on the slopes, which takes more draws than those.
        needed = 2 ** int(slopes.sum() * 4 / 3).bit_length()
        draws = max(draws, needed) if needed <= _MOST_DRAWS else draws
    numbers = layout.components * (layout.size + layout.kept_size) ** 2
    room = 2 ** (max(_SAMPLE_NUMBERS // max(numbers, 1), 1).bit_length() - 1)
    few, many = _thetas(program, likelihood, mode, draws, max(min(room, _SAMPLE), draws, 2))
    components, phis = layout.gaussians(scaling, many)
    means = np.einsum("dc,dck->dk", np.exp(components.log_weights), components.mean)
    along = np.where(
        slopes, np.diag(slopes), resampling.projection(phis * slopes) @ (phis - phis.mean(0))
    )
    sample = PosteriorSample(
        components, phis, along, resampling.projection(phis) @ (means - means.mean(0))
    )
    sample = sample._replace(effects=_effects(likelihood, many))
    if not draws:
        return ParameterDraws(sample)
    body, phis = layout.gaussians(scaling, few)
    body = body._replace(log_weights=body.log_weights - np.log(draws))
    if phis.size and slopes.sum() * 4 / 3 < draws:
        sample = sample._replace(projection=resampling.projection(phis * slopes))
    return ParameterDraws(sample, body, phis if phis.size else None, _effects(likelihood, few))


def _effects(likelihood: MarginalLikelihood, thetas: np.ndarray) -> np.ndarray | None:
    """Of any attributes, in the latents' own units."""
    layout, unit = likelihood.layout, likelihood.scaling.unit
    if not layout.attributes:
        return None
    return np.stack([*map(layout.effects, thetas)]) @ unit[:, : layout.size].T


def _slopes(program: Program, confounding: Confounding) -> np.ndarray:
    """Which entries of `phi` are real numbers that are no part of a latent's prior."""
    parents = (program.analysis.sources("prior", name, "site") for name in program.latents.kept)
    in_priors = program.params.among({*confounding.params}.union(*parents))
    return ~(program.params.constrained | in_priors)


def _thetas(
    program: Program, likelihood: MarginalLikelihood, mode: np.ndarray, few: int, many: int
) -> tuple[np.ndarray, np.ndarray]:
    """Two equally weighted samples, in one order: each of the few is near a run of the many."""
    size, subsample = len(mode), likelihood.for_standard_errors
    curvature = (subsample if subsample.tasks >= 4 * size else likelihood).curvature(mode)
    # Reversed, so that the first axes of the standard coordinates are those of `phi` alone.
    root = upper_root(definite_inverse(curvature), jitter=1e-10)[:, ::-1]
    rows = likelihood.totals(mode).rows
    if program.series and program.series.joint:  # its time is cubic in a task's rows
        rows *= likelihood.scaling.task_size**2
    small = likelihood.tasks <= _ASYMPTOTIC and rows <= _SAMPLED_ROWS
    # After earlier tasks, the errors of resampling would add up from batch to batch.
    small = small and likelihood.scaling.earlier is None
    if few and small and size <= resampling.MAX_DIMENSION:
        cost = rows * program.size * (_SOLVER_COST if program.analysis.has_solver else 1)
        weighted = resampling.importance_sample(
            lambda points: likelihood.log_posteriors(mode + points @ root.T),
            size,
            least=few / 2,
            wanted=np.clip(_WORK / cost, *_EFFECTIVE_SIZE),
        )
        found = resampling.resample_few(*weighted, few), resampling.resample_many(*weighted, many)
    else:
        found = resampling.gaussian_draws(size, max(few, 2)), resampling.gaussian_draws(size, many)
    axes = len(likelihood.scaling.params) or size
    first, second = (
        points[resampling.tree_order(points[:, :axes], np.ones(len(points)), max(few, 1))]
        for points in found
    )
    return mode + first @ root.T, mode + second @ root.T
