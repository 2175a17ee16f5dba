"""Each row's log-likelihood, from one run of a model."""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
from jax import Array

from ..data.tasks import Rows
from ..distributions import censored_log_density, corrected, plain
from . import lags
from .sites import Trace, is_factor, observed_sites


def row_terms(
    trace: Trace, targets: Mapping[str, str], at: Rows, joint: Collection[str] = ()
) -> Array:
    """Of the targets in `at`, and of any factors. Those that are `joint` have one event for all."""
    arguments = {name: argument for argument, name in targets.items()}
    total = jnp.zeros(at.real.shape)
    for name, site in observed_sites(trace).items():
        fn, y, seen = plain(site["fn"], keep_mask=True), site["value"], at.real
        if not is_factor(site):
            y, seen = at.columns[arguments[name]], at.seen[arguments[name]]
        if arguments.get(name) in joint:
            terms = lags.joint_log_densities(corrected(fn), y, seen)
        else:
            terms = censored_log_density(corrected(fn), y, seen, at.sides)
        if site["scale"] is not None:  # it has no axes for those that `to_event` sums
            event = tuple(range(fn.event_dim - site["fn"].event_dim, 0))
            terms *= jnp.expand_dims(jnp.asarray(site["scale"]), event)
        total += terms.reshape(len(seen), -1).sum(axis=1)
    return total if at.frequencies is None else total * at.frequencies
