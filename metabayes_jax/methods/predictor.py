"""`Predictor`: one task's posterior, as everything that predictions and summaries ask of it."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

import jax
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..distributions import Stack, each, stack
from ..kernels.axes import choose, take
from ..model.classes import label_log_probs
from ..model.likelihood import stack_moments
from ..model.program import Program
from ..model.sites import Values
from .results import Atoms, Belief, State, shared_params

Columns: TypeAlias = dict[str, Array]


class _HasAtoms(Protocol):
    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms: ...


@dataclass(frozen=True, eq=False)
class Predictor:
    """One task's posterior. Its methods are pure, and run under `jit` and `vmap`.

    Every answer here follows from the method's atoms. A subclass overrides those for which it has
    a closed form. `columns` are the model's arguments at the rows to predict.
    """

    method: _HasAtoms
    program: Program
    state: State
    belief: Belief

    @property
    def params(self) -> Values:
        """The shared params at their estimates."""
        return self.program.params.constrain(shared_params(self.state))

    def atoms(self, key: Array) -> Atoms:
        """The belief as weighted values of the sites."""
        return self.method.atoms(self.program, self.state, self.belief, key)

    def draw(self, key: Array, common: Array, n: int) -> Values:
        """`n` draws of the sites. Tasks with one `common` key agree on what is unknown of the
        prior.
        """
        atoms = self.atoms(key)
        return take(atoms.values, choose(jax.random.fold_in(key, 1), atoms.log_weights, n))

    def draw_alone(self, key: Array, n: int) -> Values:
        """`draw`, independently of any other task."""
        return self.draw(key, jax.random.fold_in(key, 3), n)

    def predictive(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        """A mixture for the target at each row: its log-weights and its distributions."""
        atoms = self.atoms(key)
        return atoms.log_weights, self.distributions(atoms.values, columns, target)

    def log_predictive(self, rows: Rows, key: Array) -> Array:
        """The log predictive density of each row's targets, whatever its weight; 0 if masked."""
        log_weights, values = self.atoms(key)

        def log_likelihood(own: Values) -> Array:
            return self.program.log_likelihood(self.params | own, rows.unweighted())

        return jax.nn.logsumexp(log_weights[:, None] + jax.vmap(log_likelihood)(values), axis=0)

    def joint_predictive(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> Stack:
        """`n` draws from that mixture. With the same key, other rows get the same draws.

        `common` is as for `draw`, for a method that can keep to it.
        """
        log_weights, fns = self.predictive(columns, target, key)
        return take(fns, choose(jax.random.fold_in(key, 1), log_weights, n))

    def expected(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack | Array]:
        """`predictive` for the target's expected value. An array stands for point masses."""
        log_weights, fns = self.predictive(columns, target, key)
        return log_weights, stack_moments(self.program, fns, columns[target].shape)[0]

    def joint_expected(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> tuple[Array, Array]:
        """The target's mean and variance at each row, under each of the draws of `draw`."""
        fns = self.distributions(self.draw(key, common, n), columns, target)
        return stack_moments(self.program, fns, columns[target].shape)

    def for_search(self) -> "Predictor":
        """The predictor whose expected values a search for the best row goes by."""
        return self

    def distributions(self, points: Values, columns: Columns, target: str) -> Stack:
        """The target's distribution at each of `points`."""
        params = self.params

        def distribution(values: Values) -> dist.Distribution:
            return self.program.distributions(params | values, columns)[target]

        return stack(distribution, points, self.program.analysis.families[target])

    def poorly_sampled(self, sample_size: Array) -> Array | bool:
        """Which rows' densities to take as ratios of evidences, as too few atoms lie near them.

        `sample_size` is the effective number of atoms in each row's density.
        """
        return False

    def log_importance(self) -> Array | None:
        """The log-weights of the belief's importance sample, if it has one."""
        return None


def log_predictive_of_labels(predictor: Predictor, rows: Rows, key: Array) -> Array:
    """`log_predictive` for a classifier whose `predictive` has normalised logits of its own."""
    (target,) = predictor.program.targets
    log_weights, fns = predictor.predictive(rows.columns, target, key)
    log_probs = label_log_probs(each(lambda fn: fn.logits, fns), rows, target)
    return jax.nn.logsumexp(log_weights[:, None] + log_probs, axis=0)
