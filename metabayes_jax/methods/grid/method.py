"""`Grid`: the paper's discrete setting, a prior that is a weight on each point of a grid."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from jax import Array

from ...data.tasks import Rows
from ...errors import ModelError, require_choice, require_count, require_positive
from ...fitting.training import Training
from ...model.program import Program
from ..abilities import TABLE, Abilities, Ability, require_variant
from ..base import Info, Iteration, Method
from ..population import Population
from ..predictor import Predictor
from ..results import Adapted, Atoms
from .fit import fit_grid, grid_iteration
from .further import learn_further
from .points import MAX_POINTS, GridLayout
from .posterior import GridBelief, GridPredictor, atoms, copies, posterior
from .prior import GridPopulation, GridPrior
from .rules import RULE_STEPS, Rule


@dataclass(frozen=True)
class Grid(Method):
    """A prior of any shape, as weights on a grid, for up to about four latents.

    Posteriors are exact on the grid. The model may be discrete or have no derivative.

    Args:
        axes: Values for some or all latents, in their own units. A vector takes one array for
            all its components, or one for each. Other latents are placed from the data.
        rule: `em` and `exact` maximise the evidence, by EM or by Newton steps. `mirror` is the
            paper's algorithm. `printed` is its equation 20, which moves away from the data.
        calibrate: Smooth the weights and allow for their uncertainty.
        points: The number of points on each placed axis.
        tolerance: In nats per task: `em` stops when a step gains less, and `exact` when no
            prior could gain more.
        batch_size: Rows in each task's mini-batch, for `mirror` and `printed`.
        step_size: The paper's alpha, for `mirror` and `printed`. By default it is 1, or 2 over
            the number of tasks if that is less.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> means = mb.Regression("Reaction", noise="shared")
        >>> mb.fit(means, history, task="Subject", method=mb.Grid(rule="exact", calibrate=False))
        Prior(Grid, 17 tasks, 170 rows)
    """

    axes: Mapping[str, Any] | None = None
    _: KW_ONLY
    rule: str = "em"
    calibrate: bool = True
    points: int | None = None
    tolerance: float | None = None
    batch_size: int = 1
    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("rule", self.rule, RULE_STEPS)
        require_count("batch_size", self.batch_size)
        if self.points is not None:
            require_count("points", self.points, 3)
        for option in ("tolerance", "step_size"):
            if getattr(self, option) is not None:
                require_positive(option, getattr(self, option))
        if self.axes is not None:
            if not isinstance(self.axes, Mapping):
                raise ModelError("axes must be a dict of arrays, by the name of each latent.")
            object.__setattr__(self, "axes", {k: _axis(k, v) for k, v in self.axes.items()})

    def __hash__(self) -> int:
        return hash((self.rule, frozenset(self.axes or ())))

    @property
    def abilities(self) -> Abilities:
        return TABLE["Grid"]

    def fit(self, program: Program, training: Training) -> tuple[GridPrior, Info]:
        if training.so_far:
            return learn_further(GridLayout(program, self.axes), *training.so_far, training)
        return fit_grid(GridLayout(program, self.axes), self._rule, self.points, training)

    def iteration(self, program: Program, training: Training) -> Iteration:
        if self.rule == "exact":
            require_variant("Grid with rule='exact'", program, {Ability.STEPS: ""})
        return grid_iteration(GridLayout(program, self.axes), self._rule, self.points, training)

    @property
    def _rule(self) -> Rule:
        return Rule(self.rule, self.calibrate, self.tolerance, self.batch_size, self.step_size)

    def infer(self, program: Program, state: GridPrior, rows: Rows, key: Array) -> Adapted:
        return posterior(GridLayout(program, self.axes), state, rows)

    def atoms(self, program: Program, state: GridPrior, belief: GridBelief, key: Array) -> Atoms:
        return atoms(GridLayout(program, self.axes), state, belief)

    def predictor(self, program: Program, state: GridPrior, belief: GridBelief) -> Predictor:
        return GridPredictor(self, program, state, belief, GridLayout(program, self.axes))

    def population(self, program: Program, state: GridPrior) -> Population:
        return GridPopulation(program, state, GridLayout(program, self.axes))

    def row_cost(self, state: GridPrior) -> int:
        return len(state.log_weights) * copies(state)


def _axis(name: str, values: Any) -> tuple[Any, ...]:
    """An axis, or one for each component, as sorted tuples that compare by value."""
    problem = f"axes[{name!r}] must be a 1-D array of finite numbers, or one for each component."
    try:
        if np.ndim(next(iter(values))) == 1:
            return tuple(_axis(name, part) for part in values)
        if (n := len(values)) > MAX_POINTS:
            raise ModelError(f"axes[{name!r}] has {n:,} points; the limit is {MAX_POINTS:,}.")
        array = np.asarray(values, float)
    except ModelError:
        raise
    except (TypeError, ValueError, StopIteration):
        raise ModelError(problem) from None
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ModelError(problem)
    return tuple(np.unique(array).tolist())
