"""From options to a model, and from a model to the columns that a file must hold."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import metabayes_jax as mb

from ..data.table import Table, task_columns
from ..errors import DataError, ModelError, count, listing, require_choice, suggestion
from ..model.function import as_model
from ..model.protocol import ModelLike, Required
from ..model.reading import query_defaults
from ..model.terms import Roles
from ..predictive.learned import Learned
from ..tabular.families import FAMILIES
from ..tabular.observation import SIDES
from .options import METHODS, Dialect, Request, names, numbers, pairs
from .reading import ColumnType, read_table
from .sheets import canonical

_BUILT_IN_ONLY = (
    *("categorical", "family", "noise", "trials", "offset"),
    *("groups", "curves", "season", "transform"),
    *("se", "weights", "censored", "reference", "levels"),
)
_TRANSFORMS = {"auto": "auto", "log": "log", "none": None}


class Problem(NamedTuple):
    """A table, and how `fit` and `evaluate` are to take it."""

    model: ModelLike
    data: pd.DataFrame
    types: dict[str, ColumnType]
    method: mb.Method | None
    options: dict[str, Any]

    @property
    def task_names(self) -> list[str]:
        return [name for name, found in self.types.items() if found.kind == "task"]

    @property
    def size(self) -> tuple[str, str]:
        return count(len(self.data), "row"), count(task_count(self.data, self.task_names), "task")

    @property
    def roles(self) -> Roles:
        return Roles.of(
            *(self.options[name] for name in ("time", "attributes", "task", "shared", "fixed"))
        )

    def fit(self, data: pd.DataFrame) -> mb.Prior:
        return mb.fit(self.model, data, method=self.method, **self.options)

    def required(self, target: str | None) -> Required:
        table, columns = Table.of(self.data, self.options["task"]), self.options["columns"]
        return as_model(self.model).required_columns(table, columns, self.roles, target)


def read_problem(table: Path, request: Request, dialect: Dialect) -> Problem:
    try:
        return _read(table, request._replace(task=names(request.task)), dialect)
    except DataError:
        if any("," in name for name in request.task):  # which may be part of one column's name
            with suppress(DataError):
                return _read(table, request, dialect)
        raise


def _read(table: Path, request: Request, dialect: Dialect) -> Problem:
    require_choice("--method", request.method.lower(), METHODS)
    model, types, optional, columns = (_own if request.model else _built_in)(request)
    if not (task := [*{canonical(name): name for name in request.task}.values()]):
        raise ModelError("Name the column that tells the tasks apart with --task.")
    attributes = names(request.attributes)
    # One of several columns may be an attribute too, as a school is of its pupils.
    allowed = {*map(canonical, attributes)} if len(task) > 1 else set()
    spelled = {canonical(name): name for name in types}  # as a function's arguments are
    for name in (name for name in task if canonical(name) in spelled.keys() - allowed):
        raise ModelError(f"{name!r} tells the tasks apart, so the model cannot also use it.")
    task = [spelled.get(canonical(name), name) for name in task]
    types = dict.fromkeys(task, ColumnType("task")) | {
        k: v for k, v in types.items() if k not in task
    }
    data = read_table(table, types, dialect, optional)
    if request.levels:
        data[request.target] = _ordered(table, data[request.target], names(request.levels))
    # One row is enough for a task if it says how precise it is.
    if task_count(data, task) == len(data) > 2 and not (request.se or request.trials):
        raise DataError(
            f"Every row has a different {' and '.join(map(repr, task))}. "
            "--task should name the column that groups the rows, such as a shop or a patient."
        )
    method = None if request.method.lower() == "auto" else getattr(mb, request.method.title())()
    options: dict[str, Any] = {
        "task": task_columns(task),
        "columns": columns,
        "steps": request.steps,
    }
    options["time"] = request.time and spelled[canonical(request.time)]
    options["attributes"] = [spelled[canonical(name)] for name in attributes]
    options["shared"] = names(request.shared) if request.model else []
    options["fixed"] = names(request.fixed)
    types = {name: found for name, found in types.items() if name in data}
    return Problem(model, data, types, method, options | {"seed": request.seed})


def task_count(data: pd.DataFrame, task: list[str]) -> int:
    return len(data[task].dropna().drop_duplicates())


def _ordered(table: Path, ratings: pd.Series, levels: list[str]) -> pd.Series:
    if len({*levels}) < len(levels):
        raise ModelError(f"--levels names a label twice: {listing(levels, 20)}.")
    if (stray := ratings.notna() & ~ratings.isin(levels)).any():
        raise DataError(
            f"{table}: Column {ratings.name!r} is {ratings[stray.idxmax()]!r} in row "
            f"{stray.idxmax()}, which is not among --levels. Add it, or correct the cell."
        )
    return ratings.cat.set_categories(levels, ordered=True)


def _references(request: Request, spelled: dict[str, str]) -> dict[str, str]:
    found = []
    for pair in request.reference or []:
        name, equals, level = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ModelError(f"--reference takes COL=LEVEL, such as arm=placebo, not {pair!r}.")
        found.append((spelled.get(canonical(name), name), level))
    return pairs("--reference", found)


def _built_in(request: Request) -> tuple[ModelLike, dict[str, ColumnType], list[str], None]:
    if request.column:
        raise ModelError("--column goes with --model. Otherwise use --target and --features.")
    if request.fixed:
        raise ModelError("--fixed goes with --model. For one effect in all tasks, use --shared.")
    if request.target is None:
        raise ModelError("Name the column to predict with --target.")
    if request.curves and request.noise:
        raise ModelError("--curves learns how the noise varies, so it takes no --noise.")
    if not request.curves and (request.season or request.transform):
        raise ModelError("--season and --transform go with --curves.")
    # The time may be a feature too, and must then be spelled alike.
    time = {canonical(request.time): request.time} if request.time else {}
    features, shared, groups, attributes = (
        [time.get(canonical(name), name) for name in names(values)]
        for values in (request.features, request.shared, request.groups, request.attributes)
    )
    whole = [request.target, *features, *shared, *attributes, *groups, *request.task]
    whole += time.values()
    factors = [k.strip() for term in (*features, *shared) if ":" in term for k in term.split(":")]
    spelled = {canonical(name): name for name in (*factors, *whole)}
    features, shared = ([_respelled(k, spelled) for k in terms] for terms in (features, shared))
    categorical = [spelled.get(canonical(name), name) for name in names(request.categorical)]
    options: dict[str, Any] = {"shared": shared, "categorical": categorical, "groups": groups}
    numeric = {name: getattr(request, name) for name in ("trials", "offset", "se", "weights")}
    options |= numeric | {"censored": request.censored, "reference": _references(request, spelled)}
    options["family"] = (request.family or "normal").lower().replace("-", "_")
    if request.curves:
        require_choice("--transform", (request.transform or "auto").lower(), _TRANSFORMS)
        options["transform"] = _TRANSFORMS[(request.transform or "auto").lower()]
        model: mb.Curves | mb.Regression = mb.Curves(
            request.target,
            features,
            season=numbers("--season", request.season, "7,365.25"),
            **options,
        )
    else:
        model = mb.Regression(request.target, features, noise=request.noise or "task", **options)
    family, factors = FAMILIES[model.family], [spelled[canonical(name)] for name in factors]
    types = {request.target: ColumnType("outcome" if family.binary or family.ordered else "number")}
    if request.levels:
        if not family.ordered:
            raise ModelError("--levels goes with --family ordinal.")
        types = {request.target: ColumnType("category", names(request.levels))}
    # A term with a colon is a column if the table has one by that name, and else an interaction.
    optional = [k for k in (*features, *shared) if ":" in k] + [
        k for k in factors if k not in whole
    ]
    types |= {
        k: ColumnType("any") for k in (*features, *shared, *factors, *attributes) if k not in types
    }
    types |= dict.fromkeys([*categorical, *groups], ColumnType("category"))
    types |= dict.fromkeys(filter(None, numeric.values()), ColumnType("number"))
    types |= {request.censored: ColumnType("category", list(SIDES))} if request.censored else {}
    return model, types | dict.fromkeys(time.values(), ColumnType("time")), optional, None


def _respelled(term: str, spelled: dict[str, str]) -> str:
    """An interaction with its columns spelled as they are elsewhere among the options."""
    if ":" not in term:
        return term
    return ":".join(k.replace(k.strip(), spelled[canonical(k)]) for k in term.split(":"))


def _own(
    request: Request,
) -> tuple[ModelLike, dict[str, ColumnType], list[str], dict[str, str | list[str]]]:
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
    columns: dict[str, str | list[str]] = pairs("--column", mapped)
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
    spelled = {canonical(name): name for name in types}
    types |= {
        k: ColumnType("any") for k in names(request.attributes) if canonical(k) not in spelled
    }
    if request.time:
        types[spelled.get(canonical(request.time), request.time)] = ColumnType("time")
    named = {canonical(name) for name in (request.time or "", *names(request.attributes))}
    return model, types, [name for name in optional if canonical(name) not in named], columns


def _flat(columns: dict[str, str | list[str]]) -> list[str]:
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
    functions = [k for k, value in defined.items() if inspect.isfunction(value)]
    if callable(defined.get(name)) and not as_model(defined[name]).maps_columns:
        raise ModelError("Describe a Regression with --target and --features, not with --model.")
    if not callable(defined.get(name)):
        hint = suggestion(name, functions) if functions else ""
        raise ModelError(f"{file} defines no function {name!r}. {hint}".strip())
    return defined[name]


@contextmanager
def locating_errors(reference: str | None) -> Iterator[None]:
    """Turn a failure in the user's own code into a message that gives the line."""
    file = model_file(reference)
    try:
        yield
    except (DataError, ModelError):
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file
        ]
        if not lines:
            raise
        cause = str(error).partition("\n")[0]
        raise ModelError(f"{file}, line {lines[-1]}: {type(error).__name__}: {cause}") from None


def predictors(learned: Learned) -> str:
    """The end of a title that names what the targets are predicted from, if anything."""
    types, targets = column_types(learned)
    others = [*targets, *query_defaults(learned.schema, False)]
    listed = ", ".join(str(name) for name in types if name not in others)
    return f" from {listed}" * bool(listed)


def column_types(learned: Learned) -> tuple[dict[Hashable, ColumnType], list[Hashable]]:
    """The columns that a prior reads, other than the task, and those of them that are targets."""
    schema = learned.schema
    types = {
        name: ColumnType(v.encoding.kind, v.encoding.levels or [])
        for name, v in schema.variables.items()
    }
    return types, [
        name for argument in learned.program.targets for name in schema.sources[argument]
    ]
