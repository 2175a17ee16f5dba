"""Fits of a Parquet data set that is read in batches. Each file has one row of every task."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import metabayes_jax as mb

from .harness import Contender, Trial, Workload

_ROWS = 20


def _write(tasks: int, curved: bool, folder: Path) -> None:
    random = np.random.default_rng(0)
    level, slope = random.normal([[1.0], [0.3]], [[1.0], [0.3]], (2, tasks))
    noise = random.lognormal(-1, 0.3, tasks)
    for step in range(_ROWS):
        t = step + random.uniform(0, 0.6, tasks)
        level = level + curved * 0.2 * random.normal(size=tasks)
        y = random.normal(level + (2 * np.sin(t / 3) if curved else slope * t), noise)
        pd.DataFrame({"g": np.arange(tasks), "t": t, "y": y}).to_parquet(folder / f"{step:02}.pq")


def _trial(curved: bool, rows: int, folder: Path) -> Trial:
    (data := folder / "rows").mkdir()
    _write(rows // _ROWS, curved, data)
    model = mb.Curves("y") if curved else mb.Regression("y", ["t"])
    fit = partial(mb.fit, model, data, task="g", time="t" if curved else None, progress=False)
    return Trial(fit, lambda prior: prior.info["rows"])


def workloads(shrink: int) -> list[Workload]:
    other = partial(Contender, once=True, checked=False)
    return [
        Workload(
            f"parquet-{name.lower()}",
            f"{name} on a Parquet data set",
            [
                other(f"{rows:,} rows", partial(_trial, name == "Curves", rows))
                for rows in (10_000_000 // shrink, 50_000_000 // shrink)
            ],
            has_twins=False,
        )
        for name in ("Regression", "Curves")
    ]
