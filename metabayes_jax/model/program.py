"""A NumPyro model for one task, as pure functions of arrays.

Two flat vectors describe a model: `z` holds its continuous latents and `phi` its shared
params, both unconstrained and in the model's own order. `values` is a dict of sites in their
own units. Nothing here depends on data beyond the shape of a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to

from ..data.tasks import Rows
from ..distributions import corrected, draw, log_density, plain
from ..errors import ModelError
from .analysis import analyse
from .identity import Sampler
from .sites import Site, is_factor, is_latent, observed_sites, survey, tracing
from .terms import Terms

Values = dict[str, Any]
_BLOCK = 1024  # rows per call when checking supports, so that one compilation serves any table
_NETWORK_PARAMS = 64  # more shared numbers than this are taken to be a network's
_UNCHECKED: ContextVar[Program | None] = ContextVar("unchecked", default=None)


class Argument(NamedTuple):
    shape: tuple[int, ...]  # of one row
    whole: bool


class Traits(NamedTuple):
    """What a model declares about itself, because tracing cannot show it.

    Attributes:
        network: Whether its params are a neural network's. None judges by their number.
        generalised_linear: Whether the latents enter through one linear predictor.
        standardised: Whether its latents are in other units than those that the user sees.
        terms: The parts beyond its NumPyro function, which then gives only the likelihood of
            a row and the names of the coefficients.
    """

    network: bool | None = None
    generalised_linear: bool = False
    standardised: bool = False
    terms: Terms | None = None


class Program:
    """A traced model. Equal programs share compiled code, so pass one as a static argument.

    Attributes:
        latents: The `Site` of each `numpyro.sample` that is not observed.
        params: The `Site` of each `numpyro.param` that the likelihood uses.
        written_sites: The latents and all params, used or not.
        targets: The site that observes each target argument.
        nested: The latents whose written prior depends on another latent.
        moving_supports: The targets whose range depends on a latent or param.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        shapes: Mapping[str, Sequence[int]],
        whole: Iterable[str] = (),
        traits: Traits | None = None,
    ) -> None:
        self.model, self.traits = model, traits or Traits()
        self.arguments = {k: Argument(tuple(shape), k in whole) for k, shape in shapes.items()}
        self.latents, params, self.targets = survey(model, self.example)
        self.written_sites = self.latents | params
        self.analysis = analysis = analyse(self)
        self._require_known_columns()
        sites = {part: analysis.sources(*part, "site") for part in analysis.uses}
        used = [found for (part, _), found in sites.items() if part in ("likelihood", "bounds")]
        self.params = {name: params[name] for name in params if name in set().union(*used)}
        self.nested = {
            name
            for name in self.latents
            if (sites["prior", name] | sites["bounds", name]) & self.latents.keys() - {name}
        }
        self.moving_supports = {target for target in self.targets if sites["support", target]}

    def __hash__(self) -> int:
        return hash(self.analysis.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    @property
    def _identity(self) -> Any:
        return self.analysis.fingerprint, self.traits.terms

    @property
    def terms(self) -> Terms:
        if self.traits.terms is None:
            raise ModelError(
                "GaussianProcess is for Curves, and for a Regression with time, attributes or "
                "groups. Leave method= out, and one is chosen."
            )
        return self.traits.terms

    @property
    def continuous(self) -> dict[str, Site]:
        return {name: site for name, site in self.latents.items() if site.levels is None}

    @property
    def discrete(self) -> dict[str, Site]:
        return {name: site for name, site in self.latents.items() if site.levels is not None}

    @property
    def size(self) -> int:
        """The length of `z`."""
        return sum(site.size for site in self.continuous.values())

    @property
    def param_size(self) -> int:
        """The length of `phi`."""
        return sum(site.size for site in self.params.values())

    @property
    def has_network(self) -> bool:
        declared = self.traits.network
        return self.param_size > _NETWORK_PARAMS if declared is None else declared

    @property
    def weighted_sites(self) -> list[str]:
        """The observed sites that are more than a target's density: scaled, masked or factors."""
        sites = (*self.analysis.factors, *self.analysis.scaled, *self.analysis.masked)
        return [name for name in sites if name not in self.latents]

    def example(self, n: int = 1) -> dict[str, Any]:
        """Made-up arguments of `n` rows, for runs in which the rows do not matter."""
        return {
            name: jnp.ones((n, *shape), int if whole else float)
            for name, (shape, whole) in self.arguments.items()
        }

    def trace(self, supply: Callable[[Any], Any], columns: Any = None, key: Any = 0) -> Any:
        """Run the model out of reach of outer handlers; `supply(site)` may set a site's value."""

        def choose(site: Any) -> Any:
            return supply(site) if is_latent(site) or site["type"] == "param" else None

        if _UNCHECKED.get() is self:
            _UNCHECKED.set(None)
            self._require_unchanged()
        model = handlers.substitute(handlers.seed(self.model, key), substitute_fn=choose)
        with tracing():
            return handlers.trace(model).get_trace(**(columns or self.example()))

    def initial_params(self, seed: int = 0) -> np.ndarray:
        """`phi` at the values written in the model."""
        if not self.params:
            return np.zeros(0)
        return np.asarray(_draw(self._initial, seed))

    @cached_property
    def _initial(self) -> Sampler:
        """Programs that differ only in initial values are equal, so those are traced apart."""
        return Sampler.of(partial(_initial_params, self))

    def split(self, vector: Any, sites: Mapping[str, Site]) -> Values:
        """Cut `z` or `phi` into its sites, still unconstrained."""
        pieces, start = {}, 0
        for name, site in sites.items():
            leaves = []
            for shape in site.free_shapes:
                stop = start + math.prod(shape)
                leaves.append(vector[start:stop].reshape(shape))
                start = stop
            pieces[name] = jax.tree.unflatten(site.structure, leaves)
        return pieces

    def shared(self, phi: Array) -> Values:
        """The params in their own units."""
        return {
            name: jax.tree.map(biject_to(self.params[name].support), piece)
            for name, piece in self.split(phi, self.params).items()
        }

    def values(self, z: Array, phi: Array, discrete: Values | None = None) -> Values:
        """Latents and params in their own units."""
        trace = self._unconstrained_trace(z, phi, discrete)
        return {name: trace[name]["value"] for name in (*self.latents, *self.params)}

    def _unconstrained_trace(self, z: Array, phi: Array, discrete: Values | None) -> Any:
        pieces, given = self.split(z, self.continuous), self.shared(phi) | (discrete or {})

        def supply(site: Any) -> Any:
            if site["name"] not in pieces:
                return given.get(site["name"])
            # Built on each run, since a support may depend on an earlier latent.
            return biject_to(site["fn"].support)(pieces[site["name"]])

        return self.trace(supply)

    def unconstrain(self, values: Values) -> Array:
        """`z` at the given latents and params."""
        trace = self.trace(lambda site: values.get(site["name"]))
        pieces = [biject_to(trace[k]["fn"].support).inv(values[k]) for k in self.continuous]
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces)])

    def log_prior(self, z: Array, phi: Array, discrete: Values | None = None) -> Array:
        """The written prior's log-density of `z`, with the Jacobian."""
        trace = self._unconstrained_trace(z, phi, discrete)
        total = sum(trace[name]["fn"].log_prob(trace[name]["value"]).sum() for name in self.latents)
        for name, piece in self.split(z, self.continuous).items():
            transform = biject_to(trace[name]["fn"].support)
            total += jnp.sum(transform.log_abs_det_jacobian(piece, trace[name]["value"]))
        return jnp.asarray(total)

    def draw_written(self, phi: Array, key: Array) -> Values:
        """One draw of the latents from the written prior."""
        given = self.shared(phi)

        def supply(site: Any) -> Any:
            if not is_latent(site):
                return given.get(site["name"])
            if isinstance(fn := plain(site["fn"]), dist.ImproperUniform):
                return self.placeholder()[site["name"]]
            return draw(corrected(fn), site["kwargs"]["rng_key"], self.latents[site["name"]].shape)

        trace = self.trace(supply, key=key)
        return {name: trace[name]["value"] for name in self.latents}

    def distributions(self, values: Values, columns: dict[str, Any]) -> dict[str, Any]:
        """Each target's distribution, without plates; its parameters broadcast to the rows."""
        trace = self.trace(lambda site: values.get(site["name"]), columns)
        return {argument: plain(trace[name]["fn"]) for argument, name in self.targets.items()}

    def log_likelihood(self, values: Values, rows: Rows) -> Array:
        """The log-likelihood of each row: 0 where masked, -inf outside the support."""
        trace = self.trace(lambda site: values.get(site["name"]), rows.columns)
        arguments = {name: argument for argument, name in self.targets.items()}
        total = jnp.zeros(rows.real.shape)
        for name, site in observed_sites(trace).items():
            seen = rows.real if is_factor(site) else rows.seen[arguments[name]]
            terms = log_density(corrected(plain(site["fn"], keep_mask=True)), site["value"], seen)
            terms = terms if site["scale"] is None else terms * site["scale"]
            total += terms.reshape(len(seen), -1).sum(axis=1)
        return total

    def outside(self, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        """The rows outside each target's support, where that is the same for all latents."""
        inside = [jax.device_get(_inside(self, block.columns)) for block in rows.blocks(_BLOCK)]
        families, supports = self.analysis.families, self.analysis.supports
        return {
            target: (
                ~np.concatenate([part[target] for part in inside])[: len(rows.real)],
                f"{families[target].__name__} at site {name!r} needs {supports[target]} values",
            )
            for target, name in self.targets.items()
            if target not in self.moving_supports
        }

    def placeholder(self) -> Values:
        """Values of the right shapes inside every support, near the middle of it."""
        discrete = {k: jnp.full(s.shape, np.min(s.levels)) for k, s in self.discrete.items()}  # type: ignore[arg-type]
        return self.values(jnp.zeros(self.size), jnp.zeros(self.param_size), discrete)

    @cached_property
    def signature(self) -> dict[str, Any]:
        """What must match for a saved prior to belong to this model."""
        described = {name: f"latent {site.describe()}" for name, site in self.latents.items()}
        described |= {name: f"param {site.describe()}" for name, site in self.params.items()}
        families = self.analysis.families
        return described | {
            name: f"observed {families[k].__name__}" for k, name in self.targets.items()
        }

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Before the model is next compiled, check that it is still the one analysed.

        A global or closure may have changed since, and the new code would pass for the old.
        """
        token = _UNCHECKED.set(self)
        try:
            yield
        finally:
            _UNCHECKED.reset(token)

    def _require_unchanged(self) -> None:
        now = analyse(self).fingerprint
        # A model that draws its initial values with NumPy never traces the same way twice.
        if now != self.analysis.fingerprint and now == analyse(self).fingerprint:
            raise ModelError(
                "The model no longer computes what it did when this prior was fitted or loaded: "
                "a global or closure that it reads has changed. Restore the value, or fit again."
            )

    def _require_known_columns(self) -> None:
        """Refuse a dependence on columns that no method honours."""
        for name in self.latents:
            parts = (self.analysis.sources(part, name, "column") for part in ("prior", "bounds"))
            for column in set().union(*parts):
                raise ModelError(
                    f"The prior of {name!r} depends on the column {column!r}. A prior is the "
                    "same for every task: write constants there, or use the column in the "
                    "likelihood."
                )
        for name in self.targets.values():
            for column in self.analysis.sources("likelihood", name, "column") & self.targets.keys():
                raise ModelError(
                    f"The distribution of {name!r} depends on the target {column!r}, which is "
                    "unknown when predicting. Give it a feature argument of its own, such as "
                    "a lagged column."
                )


@partial(jax.jit, static_argnums=0)
def _draw(sampler: Sampler, seed: int) -> Array:
    return sampler(jax.random.key(seed))


def _initial_params(program: Program, key: Array) -> Array:
    latents = {k: v for k, v in program.placeholder().items() if k in program.latents}
    trace = program.trace(lambda site: latents.get(site["name"]), key=key)
    leaves = [
        jnp.ravel(biject_to(site.support).inv(jnp.asarray(leaf, float)))
        for name, site in program.params.items()
        for leaf in jax.tree.leaves(trace[name]["value"])
    ]
    return jnp.concatenate(leaves)


@partial(jax.jit, static_argnums=0)
def _inside(program: Program, columns: dict[str, Any]) -> dict[str, Array]:
    return {
        argument: corrected(fn).support.check(columns[argument]).reshape(_BLOCK, -1).all(axis=1)
        for argument, fn in program.distributions(program.placeholder(), columns).items()
    }
