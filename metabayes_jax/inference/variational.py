"""SVI for one task with a NumPyro autoguide, in coordinates where one learning rate suits all."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array
from numpyro import handlers
from numpyro.infer import ELBO, SVI, autoguide, init_to_value
from numpyro.infer.util import log_density

from ..distributions import plain
from ..errors import ModelError
from ..kernels.newton import find_mode
from ..methods.gaussian import scale
from ..model.sites import tracing

_RATE = 0.1
_CALM = 0.3  # Adam would blow up gradients smaller than this, and so shake a settled guide
_MOMENT_DRAWS = 1024
_MEAN_FIELD = (autoguide.AutoNormal, autoguide.AutoDiagonalNormal, autoguide.AutoDelta)
_POINTS = (autoguide.AutoDelta, autoguide.AutoLaplaceApproximation)
_GAUSSIANS = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_SITE = "x"


def is_guide(guide: Any) -> bool:
    kind = getattr(guide, "func", guide)  # a partial sets the guide's own options
    return isinstance(kind, type) and issubclass(kind, autoguide.AutoGuide)


def require_spread(guide: Any) -> None:
    """Refuse a guide that trains as a point, since a prior is learned from the guides' spread."""
    kind = getattr(guide, "func", guide)
    if kind is not None and issubclass(kind, _POINTS):
        raise ModelError(
            f"The guide {kind.__name__} trains as a single point, so it has no uncertainty to "
            "learn a prior or intervals from. Use mb.Laplace(), or a guide such as AutoNormal."
        )


@dataclass(frozen=True)
class Inference:
    guide: Any
    optimizer: Any
    steps: int
    particles: int

    def run(self, density: Callable[[Array], Array], prior_root: Array, key: Array) -> Any:
        """The mean and root of the guide fitted to `density`, whose prior is standard normal."""
        size, diagonal = len(prior_root), prior_root.ndim == 1
        kind = self.guide or (
            autoguide.AutoNormal if diagonal else autoguide.AutoMultivariateNormal
        )
        start, unit = jnp.zeros(size), jnp.ones(size)
        if not diagonal:
            start, unit = _precondition(
                density, prior_root, getattr(kind, "func", kind) in _MEAN_FIELD
            )

        def model() -> None:
            numpyro.sample(_SITE, dist.Normal(np.zeros(size), 1.0).to_event(1))

        options: dict[str, Any] = {"init_loc_fn": init_to_value(values={_SITE: jnp.zeros(size)})}
        if "init_scale" in inspect.signature(kind).parameters:
            options["init_scale"] = 1.0
        # Built here, under vmap: a guide remembers its first trace, and cannot be shared.
        guide = kind(model, **options)
        loss = _FreeEnergy(lambda x: density(start + scale(unit, x)), self.particles)
        optimizer = self.optimizer or optax.adam(
            optax.cosine_decay_schedule(_RATE, self.steps), b2=0.95, eps=_CALM
        )
        svi = SVI(model, guide, optimizer, loss)
        with tracing():
            fitted, _ = jax.lax.scan(
                lambda s, _: svi.stable_update(s), svi.init(key), length=self.steps
            )
            mean, root = _moments(guide, svi.get_params(fitted), key, diagonal)
        return start + scale(unit, mean), scale(unit, root)


def _precondition(density: Any, prior_root: Array, mean_field: bool) -> tuple[Array, Array]:
    """The Laplace approximation. For a mean-field guide, it keeps the model's own axes."""
    mode = find_mode(density, jnp.zeros(len(prior_root)))
    factor = jnp.linalg.cholesky(mode.covariance)
    if mean_field:
        whiten = jnp.linalg.inv(prior_root)
        factor = whiten / jnp.linalg.norm(jnp.linalg.solve(factor, whiten), axis=0)
    return mode.position, factor


class _FreeEnergy(ELBO):
    """Minus the ELBO. For a Gaussian guide the score term, which is pure noise, is left out."""

    def __init__(self, density: Callable[[Array], Array], particles: int) -> None:
        super().__init__(particles)
        self.density = density

    def loss(
        self, rng_key: Array, param_map: Any, model: Any, guide: Any, *_: Any, **__: Any
    ) -> Array:
        def one(key: Array) -> Array:
            log_q, trace = log_density(handlers.seed(guide, key), (), {}, param_map)
            if site := _gaussian_site(trace):
                log_q = jax.lax.stop_gradient(site["fn"]).log_prob(site["value"]).sum()
            return log_q - self.density(trace[_SITE]["value"])

        return jax.vmap(one)(jax.random.split(rng_key, self.num_particles)).mean()


def _gaussian_site(trace: Any) -> Any:
    """The guide's one source of randomness, if it is the Gaussian over the latents."""
    sites = [
        s for s in trace.values() if s["type"] == "sample" and not isinstance(s["fn"], dist.Delta)
    ]
    return sites[0] if len(sites) == 1 and isinstance(plain(sites[0]["fn"]), _GAUSSIANS) else None


def _moments(guide: Any, params: Any, key: Array, diagonal: bool) -> tuple[Array, Array]:
    def trace(key: Array) -> Any:
        return handlers.trace(handlers.substitute(handlers.seed(guide, key), params)).get_trace()

    if site := _gaussian_site(trace(key)):
        fn = plain(site["fn"])
        if diagonal:
            return fn.mean, jnp.sqrt(fn.variance)
        return fn.mean, jnp.diag(fn.scale) if isinstance(fn, dist.Normal) else fn.scale_tril
    draws = jax.vmap(lambda key: trace(key)[_SITE]["value"])(jax.random.split(key, _MOMENT_DRAWS))
    floor = 1e-6  # a point guide has no spread at all
    if diagonal:
        return draws.mean(axis=0), jnp.sqrt(draws.var(axis=0) + floor)
    covariance = jnp.atleast_2d(jnp.cov(draws.T)) + floor * jnp.eye(draws.shape[1])
    return draws.mean(axis=0), jnp.linalg.cholesky(covariance)
