"""`Grid`: its options, the order of a fit, and exact Bayes on the learned weights."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, listing, require_choice, require_count, warn
from ..kernels.grid import grid_posterior
from ..learning.grid import placement, rules
from ..learning.grid import smoothing as calibration
from ..learning.grid.params import settle_params
from ..learning.grid.table import ParamPrior, Table, log_likelihoods
from ..learning.separation import link_contrasts
from ..model.linearity import linear_structure
from ..model.program import Program, Values
from ..model.written import written_gaussian
from ..priors.grid import sample_latents
from ..priors.lattice import MAX_POINTS, NO_FRAME, Lattice, Layout
from ..runtime.devices import span, total
from ..runtime.loop import Run
from ..tabular.regression import Predictor
from .base import Adapted, Atoms, Belief, Method, State, Training

_STEPS = {"em": 2000, "exact": 200, "mirror": 100, "printed": 100}
_EDGE_MASS = 0.1
_DRAWS = 1024  # for the prior's moments
_COARSE_SD = 0.3  # of a posterior, in cells
_CONFLICT = 1000.0  # how much likelier a conflicting task is under the wide component alone
_FLAT_SHARE = 0.1  # of a calibrated start, so that the data can overrule the written prior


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
    """

    axes: Mapping[str, Any] | None = None
    _: KW_ONLY
    rule: str = "em"
    calibrate: bool = True
    points: int | None = None
    tolerance: float | None = None
    batch_size: int = 1
    step_size: float | None = None
    learns_prior: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("rule", self.rule, _STEPS)
        require_count("batch_size", self.batch_size)
        if self.points is not None:
            require_count("points", self.points, 3)
        for option in ("tolerance", "step_size"):
            value = getattr(self, option)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < np.inf):  # type: ignore[operator]
                raise ModelError(f"{option} must be a positive number, not {value!r}.")
        if self.axes is not None:
            if not isinstance(self.axes, Mapping):
                raise ModelError("axes must be a dict of arrays, by the name of each latent.")
            object.__setattr__(self, "axes", {k: _axis(k, v) for k, v in self.axes.items()})

    def __hash__(self) -> int:
        return hash((self.rule, frozenset(self.axes or ())))

    @property
    def _maximises(self) -> bool:
        """Whether the rule maximises the evidence. The paper's rules just take their steps."""
        return self.rule in ("em", "exact")

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        layout, learns = Layout(program, self.axes), training.steps != 0
        tabled = span(len(training.tasks))[1] if learns else 1
        side = self.points or placement.choose_side(layout, tabled)
        layout.require_size(side, tabled)
        frame, view, phi = NO_FRAME, None, training.params
        prior = self._param_prior(program, training)
        if layout.dimensions:
            frame, view = placement.place(layout, training, side, prior)
            phi = view.phi
        lattice = layout.lattice(frame, phi)
        edge = layout.edge(lattice, phi)
        if learns:
            table = Table(program, training.tasks, lattice, phi, prior)
            state, info = self._prior(table, view, edge, training)
        else:
            state = {"params": phi, "log_weights": lattice.log_written}
            info = Run(None, np.zeros(0), True).info()
        if "log_wide" not in state:
            state["log_wide"] = calibration.wide(lattice, np.exp(state["log_weights"]))
        state |= {"points": lattice.points, "frame": frame._asdict(), "edge": edge}
        state["cells"] = lattice.cells.astype(np.int32)
        state["wide_weight"] = np.array(info.get("wide_weight", 0.0))
        return state, info | {"rule": self.rule, "points": len(edge)}

    def _param_prior(self, program: Program, training: Training) -> ParamPrior:
        phi, size = training.params, program.size
        if self.calibrate and training.steps != 0 and phi.size and program.analysis.discrete:
            z = written_gaussian(program, phi).mean
            if (link := link_contrasts(program, training.tasks.rows, z, phi)) is not None:
                return ParamPrior(phi, link[size:, size:])
        return ParamPrior(phi, np.zeros((0, len(phi))))

    def _prior(
        self, table: Table, view: placement.View | None, edge: np.ndarray, training: Training
    ) -> tuple[State, dict[str, Any]]:
        """Learn the weights and params, look for trouble, and calibrate."""
        _require_possible(table)
        start, vague = self._start(table.lattice, view)
        result, table = self._learn(table, start, training)
        log_weights, state = np.asarray(result.carry["log_weights"], float), {}
        info = result.info() | {"shortfall": table.shortfall(log_weights)}
        problems = _problems(table, edge, log_weights, vague)
        if self._maximises and training.steps is None and not result.converged:
            problems.append(f"The weights did not converge in {info['steps']:,} steps.")
        for problem in problems:
            warn(problem)
        # A rule that stops short of the maximum evidence leaves some of its starting weight where
        # no task lies, which would dominate the covariance. The posteriors have none there.
        log_supported = table.mean_posterior(log_weights)
        sizes = calibration.Sizes.of(table, log_supported, vague)
        if sizes.spread.size and not table.lattice.groups.any():
            n_tasks, n_rows = total(np.array([len(table.tasks), table.tasks.sizes.sum()]))
            ratio = np.trace(np.linalg.solve(sizes.noise, sizes.spread)) * n_tasks / n_rows
            info["spread"] = (float(ratio), len(sizes.spread))
        if self.calibrate:
            refit = partial(self._refit, table, start, training)
            log_weights, state["log_wide"], facts = calibration.calibrate(
                table, log_supported, sizes, refit, training.seed
            )
            # Spiky weights absorb some of the noise, so the params need another look.
            info, table = info | facts, settle_params(table, log_weights)
        info["log_evidence"] = float(total(table.evidence(log_weights).sum()))
        learned = f"The {self.rule!r} rule weighed each of {count(len(edge), 'grid point')}."
        info["notes"] = [learned, *problems]
        return state | {"params": table.phi, "log_weights": log_weights}, info

    def _start(self, lattice: Lattice, view: placement.View | None) -> tuple[Any, Any]:
        """The log-weights to start from, and vague ones under which the data speak alone."""
        if view is not None:
            return placement.log_start(lattice, view), placement.log_start(lattice, view, 3.0)
        flat = np.where(lattice.log_written > -np.inf, 0.0, -np.inf)
        flat -= logsumexp(flat)
        if not self.calibrate:
            return lattice.log_written, flat
        parts = lattice.log_written + np.log1p(-_FLAT_SHARE), flat + np.log(_FLAT_SHARE)
        return np.logaddexp(*parts), flat

    def _maximiser(self, steps: int | None) -> Callable[..., tuple[Run, Table]]:
        exact = self.rule == "exact"
        usual = 1e-8 if exact else 1e-4 if self.calibrate else 1e-6
        if steps is None:
            steps = _STEPS["exact" if exact else "em"]
        elif not exact and not self.calibrate:
            usual = -np.inf  # exactly the steps that were asked for
        return partial(rules.maximise, exact=exact, steps=steps, tolerance=self.tolerance or usual)

    def _learn(self, table: Table, start: np.ndarray, training: Training) -> tuple[Run, Table]:
        if self._maximises:
            return self._maximiser(training.steps)(table, start, training, moving=True)
        if table.phi.size:
            # Past mini-batches stay in each task's sum, so the params must be known beforehand.
            aside = replace(training, checkpoint=None)
            _, table = self._maximiser(None)(table, start, aside, moving=True)
        result = rules.ascend(
            table,
            start,
            training,
            printed=self.rule == "printed",
            steps=training.steps or _STEPS[self.rule],
            batch_size=self.batch_size,
            step_size=self.step_size,
        )
        return result, table

    def _refit(self, table: Table, start: Any, training: Training, used: np.ndarray) -> np.ndarray:
        steps = training.steps if self._maximises else None
        result, _ = self._maximiser(steps)(
            table, start, replace(training, checkpoint=None), used=used
        )
        return np.asarray(result.carry["log_weights"], float)

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        table = log_likelihoods(program, state["points"], state["params"], rows.at(None))[0]
        priors = jnp.stack([state["log_weights"], state["log_wide"]])
        log_weights, (evidence, wide_evidence) = grid_posterior(priors, table)
        weights, cells, informed = jnp.exp(log_weights), state["cells"] * 1.0, rows.real.any()
        edge = informed & (weights[0] @ state["edge"] > _EDGE_MASS)
        # Narrow under the wide component too, or a spiky prior would pass for a coarse grid.
        narrow = weights @ cells**2 - (weights @ cells) ** 2 < _COARSE_SD**2
        share = state["wide_weight"]
        flags = {
            "impossible": evidence == -jnp.inf,
            "edge": edge,
            "coarse": informed & ~edge & narrow.all(axis=0).any(),
            "conflict": jnp.exp(evidence - wide_evidence) < share + (1 - share) / _CONFLICT,
        }
        return Adapted({"log_weights": log_weights[0]}, evidence, flags)

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        return Atoms(belief["log_weights"], state["points"])

    def breadth(self, state: State) -> int:
        return len(state["log_weights"])

    def sample_prior(self, program: Program, state: State) -> Callable[[], Any]:
        return partial(sample_latents, Layout(program, self.axes), state)

    def moments(self, program: Program, state: State) -> tuple[np.ndarray, np.ndarray] | None:
        """Only for a generalised linear model: another may have modes that the check misses."""
        linear = isinstance(program.model, Predictor)
        if program.discrete or (not linear and isinstance(linear_structure(program), str)):
            return None
        weights = softmax(np.asarray(state["log_weights"], float))
        chosen = np.random.default_rng(0).choice(len(weights), _DRAWS, p=weights)
        points = {name: values[chosen] for name, values in state["points"].items()}
        z = np.asarray(_unconstrained(program, points, state["params"]), float)
        z = z[np.isfinite(z).all(axis=1)]
        return z.mean(axis=0), np.linalg.qr((z - z.mean(axis=0)) / np.sqrt(len(z))).R.T


@partial(jax.jit, static_argnums=0)
def _unconstrained(program: Program, points: Values, phi: Array) -> Array:
    return jax.vmap(lambda point: program.unconstrain(program.shared(phi) | point))(points)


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


def _require_possible(table: Table) -> None:
    impossible = table.values.max(axis=1) == -np.inf
    if n := int(total(impossible.sum())):
        named = listing(table.tasks.ids[impossible]) or "in another process"
        raise DataError(
            f"The rows of {count(n, 'task')} ({named}) are impossible at every point of the grid: "
            "their likelihood is zero or undefined. Check the rows, or widen the axes."
        )


def _problems(table: Table, edge: np.ndarray, log_weights: Any, log_vague: Any) -> list[str]:
    """How the grid does not suit the training tasks."""
    if (share := np.exp(log_weights) @ edge) > _EDGE_MASS:
        return [
            f"{share:.0%} of the prior's mass piles on the edge of the grid. Give wider axes or, "
            "if no latent is discrete, use mb.Laplace."
        ]
    covariances = table.moments(log_vague, table.lattice.cells * 1.0).covariances
    narrow = np.any(np.diagonal(covariances, axis1=1, axis2=2) < _COARSE_SD**2, axis=1)
    coarse, n = total(np.array([narrow.sum(), len(narrow)]))
    if coarse > n / 2:
        return [
            f"The grid is too coarse for {coarse:,} of {count(n, 'training task')}: a posterior "
            "is narrower than a cell, so intervals may be far off. Add points or, if no latent "
            "is discrete, use mb.Laplace."
        ]
    return []
