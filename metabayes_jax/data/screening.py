"""Looking over a table for what would make a fit or a prediction mislead."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd

from ..errors import count, listing, warn
from ..runtime.devices import gather, total
from .dtypes import positions
from .table import Reader, Table, gross_outliers
from .tasks import Ragged, Rows

_LEAST_REPEATS, _LONG_REPEAT = 3, 30
Ranges = dict[Hashable, list[float]]
_GROSS = 100.0  # times the spread of all the other values
_LEAST_ROWS = 20
_FAR = 5.0  # times the width of the training range, beyond its end
_SAMPLE, _INDEPENDENT = 1000, 1e-4
_DEPENDENT = 1e-9  # the share of a column's variance that the columns before it leave


def no_events(target: Hashable, value: str) -> str:
    return (
        f"Column {target!r} is {value} in every row, so the data bound its rate on one side only. "
        "With calibrate=True a weak prior keeps it to what so many rows can show; without, it "
        "runs to the extreme."
    )


def warn_of_repeated_rows(held: Ragged, added: Ragged, continuous: bool) -> None:
    """Warn if rows look like the same observations again, and not like equal new ones."""
    position = positions(held.ids, added.ids)
    known = np.flatnonzero(position >= 0)
    if not len(known) or not _may_repeat(held.rows, added.rows):
        return
    old, new = _row_hashes(held.take(position[known])), _row_hashes(added.take(known))
    repeats = new.isin(old)
    if old.is_unique and new.is_unique:
        # Counts repeat by chance, so they must match in number, and all of one side.
        whole = repeats.sum() == min(len(old), len(new)) >= _LEAST_REPEATS
        suspect = repeats.any() if continuous else whole
    else:
        suspect = len(new) >= _LONG_REPEAT and old.equals(new) and old.nunique() > len(known)
    if suspect:
        tasks = added.ids[known][np.unique(added.take(known).owner[repeats])]
        warn(
            f"The posterior already holds {count(repeats.sum(), 'row')} identical to those added, "
            f"in task {listing(tasks)}. They now count twice; give only the new rows."
        )


def _may_repeat(held: Rows, added: Rows) -> bool:
    """Whether a held row has an added row's value in each column. Far quicker than hashing."""
    index: slice | np.ndarray = slice(None)
    for name in sorted(added.columns, key=lambda name: name not in added.seen):
        if np.all(added.seen.get(name, True)) and (values := added.columns[name]).size:
            first = (slice(None), *[0] * (values.ndim - 1))
            equal = np.flatnonzero(np.isin(held.columns[name][first][index], values[first]))
            if not len(index := equal if isinstance(index, slice) else index[equal]):
                return False
    return True


def _row_hashes(tasks: Ragged) -> pd.Index:
    contents = pd.DataFrame(tasks.rows.contents(tasks.owner), dtype=float)
    return pd.Index(pd.util.hash_pandas_object(contents, index=False))


def screen_columns(
    read: Reader, table: Table, features: list[Hashable], targets: list[Hashable]
) -> tuple[Ranges, list[str]]:
    """The range of each numeric feature, and a message for each column with gross outliers."""
    ranges, problems = {}, []
    for name in (*features, *(k for k in targets if k in table)):
        if (values := read(table, name)).ndim > 1 or values.dtype.kind == "b":
            continue
        if name not in targets:
            ends = gather(np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float))
            ranges[name] = [float(np.fmin.reduce(ends[:, 0])), float(np.fmax.reduce(ends[:, 1]))]
        if len(values) >= _LEAST_ROWS and (far := gross_outliers(values, _GROSS)) is not None:
            row = np.argmax(far)
            problems.append(
                f"Column {name!r} is {table.column(name).iloc[row]} in {table.where(row)}, over "
                f"{_GROSS:.0f} times further out than its other values ({count(far.sum(), 'row')} "
                "in all). If that stands for a missing value, make it empty or NaN."
            )
    return ranges, problems


def warn_of_extrapolation(read: Reader, table: Table, ranges: Ranges) -> None:
    for name, (low, high) in ranges.items():
        values, reach = read(table, name), _FAR * (high - low)
        if reach > 0 and (far := (values < low - reach) | (values > high + reach)).any():
            row = np.argmax(far)
            warn(
                f"Column {name!r} lies far outside its training range in {count(far.sum(), 'row')}"
                f", first {table.column(name).iloc[row]} in {table.where(row)}: by over "
                f"{_FAR:.0f} times the range's width. Nothing shows that the model holds there."
            )


def redundant_columns(blocks: list[np.ndarray], names: list[str]) -> Iterator[str]:
    """Name each column that is a linear combination of those before it, by Gram-Schmidt."""
    if len(names) < 2:
        return
    # Columns that are clearly independent in a sample of the rows are so in all of them.
    sample = np.hstack([block[:: 1 + len(block) // _SAMPLE] for block in blocks])
    gram, squares = _centred_gram(sample)
    if np.linalg.eigvalsh(gram)[0] > _INDEPENDENT * squares.max():
        return
    gram, squares = _centred_gram(np.hstack(blocks))
    variance, kept, factor = np.diag(gram), [], np.zeros_like(gram)
    for j, name in enumerate(names):
        left = gram[:, j] - factor @ factor[j]
        if left[j] > _DEPENDENT * squares[j]:
            kept.append(j)
            factor[:, j] = left / np.sqrt(left[j])
        elif variance[j] > _DEPENDENT * squares[j]:  # a constant column has a warning of its own
            weights = np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept, j])
            used = np.abs(weights) * np.sqrt(variance[kept] / variance[j]) > 1e-4
            yield (
                f"Column {name!r} is redundant: in every row it follows from "
                f"{listing(names[i] for i in np.array(kept)[used])}, so their effects cannot be "
                "told apart. Leave one out."
            )


def _centred_gram(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over all processes, with each column's sum of squares before centring."""
    n, sums, gram = total((np.array(len(x)), np.ones(len(x)) @ x, x.T @ x))
    return gram - np.outer(sums, sums) / n, np.diag(gram)


def separation(
    target: Hashable, events: np.ndarray, others: np.ndarray, x: np.ndarray, names: list[str]
) -> Iterator[str]:
    """Name the columns on one side of which a discrete target is always at its extreme.

    Args:
        events, others: Whether each row's target is above its least value, and below its most.
    """
    ends = [
        [reduce(x, axis=0, where=rows[:, None], initial=start) for rows in (events, others)]
        for reduce, start in ((np.min, np.inf), (np.max, -np.inf))
    ]
    lows, highs = gather(np.array(ends)).swapaxes(0, 1)
    (low, other_low), (high, other_high) = lows.min(axis=0), highs.max(axis=0)
    varies = np.maximum(high, other_high) > np.minimum(low, other_low)
    if (separates := varies & ((high <= other_low) | (other_high <= low))).any():
        yield (
            f"{listing(np.array(names)[separates])} separates {target!r}: on one side of a value, "
            "the outcome is always the same. The data give the direction of that effect but not "
            "its size. With calibrate=True a weak prior keeps it finite."
        )
