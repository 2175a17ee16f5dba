"""A model run on all rows at once, and on one row at a time. The two must agree."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import corrected, plain
from ..kernels.axes import take
from . import filtering
from .densities import row_terms
from .one_row import split_noise
from .program import Program
from .recursions import Carry
from .row_latents import log_ratio
from .sites import Values
from .smoothing import Path, run_along
from .step import Given, Step


def whole_and_by_step(program: Program, values: Values, rows: Rows) -> tuple[Array, Array]:
    """For each, the two terms of an `Outcome` summed along one random path of the rows' latents."""
    step, n, random = Step.of(program.model, values, rows), len(rows.real), np.random.default_rng(0)
    level = jnp.asarray(random.integers(step.joint_levels, size=n))
    noise = jnp.asarray(random.normal(0, 0.5, (n, len(step.like.noise))))
    path = Path(jnp.ones(n, bool), level, jnp.zeros((n, step.state_size)), noise)
    return _whole(program, step, values, rows, path), _by_step(step, values, rows, path)


def _whole(program: Program, step: Step, values: Values, rows: Rows, path: Path) -> Array:
    trace, log_prior = run_along(step, values, path, jax.random.key(0), rows.columns), jnp.zeros(())
    stored = split_noise(step.model, path.noise) | step.levels_at(path.level)
    for name, latent in step.model.row_latents.items():
        fn = plain(trace[name]["fn"])
        if latent.levels:  # each step counts the start of a scan, though only the first uses it
            value = stored[name] if latent.axis is None else trace[name]["value"]
            log_prior += corrected(fn).log_prob(value).sum()
        else:
            log_prior += log_ratio(fn, latent.at_site(stored[name], {"infer": {}}))
    log_likelihood = jnp.zeros(())
    for site in map(trace.pop, program.analysis.summed):
        scale = 1.0 if site["scale"] is None else site["scale"]
        log_likelihood += (scale * site["fn"].log_prob(site["value"])).sum()
    return jnp.stack([log_prior, log_likelihood + _sum(row_terms(trace, program.targets, rows))])


def _by_step(step: Step, values: Values, rows: Rows, path: Path) -> Array:
    def one(before: tuple[Carry, Array], at: tuple[Rows, Path]) -> tuple[tuple, tuple]:
        found = step(Given(values, at[0], at[1].noise, step.levels_at(at[1].level), *before))
        return (found.carry, jnp.array(False)), (found.log_prior, found.log_likelihood)

    start = take(filtering.start(step).carry, 0), jnp.array(True)
    log_priors, terms = jax.lax.scan(one, start, (filtering.one_by_one(rows), path))[1]
    return jnp.stack([log_priors.sum(), _sum(terms)])


def _sum(terms: Array) -> Array:
    """A level that one row rules out must not hide a difference in the others."""
    return jnp.where(terms == -jnp.inf, 0.0, terms).sum()
