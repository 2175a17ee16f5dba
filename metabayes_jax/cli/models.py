"""From options to a model, and from a model to the columns that a file must hold."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import metabayes_jax as mb

from ..data.seasons import AUTO
from ..data.table import Table, task_columns
from ..errors import DataError, ModelError, count, listing, require_choice, suggestion
from ..evaluation import Evaluation, splits
from ..model.function import as_model
from ..model.protocol import ModelLike, Required, target_columns
from ..model.reading import query_defaults
from ..model.sites import headline
from ..model.terms import Roles
from ..predictive.learned import Learned
from ..tabular.families import FAMILIES
from ..tabular.observation import SIDES
from . import messages
from .options import METHODS, Dialect, Request, names, pairs
from .reading import ColumnType, read_table
from .sheets import Batch, canonical, spelled_as

_BUILT_IN_ONLY = (
    *("categorical", "family", "noise", "trials", "offset"),
    *("groups", "curves", "season", "transform"),
    *("se", "weights", "censored", "reference", "levels"),
)
_Columns = dict[str, str | list[str]]  # the column or columns for each argument of a function
_TRANSFORMS = {"auto": "auto", "log": "log", "none": None}


class Problem(NamedTuple):
    """A table, and how `fit` and `evaluate` are to take it."""

    model: ModelLike
    data: pd.DataFrame
    types: dict[str, ColumnType]
    method: mb.Method | None
    options: dict[str, Any]
    target: str | None
    split: str
    test: pd.DataFrame | None = None

    @property
    def task_names(self) -> list[str]:
        return [name for name, found in self.types.items() if found.kind == "task"]

    @property
    def size(self) -> tuple[str, str]:
        return count(len(self.data), "row"), count(task_count(self.data, self.task_names), "task")

    @property
    def roles(self) -> Roles:
        arguments = (self.options[k] for k in ("time", "attributes", "task", "shared", "fixed"))
        return Roles.of(*arguments)

    def required(self) -> Required:
        table, columns = Table.of(self.data, self.options["task"]), self.options["columns"]
        return as_model(self.model).required_columns(table, columns, self.roles, self.target)

    def fit(self, data: pd.DataFrame, joint: bool | None = None) -> mb.Prior:
        return mb.fit(self.model, data, method=self.method, joint=joint, **self.options)

    def evaluate(self, **settings: Any) -> Evaluation:
        settings |= {"test": self.test, "target": self.target, "methods": self.method}
        return mb.evaluate(self.model, self.data, **self.options, **settings)


def announced_problem(
    table: Path, request: Request, dialect: Dialect, labels: Sequence[str] = ()
) -> Problem:
    """`read_problem`, with a message that says what was read."""
    problem = read_problem(table, request, dialect, labels)
    data, kinds = problem.data, []
    for name in list(data)[len(problem.task_names) :]:
        if isinstance(data[name].dtype, pd.CategoricalDtype):
            n = data[name].nunique()
            kinds.append(f" {name!r} is read as {n:,} categor{'y' if n == 1 else 'ies'}.")
        elif data[name].dtype.kind == "M":
            first, last = data[name].min(), data[name].max()
            kinds.append(f" {name!r} is read as dates, {first:%d %b %Y} to {last:%d %b %Y}.")
    messages.say(f"Read {' of '.join(problem.size)} from {table}.{''.join(kinds)}")
    return problem


def read_problem(
    table: Path | Batch, request: Request, dialect: Dialect, labels: Sequence[str] = ()
) -> Problem:
    """With the columns `labels` too, though the model may not use them."""
    try:
        return _read(table, request._replace(task=names(request.task)), dialect, labels)
    except DataError:
        if any("," in name for name in request.task):  # which may be part of one column's name
            with suppress(DataError):
                return _read(table, request, dialect, labels)
        raise


class Reading(NamedTuple):
    """What the options ask of a table. It may lack the `optional` ones among the `types`."""

    model: ModelLike
    task: list[str]
    types: dict[str, ColumnType]
    optional: list[str]
    columns: _Columns | None


def reading_of(request: Request, labels: Sequence[str] = ()) -> Reading:
    require_choice("--method", request.method.lower(), METHODS)
    model, types, optional, columns = (_own if request.model else _built_in)(request)
    if not (task := [*{canonical(name): name for name in request.task}.values()]):
        raise ModelError("Name the column that tells the tasks apart with --task.")
    # One of several columns may be an attribute too, as a school is of its pupils.
    allowed = {*map(canonical, names(request.attributes))} if len(task) > 1 else set()
    for name in task:
        if canonical(name) in {*map(canonical, types)} - allowed:
            raise ModelError(f"{name!r} tells the tasks apart, so the model cannot also use it.")
    task = [spelled_as(name, types) for name in task]  # as a function's arguments are
    used = {name: found for name, found in types.items() if name not in task}
    taken = {*map(canonical, (*task, *used))}
    used |= {name: ColumnType("category") for name in labels if canonical(name) not in taken}
    return Reading(model, task, dict.fromkeys(task, ColumnType("task")) | used, optional, columns)


def _read(
    table: Path | Batch, request: Request, dialect: Dialect, labels: Sequence[str]
) -> Problem:
    model, task, types, optional, columns = reading_of(request, labels)
    data = read_table(table, types, dialect, optional)
    if request.levels:
        data[request.target] = _ordered(table, data[request.target], _levels(request))
    # One row is enough for a task if it says how precise it is.
    if task_count(data, task) == len(data) > 2 and not (request.se or request.trials):
        raise DataError(
            f"Every row has a different {' and '.join(map(repr, task))}. "
            "--task should name the column that groups the rows, such as a shop or a patient."
        )
    method = None if request.method.lower() == "auto" else getattr(mb, request.method.title())()
    target = spelled_as(request.target, types) if request.target else None
    options = {
        "task": task_columns(task),
        "time": request.time and spelled_as(request.time, types),
        "attributes": [spelled_as(name, types) for name in names(request.attributes)],
        "shared": names(request.shared) if request.model else [],
        "fixed": names(request.fixed),
        "columns": columns,
        "steps": request.steps,
        "seed": request.seed,
    }
    types = {name: types[name] for name in data}
    return Problem(model, data, types, method, options, target, splits.default_split(request.time))


def task_count(data: pd.DataFrame, task: list[str]) -> int:
    return len(data[task].dropna().drop_duplicates())


def _levels(request: Request) -> list[Hashable]:
    """Numbers if they all are, as ratings that are numbers stand for themselves."""
    try:
        return pd.to_numeric(names(request.levels)).tolist()
    except ValueError:
        return [*names(request.levels)]


def _ordered(table: Path | Batch, ratings: pd.Series, levels: list[Hashable]) -> pd.Series:
    if len({*levels}) < len(levels):
        raise ModelError(f"--levels names a label twice: {listing(levels, 20)}.")
    if (stray := ratings.notna() & ~ratings.isin(levels)).any():
        raise DataError(
            f"{table}: Column {ratings.name!r} is {listing(ratings[stray][:1])} in row "
            f"{stray.idxmax()}, which is not among --levels. Add it, or correct the cell."
        )
    return pd.Series(pd.Categorical(ratings, levels, ordered=True), ratings.index)


def _references(request: Request, known: list[str]) -> dict[str, str]:
    found = []
    for pair in request.reference or []:
        name, equals, level = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ModelError(f"--reference takes COL=LEVEL, such as arm=placebo, not {pair!r}.")
        found.append((spelled_as(name, known), level))
    return pairs("--reference", found)


def _built_in(request: Request) -> tuple[ModelLike, dict[str, ColumnType], list[str], None]:
    if request.column:
        raise ModelError("--column goes with --model. Otherwise use --target and --features.")
    if request.fixed:
        raise ModelError("--fixed goes with --model. For one effect in all tasks, use --shared.")
    if request.target is None:
        raise ModelError("Name the column to predict with --target.")
    if request.curves and request.noise:
        raise ModelError("--curves and forecast learn how the noise varies, and take no --noise.")
    if not request.curves and (request.season or request.transform):
        raise ModelError("--season and --transform go with --curves.")
    # The time may be a feature too, and must then be spelled alike.
    time = [request.time] if request.time else []
    features, shared, groups, attributes = (
        [spelled_as(name, time) for name in names(values)]
        for values in (request.features, request.shared, request.groups, request.attributes)
    )
    whole = [request.target, *features, *shared, *attributes, *groups, *request.task, *time]
    factors = [k.strip() for term in (*features, *shared) if ":" in term for k in term.split(":")]
    known = [*{canonical(name): name for name in (*factors, *whole)}.values()]
    factors = [spelled_as(name, known) for name in factors]
    features, shared = ([_respelled(k, known) for k in terms] for terms in (features, shared))
    categorical = [spelled_as(name, known) for name in names(request.categorical)]
    options: dict[str, Any] = {"shared": shared, "categorical": categorical, "groups": groups}
    numeric = {name: getattr(request, name) for name in ("trials", "offset", "se", "weights")}
    options |= numeric | {"censored": request.censored, "reference": _references(request, known)}
    options["family"] = (request.family or "normal").lower().replace("-", "_")
    model: mb.Curves | mb.Regression
    if request.curves:
        transform = (request.transform or "auto").lower()
        require_choice("--transform", transform, _TRANSFORMS)
        options["season"] = [*map(_season, names(request.season or [AUTO]))]
        model = mb.Curves(request.target, features, transform=_TRANSFORMS[transform], **options)
    else:
        model = mb.Regression(request.target, features, noise=request.noise or "task", **options)
    family = FAMILIES[model.family]
    types = {request.target: ColumnType("outcome" if family.binary or family.ordered else "number")}
    if request.levels:
        if not family.ordered:
            raise ModelError("--levels goes with --family ordinal.")
        types = {request.target: ColumnType("outcome", _levels(request))}
    # A term with a colon is a column if the table has one by that name, and else an interaction.
    inputs = [*features, *shared, *factors, *attributes]
    optional = [k for k in (*features, *shared, *factors) if ":" in k or k not in whole]
    types |= {k: ColumnType("any") for k in inputs if k not in types}
    types |= dict.fromkeys([*categorical, *groups], ColumnType("category"))
    types |= dict.fromkeys(filter(None, numeric.values()), ColumnType("number"))
    types |= {request.censored: ColumnType("category", list(SIDES))} if request.censored else {}
    return model, types | dict.fromkeys(time, ColumnType("time")), optional, None


def _season(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        return None if text.lower() == "none" else text


def _respelled(term: str, known: list[str]) -> str:
    """An interaction with its columns spelled as they are elsewhere among the options."""
    if ":" not in term:
        return term
    return ":".join(k.replace(k.strip(), spelled_as(k, known)) for k in term.split(":"))


def _own(request: Request) -> tuple[ModelLike, dict[str, ColumnType], list[str], _Columns]:
    for name in _BUILT_IN_ONLY:
        if getattr(request, name):
            raise ModelError(f"--{name} describes the built-in regression, not a --model.")
    assert request.model is not None
    model = load_model(request.model)
    parameters = inspect.signature(model).parameters.values()
    defaults = {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    mapped = []
    for pair in request.column or []:
        argument, _, source = pair.partition("=")
        if not (sources := names([source])):
            raise ModelError(f"--column takes ARG=COL, such as x=year, not {pair!r}.")
        mapped.append((argument.strip(), sources if len(sources) > 1 else sources[0]))
    columns: _Columns = pairs("--column", mapped)
    free = [name for name in defaults if name not in columns]
    inputs = [name for name in free if defaults[name] is inspect.Parameter.empty]
    targets = [name for name in free if defaults[name] is None]
    taken = {canonical(name) for name in (*defaults, *_flat(columns))}
    for flag, given, candidates in (
        ("--target", [request.target] if request.target else [], targets),
        ("--features", names(request.features), inputs),
    ):
        if any(canonical(name) not in taken for name in given):
            if len(candidates) != 1:
                raise ModelError(
                    f"It is unclear which of the model's arguments ({listing(defaults, 20)}) "
                    f"{flag} is for. Say so with --column ARG=COL."
                )
            columns[candidates[0]] = given if len(given) > 1 else given[0]
    own = [name for name in defaults if name not in columns]
    optional = [name for name in own if name not in inputs + targets[-1:] + _flat(columns)]
    types = dict.fromkeys([*_flat(columns), *own], ColumnType("number"))
    for name in names(request.attributes):
        types.setdefault(spelled_as(name, types), ColumnType("any"))
    if request.time:
        types[spelled_as(request.time, types)] = ColumnType("time")
    named = {canonical(name) for name in (request.time or "", *names(request.attributes))}
    return model, types, [name for name in optional if canonical(name) not in named], columns


def _flat(columns: _Columns) -> list[str]:
    return [name for v in columns.values() for name in (v if isinstance(v, list) else [v])]


def model_file(reference: str | None) -> Path | None:
    if reference is None:
        return None
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ModelError(f"--model takes FILE.py:NAME, a file and its function, not {reference!r}.")
    return Path(file)


def load_model(reference: str) -> Callable[..., object]:
    path, _, name = reference.rpartition(":")
    file = Path(path)
    sys.path.insert(0, str(file.resolve().parent))  # as when Python runs a script
    try:
        defined = runpy.run_path(str(file), run_name=file.stem + "_model")
    except SyntaxError as error:
        raise ModelError(f"{file}, line {error.lineno}: {error.msg}.") from None
    finally:
        sys.path.remove(str(file.resolve().parent))
    if not callable(model := defined.get(name)):
        functions = [k for k, value in defined.items() if inspect.isfunction(value)]
        hint = suggestion(name, functions) if functions else ""
        raise ModelError(f"{file} defines no function {name!r}. {hint}".strip())
    if not as_model(model).maps_columns:
        raise ModelError("Describe a Regression with --target and --features, not with --model.")
    return model


@contextmanager
def locating_errors(reference: str | None) -> Iterator[None]:
    """Turn a failure in the user's own code into a message that gives the line."""
    file = model_file(reference)
    try:
        yield
    except (DataError, ModelError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == file]
        if not lines:
            raise
        raise ModelError(f"{file}, line {lines[-1]}: {headline(error)}") from None


def predictors(learned: Learned) -> str:
    """The end of a title that names what the targets are predicted from, if anything."""
    types, targets = column_types(learned)
    others = [*targets, *query_defaults(learned.schema, False)]
    listed = ", ".join(str(name) for name in types if name not in others)
    return f" from {listed}" * bool(listed)


def column_types(learned: Learned) -> tuple[dict[Hashable, ColumnType], list[Hashable]]:
    """The columns that a prior reads, other than the task, and those of them that are targets."""
    encodings = {name: found.encoding for name, found in learned.schema.variables.items()}
    targets = target_columns(learned.schema, learned.program)
    types = {
        name: ColumnType("outcome" if name in targets and e.levels else e.kind, e.levels or [])
        for name, e in encodings.items()
    }
    return types, targets
