"""A mixture of Gaussians on the unconstrained latents, as a prior and as a posterior.

A state holds `log_weights`, `mean`, `root` and `wide`, led by the component axis. `root` is any
square root of the covariance, or a vector of SDs. `component_params` is there when components
differ in their shared params, and `written` when the model's own prior is in force instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from scipy.special import ndtri, softmax

from ..data.tasks import Rows
from ..errors import ModelError, listing, require_count
from ..model.program import Program, Values
from ..model.written import written_gaussian
from .base import Atoms, Belief, Method, State, Training, choose

FULL_RANK = 32  # latents; above this, priors and guides are diagonal
SITE = "learned_prior"
_CONFLICT = 1e-3  # the prior's tail probability


class Gaussians(NamedTuple):
    """A mixture, led by the component axis."""

    log_weights: Array
    mean: Array
    root: Array

    def at(self, component: Array, standard: Array) -> Array:
        """Move standard normal points to their components."""
        return self.mean[component] + jax.vmap(scale)(self.root[component], standard)

    def points(self, n: int) -> tuple[Array, Array, Array]:
        """`n` evenly spread points: each one's component, standard position and log-weight."""
        # Copies, as JAX 0.10 fails on one NumPy constant traced in two precisions.
        standard, log_weights = map(np.copy, _standard_points(n, self.mean.shape[1]))
        # Light components get more than their share, since tails matter for densities.
        log_share = jax.nn.log_softmax(0.7 * self.log_weights)
        pairs = (np.arange(n) // 2 + 0.5) / (n // 2)
        component = jnp.searchsorted(jnp.cumsum(jnp.exp(log_share)), pairs, method="compare_all")
        log_weights = log_weights + (self.log_weights - log_share)[component]
        return component, jnp.asarray(standard, self.mean.dtype), jax.nn.log_softmax(log_weights)


def scale(root: Any, standard: Array) -> Array:
    return root * standard if root.ndim == 1 else root @ standard


@lru_cache(maxsize=32)
def _standard_points(n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighted points in mirrored pairs, with the exact mean and covariance of N(0, I)."""
    if size > FULL_RANK:
        half = np.random.default_rng(0).normal(size=(n // 2, size))
        return np.stack([half, -half], axis=1).reshape(n, size), np.zeros(n)
    from scipy.stats import qmc  # slow to import, and most commands never come here

    stretch = 1 + 0.8 / np.sqrt(size)  # reaches far tails, which the weights then discount
    half = stretch * ndtri(qmc.Sobol(size, rng=0).random(n // 2))
    points = np.stack([half, -half], axis=1).reshape(n, size)
    log_weights = -(points**2).sum(axis=1) * (1 - stretch**-2) / 2
    covariance = np.atleast_2d(np.cov(points.T, aweights=np.exp(log_weights), ddof=0))
    return np.linalg.solve(np.linalg.cholesky(covariance), points.T).T, log_weights


@dataclass(frozen=True, kw_only=True)
class GaussianMethod(Method):
    """A method that learns a Gaussian or mixture prior.

    Args:
        components: How many Gaussians the prior mixes.
        calibrate: Whether to allow for uncertainty in the prior, and for unusual tasks. False
            is plain maximum marginal likelihood.
    """

    components: int = 1
    calibrate: bool = True
    learns_prior: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("components", self.components)

    def require_continuous(self, program: Program, most: int | None = None) -> None:
        name = type(self).__name__
        if program.discrete:
            raise ModelError(
                f"{name} cannot take the discrete {listing(program.discrete)}. Use Grid."
            )
        if not program.latents:
            raise ModelError(
                "The model has no latents, so nothing differs by task. Draw some values with "
                "numpyro.sample, or use mb.baselines.MAML()."
            )
        if most is not None and program.size > most:
            raise ModelError(
                f"The model has {program.size:,} latents; {name} takes {most}. Use Variational."
            )

    def sample_prior(self, program: Program, state: State) -> Callable[[], Any]:
        if "written" in state:
            return lambda: _sample_written(program, state["params"])
        if "component_params" not in state:
            return _sampler(mixture_of(state), state["wide"])
        joint = _sampler(_with_params(state), state["wide"])

        def sample() -> Values:
            z, phi = jnp.split(joint(), [program.size])
            return program.values(z, phi)

        return sample

    def moments(self, program: Program, state: State) -> tuple[np.ndarray, np.ndarray] | None:
        if state["root"].ndim == 2 or program.size > FULL_RANK:
            return None
        return _moments(mixture_of(state), state["wide"])


def _moments(mixture: Gaussians, wide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and a root of the covariance, without the wide components."""
    weights = softmax(np.where(wide, -np.inf, mixture.log_weights))
    centre, root = weights @ mixture.mean, mixture.root
    gaps = mixture.mean - centre
    if root.ndim == 2:
        return centre, np.sqrt(weights @ (root**2 + gaps**2))
    whole = np.tensordot(weights, root @ root.mT, 1) + (weights * gaps.T) @ gaps
    return centre, np.linalg.cholesky(whole + np.diag(1e-12 * np.diag(whole) + 1e-300))


def _with_params(state: State) -> Gaussians:
    """The mixture over `z` and `phi` together, with a density that samplers can follow.

    Each component has one value of `phi`. The kernel of Liu and West (2001) smooths those, and
    keeps the joint mean and covariance.
    """
    points = np.hstack([state["mean"], state["component_params"]])
    weights = softmax(np.where(state["wide"], -np.inf, state["log_weights"]))
    gaps, (n, size) = points - weights @ points, state["component_params"].shape
    # Only what goes with phi is smoothed, so that the peaks of a mixture prior stay apart.
    weighted = np.sqrt(weights)[:, None] * gaps
    gaps = gaps[:, -size:] @ np.linalg.lstsq(weighted[:, -size:], weighted)[0]
    bandwidth = (4 / ((size + 2) * n)) ** (1 / (size + 4))  # Silverman's rule
    kernel = bandwidth * np.linalg.qr(np.sqrt(weights)[:, None] * gaps).R.T
    own = np.pad(state["root"], [(0, 0), (0, size), (0, 0)])
    root: Any = np.concatenate([own, np.broadcast_to(kernel, (n, *kernel.shape))], axis=2)
    return Gaussians(state["log_weights"], points - (1 - np.sqrt(1 - bandwidth**2)) * gaps, root)


def _sampler(mixture: Gaussians, wide: np.ndarray) -> Callable[[], Array]:
    """Samplers start near 0 with unit steps, so the site is in standard units."""
    log_weights, mean, root = mixture
    if len(log_weights) == 1:
        standard = dist.Normal(np.zeros(mean.shape[1]), 1.0).to_event(1)
        return lambda: mean[0] + scale(root[0], numpyro.sample(SITE, standard))
    centre, unit = _moments(mixture, wide)
    if root.ndim == 2:
        parts: Any = dist.Normal((mean - centre) / unit, root / unit).to_event(1)
    else:
        white = np.linalg.solve(unit, root)
        factor = np.linalg.cholesky(white @ white.mT + 1e-6 * np.eye(len(unit)))
        means = np.linalg.solve(unit, (mean - centre).T).T
        parts = dist.MultivariateNormal(means, scale_tril=factor)
    site = dist.MixtureSameFamily(dist.Categorical(logits=log_weights), parts)
    return lambda: centre + scale(unit, numpyro.sample(SITE, site))


def _sample_written(program: Program, phi: np.ndarray) -> Values:
    values = program.shared(jnp.asarray(phi, float))
    for name in program.latents:
        known = program.placeholder() | values
        fn = program.trace(lambda site, known=known: known.get(site["name"]))[name]["fn"]  # type: ignore[misc]
        values[name] = numpyro.sample(f"{SITE}_{name}", fn)
    return values


def single(mean: np.ndarray, root: np.ndarray, params: np.ndarray) -> State:
    one = {"log_weights": np.zeros(1), "mean": mean[None], "root": root[None]}
    return one | {"wide": np.zeros(1, bool), "params": params}


def keep_written(
    program: Program, training: Training, *, diagonal: bool = False
) -> tuple[State, dict[str, Any]]:
    """What `fit` returns for `steps=0`."""
    written = written_gaussian(program, training.params, diagonal=diagonal)
    state = single(written.mean, written.root, training.params)
    if diagonal or not written.exact:
        state["written"] = np.ones(1, bool)
    notes = ["This is the prior written in the model: nothing was learned."]
    return state, {"objective": np.zeros(0), "steps": 0, "converged": True, "notes": notes}


def component_params(state: State) -> Array:
    """`phi` for each component."""
    shape = (len(state["log_weights"]), len(state["params"]))
    return jnp.broadcast_to(
        state["component_params" if "component_params" in state else "params"], shape
    )


def whitened_density(
    program: Program, rows: Rows, mean: Array, root: Array, phi: Array, *, written: bool = False
) -> Callable[[Array], Array]:
    """One task's joint log-density of `u`, where `z = mean + root @ u`, times `(2 pi)^(k/2)`."""

    def log_density(u: Array) -> Array:
        z = mean + scale(root, u)
        likelihood = program.log_likelihood(program.values(z, phi), rows).sum()
        if not written:
            return likelihood - u @ u / 2
        diagonal = root if root.ndim == 1 else jnp.diag(root)
        return likelihood + program.log_prior(z, phi) + jnp.log(diagonal * np.sqrt(2 * np.pi)).sum()

    return log_density


def conflict(state: State, log_posterior: Array, distance: Array) -> Array:
    """Whether a task lies far out in the prior, given its squared distance in each component."""
    size = state["mean"].shape[1]
    # Wilson and Hilferty's normal approximation to the chi-squared tail.
    tail = ndtr((1 - 2 / (9 * size) - jnp.cbrt(distance / size)) / np.sqrt(2 / (9 * size)))
    usual = jax.nn.softmax(jnp.where(state["wide"], -jnp.inf, state["log_weights"]))
    overruled = logsumexp(jnp.where(state["wide"], log_posterior, -jnp.inf)) > np.log(0.99)
    return (usual @ tail < _CONFLICT) | overruled


def site_values(program: Program, state: State, z: Array, component: Array) -> Values:
    """Points as the model's sites, with their components' params where those differ."""
    if "component_params" in state:
        return jax.vmap(program.values)(z, state["component_params"][component])
    values = jax.vmap(program.values, (0, None))(z, state["params"])
    return {name: values[name] for name in program.latents}


def mixture_of(belief: Belief) -> Gaussians:
    return Gaussians(belief["log_weights"], belief["mean"], belief["root"])


def written_flag(program: Program, state: State, rows: Rows, poor: Array) -> Belief:
    """Mark a task with no rows whose prior is the written one, and is poorly approximated."""
    if "written" not in state or program.analysis.improper:
        return {}
    return {"written": poor & ~rows.real.any()}


def or_written(program: Program, state: State, belief: Belief, atoms: Atoms, key: Array) -> Atoms:
    """`atoms`, or as many draws from the written prior for a task that `written_flag` marked."""
    if "written" not in belief:
        return atoms
    n = len(atoms.log_weights)
    draws = jax.vmap(partial(program.draw_written, state["params"]))(jax.random.split(key, n))
    exact = Atoms(jnp.full(n, -np.log(n)), draws)
    return jax.tree.map(partial(jnp.where, belief["written"]), exact, atoms)


def atoms_of(program: Program, state: State, mixture: Gaussians, n: int) -> Atoms:
    """`mixture` may split each of the state's components into several in a row."""
    component, standard, log_weights = mixture.points(n)
    origin = component // (len(mixture.mean) // len(state["mean"]))
    return Atoms(log_weights, site_values(program, state, mixture.at(component, standard), origin))


def draws_of(program: Program, state: State, mixture: Gaussians, key: Array, n: int) -> Values:
    which, where = jax.random.split(key)
    component = choose(which, mixture.log_weights, n)
    standard = jax.random.normal(where, (n, program.size), mixture.mean.dtype)
    origin = component // (len(mixture.mean) // len(state["mean"]))
    return site_values(program, state, mixture.at(component, standard), origin)
