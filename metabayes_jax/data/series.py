"""Tasks whose rows depend on earlier ones, so that they stay whole and in time order."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError
from ..kernels.axes import AnyArray, namespace

TIME = "time of the row"  # among the columns, under a name that no argument can have
MAX_JOINT_ROWS = MAX_UNKNOWN_ROWS = 512


class TimeSeries(NamedTuple):
    """How a model's rows depend on each other.

    Attributes:
        clocks: The arguments that hold the time.
        autoregressive: Whether a row depends on earlier targets.
        joint: Whether a target is one multivariate normal over the rows.
        hidden: Whether a row depends on the latents of earlier rows.
    """

    clocks: tuple[str, ...]
    autoregressive: bool
    joint: bool
    hidden: bool

    @property
    def conditional(self) -> bool:
        """Whether targets tell of each other even when the task's latents are known."""
        return self.autoregressive or self.joint or self.hidden

    @property
    def narrowest(self) -> int:
        """The fewest rows to pad to, as a function may need more than it has lags."""
        return 24 * self.autoregressive

    def advanced(self, columns: dict[str, Any], beyond: AnyArray) -> dict[str, Any]:
        """Padding, `beyond` places after the last row, with its times moved on a little.

        A repeated time would make a solver divide by zero, and a covariance singular.
        """
        moved = {}
        for name in columns.keys() & {*self.clocks, TIME}:
            time, xp = columns[name], namespace([columns[name], beyond])
            last, step = time[..., -1:], 1
            if time.dtype.kind == "f":
                span = xp.maximum(last - time[..., :1], 1e-4 * abs(last))
                step = xp.where(span > 0, span, 1.0) / (4 * time.shape[-1])
                # A power of two, so that a time rounds alike wherever XLA computes it.
                step = step / xp.frexp(step)[0] / 2
            moved[name] = (time + xp.maximum(beyond, 0) * step).astype(time.dtype)
        return columns | moved

    def require_size(self, sizes: np.ndarray, unknown: np.ndarray, ids: pd.Index) -> None:
        if self.joint and sizes.max() > MAX_JOINT_ROWS:
            raise DataError(
                f"Task {ids[sizes.argmax()]} has {sizes.max():,} rows, given and queried; a "
                f"multivariate normal over rows takes {MAX_JOINT_ROWS}. Write it with lagged "
                "targets, or use mb.Curves."
            )
        if self.autoregressive and unknown.max() > MAX_UNKNOWN_ROWS:
            raise DataError(
                f"Task {ids[unknown.argmax()]} has {unknown.max():,} rows that are queried or lack "
                f"a target; a model with lagged targets takes {MAX_UNKNOWN_ROWS}."
            )


def selection(flags: AnyArray, width: int) -> AnyArray:
    """`Rows.unknown` for each task: a unit column for each flag, then zeros up to `width`."""
    return flags[..., None] & (flags.cumsum(axis=-1)[..., None] == np.arange(1, width + 1))


def matching_rows(held: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each row of `new`, the equal one in `held` or -1. Repeats pair off in their order."""
    kinds = np.unique(np.vstack([held, new]), axis=0, return_inverse=True)[1].ravel()
    first, second = (
        pd.MultiIndex.from_arrays([part, pd.Series(part).groupby(part).cumcount()])
        for part in np.split(kinds, [len(held)])
    )
    return first.get_indexer(second)
