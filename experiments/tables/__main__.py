"""Few-shot prediction on nine real tables, against the mixed model and full MCMC."""

import itertools
import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
import pandas as pd

import metabayes_jax as mb
from experiments.common import parser, publish
from metabayes_jax.data.table import Table as View
from metabayes_jax.evaluation.candidates import MIXED, NO_POOLING, OURS, POOLING, Fitter
from metabayes_jax.extend import Abilities, Ability
from metabayes_jax.model.terms import Roles

from . import nuts
from .data import NORMAL, OTHER, TRAINING, Table, score, split_rows, split_tasks

HEADLINE = (3, "random")
PROTOCOLS = list(itertools.product((1, 3, 5), ("random", "first")))
KEYS = ["training", "table"]
NOISE_ONLY, CALIBRATION_ONLY = "noise by task alone", "calibration alone"


def measure(
    out: Path,
    tables: dict[str, Table],
    methods: Sequence[str],
    seeds: int,
    protocols: Sequence[tuple[int, str]],
    training: dict[str, float] = TRAINING,
) -> pd.DataFrame:
    """One fit for each table, split and method, scored under every protocol.

    Each score is kept in a file, from which a later run or another part of the study reads it.
    """
    (folder := out / "scores").mkdir(exist_ok=True)
    records = []
    for (name, table), (label, size) in itertools.product(tables.items(), training.items()):
        frame = table.load()
        for seed in range(seeds):
            train, test = split_tasks(frame, table.task, size, seed)
            view, options = View.of(frame, table.task), {"columns": table.columns, "seed": seed}
            fitter = Fitter(train, view, None, Roles(), {"task": table.task} | options)
            for method in methods:
                prior = None
                for shots, support in protocols:
                    given, query = split_rows(test, table.task, shots, support, seed)
                    if query.empty:
                        continue
                    keys = {"training": label, "table": name, "seed": seed, "method": method}
                    keys |= {"shots": shots, "support": support}
                    path = folder / f"{'-'.join(map(str, keys.values()))}.json"
                    if not path.exists():
                        prior = prior or fitter(*_contender(table, method))[0]
                        full = (shots, support) == HEADLINE
                        found = score(prior.adapt(given), query, table.target, full=full)
                        path.write_text(json.dumps(found))
                    records.append(keys | json.loads(path.read_text()))
        jax.clear_caches()  # the next table compiles other code
    return pd.DataFrame(records)


class _AsWritten(mb.Conjugate):
    """Calibrated, but with no drift whatever the residuals show."""

    @property
    def abilities(self) -> Abilities:
        return super().abilities.without(Ability.REFIT)


def _contender(table: Table, method: str) -> tuple[Any, Any]:
    if method == "MAML":
        return table.model, mb.baselines.MAML(shots=3)
    if method == "learned features":
        return replace(table.model, hidden=(40, 40)), mb.Conjugate(shots=3)
    if method == NOISE_ONLY:
        return table.model, mb.Conjugate(calibrate=False)
    if method == CALIBRATION_ONLY:
        return replace(table.model, noise="shared"), _AsWritten()
    return table.model, None if method == OURS else method


def _headline(scores: pd.DataFrame) -> pd.DataFrame:
    return scores[(scores["shots"] == HEADLINE[0]) & (scores["support"] == HEADLINE[1])]


def normal(out: Path, tables: dict[str, Table], seeds: int) -> None:
    scores = measure(out, tables, [OURS, MIXED], seeds, PROTOCOLS)
    wide = scores.pivot(index=[*KEYS, "shots", "support", "seed"], columns="method")
    paired = pd.DataFrame(
        {
            "gain": wide["log_loss", MIXED] - wide["log_loss", OURS],
            "coverage": wide["coverage", OURS],
            "mixed coverage": wide["coverage", MIXED],
            "rmse ratio": wide["rmse", OURS] / wide["rmse", MIXED],
        }
    ).reset_index()
    headline = _headline(paired).drop(columns=["shots", "support"])
    means = headline.groupby(["training", "seed"], as_index=False).mean(numeric_only=True)
    both = (
        pd.concat([headline, means.assign(table="mean")])
        .drop(columns="seed")
        .groupby(KEYS, sort=False)
    )
    summary = (
        both.mean()
        .assign(**{"gain se": both["gain"].sem()})
        .sort_index(level=0, sort_remaining=False)
    )
    publish(summary, "Nats per row gained on the mixed model, 3 random shots", out / "normal.csv")
    others = paired.pivot_table("gain", ["training", "support"], "shots")
    publish(others, "The mean gain under each protocol", out / "protocols.csv")


def ablation(out: Path, tables: dict[str, Table], seeds: int) -> None:
    """Noise by task and calibration, each alone, beside the default.

    Both kinds of pooling are scored too, to show whether the mixed model is the best baseline.
    """
    methods = [NOISE_ONLY, CALIBRATION_ONLY, OURS, NO_POOLING, POOLING]
    scores = measure(out, tables, [*methods, MIXED], seeds, [HEADLINE])
    losses = scores.pivot(index=[*KEYS, "seed"], columns="method", values="log_loss")
    gains = losses[methods].rsub(losses[MIXED], axis=0).reset_index()
    means = gains.groupby(["training", "seed"], as_index=False)[methods].mean()
    summary = pd.concat([gains, means.assign(table="mean")]).groupby(KEYS)[methods]
    title = "Nats per row gained on the mixed model, 3 random shots"
    publish(summary.agg(["mean", "sem"]), title, out / "ablation.csv")
    coverage = scores.pivot_table("coverage", "training", "method", sort=False)
    publish(coverage, "Coverage of 90% intervals, over all tables", out / "ablation-coverage.csv")


def other(out: Path, tables: dict[str, Table], seeds: int) -> None:
    scores = measure(out, tables, [OURS, MIXED, NO_POOLING, POOLING], seeds, PROTOCOLS)
    summary = _headline(scores).pivot_table("log_loss", KEYS, "method", sort=False)
    summary["coverage"] = (
        _headline(scores[scores["method"] == OURS]).groupby(KEYS)["coverage"].mean()
    )
    publish(summary, "Log-loss per row, 3 random shots", out / "other.csv")
    everything = scores.pivot_table("log_loss", [*KEYS, "support", "shots"], "method")
    publish(everything, "Log-loss per row under each protocol", out / "other-protocols.csv")


def networks(out: Path, tables: dict[str, Table], seeds: int) -> None:
    methods = [OURS, MIXED, "MAML", "learned features"]
    scores = measure(out, tables, methods, seeds, [HEADLINE], {"70%": TRAINING["70%"]})
    for name in ("log_loss", "rmse", "coverage"):
        summary = scores.pivot_table(name, "table", "method", sort=False)
        publish(summary, f"{name}, 70% of the tasks, 3 random shots", out / f"networks-{name}.csv")


def gold(out: Path, tables: dict[str, Table], seeds: int) -> None:
    records = []
    for (name, table), (label, size) in itertools.product(tables.items(), TRAINING.items()):
        for seed in range(seeds):
            train, test = split_tasks(table.load(), table.task, size, seed)
            test = test[test[table.task].isin(test[table.task].unique()[:12])]
            given, query = split_rows(test, table.task, *HEADLINE, seed)
            prior = mb.fit(table.model, train, task=table.task, check=False)  # NUTS has no drift
            found = nuts.compare(prior, train, given, query.groupby(table.task).head(13), 1000)
            records.append({"training": label, "table": name} | found)
    summary = pd.DataFrame(records).groupby(KEYS).mean()
    summary.insert(2, "gain", summary["NUTS"] - summary["MetaBayes"])
    summary["times faster"] = summary["refit seconds"] / summary["adapt seconds"]
    publish(summary, "Log-loss per row against NUTS, 3 random shots", out / "nuts.csv", 4)


def log_line(time: Any, size: Any = None) -> None:
    level = numpyro.sample("level", dist.Normal(0.0, 10.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    numpyro.sample("size", dist.LogNormal(level + slope * time, noise), obs=size)


def means(out: Path, tables: dict[str, Table], seeds: int) -> None:
    records = []
    for (name, table), seed in itertools.product(tables.items(), range(seeds)):
        train, test = split_tasks(table.load(), table.task, 20, seed)
        options = {"task": table.task, "columns": table.columns}
        fitter = Fitter(train, View.of(train, table.task), None, Roles(), options)
        ours, mixed = (
            fitter(table.model, m)[0].predict(test, level=None)["mean"] for m in (None, MIXED)
        )
        records.append(
            {"table": name, "ratio": (ours / mixed).median(), "worst row": (ours / mixed).max()}
        )
    summary = pd.DataFrame(records).groupby("table").agg(["median", "max"])
    publish(summary, "Zero-shot mean over the plug-in's, 20 training tasks", out / "means.csv")


def main(argv: Sequence[str] | None = None) -> None:
    positive = {name: table for name, table in OTHER.items() if name != "Contraception"}
    positive["ChickWeight, log-normal line"] = OTHER["ChickWeight, curve"]._replace(model=log_line)
    parts: dict[str, Any] = {
        "normal": (normal, NORMAL, 20),
        "ablation": (ablation, NORMAL, 20),
        "other": (other, OTHER, 5),
        "means": (means, positive, 10),
        "nuts": (gold, {name: NORMAL[name] for name in ("sleepstudy", "ChickWeight", "Milk")}, 3),
        "networks": (networks, NORMAL, 2),
    }
    arguments = parser("tables", __doc__)
    arguments.add_argument("--parts", nargs="+", choices=parts, help="by default, all")
    options = arguments.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mb.MetaBayesWarning)
        for name in options.parts or (["normal"] if options.quick else parts):
            study, tables, seeds = parts[name]
            if options.quick:
                tables, seeds = dict([next(iter(tables.items()))]), 2
            study(options.out, tables, seeds)


if __name__ == "__main__":
    main()
