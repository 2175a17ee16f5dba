"""A Hampel filter for the rare row that would by itself set a transform, or the noise of a fit."""

import numpy as np
import pandas as pd

from ...data.tasks import Ragged
from ...errors import count, listing, warn
from ...runtime.devices import gather, total

# Times a large change between rows: about 9 SDs, or 150 scales at three degrees of freedom.
_THRESHOLD = {"normal": 4.0, "student_t": 40.0}
_GAP = 2.0  # times the distance of the furthest row that is no outlier
_FEWEST, _SHARE = 2, 0.005  # of the rows; any more are the tail of the distribution


def with_outliers_replaced(tasks: Ragged, noise: str, *, logged: bool) -> tuple[Ragged, str | None]:
    """Each outlier becomes the median of its neighbours, after any offset; and a note of it.

    Rows are in time order, or else in that of their targets. If the target may be `logged`, an
    outlier is far out on both scales, so that no power accounts for it.
    """
    target, timed = tasks.rows.columns["y"], "time" in tasks.rows.columns
    offset = tasks.rows.columns.get("offset", 0.0)
    y = target / np.exp(offset) if logged else target - offset
    starts, sizes = tasks.starts[tasks.owner], tasks.sizes[tasks.owner]
    place = np.arange(len(y)) - starts
    middle = place.clip(1, sizes - 2) if timed else sizes // 2
    window = starts[:, None] + (middle[:, None] + np.arange(-1, 2)).clip(0, sizes[:, None] - 1)
    typical = np.where(sizes > 2, np.median(y[window], axis=1), y)
    before = np.where(place > 0, np.roll(y, 1), np.nan) if timed else typical
    least = gather(np.array(y.min(where=y > 0, initial=np.inf))).min()
    distances = [
        np.abs(f(y) - f(typical)) / _large_change(np.abs(f(y) - f(before)), tasks.owner)
        for f in (np.positive, lambda x: np.log(np.maximum(x, least)))[: 1 + logged]
    ]
    distance = np.min(distances, axis=0)
    most = max(_FEWEST, int(_SHARE * total(np.array(len(y)))))
    furthest = gather(np.sort(np.pad(distance, (0, most + 1)))[-most - 1 :])
    outlying = distance > max(_THRESHOLD[noise], _GAP * np.sort(furthest, axis=None)[-most - 1])
    outlying &= ~_explained(outlying, tasks.rows.columns)
    if not (n := int(total(outlying.sum()))):
        return tasks, None
    owners = tasks.ids[np.unique(tasks.owner[outlying])]
    note = (
        f"The target of {count(n, 'row')} is far from its neighbours, and from all other rows' "
        f"scatter{f' (task {listing(owners)})' if len(owners) else ''}. The prior was fitted with "
        "the neighbours' median in its place. Check for a slip in typing."
    )
    warn(note)
    typical = typical * np.exp(offset) if logged else typical + offset
    return tasks.with_columns({"y": np.where(outlying, typical, target)}), note


def _explained(outlying: np.ndarray, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The rows in a category or group most of whose rows are outlying: that is its effect."""
    inputs = [columns[k] for k in ("features", "shared", "labels") if k in columns]
    found = np.zeros(len(outlying), bool)
    for values in np.column_stack(inputs).T if inputs and outlying.any() else ():
        _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
        if 2 * len(counts) <= len(values):
            found |= (2 * np.bincount(level, outlying) > counts)[level]
    return found


def _large_change(changes: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """For each row: the table's upper decile, or in a noisy task twice its own median."""
    known = changes[changes > 0]
    decile = gather(np.array(np.quantile(known, 0.9) if len(known) else 0.0)).max() or np.inf
    return np.fmax(decile, 2 * pd.Series(changes).groupby(owner).transform("median").to_numpy())
