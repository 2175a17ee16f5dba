"""What each part of a model depends on, and a fingerprint of all that the model computes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Message

from ..distributions import cdf, corrected, draw, is_builtin, log_density, moments, parts, plain
from ..errors import ModelError
from .dependence import Dependence, merge, mixes_rows, propagate
from .identity import Fingerprint, fingerprint
from .sites import Columns, Values, headline, is_factor, is_one_event, observed_sites, tracing
from .solvers import has_solver
from .traced import TracedModel

Parts = dict[tuple[str, str], Any]  # trees of arrays, by (part, name)
_ROWS = 31  # a length that no model's own dimension is likely to share
_INPUTS = ("site", "column", "value", "key")


class Analysis(NamedTuple):
    """What one trace of a model shows.

    Attributes:
        uses: For each (part, name), the (kind, name) of the inputs that it depends on. The parts
            are a latent's `prior` and `bounds`, an observed site's `likelihood`, a target's
            `support` and `methods`, a conditioned site's `condition`, a param's `constraint` and a
            `deterministic` site. The kinds are `site`, `column`, `value` and `key`.
        targets: The site of each target argument.
        latents: Their names.
        row_latents: The names of the latents that have a value in each row.
        random: The `latents`, and the shared sites that have a written prior.
        families: The class of each target's distribution.
        priors: The class of each latent's written prior.
        supports: What each target's distribution allows, in words.
        discrete: The targets that are whole numbers, each with a probability of its own.
        factors: The sites that `numpyro.factor` adds.
        summed: Those of them that have one term for all rows.
        scaled: The sites under `handlers.scale`.
        masked: The sites under a mask.
        improper: The latents whose written prior is flat.
        joint: The targets that are one multivariate normal over the rows.
        deterministic: The shape of each `numpyro.deterministic` site, with -1 for the rows.
        has_solver: Whether it calls an adaptive ODE solver.
        may_couple: Whether any operation combines rows. If so, they may still be independent.
    """

    uses: dict[tuple[str, str], frozenset[Any]]
    targets: dict[str, str]
    latents: list[str]
    row_latents: list[str]
    random: set[str]
    families: dict[str, type]
    priors: dict[str, type]
    supports: dict[str, str]
    discrete: list[str]
    factors: list[str]
    summed: list[str]
    scaled: list[str]
    masked: list[str]
    improper: list[str]
    joint: list[str]
    deterministic: dict[str, tuple[int, ...]]
    has_solver: bool
    may_couple: bool
    fingerprint: Fingerprint

    def sources(self, part: str, name: str, kind: str) -> set[str]:
        return {source for k, source in self.uses[part, name] if k == kind}

    @property
    def stepwise(self) -> bool:
        """Whether its likelihood comes from running it on one row at a time."""
        return bool(self.row_latents or self.summed)

    @property
    def nested(self) -> set[str]:
        """The latents whose written prior depends on another latent or a shared site."""

        def parents(name: str) -> set[str]:
            return self.sources("prior", name, "site") | self.sources("bounds", name, "site")

        return {name for name in self.latents if parents(name) & self.random - {name}}

    @property
    def lagged(self) -> list[str]:
        """The targets that depend on earlier targets, or that later ones depend on."""
        of_latents = set().union(*(self.sources("prior", k, "column") for k in self.row_latents))
        read = {
            target: (self.sources("likelihood", site, "column") | of_latents) & self.targets.keys()
            for target, site in self.targets.items()
        }
        return [k for k in read if read[k] or any(k in found for found in read.values())]

    @property
    def moving_supports(self) -> set[str]:
        """The targets whose range depends on a latent or param."""
        return {target for target in self.targets if self.sources("support", target, "site")}

    @property
    def weighted_sites(self) -> list[str]:
        """The observed sites that are more than a target's density: scaled, masked or factors."""
        return [k for k in (*self.factors, *self.scaled, *self.masked) if k not in self.latents]

    @property
    def derived(self) -> list[str]:
        """The deterministic sites that are functions of the latents and params alone."""
        return [
            name
            for name, shape in self.deterministic.items()
            if -1 not in shape
            and not self.sources("deterministic", name, "column")
            and self.sources("deterministic", name, "site").isdisjoint(self.row_latents)
        ]


def analyse(model: TracedModel) -> Analysis:
    facts: dict[str, Any] = {}
    written = model.latents | model.params
    sites = {name: site.abstract() for name, site in written.items()}
    sites |= {name: site.abstract(_ROWS) for name, site in model.row_latents.items()}
    columns = jax.eval_shape(partial(model.example, _ROWS))
    # Densities are taken at values of their own, to tell them from the columns that a model reads.
    inputs = (sites, columns, columns, {"key": jax.eval_shape(lambda: jax.random.key(0))})
    compute = partial(_compute, model, facts)
    with tracing():
        jaxpr, outputs = jax.make_jaxpr(compute, return_shape=True)(*inputs)
        code = [jaxpr]
        facts["has_solver"] = has_solver(jaxpr)
        # A custom derivative shows only in a gradient.
        if "custom_" in str(jaxpr) and not facts["has_solver"]:
            with suppress(Exception):
                gradient = jax.grad(partial(_total, compute), allow_int=True)
                code.append(jax.make_jaxpr(gradient)(*inputs))
    paths = [path for path, _ in jax.tree.leaves_with_path(inputs)]
    seeds = [Dependence(frozenset({(_INPUTS[p[0].idx], p[1].key)})) for p in paths]
    flows = iter(propagate(jaxpr, seeds))
    uses = {
        part: merge([next(flows) for _ in jax.tree.leaves(outputs[part])]).inputs
        for part in sorted(outputs)
    }
    context = (jax.tree.structure(outputs), model.arguments, model.targets, facts)
    order = [(name, site.structure, site.levels) for name, site in written.items()]
    identity = fingerprint(code, (context, order))
    random = {*model.latents, *model.params.sampled}
    facts.update(may_couple=mixes_rows(jaxpr, _ROWS), fingerprint=identity)
    return Analysis(uses, model.targets, [*model.latents], [*model.row_latents], random, **facts)


def watched(model: TracedModel, analysis: Analysis) -> AbstractContextManager[None]:
    """Before the model is next compiled, check that it is still the one analysed.

    A global or closure may have changed since, and the new code would pass for the old.
    """

    def require_unchanged() -> None:
        now = analyse(model).fingerprint
        # A model that draws its initial values with NumPy never traces the same way twice.
        if now != analysis.fingerprint and now == analyse(model).fingerprint:
            raise ModelError(
                "The model no longer computes what it did when this prior was fitted or loaded: "
                "a global or closure that it reads has changed. Restore the value, or fit again."
            )

    return model.before_next_trace(require_unchanged)


def _compute(
    model: TracedModel,
    facts: dict[str, Any],
    values: Values,
    columns: Columns,
    at: Columns,
    keys: dict[str, Array],
) -> Parts:
    """Everything that any method may ask of the model. `facts` receives what is not an array."""
    trace = model.trace(values, columns, keys["key"])
    arguments = {name: argument for argument, name in model.targets.items()}
    found: Parts = {}
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    for name, site in samples.items():
        value = at[arguments[name]] if name in arguments else site["value"]
        try:
            found |= _parts_of_site(site, value, arguments.get(name), keys["key"])
        except Exception as error:
            family = type(plain(site["fn"])).__name__
            raise ModelError(
                f"The {family} distribution at site {name!r} cannot be used: {headline(error)}"
            ) from error
    shapes = {}
    for name, site in trace.items():
        if site["type"] == "deterministic":
            found["deterministic", name] = value = site["value"]
            if isinstance(value, jax.Array):
                shapes[name] = tuple(-1 if n == _ROWS else n for n in value.shape)
        elif name in model.conditioned:
            found["condition", name] = site["fn"].log_prob(site["value"])
        elif site["type"] == "param" and name in model.params:
            found["constraint", name] = _bounds(model.params[name].support, site["value"])
    fns = {argument: plain(trace[name]["fn"]) for argument, name in model.targets.items()}
    masked = [k for k, s in samples.items() if plain(s["fn"], True) is not plain(s["fn"])]
    flat = [k for k in model.latents if isinstance(plain(trace[k]["fn"]), dist.ImproperUniform)]
    factors = [name for name, site in observed_sites(trace).items() if is_factor(site)]
    facts.update(
        families={argument: type(fn) for argument, fn in fns.items()},
        priors={k: type(plain(trace[k]["fn"])) for k in sorted(model.latents)},
        supports={k: type(corrected(fn).support).__name__.strip("_") for k, fn in fns.items()},
        discrete=[k for k, fn in fns.items() if fn.support.is_discrete and not fn.event_dim],
        factors=factors,
        summed=[k for k in factors if plain(trace[k]["fn"]).batch_shape[:1] != (_ROWS,)],
        scaled=[name for name, site in samples.items() if site["scale"] is not None],
        masked=masked,
        joint=[k for k, name in model.targets.items() if is_one_event(trace[name])],
        deterministic=shapes,
        improper=flat + [name for name in masked if name in model.latents],
    )
    return found


def _parts_of_site(site: Message, value: Array, target: str | None, key: Array) -> Parts:
    name, fn, found = site["name"], site["fn"], Parts()
    if site["is_observed"]:
        fn = corrected(plain(fn, keep_mask=True))
        found["likelihood", name] = (log_density(fn, value), site["scale"])
    else:
        found["prior", name] = (fn.log_prob(value), site["scale"])
        found["bounds", name] = () if fn.support.is_discrete else _bounds(fn.support, value)
    if target is not None:
        found["support", target] = fn.support.check(value)
    if not all(is_builtin(type(part)) for part in parts(fn)):
        # A user's class may differ from another in these alone.
        own = [moments(plain(fn)), cdf(plain(fn), value * 1.0)]
        with suppress(NotImplementedError):
            own.append(draw(plain(fn), key, jnp.shape(value)))
        found["methods", name] = own
    return found


def _bounds(support: constraints.Constraint, value: object) -> object:
    transform = biject_to(support)
    return jax.tree.map(lambda v: transform(jnp.zeros(transform.inverse_shape(v.shape))), value)


def _total(compute: Callable[..., Parts], *inputs: object) -> Array:
    found = compute(*inputs)
    densities = [found[part][0] for part in found if part[0] in ("prior", "likelihood")]
    return sum(map(jnp.sum, densities), jnp.zeros(()))
