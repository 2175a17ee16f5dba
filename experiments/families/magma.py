"""The simulations of Leroy et al. (2022): the last 10 of a task's 30 rows, from 20 other tasks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import metabayes_jax as mb

REPLICATES, _GIVEN = 100, 20


def scores(folder: Path, replicates: int) -> Iterator[dict[str, Any]]:
    frame = pd.read_csv(folder / "magma.csv.gz").query(f"replicate <= {replicates}")
    for (times, _), rows in frame.groupby(["times", "replicate"]):
        prior = mb.fit(mb.Curves("y"), rows[rows["task"] > 1], task="task", time="t")
        test = rows[rows["task"] == 1].sort_values("t")
        found, y = prior.adapt(test[:_GIVEN]).predict(test[_GIVEN:], level=0.95), test["y"][_GIVEN:]
        yield {
            "times": times,
            "MSE": np.mean((found["mean"] - y) ** 2),
            "cover": y.between(found["lower"], found["upper"]).mean(),
        }
