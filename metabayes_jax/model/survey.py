"""Finding a model's latents, params and observed sites, and refusing shapes that would mislead."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Message

from ..distributions import plain
from ..errors import ModelError, suggestion
from .row_latents import RowLatent
from .sites import (
    Columns,
    Site,
    Sites,
    Trace,
    base_constraint,
    headline,
    is_factor,
    is_latent,
    is_one_event,
    observed_sites,
)
from .wrappers import STARTS_SCAN

Runner = Callable[[Callable[[Message], object], Columns], Trace]  # a model's `trace_with`

# Two row counts that no model's own dimension is likely to share.
SURVEYED_ROWS = (23, 29)
_JOINT = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


class Survey(NamedTuple):
    """A model's sites.

    Attributes:
        params: With the shared sites.
        row_latents: Those with a value in each row, which are not among the `latents`.
        targets: The site of each target argument.
        conditioned: The shape of each observed site whose value is part of the model.
    """

    latents: Sites
    params: Sites
    row_latents: dict[str, RowLatent]
    targets: dict[str, str]
    conditioned: dict[str, tuple[int, ...]]


def survey(run: Runner, example: Callable[[int], Columns], shared: Collection[str]) -> Survey:
    found, other = (_survey(run, example, shared, n) for n in SURVEYED_ROWS)
    latents, params, row_latents, _, conditioned = found
    for name, _ in conditioned.items() - other.conditioned.items():
        raise _not_a_column(name)
    first, second = latents | params, other.latents | other.params
    for name in sorted(first.keys() ^ second.keys()):
        raise ModelError(
            f"The model has a site {name!r} only for some numbers of rows, as in a Python loop "
            "over them. Use numpyro.plate for independent rows, or else scan from "
            "numpyro.contrib.control_flow."
        )
    for name in (name for name in first if first[name].shapes != second[name].shapes):
        if name in params:
            raise ModelError(
                f"Site {name!r} grows with the number of rows, so tasks cannot share it. Make it a "
                "latent, or index a param of a fixed size by a column."
            )
        row_latents[name] = _row_latent(name, latents.pop(name), second[name].shape)
    # Where a chain starts from a discrete latent, that is summed out with it.
    has_chain = any(site.axis is not None for site in row_latents.values())
    for name in row_latents.keys() & latents.keys():
        del (latents if has_chain else row_latents)[name]
    for name in {*shared} - params.keys():
        raise ModelError(
            f"shared names {name!r}, but the model has no such latent. {suggestion(name, latents)}"
        )
    return found


def _survey(
    run: Runner, example: Callable[[int], Columns], shared: Collection[str], n: int
) -> Survey:
    found = Survey(Sites(), Sites(), {}, {}, {})
    (latents, params, row_latents, targets, conditioned), written = found, {}

    def supply(site: Message) -> Array | None:
        written[site["name"]] = site.get("fn")  # before a scan stacks it
        return feasible(site)

    def record(columns: Columns) -> None:
        trace = run(supply, columns)
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ModelError(f"Plate {name!r} subsamples. Remove subsample_size.")
            is_param = site["type"] == "param" and site["value"] is not None
            if is_param or (is_latent(site) and name in shared):
                params[name] = _param(site)
            elif is_latent(site):
                latents[name] = latent = _latent(site, written[name])
                if latent.levels and site["infer"].get(STARTS_SCAN):
                    row_latents[name] = RowLatent(
                        latent.shape, latent.shape, None, latent.levels, latent.kind
                    )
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
    observed = jax.jit(lambda columns: run(feasible, columns)[site]["value"])
    found = observed.lower(columns).compile()(columns)  # gives numbers even inside a trace
    return [name for name, column in columns.items() if np.array_equal(found, column)]


def feasible(site: Message) -> Array | None:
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


def _latent(site: Message, written: dist.Distribution) -> Site:
    fn, support = plain(written), written.support
    kind = type(base_constraint(support))
    if not support.is_discrete:
        return _site(site["value"], support)._replace(support=kind)
    if not fn.has_enumerate_support:
        raise ModelError(
            f"Latent {site['name']!r} is discrete with no finite list of values. Use a "
            "Categorical or DiscreteUniform over the plausible ones."
        )
    if any(isinstance(bound, jax.core.Tracer) for bound in jax.tree.leaves(support)):
        raise ModelError(
            f"The values that latent {site['name']!r} can take depend on a column or another site. "
            "Use a Categorical over all of them, with a chance of zero for those that are excluded."
        )
    with jax.ensure_compile_time_eval():
        levels = tuple(np.unique(fn.enumerate_support(expand=False)).astype(int).tolist())
    return _site(site["value"], constraints.real)._replace(support=kind, levels=levels)


def _row_latent(name: str, site: Site, longer: tuple[int, ...]) -> RowLatent:
    """From the site in the first survey, and its shape in the second."""
    grown = [i for i, (n, m) in enumerate(zip(site.shape, longer)) if n != m]
    if len(grown) != 1 or (site.shape[grown[0]], longer[grown[0]]) != SURVEYED_ROWS:
        raise ModelError(
            f"Latent {name!r} has the shape {site.shape} for {SURVEYED_ROWS[0]} rows. A latent "
            "that grows with a task must have one value in each row. Draw the first of a chain "
            "like the others, from a start that is a latent of its own."
        )
    axis, free_shape = grown[0], site.free_shapes[0]
    if len(free_shape) <= axis or free_shape[axis] != site.shape[axis]:
        raise ModelError(f"Latent {name!r} has a constraint that ties all rows together.")
    shape, free_shape = (x[:axis] + x[axis + 1 :] for x in (site.shape, free_shape))
    return RowLatent(shape, free_shape, axis, site.levels, site.kind)


def _check_observed(site: Message, n: int, is_target: bool) -> None:
    name, fn, shape = site["name"], plain(site["fn"]), jnp.shape(site["value"])
    if is_factor(site):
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
