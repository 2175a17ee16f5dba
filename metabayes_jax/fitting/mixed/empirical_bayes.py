"""Empirical Bayes: the Gaussian or mixture prior of highest marginal likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, ModelError, warn
from ...kernels.axes import AnyArray
from ...runtime.devices import epsilon
from ...runtime.loop import Control, Run
from ..effects import FIRST_SD, Attributes
from ..gaussians import Effects, Gaussians
from ..matrices import definite_inverse
from ..training import Training
from .earlier import conflict_notes
from .fisher_scoring import FisherScoring
from .hyperprior import Parameterisation, Scaling
from .marginal import MAX_HESSIAN, Evidence, MarginalLikelihood

STEPS, _EM_STEPS = 500, 50
MAX_PARAMS = 4000
_UNCONVERGED = "The fit of the prior did not converge. Check the model, or give it more steps."


class Optimum(NamedTuple):
    """The `theta` that maximises a marginal likelihood, which may have had its scaling revised."""

    likelihood: MarginalLikelihood
    theta: np.ndarray
    effects: Effects | None
    info: dict[str, Any]


def find_optimum(
    likelihood: MarginalLikelihood,
    training: Training,
    fallback: Evidence | None = None,
    mixture: Gaussians | None = None,
    phi: AnyArray | None = None,
) -> Optimum:
    """Start where earlier tasks left it; else at the moments of `mixture` and at `phi`, or
    without them at the pooled fit.

    `fallback` is the same evidence with a more exact gradient, for when the optimiser stalls.
    """
    scaling, layout, steps = likelihood.scaling, likelihood.layout, training.steps or STEPS
    _require_size(layout, len(scaling.params))
    if layout.attributes:
        scaling = scaling._replace(effect_sd=np.full((layout.attributes, layout.size), FIRST_SD))
        likelihood = replace(likelihood, scaling=scaling)
    single = layout._replace(components=1)
    theta = _start(single, scaling, mixture, scaling.params if phi is None else np.asarray(phi))
    with np.errstate(all="ignore"):
        if scaling.earlier is not None:
            theta = scaling.earlier[0]
        elif layout.components > 1 and layout.size:
            theta = _maximise(replace(likelihood, layout=single), theta, steps).carry.position
            theta = _split(likelihood, *single.unpack(scaling, theta)[1:])
        result = _maximise(likelihood, theta, steps, training)
        if fallback and not result.converged and len(result.objective) < steps:
            again = replace(likelihood, evidence=fallback)
            return find_optimum(again, replace(training, checkpoint=None))
        effects = None
        if training.attributes and not training.earlier:
            likelihood, result = _shrink(likelihood, result, training.attributes, steps)
        theta = result.carry.position
        if training.attributes:
            effects = _effects(likelihood, theta, training.attributes)
        if effects and training.earlier and training.earlier.effects:
            effects = effects._replace(unseen=training.earlier.effects.unseen)
        totals = likelihood.totals(theta)
    ratio = float(max(totals.variance_ratio / totals.rows, 0))
    if ratio > epsilon() ** -0.75:
        raise collapsed_noise()
    info = result.info()
    info |= {"log_evidence": float(totals.log_evidence), "variance_ratio": ratio}
    variances = np.linalg.svd(layout.unpack(scaling, theta)[2], compute_uv=False) ** 2
    least = variances.min(axis=1, initial=np.inf) * ratio * scaling.task_size
    if not layout.calibrate and (least <= 1e-5 * variances.sum(axis=1)).any():
        info["notes"] = [
            "The prior is at the boundary: in some direction the tasks do not differ at all. "
            "Intervals will be too narrow there; calibrate=True allows for that."
        ]
    if scaling.earlier is not None:
        distance = -2 * likelihood.log_hyperprior(theta)[0]
        info["notes"] = [*info.get("notes", []), *conflict_notes(distance, len(theta))]
    return Optimum(likelihood, theta, effects, info)


def warn_if_unconverged(info: dict[str, Any], training: Training) -> None:
    """A fit whose steps the user has limited may be meant to stop early."""
    if not info["converged"] and training.steps is None:
        warn(_UNCONVERGED)


def _require_size(layout: Parameterisation, params: int) -> None:
    if params > MAX_PARAMS:
        raise ModelError(
            f"The model has {params:,} shared parameters; this method takes {MAX_PARAMS:,}. "
            "Use Variational."
        )
    if layout.attributes and layout.length + params > MAX_HESSIAN:
        raise ModelError(
            f"The attributes make {layout.attributes * layout.size:,} effects, one for each column "
            f"or level and each latent. The prior may have {MAX_HESSIAN} parameters in all."
        )


def _start(
    single: Parameterisation, scaling: Scaling, mixture: Gaussians | None, phi: np.ndarray
) -> np.ndarray:
    """The first `theta`, for a prior of one component."""
    size = single.size
    if mixture is None:
        return single.pack(scaling, np.zeros((1, size)), 0.5 * np.eye(size)[None], phi)
    mean, root = mixture.moments()
    gap = mean - scaling.origin - scaling.shifts(np.zeros((1, size)), phi)[0]
    white = np.linalg.solve(scaling.unit, np.column_stack([gap, root]))[:size]
    factor = np.linalg.cholesky(white[:, 1:] @ white[:, 1:].T + 1e-4 * np.eye(size))
    return single.pack(scaling, white[None, :, 0], factor[None], phi)


def _shrink(
    likelihood: MarginalLikelihood, result: Run, attributes: Attributes, steps: int
) -> tuple[MarginalLikelihood, Run]:
    """Estimate the effects' prior SDs under Laplace's approximation, and fit again with those."""
    layout, theta, at = likelihood.layout, result.carry.position, likelihood.layout.of_effects
    sd, effects = np.full((layout.attributes, layout.size), FIRST_SD), layout.effects(theta).ravel()
    precision = definite_inverse(definite_inverse(likelihood.curvature(theta))[at, at])
    information, score = precision - np.diag(sd.ravel() ** -2.0), precision @ effects
    for _ in range(_EM_STEPS):
        covariance = definite_inverse(information + np.diag(sd.ravel() ** -2.0))
        sd = attributes.prior_sd(
            (covariance @ score).reshape(sd.shape), covariance, layout.calibrate
        )
    likelihood = replace(likelihood, scaling=likelihood.scaling._replace(effect_sd=sd))
    return likelihood, likelihood.optimiser(reuse_hessian=True).maximise(theta, steps)


def _effects(likelihood: MarginalLikelihood, theta: np.ndarray, attributes: Attributes) -> Effects:
    layout, scaling, at = likelihood.layout, likelihood.scaling, likelihood.layout.of_effects
    assert scaling.effect_sd is not None
    covariance = definite_inverse(likelihood.curvature(theta))[at, at]
    unit = scaling.unit[:, : layout.size]
    return attributes.estimate(layout.effects(theta), covariance, scaling.effect_sd, unit)


def _maximise(
    likelihood: MarginalLikelihood, theta: np.ndarray, steps: int, control: Control | None = None
) -> Run:
    """A large table is first fitted on a subsample, and then by Fisher scoring if it can be."""
    scaling, layout = likelihood.scaling, likelihood.layout
    if scaling.earlier is not None or (subsample := likelihood.subsample) is None:
        return likelihood.optimiser().maximise(theta, steps, control)
    first = replace(replace(subsample, weight=1.0).optimiser(reuse_hessian=True), tolerance=0.5)
    if scaling.log_params.all():
        # Every coordinate is in standard units, so a diagonal guess at the Hessian is enough.
        per_task = np.where(np.arange(len(theta)) < layout.length, 3, 2 * scaling.task_size)
        first = replace(first, curvature=lambda _: np.diag(subsample.tasks * per_task))
    # An SD that the subsample cannot tell from zero may still be positive.
    least_sd = 0.5 * (scaling.task_size**2 * subsample.tasks) ** -0.25
    theta = layout.at_least(first.maximise(theta, steps).carry.position, least_sd)
    plain = layout.components == 1 and not (
        layout.attributes or layout.kept_size or layout.kept_means
    )
    if plain and layout.size and len(theta) <= MAX_HESSIAN:
        return FisherScoring(likelihood, subsample, theta, least_sd).maximise(steps, control)
    optimiser = replace(likelihood.optimiser(reuse_hessian=True), curvature=subsample.curvature)
    return optimiser.maximise(theta, steps, control)


def _split(
    likelihood: MarginalLikelihood, means: np.ndarray, factors: np.ndarray, phi: np.ndarray
) -> np.ndarray:
    """Start a mixture by splitting one Gaussian along the best of its first principal axes."""
    (mean,), (factor,), layout = means, factors, likelihood.layout
    axes, lengths, _ = np.linalg.svd(factor)
    offsets = np.linspace(-1, 1, layout.components)
    floor, ends = (1e-4 * lengths[0] ** 2 + 1e-12) * np.eye(len(mean)), []
    for axis in (axes * lengths).T[:3]:
        narrower = np.linalg.cholesky(factor @ factor.T - 0.8 * np.outer(axis, axis) + floor)
        means = mean + np.outer(0.9 * offsets / offsets.std(), axis)
        start = layout.pack(
            likelihood.scaling, means, np.stack([narrower] * layout.components), phi
        )
        ends.append(_maximise(likelihood, start, 40).carry)
    return max(ends, key=lambda end: end.value).position


def collapsed_noise() -> DataError:
    return DataError(
        "The noise collapsed to zero: the model fits every task exactly, as when the target is "
        "constant within each task. Check the target and task columns, or fix the noise in a "
        "model of your own."
    )
