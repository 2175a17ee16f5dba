"""How much of the stationary variance the modes took over, and must give back at unseen inputs."""

from dataclasses import replace

import numpy as np
from jax import Array

from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import gather
from ..components import OwnSurface, UnseenInputs
from ..inputs import Columns, Inputs, TrainingSet
from ..process import Process
from .kernels import Space, nonlinear_variance

_LEAD = 1 / 8  # of a task's span, at which two forecasts are compared


def unseen_inputs(data: TrainingSet, space: Space, before: Process, after: Process) -> UnseenInputs:
    """`before` is the stationary fit, and `after` the one with modes."""
    share, in_features = 0.0, 0.0
    if data.terms.time:
        old, new = (float(x.forecast_variance(_LEAD * data.span)) for x in (before, after))
        share = max(1 - new / old, 0.0)
    if before.find(OwnSurface):
        in_features = max(nonlinear_variance(before) - nonlinear_variance(after), 0.0)
    variances = np.array([share * (space.basis.serial_sd**2).sum(), in_features])
    # Square, so that their shapes do not depend on the data.
    first, second = (np.pad(w, [(0, 0), (0, len(w) - w.shape[1])]) for w in space.whiteners)
    unseen = UnseenInputs(space.basis, np.array(share), (first, second), variances, np.zeros(2))
    unexplained = np.asarray(_unexplained(data.terms, unseen, data.spaced_rows))
    return replace(unseen, in_training=gather(unexplained.max(axis=0)).max(axis=0))


@jit(0)
def _unexplained(terms: Terms, unseen: UnseenInputs, columns: Columns) -> Array:
    return unseen.unexplained(Inputs.of(terms, columns))
