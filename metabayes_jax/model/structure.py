"""Whether a model is linear-Gaussian, or else smooth, in its latents."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import CENSORED
from ..distributions import parts, plain
from ..kernels.axes import AnyArray
from .dependence import Dependence, merge, propagate
from .program import Program, placeholder
from .sites import Columns, Values, observed_sites

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Logistic, dist.Cauchy)
_KINKED = ("Laplace", "AsymmetricLaplace", "AsymmetricLaplaceQuantile")


class Linear(NamedTuple):
    """The structure of a linear-Gaussian model.

    Attributes:
        noise: The position in `z` of a latent whose exponential multiplies every scale, if any.
        fixed: Whether `phi` only multiplies all scales alike, so that statistics can be kept.
        learns_noise: Whether the scale depends on a latent or a param.
    """

    noise: int | None
    fixed: bool
    learns_noise: bool

    def coefficients(self, size: int) -> np.ndarray:
        """The positions in `z` of the other latents."""
        return np.array([i for i in range(size) if i != self.noise], int)


@lru_cache(maxsize=64)
def linear_structure(program: Program) -> Linear | str:
    """The model's linear-Gaussian structure, or the reason why it has none."""
    if program.latents.discrete or not program.latents:
        return "it has discrete latents" if program.latents.discrete else "it has no latents"
    for name in program.latents.kept:
        if name in program.analysis.nested:
            return f"the prior of {name!r} depends on other sites"
        if program.analysis.priors[name] is not dist.Normal or program.analysis.sources(
            "prior", name, "site"
        ) - {name}:
            return f"{name!r} keeps a prior that is not a known Normal"
    if program.series and program.series.conditional:
        return "its targets depend on each other"
    if program.analysis.has_solver:
        return "it calls an ODE solver"
    if CENSORED in program.model.arguments:
        return "the target is censored"
    obstacles = []

    def moments(values: Values, columns: Columns) -> Sequence[object]:
        found = []
        trace = program.model.trace(values, columns)
        for name, site in observed_sites(trace).items():
            fn = plain(site["fn"], keep_mask=True)
            if type(fn) not in (dist.Normal, dist.LogNormal):
                obstacles.append(f"site {name!r} is {type(fn).__name__}, not Normal or LogNormal")
            elif site["scale"] is not None:
                obstacles.append(f"site {name!r} is scaled")
            else:
                found.append((fn.loc, fn.scale))
        return found

    flows, shapes = _dependence(program, moments)
    if obstacles:
        return obstacles[0]
    locations, scales = flows[::2], flows[1::2]

    def used(parts: list[Dependence], among: Iterable[str], side: int = 0) -> list[str]:
        return [name for name in among if any((side, name) in part.inputs for part in parts)]

    if any(location.degree > 1 for location in locations):
        return "the mean is not linear in the latents"
    for name in used(locations, program.latents):
        if program.latents[name].constrained:
            return f"the mean depends on the constrained latent {name!r}"
    noise, in_scale = None, used(scales, program.latents)
    if in_scale:
        name, site = in_scale[0], program.latents[in_scale[0]]
        if (
            len(in_scale) > 1
            or site.size > 1
            or not site.describe().startswith(("Positive", "Nonnegative"))
            or any(scale.degree != 1 for scale in scales)
            or not _proportional(program, name, moments)
        ):
            return "the scale is not one positive latent times a known factor"
        before = list(program.latents)[: list(program.latents).index(name)]
        noise = sum(program.latents[other].size for other in before)
    if program.size == (noise is not None):
        return "its only latent is the noise"
    scale_params = used(scales, program.params)
    one_scale = shapes[1].size == 1 and len(scales) == 1
    uniform = one_scale and not used(scales, program.model.arguments, 1)
    fixed = not used(locations, program.params) and (uniform or not scale_params)
    return Linear(noise, fixed, bool(in_scale or scale_params))


def _proportional(program: Program, noise: str, moments: Any) -> bool:
    """Whether scales that are affine in the noise latent have no constant term."""

    def scales_at_zero() -> list[Array]:
        values = placeholder(program)
        values[noise] = jnp.zeros_like(values[noise])
        return [scale for _, scale in moments(values, program.model.example())]

    # Compiled ahead of time, it gives numbers even when first asked for inside another trace.
    scales = jax.jit(scales_at_zero).lower().compile()()
    return not any(np.any(scale) for scale in jax.device_get(scales))


def linearise(
    program: Program, linear: Linear, centre: AnyArray, phi: AnyArray, columns: Columns
) -> dict[str, tuple[Array, Array, Array, type]]:
    """Each target's location at `centre`, slopes (coefficient first), scale and family."""
    families = {}

    def moments(coefficients: Array) -> tuple[Columns, Columns]:
        z = coefficients
        if linear.noise is not None:
            z = jnp.concatenate([z[: linear.noise], jnp.zeros(1, z.dtype), z[linear.noise :]])
        fns = program.distributions(program.values(z, phi), columns)
        families.update({k: type(fn) for k, fn in fns.items()})
        locations = {k: jnp.broadcast_to(fn.loc, columns[k].shape) * 1.0 for k, fn in fns.items()}
        return locations, {k: jnp.asarray(fn.scale, z.dtype) for k, fn in fns.items()}

    locations, push, scales = jax.linearize(moments, centre, has_aux=True)
    slopes = jax.vmap(push)(jnp.eye(len(centre), dtype=centre.dtype))
    return {k: (locations[k], slopes[k], scales[k], families[k]) for k in locations}


@lru_cache(maxsize=64)
def roughness(program: Program) -> str | None:
    """Why the likelihood is not smooth in the latents, if it is not."""
    for family in program.analysis.families.values():
        if family.__name__ in _KINKED:
            return f"the {family.__name__} likelihood has a kink"
    if program.analysis.moving_supports:
        return "the target's range moves with the latents"

    def parameters(values: Values, columns: Columns) -> Sequence[object]:
        fns = program.distributions(values, columns).values()
        attributes = [list(vars(part).values()) for fn in fns for part in parts(fn)]
        return [leaf for leaf in jax.tree.leaves(attributes) if isinstance(leaf, jax.Array)]

    if not program.analysis.has_solver and any(
        flow.degree > 2 for flow in _dependence(program, parameters)[0]
    ):
        return "the likelihood has a step in a latent"
    return None


@lru_cache(maxsize=64)
def noise_sites(program: Program) -> frozenset[str]:
    """The positive latents and params that a target's scale depends on, and no location does."""

    def parameters(values: Values, columns: Columns) -> Sequence[object]:
        fns = program.distributions(values, columns).values()
        chosen = [fn for fn in fns if isinstance(fn, _LOCATION_SCALE)]
        return [jnp.asarray(leaf) for fn in chosen for leaf in (fn.loc, fn.scale)]

    flows, sites = _dependence(program, parameters)[0], program.latents | program.params
    in_location, in_scale = (merge(flows[i::2]).inputs for i in (0, 1))
    positive = [name for name, site in sites.items() if site.link == "log"]
    return frozenset(k for k in positive if (0, k) in in_scale - in_location) - {
        *program.latents.kept
    }


def _dependence(program: Program, function: Callable[..., Any]) -> tuple[list[Dependence], Any]:
    """How each output of `function(values, columns)` depends on the latents; and their shapes."""
    sites = program.latents | program.params
    inputs = ({k: s.abstract() for k, s in sites.items()}, jax.eval_shape(program.model.example))
    jaxpr = jax.make_jaxpr(function)(*inputs)
    names = [(path[0].idx, path[1].key) for path, _ in jax.tree.leaves_with_path(inputs)]
    seeds = [Dependence(frozenset({n}), int(n[0] == 0 and n[1] in program.latents)) for n in names]
    return propagate(jaxpr, seeds), jaxpr.out_avals
