"""Picking a method from a model's structure."""

from ..fitting.gaussians import FULL_RANK
from ..model.program import Program, has_network
from ..model.structure import linear_structure, roughness
from ..model.written import initial_params, written_gaussian
from .abilities import TABLE, Ability, refusal
from .base import Method
from .gaussian.conjugate import Conjugate
from .gaussian.laplace import Laplace

_GRID_LATENTS = 3


def choose_method(program: Program, steps: int | None, attributes: bool) -> tuple[Method, str]:
    """The best method that applies, and the reason for it. Few are imported before it is known."""
    if program.traits.terms:
        from .process.method import GaussianProcess

        return GaussianProcess(), "the model has curves, time, attributes or groups"
    linear = linear_structure(program)
    if not isinstance(linear, str) and _takes("Conjugate", program):
        if steps != 0 or written_gaussian(program, initial_params(program)).is_gaussian:
            return Conjugate(), "the model is linear-Gaussian"
        linear = "the written prior is not Gaussian"
    from .gaussian.variational import Variational
    from .grid.method import Grid

    if program.latents.discrete:
        return Grid(), "the model has discrete latents"
    if (attributes or program.params.sampled) and _takes("Laplace", program):
        return Laplace(), f"the model has attributes or shared sites, and {linear}"
    if program.size > FULL_RANK or has_network(program):
        return Variational(), "the model is large"
    if rough := roughness(program):
        fits_grid = program.size <= _GRID_LATENTS and not program.latents.kept
        return Grid() if fits_grid else Variational(), rough
    return Laplace(), f"the likelihood has no step in a latent, but {linear}"


def _takes(name: str, program: Program) -> bool:
    return program.size <= (TABLE[name].max_latents or program.size)


def suited(method: Method, program: Program) -> tuple[Method, list[str]]:
    """The user's method, or for a model with `Terms` the one that gives its answer; and a note."""
    terms = program.traits.terms
    if not (terms and isinstance(method, Conjugate | Laplace)):
        return method, []
    only = "no other method fits Curves, or a Regression with time, attributes or groups"
    if isinstance(method, Laplace) and method.quadrature is not None:
        raise refusal("GaussianProcess", Ability.QUADRATURE, only)
    options = {k: getattr(method, k) for k in ("steps", "precision", "calibrate")}
    if terms.noise != "normal" or method != type(method)(**options):  # which would be dropped
        return method, []
    from .process.method import GaussianProcess

    name = type(method).__name__
    note = f"GaussianProcess was used for {name}, as both are exact for normal errors."
    return GaussianProcess(**options), [note]
