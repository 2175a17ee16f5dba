"""The options that several commands share. Nothing here is slow to import."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from typer.core import TyperCommand
from typer.models import ArgumentInfo, OptionInfo

from ..errors import DataError, ModelError, require_choice

METHODS = ("auto", "conjugate", "laplace", "variational", "grid")
_FAMILIES = (
    "normal (default), student_t, lognormal, gamma, beta, bernoulli, binomial, ordinal, poisson, "
    "negative_binomial, zero_inflated_poisson or zero_inflated_negative_binomial."
)
_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def option(metavar: str | None, text: str, **more: Any) -> OptionInfo:
    return typer.Option(metavar=metavar, help=text, **more)


def argument(metavar: str, text: str) -> ArgumentInfo:
    return typer.Argument(metavar=metavar, help=text)


Value = TypeVar("Value")
Text = str | None
Texts = list[str] | None
File = Path | None
TableFile = Annotated[Path, argument("TABLE", "A CSV, TSV, Parquet or xlsx file.")]
PriorFile = Annotated[Path, argument("PRIOR", "A file written by fit.")]
ModelFile = Annotated[Text, option("FILE.py:NAME", "Your own NumPyro model. The file is run.")]
Seed = Annotated[int, option("N", "The random seed.", min=0, max=2**31 - 1)]
Level = Annotated[float, option("P", "The intervals' level, such as 0.9.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@dataclass(frozen=True)
class Dialect:
    """How a table file is written, where the file itself does not show it."""

    sep: Annotated[Text, option("CHAR", "The separator, if it is not found by itself.")] = None
    decimal: Annotated[Text, option("CHAR", "The decimal mark, . or , if it is ambiguous.")] = None
    encoding: Annotated[str, option("NAME", "A text file's encoding, such as cp1252.")] = "utf-8"
    skip_rows: Annotated[int, option("N", "Rows to skip before the header.", min=0)] = 0
    date_order: Annotated[Text, option("ORDER", "dmy, mdy or ymd, for dates like 01/02/24.")] = None
    sheet: Annotated[Text, option("NAME", "The sheet of an xlsx workbook.")] = None

    def __post_init__(self) -> None:
        if self.sep is not None:
            sep = _SEPARATORS.get(self.sep, self.sep)
            if len(sep) != 1 or not sep.isascii() or sep in '"\r\n':
                raise DataError(f"--sep must be one character, or the word tab, not {sep!r}.")
            object.__setattr__(self, "sep", sep)
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal must be . or , but is {self.decimal!r}.")
        if self.date_order is not None:
            require_choice("--date-order", self.date_order, ("dmy", "mdy", "ymd"))


class Request(NamedTuple):
    """The model and method, as the options describe them."""

    task: Annotated[list[str], option("A,B", "The column, or columns, that name a row's task.")]
    target: Annotated[Text, option("COL", "The column to predict.")] = None
    features: Annotated[
        Texts, option("A,B", "Columns whose effects differ by task. A:B is an interaction.")
    ] = None
    shared: Annotated[
        Texts,
        option("A,B", "Columns with one effect for all tasks; with --model, sites that all share."),
    ] = None
    fixed: Annotated[Texts, option("A,B", "Latents of --model that keep their written priors.")] = (
        None
    )
    time: Annotated[Text, option("COL", "The numbers or dates that order a task's rows.")] = None
    attributes: Annotated[Texts, option("A,B", "Columns that are constant in a task.")] = None
    groups: Annotated[Texts, option("A,B", "Columns of labels that are crossed with tasks.")] = None
    curves: Annotated[bool, typer.Option("--curves", help="Learn curves, and not lines.")] = False
    season: Annotated[
        Texts, option("S", "For --curves: day, week, month, year, a period such as 12, or none.")
    ] = None
    transform: Annotated[Text, option("T", "For --curves: auto (default), log or none.")] = None
    categorical: Annotated[Texts, option("A,B", "Columns whose numbers are labels.")] = None
    family: Annotated[Text, option("F", _FAMILIES)] = None
    noise: Annotated[Text, option("N", "Noise by task (the default), or shared.")] = None
    trials: Annotated[Text, option("COL", "The number of trials, for the binomial family.")] = None
    offset: Annotated[
        Text, option("COL", "Added to the linear predictor, such as log exposure.")
    ] = None
    se: Annotated[Text, option("COL", "The target's known standard errors.")] = None
    weights: Annotated[Text, option("COL", "How many rows each row counts as.")] = None
    censored: Annotated[Text, option("COL", "left, right or none for each target.")] = None
    reference: Annotated[
        Texts, option("COL=LEVEL", "The reference level of a category; repeatable.")
    ] = None
    levels: Annotated[
        Texts, option("LOW,HIGH", "The labels of an ordinal target, from the lowest.")
    ] = None
    model: ModelFile = None
    column: Annotated[
        Texts, option("ARG=COL", "The column for an argument of --model; repeatable.")
    ] = None
    method: Annotated[str, option("M", f"One of {', '.join(METHODS)}.")] = "auto"
    steps: Annotated[int | None, option("N", "The most steps of fitting.", min=0)] = None
    seed: Seed = 0


@dataclass(frozen=True)
class Cluster:
    """Several processes that fit one Parquet data set together."""

    coordinator: Annotated[Text, option("HOST:PORT", "Where process 0 is to listen.")] = None
    processes: Annotated[int, option("N", "How many processes fit together.", min=1)] = 1
    process: Annotated[int, option("I", "This one's number. 0 writes the prior.", min=0)] = 0

    def __post_init__(self) -> None:
        if (self.processes > 1) != (self.coordinator is not None):
            raise ModelError("--coordinator and --processes go together: give both or neither.")
        if self.coordinator is not None and not re.fullmatch(r".+:\d+", self.coordinator):
            raise ModelError(f"--coordinator takes HOST:PORT, not {self.coordinator!r}.")
        if self.process >= self.processes:
            raise ModelError(f"--process counts from 0, so it is at most {self.processes - 1}.")


class Question(NamedTuple):
    """What `predict`, `compare` and `suggest` all take."""

    given: Annotated[File, option("ROWS", "A table of those tasks' known rows.")] = None
    out: Annotated[File, option("FILE", "A csv, tsv, xlsx, parquet or json file.")] = None
    model: ModelFile = None
    target: Annotated[Text, option("COL", "Which target, if --model has several.")] = None
    seed: Seed = 0
    as_json: Json = False


class Scoring(NamedTuple):
    """What `evaluate` takes beside a `Request`."""

    shots: Annotated[Text, option("1,3,5", "How many rows a new task adapts on.")] = "1,3,5"
    split: Annotated[
        Text, option("S", "Adapt on random rows, or on the first (the default with --time).")
    ] = None
    folds: Annotated[int, option("N", "Folds of cross-validation over tasks.", min=2)] = 5
    queries: Annotated[int | None, option("N", "The most rows scored in a task.", min=1)] = None
    test: Annotated[File, option("TABLE", "Score these tasks instead of folds.")] = None
    horizon: Annotated[int | None, option("N", "Backtest forecasts of so many steps.", min=1)] = (
        None
    )
    origins: Annotated[int, option("N", "How many consecutive origins to test.", min=1)] = 1
    level: Level = 0.9
    report: Annotated[File, option("FILE.html", "Write a page with plots.")] = None
    out: Annotated[File, option("FILE", "Write the table of scores.")] = None


class Ahead(NamedTuple):
    """What `forecast` takes beside a `Request`."""

    horizon: Annotated[int, option("N", "How many steps to forecast.", min=1)]
    total_by: Annotated[Texts, option("A,B", "Give the total for each value of these columns.")] = (
        None
    )
    future: Annotated[File, option("TABLE", "The features at the times to forecast.")] = None
    step: Annotated[Text, option("S", "For irregular times: a number, or hour to year.")] = None
    level: Level = 0.9
    quantiles: Annotated[Texts, option("0.1,0.99", "Further quantiles to add.")] = None
    report: Annotated[File, option("FILE.html", "Write a page with plots and a backtest.")] = None
    out: Annotated[File, option("FILE", "A csv, tsv, xlsx, parquet or json file.")] = None


class Command(TyperCommand):
    """An option that takes one value is refused if given two, of which the last would win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        order = self.make_parser(ctx).parse_args(args=list(args))[2]
        for param in order:
            if order.count(param) > 1 and not (param.multiple or getattr(param, "is_flag", False)):
                ctx.fail(f"{param.opts[0]} takes one value, but is given more than once.")
        return super().parse_args(ctx, args)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of the records among its arguments."""
    own = inspect.signature(command).parameters
    kinds = (Request, Question, Scoring, Ahead, Dialect, Cluster)
    groups = {k: p.annotation for k, p in own.items() if p.annotation in kinds}
    fields = {name: inspect.signature(kind).parameters for name, kind in groups.items()}

    @functools.wraps(command)
    def run(**given: object) -> None:
        built = {k: kind(**{f: given.pop(f) for f in fields[k]}) for k, kind in groups.items()}
        command(**built, **given)

    flat = [
        p.replace(kind=p.KEYWORD_ONLY) for k in own for p in fields.get(k, {k: own[k]}).values()
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def names(values: list[str] | None) -> list[str]:
    """Names separated by commas, from an option that may be repeated. `\\,` is a plain comma."""
    parts = ",".join(values or []).replace("\\,", "\0").split(",")
    return [part.replace("\0", ",").strip() for part in parts if part.strip()]


def numbers(flag: str, values: list[str] | None, example: str) -> list[float]:
    try:
        return [float(part) for part in names(values)]
    except ValueError:
        raise ModelError(f"{flag} must be numbers such as {example}, not {values!r}.") from None


def pairs(flag: str, given: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, value in given:
        if found.setdefault(name, value) != value:
            raise ModelError(f"{flag} gives {name!r} both {found[name]!r} and {value!r}. Keep one.")
    return found


def counts(text: str) -> list[int]:
    if not all(part.isdecimal() for part in names([text])) or not names([text]):
        raise ModelError(f"--shots must be whole numbers such as 1,3,5, not {text!r}.")
    return [int(part) for part in names([text])]
