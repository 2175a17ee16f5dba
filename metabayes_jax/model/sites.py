"""Finding a model's latents, params and observed sites, and refusing shapes that would mislead."""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import PyTreeDef
from numpyro import handlers
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.primitives import Message

from ..distributions import plain
from ..errors import ModelError, suggestion
from ..kernels.axes import AnyArray
from .nested import non_centred

Values = dict[str, Any]  # by site: an array, or a neural module's tree of them
Columns = dict[str, Any]  # by argument: a NumPy or JAX array that is led by rows
Trace = dict[str, Message]
Runner = Callable[[Callable[[Message], object], Columns], Trace]  # a model's `trace_with`

# Two row counts that no model's own dimension is likely to share.
SURVEYED_ROWS = (23, 29)
_JOINT = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_LINKS = dict.fromkeys(("Positive", "Nonnegative", "GreaterThan", "GreaterThanEq"), "log")
_LINKS |= dict.fromkeys(("Interval", "OpenInterval", "UnitInterval"), "logit")
_BOUNDS = {"log": (0.0, np.inf), "logit": (0.0, 1.0), "Simplex": (0.0, 1.0)}
_BOUNDS |= dict.fromkeys(("CorrMatrix", "CorrCholesky"), (-1.0, 1.0))
_LOCK = threading.RLock()


class Site(NamedTuple):
    """A latent or param.

    Attributes:
        shapes: The shape of each leaf; only a neural module's param has several.
        free_shapes: The same when unconstrained, where a simplex is one shorter.
        support: A param's constraint. For a latent, only its type is kept, as it may vary.
        levels: The values of a discrete latent.
        kept: Whether a latent keeps its written prior. Its part of `z` is then non-centred.
        sampled: Whether a param is a `sample` site that tasks share, and so has a written prior.
    """

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    free_shapes: tuple[tuple[int, ...], ...]
    support: constraints.Constraint
    levels: tuple[int, ...] | None = None
    kept: bool = False
    sampled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.free_shapes))

    @property
    def kind(self) -> str:
        """The name of its support, such as `Positive`."""
        kind = self.support if isinstance(self.support, type) else type(_base(self.support))
        return kind.__name__.strip("_")

    @property
    def constrained(self) -> bool:
        return self.kind != "Real"

    @property
    def link(self) -> str:
        return _LINKS.get(self.kind, "unconstrained")

    @property
    def bounds(self) -> tuple[float, float]:
        """Of all its numbers. A latent's own are not kept, so it gets those that are usual."""
        usual = _BOUNDS.get(self.kind) or _BOUNDS.get(self.link, (-np.inf, np.inf))
        if isinstance(self.support, type):
            return usual
        low, high = (getattr(_base(self.support), k, None) for k in ("lower_bound", "upper_bound"))
        return usual[0] if low is None else np.min(low), usual[1] if high is None else np.max(high)

    def abstract(self) -> object:
        dtype = jnp.result_type(float if self.levels is None else int)
        leaves = [jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes]
        return jax.tree.unflatten(self.structure, leaves)

    def free_labels(self, name: str) -> list[str]:
        """A name for each of its numbers in `z`."""
        labels = [f"{name}{list(at) if at else ''}" for at in np.ndindex(self.free_shapes[0])]
        return [f"{self.link}({label})" for label in labels] if self.constrained else labels

    def describe(self) -> str:
        return f"{self.kind} {' '.join(str(list(shape)) for shape in self.shapes)}"


class Sites(dict[str, Site]):
    """Latents or params by name, in the order of their vector `z` or `phi`."""

    @property
    def size(self) -> int:
        """The length of the vector, in which discrete latents have no place."""
        return sum(site.size for site in self.continuous.values())

    @property
    def continuous(self) -> Self:
        return self._where(lambda site: site.levels is None)

    @property
    def discrete(self) -> Self:
        return self._where(lambda site: site.levels is not None)

    @property
    def kept(self) -> Self:
        return self._where(lambda site: site.kept)

    @property
    def sampled(self) -> Self:
        return self._where(lambda site: site.sampled)

    @property
    def constrained(self) -> np.ndarray:
        """Which entries of the vector are logarithms, logits or the like."""
        return self.among(self._where(lambda site: site.constrained))

    def among(self, names: Collection[str]) -> np.ndarray:
        """Which entries of the vector belong to those sites."""
        sizes = np.array([site.size for site in self.values()], int)
        return np.repeat(np.array([name in names for name in self], bool), sizes)

    def split(self, vector: AnyArray) -> Values:
        """Cut the vector into its sites, still unconstrained."""
        pieces, start = {}, 0
        for name, site in self.items():
            leaves = []
            for shape in site.free_shapes:
                stop = start + math.prod(shape)
                leaves.append(vector[start:stop].reshape(shape))
                start = stop
            pieces[name] = jax.tree.unflatten(site.structure, leaves)
        return pieces

    def constrain(self, phi: AnyArray) -> Values:
        """Params in their own units."""
        return {
            name: jax.tree.map(biject_to(self[name].support), piece)
            for name, piece in self.split(phi).items()
        }

    def transform(self, site: Message) -> transforms.Transform:
        """From a traced site's part of the vector to its value. It may depend on earlier sites."""
        fn = site["fn"]
        return non_centred(fn) if site["name"] in self.kept else biject_to(fn.support)

    def _where(self, condition: Callable[[Site], bool]) -> Self:
        return type(self)({name: site for name, site in self.items() if condition(site)})


def _base(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_factor(site: Message) -> bool:
    return isinstance(plain(site["fn"]), dist.Unit)


def is_one_event(site: Message) -> bool:
    """Whether an observed site has one event for all rows."""
    return not is_factor(site) and plain(site["fn"]).event_dim >= jnp.ndim(site["value"])


def observed_sites(trace: Trace) -> Trace:
    return {
        k: site for k, site in trace.items() if site["type"] == "sample" and not is_latent(site)
    }


@contextmanager
def tracing() -> Iterator[None]:
    """Run NumPyro code out of reach of outer handlers, and without validation.

    NumPyro keeps its handlers and settings in globals, so threads must take turns.
    """
    with _LOCK, handlers.block(), numpyro.validation_enabled(False):
        yield


class Survey(NamedTuple):
    """A model's sites.

    Attributes:
        params: With the shared sites.
        targets: The site of each target argument.
        conditioned: The shape of each observed site whose value is part of the model.
    """

    latents: Sites
    params: Sites
    targets: dict[str, str]
    conditioned: dict[str, tuple[int, ...]]


def survey(run: Runner, example: Callable[[int], Columns], shared: Collection[str]) -> Survey:
    found, other = (_survey(run, example, shared, n) for n in SURVEYED_ROWS)
    latents, params, targets, conditioned = found
    for name, _ in conditioned.items() - other.conditioned.items():
        raise _not_a_column(name)
    first, second = latents | params, other.latents | other.params
    for name in first | second:
        if name not in first or name not in second or first[name].shapes != second[name].shapes:
            raise ModelError(
                f"Site {name!r} has a value for each row, but latents and params must not grow "
                "with a task. Move it out of the row plate, or fold it into the likelihood (a "
                "Gamma rate for each row is a NegativeBinomial). If it is a target, pass its "
                "column as obs=."
            )
    for name in {*shared} - params.keys():
        raise ModelError(
            f"shared names {name!r}, but the model has no such latent. {suggestion(name, latents)}"
        )
    if not targets:
        raise ModelError("The model observes nothing. Pass a column to numpyro.sample as obs=.")
    return found


def _survey(
    run: Runner, example: Callable[[int], Columns], shared: Collection[str], n: int
) -> Survey:
    latents, params, targets, conditioned = found = Survey(Sites(), Sites(), {}, {})

    def record(columns: Columns) -> None:
        trace = run(_feasible, columns)
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ModelError(f"Plate {name!r} subsamples. Remove subsample_size.")
            is_param = site["type"] == "param" and site["value"] is not None
            if is_param or (is_latent(site) and name in shared):
                params[name] = _param(site)
            elif is_latent(site):
                latents[name] = _latent(site)
        for name, site in observed_sites(trace).items():
            if not is_factor(site) and n not in jnp.shape(site["value"]):
                conditioned[name] = jnp.shape(site["value"])
                continue
            matches = [k for k, column in columns.items() if column is site["value"]]
            if not matches and "_control_flow_done" in site:
                matches = _scanned_columns(run, columns, name)
            _check_observed(site, n, bool(matches) and matches[0] not in targets)
            targets.update(dict.fromkeys(matches, name))

    try:
        jax.eval_shape(record, jax.eval_shape(lambda: example(n)))
    except ModelError:
        raise
    except jax.errors.JAXTypeError as error:
        raise ModelError(
            "The model cannot be compiled: it passes a column or latent to NumPy, or to Python's "
            f"if, int or float. Use jax.numpy and jnp.where instead. ({headline(error)})"
        ) from error
    except Exception as error:
        raise ModelError(f"The model failed on a task of {n} rows: {headline(error)}") from error
    return found


def _scanned_columns(run: Runner, like: Columns, site: str) -> list[str]:
    """Those that a site inside NumPyro's `scan` observes. It stacks them anew, row by row."""
    random = np.random.default_rng(0)
    columns = {k: random.uniform(1, 99, v.shape).astype(v.dtype) for k, v in like.items()}
    observed = jax.jit(lambda columns: run(_feasible, columns)[site]["value"])
    found = observed.lower(columns).compile()(columns)  # gives numbers even inside a trace
    return [name for name, column in columns.items() if np.array_equal(found, column)]


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _feasible(site: Message) -> Array | None:
    """A value for a latent without sampling it, which improper priors cannot do."""
    if not is_latent(site):
        return None
    fn = site["fn"]
    prototype = jnp.zeros(fn.shape(site["kwargs"]["sample_shape"]))
    value = fn.support.feasible_like(prototype)
    return value.astype(int) if fn.support.is_discrete else value


def _site(value: object, support: constraints.Constraint) -> Site:
    leaves, structure = jax.tree.flatten(value)
    shapes = tuple(jnp.shape(leaf) for leaf in leaves)
    free = tuple(tuple(biject_to(support).inverse_shape(shape)) for shape in shapes)
    return Site(structure, shapes, free, support)


def _param(site: Message) -> Site:
    """A `numpyro.param`, or a `sample` site that tasks share."""
    sampled = site["type"] == "sample"
    support = site["fn"].support if sampled else site["kwargs"].get("constraint")
    if sampled and support.is_discrete:
        raise ModelError(f"The discrete site {site['name']!r} cannot be shared. Sum it out.")
    if any(isinstance(bound, jax.core.Tracer) for bound in jax.tree.leaves(support)):
        raise ModelError(
            f"The constraint of the shared {site['name']!r} is computed inside the model. Give its "
            "bounds as Python or NumPy numbers."
        )
    return _site(site["value"], support or constraints.real)._replace(sampled=sampled)


def _latent(site: Message) -> Site:
    fn, support = plain(site["fn"]), site["fn"].support
    kind = type(_base(support))
    if not support.is_discrete:
        return _site(site["value"], support)._replace(support=kind)
    if not fn.has_enumerate_support:
        raise ModelError(
            f"Latent {site['name']!r} is discrete with no finite list of values. Use a "
            "Categorical or DiscreteUniform over the plausible ones."
        )
    with jax.ensure_compile_time_eval():
        levels = tuple(np.unique(fn.enumerate_support(expand=False)).astype(int).tolist())
    return _site(site["value"], constraints.real)._replace(support=kind, levels=levels)


def _check_observed(site: Message, n: int, is_target: bool) -> None:
    name, fn, shape = site["name"], plain(site["fn"]), jnp.shape(site["value"])
    if is_factor(site):
        if fn.batch_shape[:1] != (n,):
            raise ModelError(
                f"Factor {name!r} has no value for each row, so it could be prior or likelihood. "
                "Give it one term per row, or write it into a latent's distribution."
            )
        return
    both = jnp.broadcast_shapes(site["fn"].shape(), shape)
    if both != shape or shape.count(n) > 1:
        named = [str(tuple(s)).replace(str(n), "n") for s in (site["fn"].shape(), shape, both)]
        raise ModelError(
            f"At site {name!r}, a distribution of shape {named[0]} and observations of shape "
            f"{named[1]} broadcast to {named[2]} for n rows. Give both the same shape."
        )
    if not is_target:
        raise _not_a_column(name)
    if is_one_event(site) and not (type(fn) in _JOINT and len(shape) == 1):
        raise ModelError(
            f"Site {name!r} treats all rows as one {type(fn).__name__} event, which only a "
            "MultivariateNormal may be. Give each row's distribution, given the earlier targets."
        )


def _not_a_column(site: str) -> ModelError:
    return ModelError(
        f"Site {site!r} must observe a column of its own, unchanged: obs=<argument>. "
        "Transform the column beforehand, or use a distribution such as LogNormal. For a lag, "
        "observe all of y, and take its past as jnp.pad(y, (1, 0))[:-1]."
    )
