"""Rolling origins: each fit sees no row of any task after its origin."""

from collections.abc import Hashable

import numpy as np

from ..data.steps import Steps
from ..data.table import Table
from ..errors import DataError, count, warn
from .splits import Cut, Times

_FEWEST_TIMES = 3  # up to the first origin


def rolling_cuts(
    table: Table, time: Hashable, times: Times, rows: np.ndarray, horizon: int, origins: int
) -> list[Cut]:
    """The last ends with the table, and each of the others where the next begins."""
    if (steps := Steps.of(table, time)) is None:
        raise DataError(
            f"The times in {time!r} are irregular, so a horizon has no step to count in. Round "
            "them to a regular step, or evaluate by shots."
        )
    step = _step_numbers(times, rows, by_rank=steps.cycle > 1)
    if (left := len(np.unique(step[step <= -horizon * origins]))) < _FEWEST_TIMES:
        raise DataError(
            f"A horizon of {horizon:,} from {count(origins, 'origin')} leaves "
            f"{count(left, 'time')} to fit on, of the table's {len(np.unique(step)):,}. "
            "Ask for fewer."
        )
    cuts, unseen = [], 0
    for origin in range(-horizon * origins, 0, horizon):
        given, ahead = rows[step <= origin], (step > origin) & (step <= origin + horizon)
        asked = ahead & np.isin(table.owner[rows], table.owner[given])
        unseen += int(ahead.sum() - asked.sum())
        if asked.any():
            cuts.append(Cut(given, rows[asked], None, step[asked] - origin))
    if not cuts:
        raise DataError("No task has rows both before an origin and after it.")
    if unseen:
        warn(f"Left out {count(unseen, 'row')} of tasks that had not begun at the origin.")
    return cuts


def _step_numbers(times: Times, rows: np.ndarray, by_rank: bool) -> np.ndarray:
    """Up to 0 at the last time. If the times skip weekends or nights, so do the steps."""
    values = times.values[rows]
    if by_rank:
        rank = np.unique(values, return_inverse=True)[1]
        return rank - rank.max()
    # Half a step allows for a change of the clock, and for rounding.
    return np.floor((values - values.max()) / times.gap + 0.5).astype(int)


def until_origin(times: Times, cut: Cut, others: np.ndarray) -> np.ndarray:
    """The rows given, and those `others` that are no later."""
    return np.union1d(cut.given, others[times.values[others] <= times.values[cut.given].max()])
