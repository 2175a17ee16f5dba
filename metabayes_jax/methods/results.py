"""What inference gives for one task, whatever the method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..model.sites import Values

# Both are pytrees of arrays, whose types each method chooses. A user's method may use dicts.
State = Any  # what a method learns; it has `params`
Belief = Any


def shared_params(state: State) -> Float[Any, " param"]:
    """The shared params as one unconstrained vector, `phi`."""
    return state["params"] if isinstance(state, Mapping) else state.params


class Adapted(NamedTuple):
    """One task's posterior.

    Attributes:
        belief: Arrays whose shapes do not depend on the number of rows.
        log_evidence: None for a method that has none.
        flags: Booleans that become warnings or errors; `api/diagnosis.py` has their wording.
    """

    belief: Belief
    log_evidence: Array | None = None
    flags: dict[str, Array] | None = None


class Atoms(NamedTuple):
    """A posterior as weighted points. Params missing from `values` come from the state."""

    log_weights: Array  # (atom,), normalised
    values: Values  # led by the atom axis

    @classmethod
    def equal(cls, values: Values, n: int) -> "Atoms":
        """`n` points of equal weight."""
        return cls(jnp.full(n, -np.log(n)), values)
