"""Calibrated chances, and the value of suggested rows. See docs/studies/decisions.md."""

import warnings
from collections.abc import Sequence

import pandas as pd

import metabayes_jax as mb

from ..common import parser, publish
from . import calibration, replay

_PARTS = ("calibration", "replay")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser("decisions", __doc__)
    arguments.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    arguments.add_argument("--tables", nargs="+", choices=replay.TABLES, default=replay.TABLES)
    given = arguments.parse_args(argv)
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        if "calibration" in given.parts:
            found = calibration.study(10 if given.quick else 300)
            publish(found, "Gap between chance and frequency", given.out / "calibration.csv")
        if "replay" in given.parts:
            names = [*given.tables][: 1 if given.quick else None]
            tasks = {name: replay.study(name, 1 if given.quick else 3) for name in names}
            for goal, title in (
                ("learn", "Log-loss after three rows"),
                ("max", "Regret after five"),
            ):
                found = pd.DataFrame({k: replay.summary(v[goal]) for k, v in tasks.items()})
                publish(found.assign(mean=found.mean(axis=1)), title, given.out / f"{goal}.csv")


if __name__ == "__main__":
    main()
