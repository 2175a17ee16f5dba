"""A NumPyro model for one task, as pure functions of arrays.

Two flat vectors describe a model: `z` holds its continuous latents and `phi` its shared
params, both unconstrained and in the model's own order. `values` is a dict of sites in their
own units. Nothing here depends on data beyond the shape of a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.distributions import biject_to

from ..data.series import UNKNOWN, TimeSeries
from ..data.tasks import CENSORED, WEIGHTS, Rows
from ..distributions import COMMON, censored_log_density, corrected, draw, each, expectation, plain
from ..errors import ModelError
from ..kernels.axes import AnyArray
from ..runtime.compilation import jit
from . import series
from .additions import Addition, hidden_latents, with_additions
from .analysis import analyse
from .identity import Sampler
from .nested import non_centred
from .sites import (
    SURVEYED_ROWS,
    Site,
    among,
    constrained,
    is_factor,
    is_latent,
    observed_sites,
    survey,
    tracing,
)
from .solvers import through_solvers
from .terms import Terms
from .wrappers import Constants

Values = dict[str, Any]
_BLOCK = 1024  # rows per call when checking supports, so that one compilation serves any table
_DRAWS = 255  # of a shared site, whose median is where the fit starts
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
        clocks: The arguments that hold the time. None if the rows have no time.
        shared: The `sample` sites that all tasks share. They count as params.
        non_centred: Whether a latent whose prior depends on other sites keeps that prior.
        fixed: Further latents that then keep their written priors.
        additions: The terms that the fit has added to it.
        effects: The latents for which zero means no effect, such as slopes.
        scores: The number that each class of the target stands for, if they have an order.
    """

    network: bool | None = None
    generalised_linear: bool = False
    standardised: bool = False
    terms: Terms | None = None
    clocks: tuple[str, ...] | None = None
    shared: tuple[str, ...] = ()
    non_centred: bool = False
    scores: tuple[float, ...] | None = None
    fixed: tuple[str, ...] = ()
    additions: tuple[Addition, ...] = ()
    effects: tuple[str, ...] = ()


class Program:
    """A traced model. Equal programs share compiled code, so pass one as a static argument.

    Attributes:
        latents: The `Site` of each `numpyro.sample` that is not observed.
        params: The `Site` of each `numpyro.param` that the likelihood uses.
        written_sites: The latents and all params, used or not.
        targets: The site that observes each target argument.
        conditioned: The sites that the model itself conditions on a value.
        nested: The latents whose written prior depends on another latent or a shared site.
        kept: The latents that keep their written priors. They are non-centred, and last in `z`.
        lagged: The targets that depend on earlier targets, or that later ones depend on.
        series: How rows depend on each other, if they have a time and may.
        moving_supports: The targets whose range depends on a latent or param.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        shapes: Mapping[str, Sequence[int]],
        whole: Iterable[str] = (),
        traits: Traits | None = None,
    ) -> None:
        self.traits = traits or Traits()
        self.model = model = with_additions(model, self.traits.additions)
        self.arguments = {k: Argument(tuple(shape), k in whole) for k, shape in shapes.items()}
        found = survey(model, self.example, self.traits.shared)
        self.latents, params, self.targets, self.conditioned = found
        self.written_sites = self.latents | params
        self.analysis = analysis = analyse(self)
        sites = {part: analysis.sources(*part, "site") for part in analysis.uses}
        random = self.latents.keys() | self.shared_sites
        self.nested = {
            name
            for name in self.latents
            if (sites["prior", name] | sites["bounds", name]) & random - {name}
        }
        keeps = self.nested | {*self.traits.fixed} if self.traits.non_centred else set()
        keeps |= {*hidden_latents(self.traits.additions)}
        self.kept = [name for name in self.continuous if name in keeps]
        self.latents = dict(sorted(self.latents.items(), key=lambda item: item[0] in self.kept))
        used = [found for (part, _), found in sites.items() if part in ("likelihood", "bounds")]
        used += [sites["prior", name] for name in (*self.kept, *self.shared_sites)] + [
            self.shared_sites
        ]
        self.params = {name: params[name] for name in params if name in set().union(*used)}
        self.moving_supports = {target for target in self.targets if sites["support", target]}
        read = {
            k: analysis.sources("likelihood", name, "column") & self.targets.keys()
            for k, name in self.targets.items()
        }
        self.lagged = [k for k in read if read[k] or any(k in found for found in read.values())]
        self._require_known_columns()
        self.series = None
        if self.traits.clocks is not None and (analysis.may_couple or self.lagged):
            self.series = TimeSeries(self.traits.clocks, bool(self.lagged), bool(analysis.joint))

    def __hash__(self) -> int:
        return hash(self.analysis.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    @property
    def _identity(self) -> Any:
        return (
            self.analysis.fingerprint,
            self.traits.terms,
            self.traits.scores,
            self.series,
            self.kept,
            self.shared_sites,
        )

    @property
    def shared_sites(self) -> set[str]:
        """The shared sites that have a written prior."""
        return {name for name in self.traits.shared if ("prior", name) in self.analysis.uses}

    @property
    def has_written_prior(self) -> np.ndarray:
        """Which entries of `phi` have one."""
        return among(self.params, self.shared_sites)

    def slopes(self, confounded: Collection[str] = ()) -> np.ndarray:
        """Which entries of `phi` are real numbers that are no part of a latent's prior."""
        parents = {*confounded}.union(
            *(self.analysis.sources("prior", k, "site") for k in self.kept)
        )
        return ~(constrained(self.params) | among(self.params, parents))

    @cached_property
    def gaussian_autoregression(self) -> bool:
        return bool(self.lagged) and series.is_gaussian_autoregression(self)

    @cached_property
    def can_impute(self) -> bool:
        return series.can_impute(self)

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
    def kept_size(self) -> int:
        return sum(self.latents[name].size for name in self.kept)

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

    def example(self, n: int | None = None) -> dict[str, Any]:
        """Made-up arguments of `n` rows, for runs in which the rows do not matter."""
        n = n or (1 if self.traits.clocks is None else SURVEYED_ROWS[0])  # a lag needs a few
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
        model = handlers.seed(Constants(self.model, self.conditioned), key)
        model = handlers.substitute(model, substitute_fn=choose)
        given = columns or self.example()
        with tracing():
            return handlers.trace(model).get_trace(
                **{k: given[k] for k in self.arguments if k in given}
            )

    def differentiably(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, for one that runs the model. See `solvers.py`."""
        solves = self.analysis.has_solver
        return through_solvers(function, *arguments) if solves else function(*arguments)

    def transform(self, site: Any) -> Any:
        """From a latent's part of `z` to its value. It may depend on earlier sites."""
        return (
            non_centred(site["fn"]) if site["name"] in self.kept else biject_to(site["fn"].support)
        )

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

    def shared(self, phi: AnyArray) -> Values:
        """The params in their own units."""
        return {
            name: jax.tree.map(biject_to(self.params[name].support), piece)
            for name, piece in self.split(phi, self.params).items()
        }

    def values(self, z: AnyArray, phi: AnyArray, discrete: Values | None = None) -> Values:
        """Latents and params in their own units."""

        def continuous(*given: Any) -> Values:
            trace = self._unconstrained_trace(*given)
            return {name: trace[name]["value"] for name in (*self.continuous, *self.params)}

        found = self.differentiably(continuous, z, phi, discrete) | (discrete or {})
        return {name: found[name] for name in (*self.latents, *self.params)}

    def _unconstrained_trace(self, z: Array, phi: Array, discrete: Values | None) -> Any:
        pieces, given = self.split(z, self.continuous), self.shared(phi) | (discrete or {})

        def supply(site: Any) -> Any:
            name = site["name"]
            return self.transform(site)(pieces[name]) if name in pieces else given.get(name)

        return self.trace(supply)

    def unconstrain(self, values: Values) -> Array:
        """`z` at the given latents and params."""
        trace = self.trace(lambda site: values.get(site["name"]))
        pieces = [self.transform(trace[k]).inv(values[k]) for k in self.continuous]
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces)])

    def log_prior(self, z: AnyArray, phi: AnyArray, discrete: Values | None = None) -> Array:
        """The written prior's log-density of `z`, with the Jacobian."""
        return self.differentiably(partial(self._log_prior, self.latents), z, phi, discrete)

    def log_kept_ratio(self, z: AnyArray, phi: AnyArray) -> Any:
        """The written prior's log-density of the `kept` latents, less that of a standard normal."""
        if not self.kept:
            return 0.0
        written = self.differentiably(partial(self._log_prior, self.kept), z, phi, None)
        return written - norm.logpdf(z[-self.kept_size :]).sum()

    def _log_prior(self, names: Iterable[str], z: Array, phi: Array, discrete: Any) -> Array:
        trace, pieces = self._unconstrained_trace(z, phi, discrete), self.split(z, self.continuous)
        return self._log_density(trace, names, pieces)

    def log_shared_prior(self, phi: Array) -> Any:
        """The log-density of `phi` under the shared sites' written priors, with the Jacobian."""

        def density(phi: Array) -> Array:
            trace = self._unconstrained_trace(jnp.zeros(self.size), phi, None)
            return self._log_density(trace, sorted(self.shared_sites), self.split(phi, self.params))

        return self.differentiably(density, phi) if self.shared_sites else 0.0

    def _log_density(self, trace: Any, names: Iterable[str], pieces: Values) -> Array:
        total = jnp.zeros(())
        for site in (trace[name] for name in names):
            total += site["fn"].log_prob(site["value"]).sum()
            if (piece := pieces.get(site["name"])) is not None:
                total += jnp.sum(self.transform(site).log_abs_det_jacobian(piece, site["value"]))
        return total

    def draw_written(self, phi: AnyArray, key: Array) -> Values:
        """One draw of the latents from the written prior."""
        given = self.shared(phi)

        def supply(site: Any) -> Any:
            if site["name"] not in self.latents:
                return given.get(site["name"])
            if isinstance(fn := plain(site["fn"]), dist.ImproperUniform):
                return self.placeholder()[site["name"]]
            return draw(corrected(fn), site["kwargs"]["rng_key"], self.latents[site["name"]].shape)

        trace = self.trace(supply, key=key)
        return {name: trace[name]["value"] for name in self.latents}

    def distributions(self, values: Values, columns: dict[str, Any]) -> dict[str, Any]:
        """Each target's distribution, without plates; its parameters broadcast to the rows."""

        def run(values: Values, columns: dict[str, Any]) -> dict[str, Any]:
            trace = self.trace(lambda site: values.get(site["name"]), columns)
            return {argument: plain(trace[name]["fn"]) for argument, name in self.targets.items()}

        pytrees = {*self.analysis.families.values()} <= {*COMMON}
        return self.differentiably(run, values, columns) if pytrees else run(values, columns)

    def moments(self, fns: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The mean and variance of each in a stack of a target's distributions."""
        return each(partial(expectation, shape=shape, scores=self.traits.scores), fns)

    def deterministic(self, values: Values, columns: Any = None) -> Values:
        """Those sites; without `columns`, only the ones that depend on none."""
        names = self.derived if columns is None else self.analysis.deterministic

        def run(values: Values, columns: Any) -> Values:
            trace = self.trace(lambda site: values.get(site["name"]), columns)
            return {name: trace[name]["value"] for name in names}

        found = self.differentiably(run, values, columns)
        return {name: found[name] for name in names}

    @property
    def derived(self) -> list[str]:
        """The deterministic sites that are functions of the latents and params alone."""
        return [
            name
            for name, shape in self.analysis.deterministic.items()
            if -1 not in shape and not self.analysis.sources("deterministic", name, "column")
        ]

    def log_likelihood(self, values: Values, rows: Rows) -> Array:
        """Each row's, given the rows before it: 0 where masked, -inf outside the support.

        Several time series, led by (task, row), give their rows end to end.
        """
        if rows.real.ndim > 1:
            return jax.vmap(partial(self.log_likelihood, values))(rows).ravel()
        return self.differentiably(self._log_likelihood, values, rows)

    def _log_likelihood(self, values: Values, rows: Rows) -> Array:
        if UNKNOWN not in rows.columns:
            return self.log_densities(values, rows.columns, rows)
        if self.gaussian_autoregression:
            return series.marginal_log_densities(self, values, rows)
        if not self.can_impute:
            return series.log_densities_before_gaps(self, values, rows)
        return self.log_densities(values, series.imputed(self, values, rows), rows)

    def log_densities(self, values: Values, columns: dict[str, Any], at: Rows) -> Array:
        """Of the targets in `at`, when the model is given `columns`."""
        trace = self.trace(lambda site: values.get(site["name"]), columns)
        arguments = {name: argument for argument, name in self.targets.items()}
        total = jnp.zeros(at.real.shape)
        for name, site in observed_sites(trace).items():
            fn, y, seen = plain(site["fn"], keep_mask=True), site["value"], at.real
            if not is_factor(site):
                y, seen = at.columns[arguments[name]], at.seen[arguments[name]]
            if arguments.get(name) in self.analysis.joint:
                terms = series.joint_log_densities(corrected(fn), y, seen)
            else:
                terms = censored_log_density(corrected(fn), y, seen, at.columns.get(CENSORED))
            if site["scale"] is not None:  # it has no axes for those that `to_event` sums
                event = tuple(range(fn.event_dim - site["fn"].event_dim, 0))
                terms *= jnp.expand_dims(jnp.asarray(site["scale"]), event)
            total += terms.reshape(len(seen), -1).sum(axis=1)
        return total * at.columns[WEIGHTS] if WEIGHTS in at.columns else total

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
            if target not in (*self.moving_supports, *self.analysis.joint)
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
        for name in self.shared_sites:
            for latent in self.analysis.sources("prior", name, "site") & self.latents.keys():
                raise ModelError(
                    f"The prior of the shared {name!r} depends on {latent!r}, which differs by "
                    "task. Share that too."
                )
        for name in (*self.latents, *self.shared_sites):
            parts = (self.analysis.sources(part, name, "column") for part in ("prior", "bounds"))
            for column in set().union(*parts):
                raise ModelError(
                    f"The prior of {name!r} depends on the column {column!r}. A prior is the "
                    "same for every task: write constants there. Name the column in attributes= "
                    "to have it move the prior, or use it in the likelihood."
                )
        if self.traits.clocks is None and self.lagged:
            raise ModelError(
                f"The distribution of a row depends on the target {self.lagged[0]!r}. If that is "
                "its value in earlier rows, name the column that orders them, with time=. "
                "A value in the same row must come as a feature, in an argument of its own."
            )
        for target in self.analysis.joint:
            if self.traits.clocks is None:
                raise ModelError(
                    f"Site {self.targets[target]!r} treats all rows as one event. Name the column "
                    "that orders a task's rows, with time=."
                )
            if self.lagged or self.targets[target] in self.analysis.masked:
                raise ModelError(
                    f"Site {self.targets[target]!r} is a multivariate normal over rows, so the "
                    "model cannot also mask it or use lagged targets."
                )


@jit(0)
def _draw(sampler: Sampler, seed: int) -> Array:
    return sampler(jax.random.key(seed))


def _initial_params(program: Program, key: Array) -> Array:
    placeholder = program.placeholder()
    latents = {name: placeholder[name] for name in program.latents}

    def supply(site: Any) -> Any:
        if is_latent(site) and isinstance(plain(site["fn"]), dist.ImproperUniform):
            return placeholder[site["name"]]
        return latents.get(site["name"])

    def drawn(key: Array) -> Array:
        trace = program.trace(supply, key=key)
        leaves = [
            jnp.ravel(biject_to(site.support).inv(jnp.asarray(leaf, float)))
            for name, site in program.params.items()
            for leaf in jax.tree.leaves(trace[name]["value"])
        ]
        return jnp.concatenate(leaves)

    if not program.has_written_prior.any():
        return drawn(key)
    medians = jnp.median(jax.vmap(drawn)(jax.random.split(key, _DRAWS)), axis=0)
    return jnp.where(program.has_written_prior, medians, drawn(key))


@jit(0)
def _inside(program: Program, columns: dict[str, Any]) -> dict[str, Array]:
    return {
        argument: corrected(fn).support.check(columns[argument]).reshape(_BLOCK, -1).all(axis=1)
        for argument, fn in program.distributions(program.placeholder(), columns).items()
        if argument not in program.analysis.joint
    }
