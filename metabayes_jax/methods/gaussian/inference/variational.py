"""One task's variational posterior, by SVI with a NumPyro autoguide in whitened coordinates."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value
from numpyro.infer.util import log_density
from numpyro.primitives import Message
from optax import GradientTransformation, OptState

from ....data.tasks import Rows
from ....distributions import plain
from ....fitting.gaussians import Gaussians, scale
from ....fitting.mixed.factors import FEW_PARAMS, whitened_density
from ....kernels.axes import AnyArray
from ....kernels.descent import descend
from ....kernels.multistart import Density
from ....kernels.newton import find_mode
from ....model.likelihood import task_log_likelihood
from ....model.program import Program
from ....model.series import map_points
from ....model.sites import Values, tracing
from ....model.structure import roughness
from ....model.written import log_kept_ratio
from ...results import Adapted
from ..prior import GaussianPrior
from . import modes
from .belief import GaussianBelief, conflict, needs_written
from .importance import POOR, effective_size

_RATE = 0.1
_ADAM_EPS = 0.3  # large, or Adam would amplify the gradient noise of a converged guide
_MOMENT_DRAWS = 1024
_MEAN_FIELD = (autoguide.AutoNormal, autoguide.AutoDiagonalNormal, autoguide.AutoDelta)
_GAUSSIANS = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_SITE = "x"
_CHECKED_PAIRS = 16
_STATIONARY = (0.5, 0.6)  # the most gradient in a mean and in a log-scale
QUADRATURE = (128, 8)  # points for a full-rank guide, and for a diagonal one
_POOR_FIT = 0.05  # the SD of the log importance ratios, past which a guide is not Gaussian enough
_CURVED = 0.4  # likewise, past which particles replace it

Guide = Callable[..., autoguide.AutoGuide]  # the class, or a partial of it
_Carry = tuple[Values, OptState, Array]


@dataclass(frozen=True)
class GuideFit:
    """The options of SVI. None takes the default guide or optimiser."""

    guide: Guide | None
    optimizer: GradientTransformation | None
    steps: int

    @property
    def guide_class(self) -> object:
        return getattr(self.guide, "func", self.guide)  # a partial sets the guide's own options

    def run(
        self, density: Density, prior_root: Array, start: Array, key: Array
    ) -> tuple[Array, Array]:
        """The mean and root of the guide fitted to `density`, whose prior is standard normal."""
        size, diagonal = len(prior_root), prior_root.ndim == 1
        kind = self.guide or (
            autoguide.AutoNormal if diagonal else autoguide.AutoMultivariateNormal
        )
        unit = jnp.ones(size)
        if not diagonal:
            start, unit = _precondition(density, prior_root, start, self.guide_class in _MEAN_FIELD)

        def model() -> None:
            numpyro.sample(_SITE, dist.Normal(np.zeros(size), 1.0).to_event(1))

        options = {"init_loc_fn": init_to_value(values={_SITE: jnp.zeros(size)})}
        if "init_scale" in inspect.signature(kind).parameters:
            options["init_scale"] = 1.0
        # Built here, under vmap: a guide remembers its first trace, and cannot be shared.
        guide = kind(model, **options)
        loss = partial(
            _negative_elbo, lambda x: density(start + scale(unit, x)), guide, 1 if diagonal else 4
        )
        with tracing():
            mean, root = _guide_moments(guide, self._optimised(guide, loss, key), key, diagonal)
        return start + scale(unit, mean), scale(unit, root)

    def _optimised(
        self, guide: autoguide.AutoGuide, loss: Callable[[Values, Array], Array], key: Array
    ) -> Values:
        """The guide's params, as by `SVI.stable_update`, which gives a line search too little."""
        optimizer = self.optimizer or optax.adam(
            optax.cosine_decay_schedule(_RATE, self.steps), b2=0.95, eps=_ADAM_EPS
        )
        svi = SVI(guide.model, guide, optimizer, Trace_ELBO())  # for the params and their bounds

        def step(carry: _Carry, _: None) -> tuple[_Carry, None]:
            params, state, key = carry
            key, now = jax.random.split(key)

            def loss_now(params: Values) -> Array:
                return loss(svi.constrain_fn(params), now)

            value, gradient = jax.value_and_grad(loss_now)(params)
            moved = descend(optimizer.update, loss_now, value, gradient, params, state)
            finite = jnp.isfinite(value + optax.tree.norm(gradient))
            params, state = optax.tree.where(finite, moved, (params, state))
            return (params, state, key), None

        first = svi.init(key)
        params = svi.optim.get_params(first.optim_state)
        start = params, optimizer.init(params), first.rng_key
        (params, _, _), _ = jax.lax.scan(step, start, length=self.steps)
        return svi.constrain_fn(params)


def _precondition(
    density: Density, prior_root: Array, start: Array, mean_field: bool
) -> tuple[Array, Array]:
    """The Laplace approximation. For a mean-field guide, it keeps the model's own axes."""
    mode = find_mode(density, start)
    factor = jnp.linalg.cholesky(mode.covariance)
    if mean_field:
        whiten = jnp.linalg.inv(prior_root)
        factor = whiten / jnp.linalg.norm(jnp.linalg.solve(factor, whiten), axis=0)
    return mode.position, factor


def _negative_elbo(
    density: Density, guide: autoguide.AutoGuide, particles: int, params: Values, key: Array
) -> Array:
    """For a Gaussian guide the score term, which is pure noise, is left out."""

    def one(key: Array) -> Array:
        log_q, trace = log_density(handlers.seed(guide, key), (), {}, params)
        if site := _gaussian_site(trace):
            log_q = jax.lax.stop_gradient(site["fn"]).log_prob(site["value"]).sum()
        return log_q - density(trace[_SITE]["value"])

    return jax.vmap(one)(jax.random.split(key, particles)).mean()


def _gaussian_site(trace: dict[str, Message]) -> Message | None:
    """The guide's one source of randomness, if it is the Gaussian over the latents."""
    sites = [
        s for s in trace.values() if s["type"] == "sample" and not isinstance(s["fn"], dist.Delta)
    ]
    return sites[0] if len(sites) == 1 and isinstance(plain(sites[0]["fn"]), _GAUSSIANS) else None


def _guide_moments(
    guide: autoguide.AutoGuide, params: Values, key: Array, diagonal: bool
) -> tuple[Array, Array]:
    def trace(key: Array) -> dict[str, Message]:
        return handlers.trace(handlers.substitute(handlers.seed(guide, key), params)).get_trace()

    if site := _gaussian_site(trace(key)):
        fn = plain(site["fn"])
        if diagonal:
            return fn.mean, jnp.sqrt(fn.variance)
        return fn.mean, jnp.diag(fn.scale) if isinstance(fn, dist.Normal) else fn.scale_tril
    draws = jax.vmap(lambda key: trace(key)[_SITE]["value"])(jax.random.split(key, _MOMENT_DRAWS))
    floor = 1e-6  # a point guide, which an older file may have, has no spread at all
    if diagonal:
        return draws.mean(axis=0), jnp.sqrt(draws.var(axis=0) + floor)
    covariance = jnp.atleast_2d(jnp.cov(draws.T)) + floor * jnp.eye(draws.shape[1])
    return draws.mean(axis=0), jnp.linalg.cholesky(covariance)


class FittedGuide(NamedTuple):
    """A task's guide under one Gaussian of the prior, in that Gaussian's whitened coordinates.

    Attributes:
        log_evidence: By importance sampling from the guide; the ELBO for a diagonal one.
        ratio_sd: Of the log importance ratios, which is 0 for an exact guide.
        stationary: Whether SVI has reached an optimum.
        poor: Whether the default guide's effective sample size is too low. It is False for a
            user's guide, which may be narrow on purpose.
    """

    mean: Array
    root: Array
    elbo: Array
    log_evidence: Array
    ratio_sd: Array
    log_importance: Array
    stationary: Array
    poor: Array


class Expectations(NamedTuple):
    """The result of the E step, led by (task, component).

    Attributes:
        gradient, curvature: Of the expected log-likelihood in `phi`.
        in_latents: Its gradient and curvature in the latents, where the guide is standard normal.
        mixed: The derivative of that gradient in `phi`.
        failed: Whether the guide is not at an optimum, or is a poor fit.
    """

    elbo: AnyArray
    mean: AnyArray
    root: AnyArray
    gradient: AnyArray
    curvature: AnyArray | None
    in_latents: tuple[AnyArray, AnyArray] | None
    mixed: AnyArray | None
    failed: AnyArray


def posterior(
    svi: GuideFit, program: Program, prior: GaussianPrior, rows: Rows, key: Array
) -> Adapted:
    flat = prior.flat()
    search = modes.search_under(program, prior, rows)

    def fitted(*gaussian: Array) -> FittedGuide:
        start = jnp.zeros(program.size) if search is None else search.start(*gaussian[:2])
        density = whitened_density(program, rows, *gaussian, written=prior.written)
        return _fit_guide(svi, program, rows, key, density, gaussian[1], start)

    guides = prior.map(fitted)
    finite = jnp.isfinite(guides.elbo)
    joint = jnp.where(finite, flat.log_weights + guides.elbo, -jnp.inf)
    evidence = jnp.where(finite, flat.log_weights + guides.log_evidence, -jnp.inf)
    mean, root = jnp.nan_to_num(guides.mean), jnp.nan_to_num(guides.root)
    moved = flat.mean + jax.vmap(scale)(flat.root, mean)
    found = Gaussians(joint - logsumexp(joint), moved, jax.vmap(scale)(flat.root, root))
    if not prior.written and not program.latents.kept:
        # With no rows the answer is known, whatever the guide.
        found = jax.tree.map(partial(jnp.where, rows.real.any()), found, flat)
    from_written = needs_written(program, prior, rows, ~(guides.ratio_sd[0] < _POOR_FIT))
    importance = None if flat.diagonal else guides.log_importance[jnp.argmax(joint)]
    flags = {
        "impossible": ~finite.any(),
        "unconverged": rows.real.any() & (jax.nn.softmax(joint) @ guides.stationary < 0.5),
        "poor sample": rows.real.any() & (jax.nn.softmax(joint) @ guides.poor > 0.5),
        "conflict": conflict(prior, found.log_weights, (mean**2).sum(axis=1)),
    }
    belief = GaussianBelief(*prior.split(found), importance, from_written)
    adapted = Adapted(belief, logsumexp(evidence), flags)
    if search is None:
        return adapted
    # On a ridge the ELBO favours a guide far too narrow. A kink would spoil the particles too.
    replaceable = svi.guide is None and not roughness(program)
    curved = replaceable & (jax.nn.softmax(joint) @ jnp.nan_to_num(guides.ratio_sd) > _CURVED)
    return modes.flag_several_modes(adapted, search, prior, curved)


def expectations(
    svi: GuideFit, program: Program, rows: Rows, key: Array, mean: Array, root: Array, phi: Array
) -> Expectations:
    density = whitened_density(program, rows, mean, root, phi)
    guide = _fit_guide(svi, program, rows, key, density, root, jnp.zeros(program.size))
    centre, factor = mean + scale(root, guide.mean), scale(root, guide.root)
    found = expectations_under(program, rows, key, centre, factor, phi, guide.elbo)
    return found._replace(failed=guide.poor | ~guide.stationary)


def expectations_under(
    program: Program, rows: Rows, key: Array, centre: Array, factor: Array, phi: Array, elbo: Array
) -> Expectations:
    """Given the mean and root of a task's posterior."""
    z, standard, weights = _quadrature(centre, factor, key)

    def likelihoods(z: Array, phi: Array) -> Array:
        def one(z: Array) -> Array:
            likelihood = task_log_likelihood(program, program.values(z, phi), rows)
            return likelihood + log_kept_ratio(program, z, phi)

        return map_points(program, rows, one, z)

    def expected(z: Array, phi: Array) -> Array:
        return weights @ likelihoods(z, phi)

    scores, gradient = jax.grad(expected, (0, 1))(z, phi)
    curvature = -jax.hessian(expected, 1)(z, phi) if 0 < len(phi) <= FEW_PARAMS else None
    # By Stein's lemma, gradients alone give the mean curvature, even across a kink.
    stein = None if factor.ndim == 1 else (scores.sum(0) @ factor, -standard.T @ scores @ factor)
    mixed = None
    if stein is not None and curvature is not None:
        mixed = standard.T * weights @ jax.jacfwd(likelihoods, 1)(z, phi)
    return Expectations(elbo, centre, factor, gradient, curvature, stein, mixed, jnp.array(False))


def _fit_guide(
    svi: GuideFit,
    program: Program,
    rows: Rows,
    key: Array,
    density: Density,
    prior_root: Array,
    start: Array,
) -> FittedGuide:
    mean, root = svi.run(density, prior_root, start, key)
    (u, standard, weights), diagonal = _quadrature(mean, root, key), root.ndim == 1
    log_det = jnp.log(root).sum() if diagonal else jnp.linalg.slogdet(root)[1]
    densities = map_points(program, rows, density, u) + log_det
    elbo, ratios = weights @ densities + program.size / 2, densities + (standard**2).sum(1) / 2
    ratio_sd = jnp.sqrt(weights @ (ratios - weights @ ratios) ** 2)
    evidence = elbo if diagonal else logsumexp(ratios, b=weights)
    importance = ratios + jnp.log(weights) - evidence
    poor = ~(effective_size(importance) > POOR) & (svi.guide is None and not diagonal)
    stationary = _is_stationary(program, rows, density, mean, root, key)
    return FittedGuide(mean, root, elbo, evidence, ratio_sd, importance, stationary, poor)


def _is_stationary(
    program: Program, rows: Rows, density: Density, mean: Array, root: Array, key: Array
) -> Array:
    """Whether the ELBO's gradient is near zero, in the guide's mean and in its scales.

    The guide's own units are used, so the first is about its distance from the optimum in SDs. A
    diagonal guide has few points: products of two independent halves then cancel their noise.
    """
    diagonal, size = root.ndim == 1, program.size
    standard, weights = _quadrature(mean, root, key)[1:]
    if diagonal:
        half = jax.random.normal(key, (_CHECKED_PAIRS, size), mean.dtype)
        standard = jnp.stack([half, -half], axis=1).reshape(-1, size)
    slope = jax.grad(lambda x: density(mean + scale(root, x)))
    slopes = map_points(program, rows, slope, standard)
    # By Stein's lemma the second is 1 less the mean curvature.
    gradients = jnp.stack([slopes, (slopes + standard) * standard], axis=1)
    if diagonal:
        squares = gradients.reshape(2, -1, 2, size).mean(axis=1).prod(axis=0).mean(axis=1)
    else:
        squares = (jnp.tensordot(weights, gradients, 1) ** 2).max(axis=1)
    return (squares < jnp.array(_STATIONARY) ** 2).all()


def _quadrature(mean: Array, root: Array, key: Array) -> tuple[Array, Array, Array]:
    """Points of a Gaussian, their standard positions and their weights."""
    gaussian = Gaussians.single(mean, root)
    which, standard, log_weights = gaussian.points(QUADRATURE[root.ndim == 1])
    if root.ndim == 1:  # so few points must at least change from step to step
        standard *= jax.random.rademacher(key, mean.shape, mean.dtype)
    return gaussian.at(which, standard), standard, jnp.exp(log_weights)
