"""`GaussianProcess`: for `Curves`, and for a `Regression` with time, attributes or groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax import Array

from ...data.chunks import GENEROUS_PADDING
from ...data.tasks import Rows
from ...errors import ModelError, require_count
from ...fitting.training import Training
from ...kernels.axes import merge_axes
from ...model.program import Program, terms_of
from ...model.terms import Terms
from ...runtime.compilation import SMALL_ROWS
from ..abilities import TABLE, Abilities, Ability, require_variant
from ..base import Compilation, Conditioner, Info, Method, Streaming
from ..population import Population
from ..predictor import Predictor
from ..results import Adapted, Atoms
from . import inference, sites
from .components import COMPONENTS, Shocks
from .components.base import Component
from .fit import fit_process
from .further import learn_further
from .objective import ROW_COST
from .population import ProcessPopulation
from .predictor import POINTS, PREDICTORS, RowDraws, RowMarginals
from .prior import ProcessPrior
from .process import find
from .sites import ProcessBelief

_LINEAR_PART = (
    "The coefficients are those of a straight line through the curves, at the mean of the inputs. "
    "The shared curve's plot shows the rest."
)
_TRANSFORMED = (
    "All figures are in the target's units. A task's intercept is its median there, and its slopes "
    "and noise hold at that level. Shared rows hold at the target's geometric mean."
)
_MEANS = "A row mean(x) is how far the effect of x between tasks exceeds its effect within one."


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(Method):
    """A Gaussian process for each task, about a shared mean, in time linear in the rows.

    Args:
        calibrate: Whether to allow for uncertainty in the prior, for unusual tasks, and for a
            task's scale to change after its last row. For a `Regression`, False is plain maximum
            likelihood.
        components: The number of kinds of task, for `Curves`. By default the data choose it.
        extra_components: Subclasses of `extend.Component`, to fit beside the library's own.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> method = mb.GaussianProcess(calibrate=False)
        >>> mb.fit(model, history, task="Subject", time="Days", method=method)
        Prior(GaussianProcess, 17 tasks, 170 rows)
    """

    calibrate: bool = True
    components: int | None = None
    extra_components: Sequence[type[Component]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.components is not None:
            require_count("components", self.components)
        classes = self.extra_components
        if not isinstance(classes, list | tuple) or not all(map(_is_component, classes)):
            raise ModelError(
                "extra_components must be a list of subclasses of extend.Component, not "
                f"{classes!r}."
            )
        object.__setattr__(self, "extra_components", tuple(classes))

    @property
    def abilities(self) -> Abilities:
        return TABLE["GaussianProcess"]

    def fit(self, program: Program, training: Training) -> tuple[ProcessPrior, Info]:
        if training.so_far:
            return self._learned(program, *training.so_far, training)
        if training.steps == 0:
            raise ModelError("This model has no written prior to keep, so steps must be positive.")
        if (self.components or 1) > 1 and not terms_of(program).curves:
            needs = {Ability.MIXTURE: "only Curves has kinds of task"}
            require_variant("GaussianProcess on a Regression", program, needs)
        classes = (*COMPONENTS, *self.extra_components)
        prior, info = fit_process(program, training, classes, self.calibrate, self.components)
        point = jax.device_get(sites.point_params(program, prior))
        notes = _summary_notes(terms_of(program)) + info["notes"]
        return prior._replace(params=point), info | {"notes": notes}

    def _learned(
        self, program: Program, state: ProcessPrior, info: Info, training: Training
    ) -> tuple[ProcessPrior, Info]:
        if state.mean_root is not None:
            require_variant("GaussianProcess by maximum likelihood", program, {Ability.LEARN: ""})
        if state.uncertainty is None:
            raise ModelError("This file is too old to say how sure its prior is. Fit it again.")
        prior, info = learn_further(program, state, info["tasks"], training, self.calibrate)
        return prior._replace(params=jax.device_get(sites.point_params(program, prior))), info

    def infer(self, program: Program, state: ProcessPrior, rows: Rows, key: Array) -> Adapted:
        return inference.infer(program, state, rows, None)

    def streaming(self, program: Program, state: ProcessPrior) -> Streaming | None:
        # The levels of a group that a task has, and so its coefficients, change with its rows.
        # So does the judgement of which earlier rows had shocks.
        terms, own_infer = terms_of(program), type(self).infer is not GaussianProcess.infer
        if not terms.gaussian or terms.groups or find(state.components, Shocks) or own_infer:
            return None
        functions = partial(inference.summarise, program), partial(inference.infer, program)
        return Streaming(*functions, time="time" if terms.time else None)

    def conditioner(self, program: Program) -> Conditioner:
        return partial(inference.condition, program, self.calibrate)

    def atoms(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array
    ) -> Atoms:
        which, standard, log_weights = merge_axes(belief.coefficients).points(POINTS)
        return Atoms(log_weights, sites.of_belief(program, state, belief, which, standard, key))

    def predictor(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief | RowMarginals | RowDraws
    ) -> Predictor:
        return PREDICTORS[type(belief)](self, program, state, belief)

    def population(self, program: Program, state: ProcessPrior) -> Population:
        return ProcessPopulation(program, state)

    def row_cost(self, state: ProcessPrior) -> int:
        return ROW_COST

    def compilation(self, program: Program) -> Compilation:
        rows = SMALL_ROWS if terms_of(program).gaussian else 0
        return Compilation(rows, rows, GENEROUS_PADDING)


def _summary_notes(terms: Terms) -> list[str]:
    transformed = terms.curves and terms.transform and not terms.log_link
    applies = {_LINEAR_PART: terms.curves, _MEANS: terms.means, _TRANSFORMED: transformed}
    return [note for note in applies if applies[note]]


def _is_component(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, Component)
