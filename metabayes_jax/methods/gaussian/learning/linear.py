"""The pooled fit and the evidence of a linear-Gaussian model, from sufficient statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ....data.chunks import Chunk, chunk_length, chunks, preload
from ....data.tasks import Rows
from ....errors import warn
from ....fitting.matrices import definite_inverse, upper_root
from ....fitting.mixed.earlier import continued
from ....fitting.mixed.empirical_bayes import collapsed_noise, find_optimum, warn_if_unconverged
from ....fitting.mixed.hyperprior import PARAM_SCALE, Parameterisation, Scaling
from ....fitting.mixed.marginal import MarginalLikelihood, TaskEvidence
from ....fitting.pooling import pooled_scaling
from ....fitting.training import Training
from ....kernels.axes import AnyArray
from ....kernels.linear import Statistics, in_row_space, nodes
from ....kernels.sweep import integrate
from ....model.likelihood import standardised_design, task_statistics
from ....model.program import Program
from ....model.structure import Linear, linearise
from ....runtime.compilation import jit
from ....runtime.devices import epsilon, gather, shard, span, total
from ....runtime.threads import in_parallel
from .estimate import Estimate

_NOISE_UNIT = 0.5**0.5  # the standard error of the log of a Normal's SD, from one row
_NOISE_MAX_SD = 1.5
_MANY = 16  # coefficients
_FAR = 4.0  # in the log of the noise's variance
FITTING_NODES = 5  # of the quadrature over a noise latent


def estimate_linear(
    program: Program, linear: Linear, training: Training, layout: Parameterisation
) -> Estimate:
    tasks, by_task = training.tasks, linear.noise is not None
    k = program.size - by_task
    widths = sum(math.prod(program.model.arguments[name].shape) for name in program.targets)
    learned = k - program.latents.kept.size
    longest = gather(tasks.sums(tasks.rows.weights).max()).max() * widths
    if linear.learns_noise and longest <= learned and not training.earlier:
        warn(
            f"No task has more rows than its {learned} coefficients, so noise and the spread "
            "between tasks are hard to separate. Treat both estimates with care."
        )
    flat, scaling, dispersion = least_squares(program, linear, training)
    scaling = continued(scaling, layout, training)
    start = _rescaled_noise(program, linear, scaling.params, dispersion)
    short = _are_short(training.task_size * widths, k)
    if linear.fixed and not (training.attributes or short):
        parts = statistics_chunks(flat, FITTING_NODES if by_task else 1)
    else:
        costs = (k + 1) * 4, 0 if short else (k + 1) ** 2 * FITTING_NODES
        parts = preload(training.with_attributes(chunks(tasks, *costs)))
    evidence = LinearEvidence(program, linear)
    likelihood = MarginalLikelihood(evidence, parts, scaling, layout, approximate=by_task)
    fallback = replace(evidence, exact_gradient=True) if by_task else None
    optimum = find_optimum(likelihood, training, fallback, phi=start)
    warn_if_unconverged(optimum.info, training)
    return Estimate.of(optimum).with_info(coefficients=learned)


def least_squares(
    program: Program, linear: Linear, training: Training
) -> tuple[np.ndarray, Scaling, float]:
    """Every task's flat statistics, the scaling from their sum, and its residual variance."""
    tasks, coefficients = training.tasks, linear.coefficients(program.size)
    phi, origin_slope, param_unit = training.params, None, None
    if not (linear.fixed or program.traits.standardised or program.params.constrained.all()):
        # The statistics depend on shared slopes, which may have any origin and units.
        pooled = pooled_scaling(program, training)
        phi, origin_slope, param_unit = pooled.params, pooled.origin_slope, pooled.param_unit
    # Latents that keep their written prior come last. They are standard normal, and are left so.
    k, centre = len(coefficients) - program.latents.kept.size, np.zeros(len(coefficients))
    for refined in (False, True):
        reduce = partial(_flat_statistics, program, linear, centre, phi)
        results = in_parallel(partial(_sized, reduce), chunks(tasks, 4 * (len(centre) + 1)))
        flat = np.hstack([part[:, :size] for size, part in results])
        summed = Statistics.unflatten(total(flat.sum(axis=1, dtype=float)), len(centre))
        gram, count = np.asarray(summed.gram[..., 0]), summed.observed.item()
        covariance = definite_inverse(gram[:k, :k])
        step = np.pad(-covariance @ gram[:k, -1], (0, program.latents.kept.size))
        residual = gram[-1, -1] + gram[-1, :-1] @ step
        # Iterative refinement: far from the centre, the residual is lost in rounding.
        if refined or residual > epsilon() ** 0.25 * gram[-1, -1]:
            break
        centre, first = centre + step, gram[-1, -1]
    exact = refined and residual <= (1e3 * epsilon()) ** 2 * first
    if exact and linear.learns_noise and count > k and not training.earlier:
        raise collapsed_noise()
    dispersion = residual / (count - k) if count > k and not exact else 1.0
    dispersion = dispersion if linear.learns_noise else max(dispersion, 1.0)
    origin, unit = np.zeros(program.size), np.eye(program.size) * _NOISE_UNIT
    origin[:], origin[coefficients] = np.log(dispersion) / 2, centre + step
    learned, kept = np.split(coefficients, [k])
    unit[np.ix_(learned, learned)] = upper_root(covariance * count * dispersion)
    unit[kept, kept] = 1.0
    log_params = program.params.constrained
    scaling = Scaling(
        origin=origin,
        unit=unit,
        max_sd=np.where(program.latents.constrained, _NOISE_MAX_SD / _NOISE_UNIT, np.inf),
        params=phi,
        param_centre=training.params,
        param_scale=np.where(log_params, PARAM_SCALE, np.inf),
        log_params=log_params,
        task_size=count / training.n_tasks,
        centre=centre,
        origin_slope=origin_slope,
        param_unit=param_unit,
    )
    return flat, scaling, dispersion


def _rescaled_noise(
    program: Program, linear: Linear, phi: np.ndarray, dispersion: float
) -> np.ndarray:
    """Where `phi` starts. From a noise that is far off, the first steps would throw the means."""
    if not (linear.fixed and linear.noise is None and len(phi) and abs(np.log(dispersion)) > _FAR):
        return phi
    slope = np.asarray(jax.grad(lambda at: jnp.log(_noise_sd(program, linear, at)))(phi))
    return phi + np.log(dispersion) / 2 * slope / (slope @ slope or 1)


def _noise_sd(program: Program, linear: Linear, phi: AnyArray) -> Array:
    """Of a model whose rows all have the same."""
    centre = jnp.zeros(len(linear.coefficients(program.size)))
    ((_, _, scale, _),) = linearise(program, linear, centre, phi, program.model.example()).values()
    return scale.ravel()[0]


def _are_short(rows: float, coefficients: int) -> bool:
    """Whether tasks are integrated more quickly in the space of their rows."""
    return coefficients >= _MANY and rows <= 0.7 * coefficients


def _sized(reduce: Callable[[Rows], Array], chunk: Chunk) -> tuple[int, Array]:
    return chunk.size, reduce(shard(chunk.rows))


@jit(0, 1)
def _flat_statistics(
    program: Program, linear: Linear, centre: Array, phi: Array, rows: Rows
) -> Array:
    statistics = task_statistics(program, linear, centre, phi, rows)
    return statistics.with_residuals(linear.noise).flatten()


@dataclass(frozen=True)
class LinearEvidence:
    """From a chunk of rows, or of flat statistics if `phi` only rescales those."""

    program: Program
    linear: Linear
    exact_gradient: bool = False

    def __call__(
        self, chunk: Rows | Array, scaling: Scaling, mean: Array, root: Array, phi: Array
    ) -> TaskEvidence:
        program, linear = self.program, self.linear
        assert scaling.centre is not None
        coefficients = linear.coefficients(len(mean))
        centred, noise = mean.at[coefficients].add(-scaling.centre), linear.noise
        if isinstance(chunk, Rows):
            one = partial(standardised_design, program, linear, scaling.centre, phi)
            design, *sums = jax.vmap(one)(chunk)
            if _are_short(design.shape[2], len(coefficients)):
                gram, centred, root, noise = in_row_space(design, centred, root, noise)
            else:
                gram = jnp.moveaxis(design @ design.mT, 0, -1)
            statistics = Statistics(gram, *sums).with_residuals(noise)
        else:
            statistics = Statistics.unflatten(chunk, len(coefficients))
            if program.params:
                now, before = (_noise_sd(program, linear, at) for at in (phi, scaling.params))
                statistics = statistics.rescaled(now / before)
        return linear_evidence(statistics, centred, root, noise, self.exact_gradient)


def gaussian_evidence(
    chunk: Array, scaling: Scaling, mean: Array, root: Array, phi: Array
) -> TaskEvidence:
    """For likelihoods that are Gaussian in `z`, as statistics about the scaling's origin."""
    statistics = Statistics.unflatten(chunk, len(mean))
    return linear_evidence(statistics, mean - scaling.origin, root, None)


def linear_evidence(
    statistics: Statistics,
    mean: Array,
    root: Array,
    noise: int | None,
    exact_gradient: bool = False,
) -> TaskEvidence:
    found = nodes(statistics, mean, root, noise, FITTING_NODES, exact_gradient)
    terms = found.log_weights + integrate(found.quadratic)
    log_evidence = terms[0] if noise is None else logsumexp(terms, axis=0)
    return TaskEvidence(log_evidence, found.variance_ratio, statistics.observed)


def statistics_chunks(flat: np.ndarray, order: int) -> list[Chunk]:
    """Flat statistics in chunks of one length, interleaved so that each is a systematic sample."""
    numbers, n = flat.shape
    length = chunk_length(max(span(n)[1] // jax.process_count(), 32), 4 * numbers * order)
    count = -(-n // length)
    padded = np.zeros((count, numbers, length), flat.dtype)
    places = [np.arange(i, n, count) for i in range(count)]
    for i, index in enumerate(places):
        padded[i, :, : len(index)] = flat[:, i::count]
    return preload(map(Chunk, places, padded), axis=1)
