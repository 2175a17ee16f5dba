"""`Curves` against mixed models, LightGBM and GPBoost on real tables. See docs/studies/arena.md."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..common import parser, publish
from ..resources import turn_off_disk_cache
from . import few_shot, published, timing
from .data import ARENA, DEVELOPMENT

_PARTS = ("timing", "few-shot", "published")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser("arena", __doc__)
    arguments.add_argument("--data", type=Path, help="the folder of the three published tables")
    arguments.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    arguments.add_argument("--development", action="store_true", help="the tables for tuning")
    arguments.add_argument(
        "--without", action="append", default=[], help="a few-shot contender to leave out"
    )
    given = arguments.parse_args(argv)
    tables, out = list(DEVELOPMENT if given.development else ARENA), given.out
    tables = [t for t in ARENA if t.name == "sleepstudy"] if given.quick else tables
    # First, since a new process starts with its parent's peak memory.
    if "timing" in given.parts:
        times = {t.name: timing.in_a_new_process(timing.arena_fit, t) for t in tables}
        for rows in (1_000,) if given.quick else (10_000, 100_000):
            times[f"one task of {rows:,} rows"] = timing.in_a_new_process(timing.long_task, rows)
        publish(pd.DataFrame(times).T, "Time and memory", out / "timing.csv", 1)
    if "few-shot" in given.parts:
        seeds = 1 if given.quick else 5
        names = [name for name in few_shot.CONTENDERS if name not in given.without]
        found = few_shot.by_table(few_shot.measure(tables, names, seeds, out / "runs"))
        found.to_csv(out / "by-table.csv")
        ours = found.loc[few_shot.CURVES].sort_index(level=0, sort_remaining=False)
        publish(ours, "Curves on each table", out / "curves.csv", 2)
        publish(few_shot.overall(found), "Means over tables", out / "overall.csv")
    if "published" in given.parts and given.data is None:
        print("\nThe published tables are left out, as --data does not give their folder.")
    elif "published" in given.parts:
        _published(given.data, 1 if given.quick else 5, out)


def _published(folder: Path, folds: int, out: Path) -> None:
    """A contender's folds of a table are kept, and not computed again."""
    (out / "runs").mkdir(parents=True, exist_ok=True)
    found = {}
    for table, name in itertools.product(published.PUBLISHED, published.CONTENDERS):
        if not (path := out / "runs" / f"{name}-{table.name}-{folds}.csv").exists():
            records = timing.in_a_new_process(published.folds, name, table, folder, folds)
            pd.DataFrame(records).to_csv(path, index=False)
        found[table.name, name] = pd.read_csv(path, index_col="fold")
    by_fold = pd.concat(found, names=["table", "contender"])
    publish(by_fold, "Each fold", out / "folds.csv", 4)
    means = by_fold.groupby(["table", "contender"], sort=False).mean()
    publish(means, "Means over folds", out / "published.csv", 4)


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
