"""Variational EM: the E step fits each task's guide, and the M step is in closed form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from optax import GradientTransformation, OptState

from ....data.chunks import chunks, map_tasks, preload
from ....data.tasks import Ragged, Rows
from ....errors import DataError, listing, warn
from ....fitting.gaussians import Gaussians
from ....fitting.mixed.empirical_bayes import collapsed_noise, find_optimum, warn_if_unconverged
from ....fitting.mixed.factors import FEW_PARAMS, Factors, principal_axes, semidefinite
from ....fitting.mixed.hyperprior import Parameterisation, Scaling
from ....fitting.mixed.marginal import MarginalLikelihood
from ....fitting.mixed.sampled import KinkedLikelihood, SampledEvidence, with_factors
from ....fitting.separation import log_f, log_f_curvature, log_f_gradient
from ....fitting.training import Training
from ....kernels.axes import AnyArray, take
from ....kernels.descent import descend
from ....model.program import Program
from ....model.structure import roughness
from ....runtime.compilation import jit
from ....runtime.devices import span, total
from ....runtime.loop import Advance, run
from ..inference import variational
from ..inference.variational import Expectations, GuideFit
from ..prior import GaussianPrior
from .em import DAMPING, Sums, first_prior, m_step, newton_step, param_optimizer
from .estimate import Estimate
from .linear import gaussian_evidence, statistics_chunks
from .modes import SEVERAL_MODES, with_all_modes

_FULL_BATCH_STEPS, _STOCHASTIC_STEPS = 500, 100
_POINTS = 32  # of each task's importance sample
_FAILED = 0.2  # the share of the guides that may fail


class _EMState(NamedTuple):
    """`previous` is the prior before the last M step; `stalled` counts steps that gained little."""

    prior: GaussianPrior
    previous: GaussianPrior
    optimizer_state: OptState
    best: float = -np.inf
    stalled: int = 0
    damping: float = DAMPING
    variance_ratio: float = 0.0
    failed: float = 0.0  # the share of the guides


@dataclass(frozen=True)
class VariationalEM:
    """One fit. `scaling` is None for a diagonal prior; `optimizer` is for many params."""

    svi: GuideFit
    program: Program
    training: Training
    scaling: Scaling | None
    calibrate: bool
    batch_size: int
    optimizer: GradientTransformation | None

    def estimate(self, components: int) -> Estimate:
        """With all tasks in each step and few latents, steps are deterministic and converge.

        Otherwise it is stochastic EM, and the second half of the run averages over its steps.
        """
        program, training = self.program, self.training
        start = first_prior(program, training, self.scaling, components, self.calibrate)
        newton = program.params.size <= FEW_PARAMS
        full_batch = self.batch_size == training.n_tasks and self.scaling is not None and newton
        steps = training.steps or (_FULL_BATCH_STEPS if full_batch else _STOCHASTIC_STEPS)
        if training.earlier:  # EM would forget them, so its one step only tries the guides
            steps = 1
        optimizer = self.optimizer or param_optimizer(steps)
        iterate = _EMState(start, start, () if newton else optimizer.init(start.params))
        result = run(partial(self._step, full_batch, steps, optimizer), iterate, steps, training)
        info = result.info() | {"log_evidence": float(result.objective[-1])}
        if not full_batch:
            early, late = np.array_split(result.objective[-max(steps // 2, 2) :], 2)
            error = np.sqrt(early.var() / len(early) + late.var() / len(late)) if steps > 7 else 0
            info["converged"] = bool(steps > 7 and late.mean() - early.mean() < 3 * error)
        prior, failed = result.carry.prior, float(result.carry.failed)
        if training.earlier:
            prior, info["converged"] = start, True
        if self.scaling is None:
            estimate = Estimate(prior, info, prior.body.root[0, 0])
        else:
            info |= {"variance_ratio": max(float(result.carry.variance_ratio), 0)}
            first = Estimate(prior, info | {"coefficients": program.size}, self.scaling.unit)
            estimate = self._refined(first, self.scaling, components)
        if not full_batch and estimate.likelihood is None:  # a mini-batch only estimates it
            estimate = estimate.with_info(log_evidence=self._elbo(prior))
        # Where the evidence sums over modes, it no longer rests on the guides.
        if failed > _FAILED and SEVERAL_MODES not in estimate.info.get("notes", []):
            warn(
                f"The guides of {failed:.0%} of the tasks did not converge, or fit their "
                "posteriors poorly, so the prior may be off. Give more inner_steps, or use Laplace "
                "or Grid."
            )
            return estimate.with_info(converged=False)
        warn_if_unconverged(estimate.info, training)
        return estimate

    def _refined(self, estimate: Estimate, scaling: Scaling, components: int) -> Estimate:
        """With a marginal likelihood if one is needed, and with any modes that EM overlooked."""
        program, training = self.program, self.training
        layout = Parameterisation.of(program, training, components, self.calibrate)
        kind = KinkedLikelihood if roughness(program) else MarginalLikelihood
        evidence = SampledEvidence.of(program, _POINTS)
        parts = preload(training.with_attributes(chunks(training.tasks, 4 * evidence.points)))
        of_rows = kind(evidence, parts, scaling, layout, True)
        if self.calibrate or training.attributes or training.earlier or layout.kept_means:
            estimate = self._with_likelihood(estimate, of_rows)
        few = program.params.size <= FEW_PARAMS
        return with_all_modes(program, training, of_rows, estimate) if few else estimate

    def _step(
        self,
        full_batch: bool,
        steps: int,
        optimizer: GradientTransformation,
        at: _EMState,
        done: int,
        left: int,
    ) -> Advance:
        tasks, seed, prior = self.training.tasks, self.training.seed, at.prior
        (first, n), size = span(len(tasks)), self.program.size
        chosen = np.sort(np.random.default_rng((seed, done)).choice(n, self.batch_size, False))
        mine = chosen[(chosen >= first) & (chosen < first + len(tasks))] - first
        batch = tasks.take(mine if len(mine) else np.zeros(1, int))

        def sums_at(phi: AnyArray) -> Sums:
            found = self._e_step(prior._replace(params=phi), batch, seed + done * (not full_batch))
            return total(_checked_sums(prior.flat(), take(found, slice(len(mine))), batch))

        sums = sums_at(prior.params)
        share, newton = self.batch_size / n, sums.curvature is not None
        objective, gradient, curvature = sums.elbo / share, sums.gradient, sums.curvature
        scaling = self.scaling if self.calibrate else None
        if curvature is not None and scaling and scaling.contrasts is not None:
            contrasts = scaling.contrasts[size:, size:]
            shift = np.asarray(prior.params) - scaling.params
            objective += log_f(contrasts @ shift)
            gradient = gradient + share * log_f_gradient(contrasts, shift)
            curvature = curvature + share * log_f_curvature(contrasts, shift)
        if full_batch and newton and objective < at.best - 0.1 and at.damping < 1e3:
            # Levenberg-Marquardt: the step on the params overshot, so undo it and damp it more.
            undone = at._replace(prior=at.previous, damping=30 * at.damping, stalled=0)
            return Advance(undone, at.best)
        rate = 1.0 if full_batch else max(done - steps // 2, 1) ** -0.7  # Robbins-Monro
        step, state = np.zeros(0), at.optimizer_state
        if curvature is not None:
            step = newton_step(self.program, gradient, curvature, rate, at.damping)
        elif self.program.params:
            phi, state = _descend_on_host(optimizer, sums_at, sums, self.batch_size, prior, state)
            step = np.asarray(phi - prior.params)
        if (ratio := sums.variance_ratio / sums.rows) > 1e11:
            raise collapsed_noise()
        # Calibration refines the fit, so it need not be as close.
        tolerance = (1e-2 if self.calibrate else 1e-4) * max(n / 50, 1)
        stalled = (at.stalled + 1) * (objective - at.best < tolerance)
        components = m_step(self.program, self.training.confounding, prior.flat(), sums, rate)
        moved = GaussianPrior.of(prior.params + step, components)
        damping = max(at.damping / 2, 1e-4) if full_batch else at.damping
        best, failed = max(objective, at.best), sums.failed / self.batch_size
        following = _EMState(moved, prior, state, best, stalled, damping, ratio, failed)
        return Advance(following, objective, full_batch and stalled >= 3)

    def _elbo(self, prior: GaussianPrior) -> float:
        tasks = self.training.tasks
        found = self._e_step(prior, tasks, self.training.seed)
        return float(total(_checked_sums(prior.flat(), found, tasks)).elbo)

    def _e_step(self, prior: GaussianPrior, tasks: Ragged, seed: int) -> Expectations:
        compiled = partial(_expectations, self.svi, self.program, jax.device_put(prior), seed)
        parts = chunks(tasks, 256, 4 * (prior.body.mean.size + self.program.params.size))
        return map_tasks(lambda chunk: compiled(chunk.rows), parts, len(tasks))

    def _with_likelihood(self, estimate: Estimate, of_rows: MarginalLikelihood) -> Estimate:
        """Approximate each task's likelihood by a Gaussian factor, as in expectation propagation.

        The factors guide an importance sample of the evidence, which the params move too. With no
        params, or a network's that stay fixed, they stand in for the likelihood.
        """
        scaling, phi = of_rows.scaling, estimate.prior.params
        tasks, size, body = self.training.tasks, self.program.size, estimate.prior.flat()
        # The guides are fitted under one Gaussian that covers the mixture, and is not singular.
        centre, root = body.moments()
        white = np.linalg.solve(scaling.unit, root)
        root = scaling.unit @ np.linalg.cholesky(white @ white.T + 0.05 * np.eye(size))
        cover = body._replace(mean=0 * body.mean + centre, root=0 * body.root + root)
        cover = cover.standard_in_last(self.program.latents.kept.size)
        found = self._e_step(GaussianPrior.of(phi, cover), tasks, 0)
        training = replace(self.training, steps=None, checkpoint=None)
        steps_of_em = {name: estimate.info[name] for name in ("objective", "steps")}
        if found.mixed is not None:
            factors = _factors(found, phi)
            parts = [with_factors(part, take(factors, part.places)) for part in of_rows.chunks]
            likelihood = replace(of_rows, chunks=preload(parts))
            mode = Estimate.of(find_optimum(likelihood, training, mixture=body, phi=phi))
            return mode._replace(info=estimate.info | mode.info | steps_of_em)
        statistics = _gaussian_statistics(found, take(cover, 0), tasks.counts, scaling.origin)
        parts = statistics_chunks(statistics, 1)
        parts = [*training.with_attributes(parts, parts[0].rows.shape[1])]
        scaling = scaling.without_params()
        likelihood = MarginalLikelihood(gaussian_evidence, parts, scaling, of_rows.layout)
        mode = Estimate.of(find_optimum(likelihood, training))
        converged = mode.info["converged"] and (estimate.info["converged"] or not phi.size)
        info = estimate.info | mode.info | steps_of_em | {"converged": converged}
        return mode._replace(prior=mode.prior._replace(params=phi), info=info)


@jit(0, 1)
def _expectations(
    svi: GuideFit, program: Program, prior: GaussianPrior, seed: int, chunk: Rows
) -> Expectations:
    one = partial(variational.expectations, svi, program)
    return jax.vmap(lambda rows: prior.map(partial(one, rows, jax.random.key(seed))))(chunk)


def _checked_sums(prior: Gaussians, found: Expectations, tasks: Ragged) -> Sums:
    n, failed = len(found.elbo), ~np.isfinite(found.elbo).any(axis=1)
    if failed.any():
        raise DataError(
            f"SVI failed on task {listing(tasks.ids[:n][failed])}: the likelihood is "
            "zero or undefined near the prior. Check those rows, and the model's priors."
        )
    return Sums.of(prior, found, tasks.counts[:n])


def _descend_on_host(
    optimizer: GradientTransformation,
    sums_at: Callable[[AnyArray], Sums],
    here: Sums,
    n: int,
    prior: GaussianPrior,
    state: OptState,
) -> tuple[AnyArray, OptState]:
    """A step on minus the mean ELBO. A line search runs uncompiled, since it repeats the E step."""

    def value_and_gradient(phi: AnyArray) -> tuple[np.ndarray, np.ndarray]:
        with jax.disable_jit(False):
            sums = sums_at(np.asarray(phi))
        return np.asarray(-sums.elbo / n, phi.dtype), np.asarray(-sums.gradient / n, phi.dtype)

    loss = jax.custom_vjp(lambda phi: value_and_gradient(phi)[0])
    loss.defvjp(value_and_gradient, lambda gradient, weight: (weight * gradient,))
    with jax.disable_jit():
        value, gradient = -here.elbo / n, -here.gradient / n
        return descend(optimizer.update, loss, value, gradient, prior.params, state)


def _factors(found: Expectations, phi: AnyArray) -> Factors:
    """One for each task, and led by the tasks."""
    assert found.in_latents is not None and found.mixed is not None
    gradient, curvature = take(found.in_latents, np.s_[:, :1])
    return Factors(
        mean=found.mean[:, 0],
        whiten=np.linalg.inv(found.root[:, 0]),
        phi=np.tile(phi, (len(gradient), 1)),
        position=np.zeros_like(gradient),
        gradient=gradient,
        curvature=semidefinite(curvature, gradient),
        in_params=found.mixed[:, :1],
        shares=np.ones_like(gradient[..., 0]),
    )


def _gaussian_statistics(
    found: Expectations, prior: Gaussians, sizes: np.ndarray, origin: np.ndarray
) -> np.ndarray:
    """The tasks' Gaussian factors, as flat statistics about `origin`.

    Under the one Gaussian `prior` that they were found with, a factor's evidence is the ELBO.
    """
    assert found.in_latents is not None
    mean, root, gradient, curvature = take((found.mean, found.root, *found.in_latents), np.s_[:, 0])
    values, vectors, slope = principal_axes(curvature, gradient)
    values = np.sqrt(values)
    design = values[..., None] * vectors.mT @ np.linalg.inv(root)
    residual = np.einsum("tij,tj->ti", design, origin - mean) - slope / values
    gap, spread = design @ (prior.mean - origin) + residual, design @ prior.root
    covariance = np.eye(len(origin)) + spread @ spread.mT
    misfit = (gap * np.linalg.solve(covariance, gap[..., None])[..., 0]).sum(axis=1)
    constant = found.elbo[:, 0] + (misfit + np.linalg.slogdet(covariance)[1]) / 2
    design = np.concatenate([design, residual[..., None]], axis=2)
    gram = (design.mT @ design).reshape(len(design), -1).T
    return np.vstack([gram, sizes, constant])
