"""Forecasts of twelve public sets, beside AutoETS and Chronos-2. See docs/studies/forecasts.md."""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import metabayes_jax as mb

from ..common import kept, parser, publish
from ..resources import turn_off_disk_cache
from . import ours, peers, totals
from .data import NEW_ROWS, SETS, Case, Forecaster, load, published, with_new_series
from .scores import scores

_NAIVE = "seasonal naive"
_PEERS: dict[str, Forecaster] = {
    _NAIVE: peers.seasonal_naive,
    "AutoETS": peers.auto_ets,
    "Chronos-2": peers.chronos,
    "Chronos-2, together": partial(peers.chronos, together=True),
}
_CONTENDERS, _PARTS = ["Curves", *_PEERS], ["sets", "new-series", "totals"]
_RATIOS = ["MASE", "WQL"]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser("forecasts", __doc__)
    arguments.add_argument("--data", type=Path, help="the folder of the twelve sets")
    arguments.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    arguments.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    arguments.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    arguments.add_argument("--validation", action="store_true", help="score training rows only")
    given = arguments.parse_args(argv)
    if given.quick:
        given.out, given.sets = given.out / "quick", given.sets[:1]
    given.out = given.out / "validation" if given.validation else given.out
    given.contenders = [*dict.fromkeys([*given.contenders, _NAIVE])]
    if given.data is None:
        print("What needs --data is left out: the twelve sets, and the totals of one of them.")
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        if given.data and "sets" in given.parts:
            _sets(given)
        if given.data and "new-series" in given.parts:
            _new_series(given)
        if "totals" in given.parts:
            _totals(given)


def _sets(given: argparse.Namespace) -> None:
    found = _scores(given, "sets", given.contenders, lambda case: {0: case})
    for measure in (*_RATIOS, "coverage", "seconds"):
        table = found.pivot(index="set", columns="contender", values=measure)
        publish(table.loc[given.sets, given.contenders], measure, given.out / f"sets-{measure}.csv")
    if not given.validation:
        others = published(given.data).rename(columns={"dataset": "set"})
        others = others.assign(contender=others["model_name"] + " (published)", rows=0)
        others = others[others["set"].isin(given.sets)]
        complete = others.groupby("contender")["set"].transform("size") == len(given.sets)
        found = pd.concat([found, others.loc[complete, ["set", "contender", "rows", *_RATIOS]]])
    table = _over_naive(found).loc[0].sort_values("MASE")
    publish(table, "Geometric means over seasonal naive", given.out / "sets.csv")


def _new_series(given: argparse.Namespace) -> None:
    found = _scores(
        given, "new", given.contenders, lambda case: {n: with_new_series(case, n) for n in NEW_ROWS}
    )
    table = found.pivot(index=["rows", "set"], columns="contender", values="WQL")
    publish(table[given.contenders], "WQL of new series", given.out / "new-series-WQL.csv")
    table = _over_naive(found).drop(columns="MASE")  # so few rows give it no scale
    publish(table, "New series, over seasonal naive", given.out / "new-series.csv")


def _totals(given: argparse.Namespace) -> None:
    found = {
        (contender, name): totals.coverage(kept(given.out, f"totals-{contender}-{name}", compute))
        for contender in ("Curves", "AutoETS")
        if contender in given.contenders
        for name, compute in totals.studies(given.data, given.quick, contender).items()
    }
    publish(pd.concat(found), "Totals within their 90% intervals", given.out / "totals.csv")


def _scores(
    given: argparse.Namespace,
    part: str,
    contenders: list[str],
    cases_of: Callable[[Case], dict[int, Case]],
) -> pd.DataFrame:
    """The cases of a set have the same training rows, and are told apart by the rows given."""

    def compute(name: str, contender: str) -> Iterator[dict[str, float]]:
        cases, started = cases_of(load(given.data, name, given.validation)), time.process_time()
        forecaster = _PEERS.get(contender) or ours.fitted(next(iter(cases.values())))
        for rows, case in cases.items():
            found = scores(case, forecaster(case))
            yield found | {"rows": rows, "seconds": time.process_time() - started}

    return pd.concat(
        kept(given.out, f"{part}-{contender}-{name}", partial(compute, name, contender)).assign(
            set=name, contender=contender
        )
        for name, contender in itertools.product(given.sets, contenders)
    )


def _over_naive(found: pd.DataFrame) -> pd.DataFrame:
    """Geometric means of the ratios over the sets, and the mean coverage."""
    found = found.set_index(["rows", "contender", "set"])
    logs = np.log(found[_RATIOS])
    logs -= logs.xs(_NAIVE, level="contender").reindex(logs.index.droplevel(1)).to_numpy()
    means = logs.assign(coverage=found["coverage"]).groupby(["rows", "contender"]).mean()
    return np.exp(means[_RATIOS]).assign(coverage=means["coverage"])


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
