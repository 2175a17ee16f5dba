"""The one protocol behind `fit`, `adapt` and `predict`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array

from ..data.tasks import Ragged, Rows
from ..distributions import stack
from ..errors import require_choice, require_count
from ..model.program import Program, Values
from ..runtime.loop import Control

# Nested dicts of arrays, so that they can be saved. A state's "params" entry is `phi`.
State = dict[str, Any]
Belief = dict[str, Any]


@dataclass(frozen=True)
class Training(Control):
    """What a method learns from.

    Attributes:
        tasks: This process's tasks. With a sampler, a fixed set drawn from it.
        sampler: Draws the rows of one fresh task from a key, under `jit`.
        params: `phi` at the values written in the model.
        steps: The user's choice, or None for the method's own.
    """

    tasks: Ragged
    sampler: Callable[[Array], Rows] | None
    params: Any
    steps: int | None
    seed: int = 0


class Adapted(NamedTuple):
    """One task's posterior.

    Attributes:
        belief: Arrays whose shapes do not depend on the number of rows.
        log_evidence: None for a method that has none.
        flags: Booleans that become warnings or errors; `adaptation.py` has their wording.
    """

    belief: Belief
    log_evidence: Array | None = None
    flags: dict[str, Array] | None = None


class Atoms(NamedTuple):
    """A posterior as weighted points. Params missing from `values` come from the state."""

    log_weights: Array  # (atom,), normalised
    values: Values  # led by the atom axis


def choose(key: Array, log_weights: Array, n: int) -> Array:
    """`n` positions drawn by weight, in memory that does not grow with `n` times the weights."""
    return jax.random.choice(key, len(log_weights), (n,), p=jax.numpy.exp(log_weights))


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to learn a prior and adapt it. Subclasses are frozen dataclasses of options.

    `fit` runs on the host. The others are pure functions of one task, which the caller
    compiles and maps over tasks. The prior is the belief adapted to no rows.

    Args:
        steps: The most steps of fitting; None leaves it to the method.
        precision: `float64` or `float32`. A TPU always uses `float32`.
    """

    steps: int | None = None
    precision: str = "float64"
    learns_prior: ClassVar[bool] = False  # whether a distribution replaces the written prior

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, ("float32", "float64"))
        if self.steps is not None:
            require_count("steps", self.steps, 0)

    @abstractmethod
    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        """Return the state as NumPy arrays, and plain facts for `Prior.info`."""

    @abstractmethod
    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """Adapt to one task's padded rows, all of which may be masked."""

    @abstractmethod
    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        """The belief as weighted values of the model's sites."""

    def predictive(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        """A mixture for the target at each row: log-weights, and a stack of distributions."""
        atoms, shared = self.atoms(program, state, belief, key), program.shared(state["params"])

        def distribution(values: Values) -> Any:
            return program.distributions(shared | values, columns)[target]

        return atoms.log_weights, stack(
            distribution, atoms.values, program.analysis.families[target]
        )

    def joint_predictive(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        n: int,
    ) -> Any:
        """`n` draws from that mixture. With the same key, other rows get the same draws."""
        log_weights, fns = self.predictive(program, state, belief, columns, target, key)
        chosen = choose(jax.random.fold_in(key, 1), log_weights, n)
        return jax.tree.map(lambda leaf: leaf[chosen], fns)

    def draw(self, program: Program, state: State, belief: Belief, key: Array, n: int) -> Values:
        """`n` independent draws of the sites that `atoms` covers."""
        atoms = self.atoms(program, state, belief, key)
        chosen = choose(jax.random.fold_in(key, 1), atoms.log_weights, n)
        return jax.tree.map(lambda leaf: leaf[chosen], atoms.values)

    def breadth(self, state: State) -> int:
        """About how many numbers one row takes to adapt or predict; it sets chunk sizes."""
        return max(leaf.size for leaf in jax.tree.leaves(state))

    def samples_posterior(self, program: Program) -> bool:
        """Whether the atoms are a sample from a continuous posterior whose evidence is accurate.

        The density of a row that few atoms come near is then taken as a ratio of evidences.
        """
        return False

    def moments(self, program: Program, state: State) -> tuple[Any, Any] | None:
        """The prior's mean of `z` and a root of its covariance, for checking the residuals."""
        return None

    def sample_prior(self, program: Program, state: State) -> Callable[[], Any] | None:
        """A NumPyro function that samples `z`, or a dict of sites, from the learned prior."""
        return None
