"""Whether a model is linear-Gaussian, or else smooth, in its latents."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import CENSORED
from ..distributions import parts
from ..kernels.axes import AnyArray
from .dependence import Dependence, merge, propagate
from .program import Program, placeholder, stepwise_subject
from .sites import Columns, Values

_GAUSSIAN = (dist.Normal, dist.LogNormal)
_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Logistic, dist.Cauchy)
_KINDS = ("site", "column")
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
    if obstacle := _obstacle(program):
        return obstacle
    flows, shapes = _dependence(program, partial(_locations_and_scales, program, _GAUSSIAN))
    locations, scales = flows[::2], flows[1::2]

    def used(parts: list[Dependence], among: Iterable[str], kind: str = "site") -> list[str]:
        return [name for name in among if any((kind, name) in part.inputs for part in parts)]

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
            or not site.kind.startswith(("Positive", "Nonnegative"))
            or any(scale.degree != 1 for scale in scales)
            or not (program.traits.builtin or _proportional(program, name))
        ):
            return "the scale is not one positive latent times a known factor"
        noise = int(program.latents.among([name]).argmax())
    if program.size == (noise is not None):
        return "its only latent is the noise"
    scale_params = used(scales, program.params)
    one_scale = shapes[1].size == 1 and len(scales) == 1
    uniform = one_scale and not used(scales, program.model.arguments, "column")
    fixed = not used(locations, program.params) and (uniform or not scale_params)
    return Linear(noise, fixed, bool(in_scale or scale_params))


def _obstacle(program: Program) -> str | None:
    """What rules out a linear-Gaussian model, whatever its means and scales are."""
    analysis = program.analysis
    if analysis.stepwise:
        return f"it has {stepwise_subject(program)}"
    if program.latents.discrete or not program.latents:
        return "it has discrete latents" if program.latents.discrete else "it has no latents"
    for name in program.latents.kept:
        if name in analysis.nested:
            return f"the prior of {name!r} depends on other sites"
        parents = analysis.sources("prior", name, "site") - {name}
        if analysis.priors[name] is not dist.Normal or parents:
            return f"{name!r} keeps a prior that is not a known Normal"
    if program.series and program.series.conditional:
        return "its targets depend on each other"
    if analysis.has_solver:
        return "it calls an ODE solver"
    if CENSORED in program.model.arguments:
        return "the target is censored"
    for target, name in program.targets.items():
        if (family := analysis.families[target]) not in _GAUSSIAN:
            return f"site {name!r} is {family.__name__}, not Normal or LogNormal"
    for name in analysis.weighted_sites:
        if name not in analysis.random:
            return f"site {name!r} is scaled, masked or a factor"
    return None


def _locations_and_scales(
    program: Program, families: tuple[type, ...], values: Values, columns: Columns
) -> list[Array]:
    """In turn, of each target whose distribution is of these families."""
    fns = program.distributions(values, columns).values()
    chosen: list[dist.Distribution] = [fn for fn in fns if isinstance(fn, families)]
    return [jnp.asarray(leaf) for fn in chosen for leaf in (fn.loc, fn.scale)]


def _proportional(program: Program, noise: str) -> bool:
    """Whether scales that are affine in the noise latent have no constant term."""

    def scales_at_zero() -> list[Array]:
        values = placeholder(program)
        values[noise] = jnp.zeros_like(values[noise])
        return _locations_and_scales(program, _GAUSSIAN, values, program.model.example())[1::2]

    # Compiled ahead of time, it gives numbers even when first asked for inside another trace.
    scales = jax.jit(scales_at_zero).lower().compile()()
    return not any(np.any(scale) for scale in jax.device_get(scales))


def linearise(
    program: Program, linear: Linear, centre: AnyArray, phi: AnyArray, columns: Columns
) -> dict[str, tuple[Array, Array, Array, type]]:
    """Each target's location at `centre`, slopes (coefficient first), scale and family."""

    def moments(coefficients: Array) -> tuple[Columns, Columns]:
        z = coefficients
        if linear.noise is not None:
            z = jnp.concatenate([z[: linear.noise], jnp.zeros(1, z.dtype), z[linear.noise :]])
        fns = program.distributions(program.values(z, phi), columns)
        locations = {k: jnp.broadcast_to(fn.loc, columns[k].shape) * 1.0 for k, fn in fns.items()}
        return locations, {k: jnp.asarray(fn.scale, z.dtype) for k, fn in fns.items()}

    locations, push, scales = jax.linearize(moments, centre, has_aux=True)
    slopes = jax.vmap(push)(jnp.eye(len(centre), dtype=centre.dtype))
    families = program.analysis.families
    return {k: (locations[k], slopes[k], scales[k], families[k]) for k in locations}


@lru_cache(maxsize=64)
def roughness(program: Program) -> str | None:
    """Why the likelihood is not smooth in the latents, if it is not."""
    for family in program.analysis.families.values():
        if family.__name__ in _KINKED:
            return f"the {family.__name__} likelihood has a kink"
    if program.analysis.moving_supports:
        return "the target's range moves with the latents"
    if program.analysis.has_solver:
        return None

    def parameters(values: Values, columns: Columns) -> list[Array]:
        fns = program.distributions(values, columns).values()
        attributes = [list(vars(part).values()) for fn in fns for part in parts(fn)]
        return [leaf for leaf in jax.tree.leaves(attributes) if isinstance(leaf, jax.Array)]

    if merge(_dependence(program, parameters)[0]).degree > 2:
        return "the likelihood has a step in a latent"
    return None


@lru_cache(maxsize=64)
def noise_sites(program: Program) -> frozenset[str]:
    """The positive latents and params that a target's scale depends on, and no location does."""
    moments = partial(_locations_and_scales, program, _LOCATION_SCALE)
    flows, sites = _dependence(program, moments)[0], program.latents | program.params
    in_location, in_scale = (merge(flows[i::2]).inputs for i in (0, 1))
    positive = [k for k, site in sites.items() if site.link == "log" and not site.kept]
    return frozenset(name for name in positive if ("site", name) in in_scale - in_location)


def _dependence(program: Program, function: Callable[..., Any]) -> tuple[list[Dependence], Any]:
    """How each output of `function(values, columns)` depends on the latents; and their shapes."""
    sites = program.latents | program.params
    inputs = ({k: s.abstract() for k, s in sites.items()}, jax.eval_shape(program.model.example))
    jaxpr = jax.make_jaxpr(function)(*inputs)
    names = [(_KINDS[path[0].idx], path[1].key) for path, _ in jax.tree.leaves_with_path(inputs)]
    latents = [("site", name) for name in program.latents]
    seeds = [Dependence(frozenset({name}), int(name in latents)) for name in names]
    return propagate(jaxpr, seeds), jaxpr.out_avals
