"""Recognising likelihoods with jumps or kinks, on which Newton's method is no guide."""

from functools import lru_cache
from typing import Any

import jax

from ..distributions import parts
from .dependence import Dependence, propagate
from .program import Program

_KINKED = ("Laplace", "AsymmetricLaplace", "AsymmetricLaplaceQuantile")


@lru_cache(maxsize=64)
def roughness(program: Program) -> str | None:
    """Why the likelihood is not smooth in the latents, if it is not."""
    for site in program.targets.values():
        if (family := program.signature[site].split()[1]) in _KINKED:
            return f"the {family} likelihood has a kink"
    if program.moving_supports:
        return "the target's range moves with the latents"

    def parameters(values: dict[str, Any], columns: dict[str, Any]) -> Any:
        fns = program.distributions(values, columns).values()
        attributes = [list(vars(part).values()) for fn in fns for part in parts(fn)]
        return [leaf for leaf in jax.tree.leaves(attributes) if isinstance(leaf, jax.Array)]

    sites = program.latents | program.params
    inputs = ({k: s.abstract() for k, s in sites.items()}, jax.eval_shape(program.example))
    paths = [path for path, _ in jax.tree.leaves_with_path(inputs)]
    seeds = [Dependence(degree=int(p[0].idx == 0 and p[1].key in program.latents)) for p in paths]
    if any(flow.degree > 2 for flow in propagate(jax.make_jaxpr(parameters)(*inputs), seeds)):
        return "the likelihood has a step in a latent"
    return None
