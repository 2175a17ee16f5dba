"""Do 90% intervals cover 90% of the time, for predictions, latents and shared values?

Each cell keeps its replicates in a file of its own, so a run goes on where the last one stopped.
"""

import time
from itertools import groupby
from pathlib import Path

import jax
import pandas as pd

from ..common import parser, publish
from .cells import MEASURES, METHODS, SIZES, Cell, cells
from .simulation import FAMILIES

TARGETS = {5: (0.84, 1.0), 100: (0.86, 0.94)}
_LEAST = 3  # replicates, whatever the time allowed


def extend(cell: Cell, path: Path, replicates: int, seconds: float) -> None:
    """Add replicates up to that number, for about so many CPU seconds after the first."""
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    deadline = None
    while len(rows) < replicates:
        if deadline is not None and len(rows) >= _LEAST and time.process_time() > deadline:
            break
        started = time.process_time()
        rows.append(cell.replicate(len(rows)) | {"seconds": time.process_time() - started})
        deadline = deadline or time.process_time() + seconds
        pd.DataFrame(rows).to_csv(partial := path.with_suffix(".partial"), index=False)
        partial.replace(path)


def coverage(runs: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Means over replicates, their standard errors, and the measures that miss their targets."""
    groups = runs.groupby(by, sort=False)
    table = (
        groups[[*MEASURES, "converged"]].mean().join(groups[[*MEASURES]].sem().add_suffix("_se"))
    )
    table.insert(0, "replicates", groups.size())
    ends = pd.DataFrame([TARGETS[n] for n in table.index.get_level_values("tasks")], table.index)
    missed = table[[*MEASURES]].lt(ends[0], axis=0) | table[[*MEASURES]].gt(ends[1], axis=0)
    return table.assign(misses=missed.apply(lambda row: " ".join(row.index[row]), axis=1))


def main(argv: list[str] | None = None) -> pd.DataFrame:
    arguments = parser("calibration", __doc__)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    arguments.add_argument("--tasks", nargs="+", type=int, choices=SIZES, default=SIZES)
    arguments.add_argument("--replicates", type=int, default=100, help="the most in each cell")
    arguments.add_argument("--seconds", type=float, default=float("inf"), help="for each cell")
    options = arguments.parse_args(argv)
    chosen = [
        cell
        for cell in cells()
        if cell.method in options.methods
        and cell.family in options.families
        and cell.tasks in options.tasks
    ]
    if options.quick:
        chosen, options.replicates = chosen[:1], _LEAST
    (folder := options.out / "cells").mkdir(parents=True, exist_ok=True)
    paths = {cell: folder / f"{cell.name}.csv" for cell in chosen}
    for _, alike in groupby(chosen, lambda cell: (cell.method, cell.family)):
        for cell in alike:
            extend(cell, paths[cell], options.replicates, options.seconds)
        jax.clear_caches()  # the next cells compile other code
    runs = pd.concat(
        pd.read_csv(path).assign(**cell._asdict()) for cell, path in paths.items() if path.exists()
    )
    table = coverage(runs, ["method", "family", "population", "tasks"])
    publish(table, "Coverage of 90% intervals", options.out / "cells.csv")
    usual = runs[runs["population"] == "normal"]
    publish(coverage(usual, ["method", "tasks"]), "Over all families", options.out / "methods.csv")
    values = usual.drop(columns=[*MEASURES, "converged", "seconds", "family", "population"])
    by_value = values.groupby(["method", "tasks"], sort=False).mean()
    publish(by_value, "Of each shared value", options.out / "shared.csv")
    print(f"\n{runs['seconds'].sum():.0f} CPU seconds")
    return table


if __name__ == "__main__":
    main()
