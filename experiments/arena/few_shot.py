"""Every contender on every table, seed and protocol; and the summaries of those scores."""

import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import metabayes_jax as mb

from . import ours
from .data import PROTOCOLS, Table, protocols, split_tasks
from .with_gpboost import gpboost_peer
from .with_lightgbm import lightgbm_peer

REFERENCE, CURVES = "mixed model", "Curves"
CONTENDERS: dict[str, Any] = {
    REFERENCE: partial(ours.regression, mixed=True),
    "Regression": ours.regression,
    "LightGBM": lightgbm_peer,
    "GPBoost": gpboost_peer,
    CURVES: ours.curves,
}
_KEYS = ["protocol", "table", "seed"]


def measure(
    tables: Sequence[Table], names: Sequence[str], seeds: int, folder: Path
) -> pd.DataFrame:
    """A contender's scores on a table are kept in `folder`, and not computed again."""
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for name, table in itertools.product(names, tables):
        if not (path := folder / f"{name}-{table.name}-{seeds}.csv").exists():
            started = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
                pd.DataFrame(_scores(table, CONTENDERS[name], seeds)).to_csv(path, index=False)
            print(f"{name} on {table.name}: {time.perf_counter() - started:.0f} s", flush=True)
        found.append(pd.read_csv(path).assign(contender=name, table=table.name))
    return pd.concat(found, ignore_index=True)


def _scores(table: Table, contender: Any, seeds: int) -> Iterator[dict[str, Any]]:
    frame = table.load()
    for seed in range(seeds):
        train, test = split_tasks(frame, table, seed)
        predict = contender(table, train, seed)
        for protocol, given, query in protocols(test, table):
            found, y = predict(protocol, given, query), query[table.target]
            errors = {
                k: found[k].to_numpy() - y.to_numpy() for k in ("median", "mean") if k in found
            }
            yield {
                "protocol": protocol,
                "seed": seed,
                "log_prob": found["log_prob"].to_numpy().mean(),
                "cover": y.between(found["lower"], found["upper"]).mean(),
                **{f"{k} RMSE": np.sqrt(np.mean(error**2)) for k, error in errors.items()},
                "sd": np.sqrt(np.mean(found["sd"].to_numpy() ** 2)) if "sd" in found else np.nan,
            }


def by_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds. RMSEs are ratios to the reference's, and their means are geometric."""
    reference = scores[scores["contender"] == REFERENCE].set_index(_KEYS)
    reference = reference.loc[pd.MultiIndex.from_frame(scores[_KEYS])].set_axis(scores.index)
    ratios = {
        "RMSE": scores["median RMSE"] / reference["median RMSE"],
        "mean's RMSE": scores["mean RMSE"] / reference["mean RMSE"],
        "sd over RMSE": scores["sd"] / scores["mean RMSE"],
    }
    found = np.log(pd.DataFrame(ratios)).assign(
        gain=scores["log_prob"] - reference["log_prob"], cover=scores["cover"]
    )
    keys = [scores["contender"], pd.Categorical(scores["protocol"], PROTOCOLS), scores["table"]]
    means = found.groupby(keys, sort=False, observed=True).mean()
    means[list(ratios)] = np.exp(means[list(ratios)])
    return means.rename_axis(["contender", "protocol", "table"])[["gain", "cover", *ratios]]


def overall(tables: pd.DataFrame) -> pd.DataFrame:
    """Means over tables, and the worst table."""
    groups = tables.groupby(["protocol", "contender"], sort=False, observed=True)
    found = groups.agg(
        gain=("gain", "mean"),
        cover=("cover", "mean"),
        RMSE=("RMSE", lambda ratios: np.exp(np.log(ratios).mean())),
        least_gain=("gain", "min"),
        least_cover=("cover", "min"),
    )
    return found.rename(columns=lambda name: name.replace("_", " ")).loc[list(PROTOCOLS)]
