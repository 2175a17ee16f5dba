"""Fitting a method, and fitting it again with the terms that its residuals call for."""

from dataclasses import replace

import jax
import numpy as np

from ..errors import DataError, ModelError, warn
from ..fitting.training import Training
from ..methods.abilities import Ability
from ..methods.base import Method
from ..methods.results import State
from ..model.additions import Addition
from ..model.program import Program, has_network
from ..model.protocol import Schema
from ..model.written import initial_params
from ..predictive.learned import Learned
from ..runtime.devices import agreed
from .residuals import Finding, check_residuals

_LEAST_GAIN = 2.0  # in log-evidence: the 5% level of a likelihood-ratio test
_DIAGNOSTICS = {"variance_ratio", "coefficients"}


def fitted(schema: Schema, program: Program, method: Method, training: Training) -> Learned:
    state, info = method.fit(program, training)
    return Learned(method, program, checked_state(method, state), schema, info)


def checked_state(method: Method, state: State) -> State:
    """On the host, the same in all processes, and refused if any of it is NaN."""
    state = jax.device_get(agreed(state))
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state)):
        raise ModelError(
            f"{type(method).__name__} failed: the prior that it found is undefined (NaN). "
            "Check the model against the data, or try a simpler model or another method."
        )
    return state


def checked(first: Learned, training: Training) -> tuple[Learned, list[str]]:
    """The fit that allows for what the residuals show, if one can; and notes that say so."""
    findings = check_residuals(first, training.tasks)
    refits = Ability.REFIT in first.method.abilities.can and not has_network(first.program)
    chosen = _additions(findings) if refits else ()
    second = _with_additions(first, training, chosen) if chosen else None
    notes = []
    for finding in findings:
        allowed = second is not None and finding.addition in chosen
        notes.append(f"{finding.fact} {finding.allowance if allowed else finding.advice}")
        if finding.serious and not allowed:
            warn(notes[-1])
    return second or first, notes


def _additions(findings: list[Finding]) -> tuple[Addition, ...]:
    """The largest of each kind for each target."""
    ascending = [f.addition for f in sorted(findings, key=lambda f: f.size) if f.addition]
    return tuple({(type(addition), addition.site): addition for addition in ascending}.values())


def _with_additions(
    first: Learned, training: Training, additions: tuple[Addition, ...]
) -> Learned | None:
    """None if the model or the method cannot take them, or if they explain the data no better."""
    schema = replace(first.schema, additions=additions)
    try:
        program = schema.program()
        anew = replace(training, params=initial_params(program, training.seed), checkpoint=None)
        second = fitted(schema, program, first.method, anew)
    except (ModelError, DataError):
        return None
    gain = agreed(second.info["log_evidence"] - first.info["log_evidence"])
    # How far tasks differ is described as for the model that the user wrote.
    second.info.update({k: first.info[k] for k in first.info.keys() & _DIAGNOSTICS})
    return second if gain > _LEAST_GAIN else None
