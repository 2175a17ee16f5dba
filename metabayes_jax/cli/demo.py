"""`metabayes demo`: the whole workflow on a small real table that ships with the package."""

import io
import shlex
from importlib.resources import as_file, files
from pathlib import Path

import pandas as pd

from .. import plots
from ..api.answers import with_results
from ..runtime.files import write_atomically
from . import messages, writing
from .models import read_problem
from .options import Dialect, Request
from .report import Examples, write_report
from .verdict import judge

CREDIT = (
    "Data: life expectancy from Gapminder (gapminder.org), as excerpted in Jennifer Bryan's "
    "gapminder package (CC0)."
)
_NEW = ["Nepal", "Peru", "Norway"]
_LAST_SEEN = 1977
_REQUEST = Request(["country"], "lifeExp", time="year", attributes=["continent"], curves=True)
_FILES = ("history.csv", "given.csv", "query.csv", "predictions.csv")


def run_demo(out: Path, as_json: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    paths = {name: out / name for name in (*_FILES, "prior.safetensors", "band.png", "report.html")}
    writing.check_outputs(paths.values(), [])
    with as_file(files(__package__).joinpath("gapminder.csv")) as table:
        problem = read_problem(table, _REQUEST, Dialect())
    data = problem.data
    new, seen = data["country"].isin(_NEW), data["year"] <= _LAST_SEEN
    history, given, query = data[~new], data[new & seen], data[new & ~seen]

    messages.say(f"Fitting a prior to {history['country'].nunique()} countries...")
    prior = problem.fit(history)
    messages.say(f"Adapting it to {', '.join(_NEW)}, from their years up to {_LAST_SEEN}...")
    posterior = prior.adapt(given)
    predictions = with_results(query, posterior.predict(query))
    messages.say("Cross-validating over all countries...")
    result = problem.evaluate(folds=3, shots=(3, 6))
    verdict = judge(result)

    for name, frame in zip(_FILES, (history, given, query, predictions)):
        writing.write_table(frame, paths[name])
    prior.save(paths["prior.safetensors"])
    picture = plots.fan(posterior, query, given=given, tasks=_NEW)
    picture.savefig(image := io.BytesIO(), format="png", dpi=110)
    write_atomically(paths["band.png"], image.getvalue())
    shown = Examples(posterior, given, query)
    write_report(paths["report.html"], "Gapminder", problem, result, shown, prior, CREDIT)

    if as_json:
        found = {"verdict": verdict._asdict(), "predictions": predictions, "files": paths}
        writing.print_json(found | {"credit": CREDIT})
    else:
        print(_walkthrough(predictions, paths), verdict, CREDIT, sep="\n\n")
        print(f"\nOpen {paths['report.html']} for the plots.")


def _walkthrough(predictions: pd.DataFrame, paths: dict[str, Path]) -> str:
    last = predictions[predictions["year"] == predictions["year"].max()]
    last = last[["country", "year", "median", "lower", "upper", "lifeExp"]]
    history, given, query, _, prior, *_ = (shlex.quote(str(path)) for path in paths.values())
    return (
        f"Life expectancy, with 90% intervals, from these countries' years up to {_LAST_SEEN}"
        f":\n\n{writing.as_text(last.rename(columns={'lifeExp': 'actual'}))}\n\n"
        "The same, step by step:\n\n"
        f"  metabayes fit {history} --task country --target lifeExp --curves --time year "
        f"--attributes continent --out {prior}\n"
        f"  metabayes predict {prior} {query} --given {given}"
    )
