"""Under a logarithm, the linear predictor above which a forecast rises only linearly.

The mean of a wide log-normal comes from values far above any that were seen, on which the data are
silent.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...data.tasks import Ragged, Rows
from ...distributions.box_cox import BoxCox
from ...kernels.axes import AnyArray, namespace
from ...model.terms import Terms
from ...runtime.devices import gather
from .components.transform import HEADROOM
from .inputs import Columns
from .prior import ProcessPrior


def training_ceiling(terms: Terms, tasks: Ragged, logarithm: BoxCox | None) -> np.ndarray | None:
    """That of a target somewhat above the greatest in training."""
    if not (terms.log_link or terms.transform == "log"):
        return None
    columns = tasks.rows.columns
    highest = gather(np.array(_ceilings(columns, logarithm).max())).max()
    if not np.isfinite(highest):  # every count is zero, so allow for one event
        highest = gather(np.array(_ceilings(columns | {"y": columns["y"] + 1}, None).max())).max()
    return np.array(highest)


def excess(prior: ProcessPrior, rows: Rows, earlier: Array | None) -> Array | None:
    """How far a task's own rows raise the prior's ceiling, given how far `earlier` ones did."""
    if prior.ceiling is None:
        return None
    found = jnp.where(rows.real, _ceilings(rows.columns, prior.logarithm) - prior.ceiling, 0.0)
    return jnp.maximum(found.max(), 0.0 if earlier is None else earlier)


def row_ceilings(prior: ProcessPrior, excess: Array | None, least: Array) -> Array | None:
    """A forecast that is sure to be at `least` as high takes the ceiling with it."""
    if prior.ceiling is None or excess is None:
        return None
    unit = 1.0 if prior.logarithm is None else prior.logarithm.unit
    return jnp.maximum(prior.ceiling + excess, least + 1 / unit)


def _ceilings(columns: Columns, logarithm: BoxCox | None) -> Float[AnyArray, " row"]:
    """The linear predictor of each row's target, or of somewhat more if that is transformed.

    A count of zero gives minus infinity.
    """
    xp = namespace([y := columns["y"]])
    logs = xp.where(y > 0, xp.log(xp.where(y > 0, y, 1.0)), -np.inf) - columns.get("offset", 0.0)
    if logarithm is None:
        return logs
    return (logs + xp.log(HEADROOM / logarithm.centre)) / logarithm.unit
