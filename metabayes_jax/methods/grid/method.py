"""`Grid`: the paper's discrete setting, a prior that is a weight on each point of a grid."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from ...data.tasks import Rows
from ...errors import ModelError, require_choice, require_count, require_positive
from ...fitting.training import Training
from ...kernels.axes import AnyArray, take
from ...model.program import Program
from ...model.sites import Values
from ...model.structure import linear_structure
from ...model.written import unconstrain
from ..abilities import TABLE, Abilities
from ..base import Info, Method
from ..population import Moments, Population
from ..predictor import Predictor
from ..results import Adapted, Atoms
from . import posterior as grid
from .fit import fit_grid
from .points import MAX_POINTS, GridLayout
from .posterior import GridBelief
from .prior import GridPrior, sample_latents
from .rules import RULE_STEPS, Rule

_DRAWS = 1024  # for the prior's moments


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
        rule = Rule(self.rule, self.calibrate, self.tolerance, self.batch_size, self.step_size)
        return fit_grid(GridLayout(program, self.axes), rule, self.points, training)

    def infer(self, program: Program, state: GridPrior, rows: Rows, key: Array) -> Adapted:
        return grid.posterior(GridLayout(program, self.axes), state, rows)

    def atoms(self, program: Program, state: GridPrior, belief: GridBelief, key: Array) -> Atoms:
        return grid.atoms(GridLayout(program, self.axes), state, belief)

    def predictor(self, program: Program, state: GridPrior, belief: GridBelief) -> Predictor:
        return _GridPredictor(self, program, state, belief)

    def population(self, program: Program, state: GridPrior) -> Population:
        return _GridPopulation(program, state, self)

    def row_cost(self, state: GridPrior) -> int:
        return len(state.log_weights) * grid.copies(state)


class _GridPredictor(Predictor):
    method: Grid
    state: GridPrior
    belief: GridBelief

    def draw(self, key: Array, common: Array, n: int) -> Values:
        layout = GridLayout(self.program, self.method.axes)
        return grid.draws_of(layout, self.state, self.belief, key, common, n)


@dataclass(frozen=True, eq=False)
class _GridPopulation(Population):
    state: GridPrior
    method: Grid

    @property
    def layout(self) -> GridLayout:
        return GridLayout(self.program, self.method.axes)

    def between_tasks(self) -> GridPrior:
        return self.state if self.state.param_draws is None else self.state._replace(posterior=None)

    def draws(self) -> Atoms | None:
        return grid.population(self.layout, self.state)

    def has_tails(self) -> bool:
        return bool(self.state.tail_weight > 0)

    def sampler(self) -> Callable[[], Values]:
        return partial(sample_latents, self.layout, self.state)

    def moments(self, columns: Mapping[str, AnyArray]) -> Moments | None:
        """Only for a generalised linear model: another may have modes that the check misses."""
        program, state = self.program, self.state
        if not program.traits.generalised_linear and isinstance(linear_structure(program), str):
            return None
        weights = softmax(np.asarray(state.log_weights, float))
        chosen = np.random.default_rng(0).choice(len(weights), _DRAWS, p=weights)
        z = np.asarray(_unconstrained(program, take(state.points, chosen), state.params), float)
        z = z[np.isfinite(z).all(axis=1)]
        return Moments(z.mean(axis=0), np.linalg.qr((z - z.mean(axis=0)) / np.sqrt(len(z))).R.T)


@partial(jax.jit, static_argnums=0)
def _unconstrained(program: Program, points: Values, phi: Array) -> Array:
    return jax.vmap(lambda point: unconstrain(program, program.params.constrain(phi) | point))(
        points
    )


def _axis(name: str, values: Any) -> tuple[Any, ...]:
    """An axis, or one for each component, as sorted tuples that compare by value."""
    problem = f"axes[{name!r}] must be a 1-D array of finite numbers, or one for each component."
    try:
        if np.ndim(next(iter(values))) == 1:
            return tuple(_axis(name, part) for part in values)
        too_long = len(values) > MAX_POINTS
        array = np.zeros(1) if too_long else np.asarray(values, float)
    except (TypeError, ValueError, StopIteration):
        raise ModelError(problem) from None
    if too_long:
        raise ModelError(f"axes[{name!r}] has {len(values):,} points; the limit is {MAX_POINTS:,}.")
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ModelError(problem)
    return tuple(np.unique(array).tolist())
