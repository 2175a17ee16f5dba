"""The one protocol behind `fit`, `adapt` and `predict`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax import Array

from ..data.tasks import Rows
from ..distributions import stack
from ..errors import require_choice, require_count
from ..fitting.training import Training
from ..kernels.axes import choose, take
from ..model.program import Program, Values
from .results import Adapted, Atoms, Belief

# What a method learns: one of the library's typed priors, or a dict of arrays. Either has `params`.
State = Any
CONDITIONED = "result of condition"  # passed among the columns, under a name no argument can have


def shared_params(state: State) -> Any:
    """The shared params as one unconstrained vector, `phi`."""
    return state["params"] if isinstance(state, Mapping) else state.params


def shared_key(seed: Any) -> Array:
    """For the draws that all tasks have in common. No task's position gives it."""
    return jax.random.fold_in(jax.random.key(seed), 2**31 - 2)


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to learn a prior and adapt it. Subclasses are frozen dataclasses of options.

    `fit` runs on the host. The others are pure functions of one task, which the caller
    compiles and maps over tasks. The prior is the belief adapted to no rows.

    Args:
        steps: The most steps of fitting; None leaves it to the method.
        precision: `float64` or `float32`. A TPU always uses `float32`.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> isinstance(prior.method, mb.Method), prior.method.precision
        (True, 'float64')
    """

    steps: int | None = None
    precision: str = "float64"
    learns_prior: ClassVar[bool] = False  # whether a distribution replaces the written prior
    hierarchical: ClassVar[bool] = False  # whether it keeps nested priors, and takes attributes
    differentiable: ClassVar[bool] = True  # whether `infer` has derivatives in the rows
    conditions_on_rows: ClassVar[bool] = False  # whether predictions need `condition`
    compiles_slowly: ClassVar[bool] = False  # whether compiling costs more than running

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, ("float32", "float64"))
        if self.steps is not None:
            require_count("steps", self.steps, 0)

    @abstractmethod
    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        """Return the state, of NumPy arrays, and plain facts for `Prior.info`."""

    @abstractmethod
    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """Adapt to one task's padded rows, all of which may be masked."""

    @abstractmethod
    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        """The belief as weighted values of the model's sites."""

    def repair(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """`infer` at greater cost, for a task for which it raised the flag `repair`."""
        return self.infer(program, state, rows, key)

    def weigh_modes(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """`infer` at greater cost, for a task for which it raised the flag `several modes`."""
        return self.infer(program, state, rows, key)

    def has_statistics(self, program: Program) -> bool:
        """Whether it has `statistics` and `infer_after`, so that `update` reads no row twice."""
        return False

    def statistics(self, program: Program, state: State, rows: Rows, earlier: Any) -> Any:
        """Sufficient statistics of `rows` and those before them in time, as arrays of floats.

        `earlier` are the statistics of those before. Zeros and None both stand for no rows.
        """
        raise NotImplementedError

    def infer_after(self, program: Program, state: State, rows: Rows, earlier: Any) -> Adapted:
        """`infer`, given the `statistics` of earlier rows too."""
        raise NotImplementedError

    def log_importance(self, belief: Belief) -> Any:
        """The log-weights of a belief's importance sample, if it has one."""
        return None

    def condition(
        self,
        program: Program,
        state: State,
        rows: Rows,
        key: Array,
        shared: Array,
        n: int | None,
        earlier: Any = None,
    ) -> Any:
        """What a task's rows say of each of its masked rows, where no belief can summarise them.

        The arrays are led by rows. `predictive` then finds them in its columns as `CONDITIONED`,
        and so does `joint_predictive`, for which `n` is the number of draws and `shared` a key that
        all tasks have. `earlier` is as for `infer_after`, and never comes with `n`.
        """
        return None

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
        atoms = self.atoms(program, state, belief, key)
        return atoms.log_weights, _distributions(program, state, atoms.values, columns, target)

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
        return take(fns, chosen)

    def draw(self, program: Program, state: State, belief: Belief, key: Array, n: int) -> Values:
        """`n` independent draws of the sites that `atoms` covers."""
        atoms = self.atoms(program, state, belief, key)
        chosen = choose(jax.random.fold_in(key, 1), atoms.log_weights, n)
        return take(atoms.values, chosen)

    def joint_draw(
        self, program: Program, state: State, belief: Belief, key: Array, shared: Array, n: int
    ) -> Values:
        """`draw`, such that tasks with one `shared` key agree on what is unknown of the prior."""
        return self.draw(program, state, belief, key, n)

    def expected(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        """`predictive` for the target's expected value. An array stands for point masses."""
        log_weights, fns = self.predictive(program, state, belief, columns, target, key)
        return log_weights, program.moments(fns, columns[target].shape)[0]

    def joint_expected(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        shared: Array,
        n: int,
    ) -> tuple[Array, Array]:
        """The target's mean and variance at each row, under each draw of `joint_draw`."""
        draws = self.joint_draw(program, state, belief, key, shared, n)
        fns = _distributions(program, state, draws, columns, target)
        return program.moments(fns, columns[target].shape)

    def population(self, program: Program, state: State) -> Atoms | None:
        """The prior as atoms, under each of many draws from the posterior of its own parameters.

        They are led by (draw, atom). `SigmaPoints` give standard errors alone.
        """
        return None

    def between_tasks(self, state: State) -> State:
        """The state with its shared slopes at their estimates, for the spread between tasks."""
        return state

    def estimates(self, program: Program, state: State) -> Values:
        """What tasks share beyond the program's params, for the schema to report."""
        return {}

    def task_prior(self, state: State, attributes: Array | None) -> State:
        """The state that `infer` gets for a task with these attributes."""
        return state

    def takes_additions(self, program: Program) -> bool:
        """Whether to fit again with the terms that the residuals call for."""
        return False

    def runs_quickly(self, program: Program) -> bool:
        """Whether a few rows take so little work that optimising its code would not pay."""
        return False

    def row_cost(self, state: State) -> int:
        """About how many numbers one row takes to adapt or predict; it sets chunk sizes."""
        return max(leaf.size for leaf in jax.tree.leaves(state))

    def has_tails(self, state: State) -> bool:
        """Whether the prior has tails so long that they would dominate its moments."""
        return False

    def low_sample_size(self, program: Program, belief: Belief, sample_size: Any) -> Any:
        """Which rows' densities to take as ratios of evidences, as too few atoms lie near them.

        `sample_size` is the effective number of atoms in each row's density.
        """
        return False

    def prior_moments(self, program: Program, state: State) -> tuple[Any, Any] | None:
        """The prior's mean of `z` and a root of its covariance, for checking the residuals."""
        return None

    def sample_prior(self, program: Program, state: State) -> Callable[[], Any] | None:
        """A NumPyro function that samples `z`, or a dict of sites, from the learned prior."""
        return None


def _distributions(
    program: Program, state: State, points: Values, columns: dict[str, Any], target: str
) -> Any:
    """A stack of the target's distributions, one at each of `points`."""
    params = program.shared(shared_params(state))

    def distribution(values: Values) -> Any:
        return program.distributions(params | values, columns)[target]

    return stack(distribution, points, program.analysis.families[target])
