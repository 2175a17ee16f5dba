"""The commands' arguments. Each imports its work only when run, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from . import options as o

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"metabayes {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Learn a prior from many small tasks, adapt it to a new one from a few rows, and predict.

    Start with: metabayes demo
    """


@app.command()
def demo(
    out: Annotated[Path, o.option("DIR", "The folder to write to.")] = Path("metabayes-demo"),
    as_json: o.Json = False,
) -> None:
    """Forecast life expectancy by country, and check the forecasts."""
    from .demo import run_demo

    run_demo(out, as_json)


@app.command()
@o.grouped
def fit(
    table: o.TableFile,
    request: o.Request,
    out: Annotated[Path, o.option("PRIOR", "The file to write, such as prior.safetensors.")],
    *,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Learn a prior from a table of many tasks."""
    from . import commands

    commands.fit(table, request, dialect, out, as_json)


@app.command()
@o.grouped
def predict(
    prior: o.PriorFile,
    query: Annotated[Path, o.argument("QUERY", "A table of the rows to predict.")],
    given: Annotated[Path | None, o.option("ROWS", "A table of those tasks' known rows.")] = None,
    level: o.Level = 0.9,
    out: Annotated[Path | None, o.option("FILE", "A csv, tsv, xlsx, parquet or json file.")] = None,
    model: o.ModelFile = None,
    target: Annotated[o.Text, o.option("COL", "Which target, if --model has several.")] = None,
    seed: o.Seed = 0,
    *,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Predict rows, with intervals. Prints CSV unless --out is given."""
    from . import commands

    settings: dict[str, Any] = {"level": level, "target": target, "seed": seed}
    commands.predict(prior, query, given, model, dialect, settings, out, as_json)


@app.command()
@o.grouped
def evaluate(
    table: o.TableFile,
    request: o.Request,
    shots: Annotated[str, o.option("1,3,5", "How many rows a new task adapts on.")] = "1,3,5",
    split: Annotated[
        o.Text, o.option("S", "Adapt on random rows, or on the first (the default with --time).")
    ] = None,
    folds: Annotated[int, o.option("N", "Folds of cross-validation over tasks.", min=2)] = 5,
    queries: Annotated[int | None, o.option("N", "The most rows scored in a task.", min=1)] = None,
    test: Annotated[Path | None, o.option("TABLE", "Score these tasks instead of folds.")] = None,
    level: o.Level = 0.9,
    report: Annotated[Path | None, o.option("FILE.html", "Write a page with plots.")] = None,
    out: Annotated[Path | None, o.option("FILE", "Write the table of scores.")] = None,
    *,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Does learning across tasks help on this table, and do the intervals hold?"""
    settings: dict[str, Any] = {"shots": o.counts(shots), "split": split, "folds": folds}
    settings |= {"queries": queries, "level": level}
    from . import commands

    commands.evaluate(table, test, request, dialect, settings, report, out, as_json)


@app.command()
def show(
    prior: o.PriorFile, model: o.ModelFile = None, level: o.Level = 0.9, as_json: o.Json = False
) -> None:
    """Describe a saved prior in plain words."""
    from . import commands

    commands.show(prior, model, level, as_json)
