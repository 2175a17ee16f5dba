"""How well `Curves` learns the ways in which tasks differ. See docs/studies/families.md."""

import argparse
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

import metabayes_jax as mb

from ..common import kept, parser, publish
from . import few_shot, magma, search
from .data import FAMILIES, MOST_TRAINING, PROTOCOLS, TUNING
from .networks import NETWORKS

_SPLITS, _FEW_TASKS = 5, 12


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser("families", __doc__)
    arguments.add_argument("--data", type=Path, help="the folder of the tables that R lacks")
    arguments.add_argument("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    given = arguments.parse_args(argv)
    given.out = given.out / "quick" if given.quick else given.out
    if given.data is None:
        print("What needs --data is left out: three families, the search, DeepAR and MAGMA.")
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        for part in given.parts:
            if given.data is not None or part not in ("search", "deepar", "magma"):
                _PARTS[part](given)


def _scores(given: argparse.Namespace, names: Iterable[str], tasks: int) -> pd.DataFrame:
    families = [family for family in FAMILIES if given.data or not family.in_folder]
    found = []
    for name, family in itertools.product(names, families[-1:] if given.quick else families):
        splits = 1 if given.quick or name in NETWORKS else _SPLITS
        compute = partial(few_shot.scores, family, given.data, name, splits, tasks)
        scores = kept(given.out, f"{name}-{family.name}-{tasks}", compute)
        found.append(scores.assign(contender=name, family=family.name))
    return pd.concat(found)


def _families(tasks: int, given: argparse.Namespace) -> None:
    names = few_shot.CURVES, few_shot.STATIONARY, few_shot.SAMPLE
    table, title = few_shot.by_family(_scores(given, names, tasks)), f"up to {tasks} training tasks"
    publish(table, f"Each family, from {title}", given.out / f"families-{tasks}.csv")
    publish(few_shot.overall(table), f"All families, from {title}", given.out / f"all-{tasks}.csv")


def _networks(given: argparse.Namespace) -> None:
    found = _scores(given, [few_shot.CURVES, *NETWORKS], MOST_TRAINING)
    table = few_shot.by_family(found[(found["split"] == 0) & (found["protocol"] == PROTOCOLS[0])])
    publish(table, "Beside networks, on the first split", given.out / "networks.csv")


def _search(given: argparse.Namespace) -> None:
    found, folds = {}, 1 if given.quick else search.FOLDS
    for family, name in itertools.product(TUNING, ["random search", *search.CONTENDERS]):
        compute = partial(search.search, family, given.data, name, folds)
        regrets = kept(given.out, f"search-{name}-{family.name}", compute)
        by_task, means = regrets.mean(axis=1), regrets.mean()
        found[family.name, name] = by_task.mean(), by_task.sem(), means.iloc[0], means.iloc[-1]
    table = pd.DataFrame(found, ["mean over trials", "standard error", "first", "last"]).T
    publish(table, "Regret, in percent of a task's range", given.out / "search.csv", 1)


def _deepar(given: argparse.Namespace) -> None:
    found = kept(
        given.out, "deepar", partial(search.deepar, given.data, 1 if given.quick else None)
    )
    table = found.set_index("task")
    table.loc["mean"] = table.mean()
    publish(table, "DeepAR: improvement on random search", given.out / "deepar.csv")


def _magma(given: argparse.Namespace) -> None:
    replicates = 1 if given.quick else magma.REPLICATES
    groups = kept(given.out, "magma", partial(magma.scores, given.data, replicates)).groupby(
        "times"
    )
    table = groups.mean().assign(**{"standard error": groups["MSE"].sem()})
    publish(table, "MAGMA's simulations, with 95% intervals", given.out / "magma.csv")


_PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "families": partial(_families, MOST_TRAINING),
    "few-tasks": partial(_families, _FEW_TASKS),
    "networks": _networks,
    "search": _search,
    "deepar": _deepar,
    "magma": _magma,
}

if __name__ == "__main__":
    main()
