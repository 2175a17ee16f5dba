"""The floor and the ceiling of a task's predictions.

A target that was never negative is not predicted to be. Under a logarithm, a forecast rises only
linearly above a ceiling: the mean of a wide log-normal comes from values far above any that were
seen, on which the data are silent. A task's own rows may lift either bound.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...data.tasks import Ragged, Rows
from ...distributions.box_cox import BoxCox
from ...kernels.axes import AnyArray, namespace
from ...model.terms import Terms
from ...runtime.devices import gather
from .components.transform import HEADROOM, PowerTransform
from .inputs import Columns
from .prior import ProcessPrior
from .process import find


def training_ceiling(terms: Terms, tasks: Ragged, logarithm: BoxCox | None) -> np.ndarray | None:
    """That of a target somewhat above the greatest in training."""
    if not (terms.log_link or terms.transform == "log"):
        return None
    columns = tasks.rows.columns
    highest = gather(np.array(_ceilings(columns, logarithm).max())).max()
    if not np.isfinite(highest):  # every count is zero, so allow for one event
        highest = gather(np.array(_ceilings(columns | {"y": columns["y"] + 1}, None).max())).max()
    return np.array(highest)


class Extremes(NamedTuple):
    """How far a task's rows lie above the prior's ceiling, and below zero. Neither is negative."""

    above: Array
    below: Array

    @classmethod
    def of(cls, prior: ProcessPrior, rows: Rows, earlier: "Extremes | None") -> "Extremes":
        def greatest(values: AnyArray | float, before: Array | float) -> Array:
            return jnp.maximum(jnp.where(rows.real, values, 0.0).max(), before)

        ceiling, columns = prior.ceiling, rows.columns
        above = 0.0 if ceiling is None else _ceilings(columns, prior.logarithm) - ceiling
        return cls(*map(greatest, (above, -columns["y"]), earlier or cls(*jnp.zeros(2))))


class Bounds(NamedTuple):
    """Those that the model has. `resolution` is as for `Rectified`."""

    ceiling: Float[Array, " row"] | None
    resolution: Float[Array, " row"] | None

    @classmethod
    def of(cls, prior: ProcessPrior, task: Extremes, least: Float[Array, " row"]) -> "Bounds":
        """A forecast that is sure to be at `least` as high takes the ceiling with it."""
        ceiling = resolution = None
        if prior.ceiling is not None:
            unit = 1.0 if prior.logarithm is None else prior.logarithm.unit
            ceiling = jnp.maximum(prior.ceiling + task.above, least + 1 / unit)
        if transform := find(prior.components, PowerTransform):
            resolution = jnp.full_like(least, transform.resolution[0] * (task.below == 0))
        return cls(ceiling, resolution)


def _ceilings(columns: Columns, logarithm: BoxCox | None) -> Float[AnyArray, " row"]:
    """The linear predictor of each row's target, or of somewhat more if that is transformed.

    A count of zero gives minus infinity.
    """
    xp = namespace([y := columns["y"]])
    logs = xp.where(y > 0, xp.log(xp.where(y > 0, y, 1.0)), -np.inf) - columns.get("offset", 0.0)
    if logarithm is None:
        return logs
    return (logs + xp.log(HEADROOM / logarithm.centre)) / logarithm.unit
