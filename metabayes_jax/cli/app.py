"""The commands' arguments. Each imports its work only when run, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated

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


@app.command(cls=o.Command)
def demo(
    out: Annotated[Path, o.option("DIR", "The folder to write to.")] = Path("metabayes-demo"),
    as_json: o.Json = False,
) -> None:
    """Forecast life expectancy by country, and check the forecasts."""
    from .demo import run_demo

    run_demo(out, as_json)


@app.command(cls=o.Command)
@o.grouped
def forecast(
    table: o.TableFile,
    request: o.Request,
    ahead: o.Ahead,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Forecast every task of a table, with intervals. Prints CSV unless --out is given."""
    from . import forecasting

    forecasting.forecast(table, request, ahead, dialect, as_json)


@app.command(cls=o.Command)
@o.grouped
def fit(
    table: o.TableFile,
    request: o.Request,
    out: Annotated[Path, o.option("PRIOR", "The file to write, such as prior.safetensors.")],
    *,
    dialect: o.Dialect,
    cluster: o.Cluster,
    as_json: o.Json = False,
) -> None:
    """Learn a prior from a table of many tasks, or from a folder of Parquet files."""
    from . import commands

    commands.fit(table, request, dialect, cluster, out, as_json)


@app.command(cls=o.Command)
@o.grouped
def predict(
    prior: o.PriorFile,
    query: Annotated[Path, o.argument("QUERY", "The rows to predict: a table or a folder.")],
    level: o.Level = 0.9,
    quantiles: Annotated[o.Texts, o.option("0.1,0.99", "Further quantiles to add.")] = None,
    above: Annotated[
        o.Text, o.option("X", "Add the chance of exceeding a number, a column or a rating.")
    ] = None,
    expected: Annotated[
        bool, typer.Option("--expected", help="Describe the expected value, without the noise.")
    ] = False,
    *,
    question: o.Question,
    dialect: o.Dialect,
) -> None:
    """Predict rows, with intervals. Prints CSV unless --out is given."""
    further = o.numbers("--quantiles", quantiles, "0.1,0.99")
    from . import asking, datasets

    stored = any(path and path.is_dir() for path in (query, question.given))
    inputs = asking.Inputs(prior, query, question.given, question, dialect)
    (datasets.predict if stored else asking.predict)(inputs, level, further, above, expected)


@app.command(cls=o.Command)
@o.grouped
def compare(
    prior: o.PriorFile,
    query: Annotated[Path, o.argument("QUERY", "A table of the rows to rank.")],
    by: Annotated[o.Texts, o.option("A,B", "Rank within each value of these columns.")] = None,
    best: Annotated[str, o.option("B", "Whether the best is the max or the min.")] = "max",
    level: o.Level = 0.9,
    *,
    question: o.Question,
    dialect: o.Dialect,
) -> None:
    """Rank rows by expected value, with each one's chance of being the best."""
    from . import asking

    asking.compare(
        asking.Inputs(prior, query, question.given, question, dialect),
        o.names(by),
        best.lower(),
        level,
    )


@app.command(cls=o.Command)
@o.grouped
def suggest(
    prior: o.PriorFile,
    candidates: Annotated[Path, o.argument("CANDIDATES", "The rows that could be measured.")],
    rows: Annotated[int, o.option("N", "How many to choose in each task.", min=1)] = 1,
    goal: Annotated[str, o.option("G", "learn the most, or find the max or the min.")] = "learn",
    *,
    question: o.Question,
    dialect: o.Dialect,
) -> None:
    """Choose the rows of each task to measure next."""
    from . import asking

    asking.suggest(
        asking.Inputs(prior, candidates, question.given, question, dialect), rows, goal.lower()
    )


@app.command(cls=o.Command)
@o.grouped
def evaluate(
    context: typer.Context,
    table: o.TableFile,
    request: o.Request,
    scoring: o.Scoring,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Does learning across tasks help on this table, and do the intervals hold?"""
    from . import commands

    if (source := context.get_parameter_source("shots")) and source.name == "DEFAULT":
        scoring = scoring._replace(shots=None)  # these may be lowered to fit the tasks
    commands.evaluate(table, request, scoring, dialect, as_json)


@app.command(cls=o.Command)
@o.grouped
def show(
    prior: o.PriorFile,
    given: Annotated[o.File, o.option("ROWS", "Also describe the tasks in this table.")] = None,
    above: Annotated[
        float | None, o.option("X", "Add the chance that each of their terms exceeds this.")
    ] = None,
    model: o.ModelFile = None,
    level: o.Level = 0.9,
    *,
    dialect: o.Dialect,
    as_json: o.Json = False,
) -> None:
    """Describe a saved prior in plain words."""
    from . import commands

    commands.show(prior, given, model, dialect, level, above, as_json)
