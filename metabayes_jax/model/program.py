"""A NumPyro model for one task, as pure functions of arrays.

Two flat vectors describe a model: `z` holds its continuous latents and `phi` its shared
params, both unconstrained and in the model's own order. `values` is a dict of sites in their
own units. Nothing here depends on data beyond the shape of a row.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Message

from ..data.series import TimeSeries
from ..data.tasks import Rows
from ..distributions import COMMON, corrected, draw, plain
from ..errors import ModelError, listing
from ..kernels.axes import AnyArray, Tree
from ..runtime.keys import ForeignError, describe
from . import filtering, lags
from .additions import Addition, hidden_latents, with_additions
from .analysis import Analysis, analyse
from .densities import row_terms
from .sites import Columns, Sites, Trace, Values, headline
from .solvers import through_solvers
from .step import Step
from .terms import Terms
from .traced import TracedModel

_NETWORK_PARAMS = 64  # more shared numbers than this are taken to be a network's


class Traits(NamedTuple):
    """What a model declares about itself, because tracing cannot show it.

    Attributes:
        network: Whether its params are a neural network's. None judges by their number.
        generalised_linear: Whether the latents enter through one linear predictor.
        standardised: Whether its latents are in other units than those that the user sees.
        builtin: Whether its code is the library's, and so needs no check of the rules.
        terms: The parts beyond its NumPyro function, which then gives only the likelihood of
            a row and the names of the coefficients.
        clocks: The arguments that hold the time. None if the rows have no time.
        shared: The `sample` sites that all tasks share. They count as params.
        non_centred: Whether a latent whose prior depends on other sites keeps that prior.
        fixed: Further latents that then keep their written priors.
        additions: The terms that the fit has added to it.
        scores: The number that each class of the target stands for, if they have an order.
    """

    network: bool | None = None
    generalised_linear: bool = False
    standardised: bool = False
    builtin: bool = False
    terms: Terms | None = None
    clocks: tuple[str, ...] | None = None
    shared: tuple[str, ...] = ()
    non_centred: bool = False
    scores: tuple[float, ...] | None = None
    fixed: tuple[str, ...] = ()
    additions: tuple[Addition, ...] = ()


class Program:
    """A traced model. Equal programs share compiled code, so pass one as a static argument.

    Attributes:
        model: Runs the function.
        analysis: What its parts depend on.
        latents: Each `numpyro.sample` that is not observed. Those that are `kept` come last.
        params: Each `numpyro.param` that the likelihood uses, and each shared site.
        targets: The site that observes each target argument.
        size: The length of `z`.
        series: How rows depend on each other, if they have a time and may.
    """

    def __init__(
        self,
        model: Callable[..., object],
        shapes: Mapping[str, Sequence[int]],
        whole: Iterable[str] = (),
        traits: Traits | None = None,
    ) -> None:
        self.traits = traits = traits or Traits()
        function, timed = with_additions(model, traits.additions), traits.clocks is not None
        self.model = TracedModel(function, shapes, whole, traits.shared, timed)
        self.analysis = analysis = analyse(self.model)
        _require_known_columns(self.model, analysis)
        self.latents = _latents(self.model, analysis, traits)
        self.params = _params(self.model, analysis, self.latents.kept)
        self.targets, self.size = self.model.targets, self.latents.size
        self.series = None
        is_chain = analysis.stepwise and checked_step(self).is_chain
        if traits.clocks is not None and (analysis.may_couple or analysis.lagged):
            self.series = TimeSeries(
                traits.clocks, bool(analysis.lagged), bool(analysis.joint), is_chain
            )
        roles = [*self.latents.kept], [*self.params.sampled]
        declared = traits.terms, traits.scores
        self._identity = analysis.fingerprint, declared, self.series, roles

    def __hash__(self) -> int:
        return hash(self.analysis.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def values(self, z: AnyArray, phi: AnyArray, discrete: Values | None = None) -> Values:
        """Latents and params in their own units."""

        def continuous(z: Array, phi: Array, discrete: Values | None) -> Values:
            trace = _trace_at(self, z, phi, discrete)
            return {k: trace[k]["value"] for k in (*self.latents.continuous, *self.params)}

        found = differentiably(self, continuous, z, phi, discrete) | (discrete or {})
        return {name: found[name] for name in (*self.latents, *self.params)}

    def log_prior(self, z: AnyArray, phi: AnyArray, discrete: Values | None = None) -> Array:
        """The written prior's log-density of `z`, with the Jacobian."""
        return log_written_prior(self, self.latents, z, phi, discrete)

    def draw_written(self, phi: AnyArray, key: Array) -> Values:
        """One draw of the latents from the written prior."""
        given = self.params.constrain(phi)

        def supply(site: Message) -> object:
            if site["name"] not in self.latents:
                return given.get(site["name"])
            if isinstance(fn := plain(site["fn"]), dist.ImproperUniform):
                return placeholder(self)[site["name"]]
            return draw(corrected(fn), site["kwargs"]["rng_key"], self.latents[site["name"]].shape)

        trace = self.model.trace_with(supply, key=key)
        return {name: trace[name]["value"] for name in self.latents}

    def distributions(self, values: Values, columns: Columns) -> dict[str, dist.Distribution]:
        """Each target's distribution, without plates; its parameters broadcast to the rows."""

        def run(values: Values, columns: Columns) -> dict[str, dist.Distribution]:
            trace = self.model.trace(values, columns)
            return {argument: plain(trace[name]["fn"]) for argument, name in self.targets.items()}

        pytrees = {*self.analysis.families.values()} <= {*COMMON}
        return differentiably(self, run, values, columns) if pytrees else run(values, columns)

    def log_likelihood(self, values: Values, rows: Rows) -> Array:
        """Each row's, given the rows before it: 0 where masked, -inf outside the support.

        Several time series, led by (task, row), give their rows end to end.
        """
        if rows.real.ndim > 1:
            return jax.vmap(partial(self.log_likelihood, values))(rows).ravel()
        return differentiably(self, self._log_likelihood, values, rows)

    def _log_likelihood(self, values: Values, rows: Rows) -> Array:
        if self.analysis.stepwise:
            terms = filtering.log_likelihood(Step.of(self.model, values, rows), values, rows)
            return _undefined_after_gaps(terms, rows)
        if rows.unknown is None:
            return log_densities(self, values, rows.columns, rows)
        distributions = partial(self.distributions, values)
        if is_gaussian_autoregression(self):
            return lags.marginal_log_densities(distributions, rows)
        if can_impute(self):
            columns = lags.imputed(distributions, rows, self.analysis.lagged)
            return log_densities(self, values, columns, rows)
        return _undefined_after_gaps(log_densities(self, values, rows.columns, rows), rows)


@describe.register
def _described(program: Program) -> object:
    """The fingerprint leaves out a custom derivative of second order, so it serves only ours."""
    if not program.traits.builtin:
        raise ForeignError(program)
    return describe((program.traits, program._identity))


def _undefined_after_gaps(terms: Array, rows: Rows) -> Array:
    """A row that is seen after an unknown lagged target has no density."""
    if rows.unknown is None:
        return terms
    unknown = rows.unknown.any(axis=1)
    return jnp.where(rows.real & (jnp.cumsum(unknown) > unknown), jnp.nan, terms)


def differentiably(program: Program, function: Callable[..., Tree], *arguments: object) -> Tree:
    """`function(*arguments)`, for one that runs the model. See `solvers.py`."""
    solves = program.analysis.has_solver
    return through_solvers(function, *arguments) if solves else function(*arguments)


def _trace_at(program: Program, z: AnyArray, phi: AnyArray, discrete: Values | None) -> Trace:
    pieces = program.latents.continuous.split(z)
    given = program.params.constrain(phi) | (discrete or {})

    def supply(site: Message) -> object:
        name = site["name"]
        return program.latents.transform(site)(pieces[name]) if name in pieces else given.get(name)

    return program.model.trace_with(supply)


def log_written_prior(
    program: Program, names: Iterable[str], z: AnyArray, phi: AnyArray, discrete: Values | None
) -> Array:
    """The log-density of those sites' parts of `z` and `phi`, with the Jacobian."""

    def density(z: Array, phi: Array, discrete: Values | None) -> Array:
        trace, total = _trace_at(program, z, phi, discrete), jnp.zeros(())
        pieces = program.latents.continuous.split(z) | program.params.split(phi)
        for name in names:
            site = trace[name]
            total += site["fn"].log_prob(site["value"]).sum()
            if name in pieces:
                transform = program.latents.transform(site)
                total += jnp.sum(transform.log_abs_det_jacobian(pieces[name], site["value"]))
        return total

    return differentiably(program, density, z, phi, discrete)


def log_densities(program: Program, values: Values, columns: Columns, at: Rows) -> Array:
    """Of the targets in `at`, when the model is given `columns`."""
    trace = program.model.trace(values, columns)
    return row_terms(trace, program.targets, at, program.analysis.joint)


def placeholder(program: Program) -> Values:
    """Values of the right shapes inside every support, near the middle of it."""
    discrete = {k: jnp.full(s.shape, min(s.levels)) for k, s in program.latents.items() if s.levels}
    return program.values(jnp.zeros(program.size), jnp.zeros(program.params.size), discrete)


def terms_of(program: Program) -> Terms:
    if program.traits.terms is None:
        raise ModelError(
            "GaussianProcess is for Curves, and for a Regression with time, attributes or "
            "groups. Leave method= out, and one is chosen."
        )
    return program.traits.terms


def has_network(program: Program) -> bool:
    declared = program.traits.network
    return program.params.size > _NETWORK_PARAMS if declared is None else declared


@lru_cache(maxsize=64)
def is_gaussian_autoregression(program: Program) -> bool:
    """Whether the one target is normal, and its past moves only its mean, and that affinely."""
    analysis = program.analysis
    if (
        not analysis.lagged
        or len(program.targets) > 1
        or analysis.weighted_sites
        or analysis.stepwise
    ):
        return False
    (target,) = program.targets
    if program.model.arguments[target].shape or analysis.families[target] is not dist.Normal:
        return False
    return lags.is_affine_in_past(_at_placeholder(program), program.model.example, target)


@lru_cache(maxsize=64)
def can_impute(program: Program) -> bool:
    """Whether the lagged targets have means, and the model takes those in their place."""

    def attempt() -> Columns:
        columns = program.model.example()
        unseen = jnp.zeros(len(next(iter(columns.values()))), bool)
        rows = Rows(columns, dict.fromkeys(program.targets, unseen), unknown=unseen[:, None])
        return lags.imputed(_at_placeholder(program), rows, program.analysis.lagged)

    if program.analysis.stepwise:
        return False
    try:
        jax.eval_shape(attempt)
    except (TypeError, IndexError):
        return False
    return True


def _at_placeholder(program: Program) -> lags.Distributions:
    return lambda columns: program.distributions(placeholder(program), columns)


def checked_step(program: Program) -> Step:
    """For made-up arguments."""
    model, subject = program.model, stepwise_subject(program)
    values = {name: site.abstract() for name, site in (program.latents | program.params).items()}
    seen = dict.fromkeys(model.observed, jax.ShapeDtypeStruct((1,), bool))
    try:
        step = Step.of(model, values, Rows(jax.eval_shape(partial(model.example, 1)), seen))
    except Exception as error:
        raise ModelError(
            f"Because of {subject}, the model is run on one row at a time, and there it failed: "
            f"{headline(error)}"
        ) from error
    if step.like.carry and not model.timed:
        raise ModelError(
            f"The model has {subject}, and carries values from row to row. Name the column that "
            "orders a task's rows, with time=."
        )
    step.require_tractable()
    return step


def stepwise_subject(program: Program) -> str:
    """Why the model is run on one row at a time, as a phrase."""
    if names := program.analysis.row_latents:
        return f"a latent in each row ({listing(names)})"
    return f"a factor that sums over the rows ({listing(program.analysis.summed)})"


def _latents(model: TracedModel, analysis: Analysis, traits: Traits) -> Sites:
    kept = analysis.nested | {*traits.fixed} if traits.non_centred else set()
    kept |= {*hidden_latents(traits.additions)}
    sites = {k: s._replace(kept=k in kept and s.levels is None) for k, s in model.latents.items()}
    return Sites(sorted(sites.items(), key=lambda item: item[1].kept))


def _params(model: TracedModel, analysis: Analysis, kept: Iterable[str]) -> Sites:
    """Those that the likelihood, a bound or a prior that is kept depends on."""
    used = {*model.params.sampled}
    parts = [(part, name) for part, name in analysis.uses if part in ("likelihood", "bounds")]
    parts += [("prior", name) for name in (*kept, *used, *model.row_latents)]
    used = used.union(*(analysis.sources(part, name, "site") for part, name in parts))
    return Sites({name: site for name, site in model.params.items() if name in used})


def _require_known_columns(model: TracedModel, analysis: Analysis) -> None:
    """Refuse a dependence on columns that no method honours."""
    if not model.targets and not analysis.factors:
        raise ModelError("The model observes nothing. Pass a column to numpyro.sample as obs=.")
    for name in analysis.summed:
        if not analysis.sources("likelihood", name, "column"):
            raise ModelError(
                f"Factor {name!r} reads no column, so it is part of a prior, which a learned prior "
                "would replace. Write it into a latent's distribution."
            )
    for name in sorted(analysis.random):
        for parent in analysis.sources("prior", name, "site") & model.row_latents.keys():
            raise ModelError(
                f"The prior of {name!r} depends on {parent!r}, which has a value in each row."
            )
    for name in model.params.sampled:
        for latent in analysis.sources("prior", name, "site") & model.latents.keys():
            raise ModelError(
                f"The prior of the shared {name!r} depends on {latent!r}, which differs by "
                "task. Share that too."
            )
    for name in sorted(analysis.random):
        parts = (analysis.sources(part, name, "column") for part in ("prior", "bounds"))
        for column in set().union(*parts):
            raise ModelError(
                f"The prior of {name!r} depends on the column {column!r}. A prior is the "
                "same for every task: write constants there. Name the column in attributes= "
                "to have it move the prior, or use it in the likelihood."
            )
    if not model.timed and analysis.lagged:
        raise ModelError(
            f"The distribution of a row depends on the target {analysis.lagged[0]!r}. If that is "
            "its value in earlier rows, name the column that orders them, with time=. "
            "A value in the same row must come as a feature, in an argument of its own."
        )
    for target in analysis.joint:
        if analysis.stepwise:
            raise ModelError(
                f"Site {model.targets[target]!r} is a multivariate normal over rows, so the "
                "model cannot also have a latent in each row, or a factor that sums over them."
            )
        if not model.timed:
            raise ModelError(
                f"Site {model.targets[target]!r} treats all rows as one event. Name the column "
                "that orders a task's rows, with time=."
            )
        if analysis.lagged or model.targets[target] in analysis.masked:
            raise ModelError(
                f"Site {model.targets[target]!r} is a multivariate normal over rows, so the "
                "model cannot also mask it or use lagged targets."
            )
