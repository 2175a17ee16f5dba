"""Models with dynamics and nested priors, against peers. See docs/studies/dynamics.md."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import metabayes_jax as mb

from ..common import kept, parser, publish
from ..resources import turn_off_disk_cache
from . import examples, gallery, ohio, row_latents, theoph, twenty
from .simulations import SIMULATIONS
from .twenty_models import EXAMPLES

_PARTS = ("theoph", "phenobarb", "nuts", "ohio", "row-latents", "examples", "twenty")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser("dynamics", __doc__)
    arguments.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    given = arguments.parse_args(argv)
    out, draws = given.out, 30 if given.quick else 1000
    if "theoph" in given.parts:
        methods = {"default": None, "maximum likelihood": mb.Laplace(calibrate=False)}
        found = pd.concat({name: theoph.estimates(m) for name, m in methods.items()}, axis=1)
        publish(found, "Theoph", out / "theoph.csv", 4)
    if "phenobarb" in given.parts:
        found = gallery.phenobarb_coverage(2 if given.quick else 3)
        publish(found, "Phenobarb", out / "phenobarb.csv")
    if "nuts" in given.parts:
        records = {
            name: gallery.against_nuts(case, draws) for name, case in gallery.cases().items()
        }
        records["eight schools"] = gallery.schools_against_nuts(draws)
        publish(pd.DataFrame(records).T, "Against hierarchical NUTS", out / "nuts.csv")
    if "ohio" in given.parts:
        publish(ohio.against_nuts(2 * draws), "Largest gap from NUTS's rates", out / "ohio.csv", 4)
    if "row-latents" in given.parts:
        _row_latents(out, draws)
    if "examples" in given.parts:
        publish(examples.attempts(), "NumPyro's kinds of example", out / "examples.csv")
    if "twenty" in given.parts:
        _twenty(out, 1 if given.quick else len(EXAMPLES))


def _row_latents(out: Path, draws: int) -> None:
    def compute(name: str) -> list[dict[str, Any]]:
        return [{"model": name} | row_latents.against_nuts(SIMULATIONS[name], draws)]

    found = pd.concat(
        kept(out, f"{case.model.__name__}-{draws}", partial(compute, name))
        for name, case in SIMULATIONS.items()
    )
    publish(
        found.set_index("model"),
        "Latents in each row, choices and factors",
        out / "row-latents.csv",
    )
    publish(pd.DataFrame([row_latents.long_series()]), "Seconds to adapt", out / "long-series.csv")


def _twenty(out: Path, n: int) -> None:
    def compute(i: int) -> list[dict[str, Any]]:
        return [{"kind": EXAMPLES[i].kind} | twenty.attempt(EXAMPLES[i])]

    found = pd.concat(kept(out, f"twenty-{i}", partial(compute, i)) for i in range(n))
    publish(found.set_index("kind"), "Twenty models", out / "twenty.csv")


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
