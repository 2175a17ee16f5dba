"""One self-contained HTML page: the answer, the verdict, then the evidence."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import metabayes_jax as mb

from .. import plots
from ..api.exports import summary_caption
from ..api.prior import learned_of
from ..data.table import Table
from ..errors import DataError, ModelError
from ..evaluation import Evaluation, splits
from ..evaluation.summary import most_shots
from ..runtime.files import write_atomically
from . import findings, messages
from .models import Problem, column_types, predictors
from .verdict import TIMES_SEEN, judge, score_table, setting
from .writing import rounded

_TABLE_ROWS = 200
_EXAMPLES = 6
_METHODS = {
    "MetaBayes": "A prior learned from the other tasks, adapted to the new one.",
    "no pooling": "Each task's terms come from its own rows; only shared values, such as the "
    "noise, are learned from others.",
    "complete pooling": "One model for all tasks, which ignores the new task's rows.",
    "written prior": "The model's starting prior, with nothing learned.",
    "mixed model": "The classical mixed model, which takes its maximum-likelihood prior as "
    "certain.",
    "last value": "The task's last value, with the spread that this has on the other tasks.",
    "drift": "The line through the task's first and last values, with its spread found likewise.",
    "seasonal naive": "The task's value one season before, or else its last, with such a spread.",
}
_BY_SHOTS = "Shots are the rows that a task was adapted on."
_IN_BACKTEST = (
    "MASE is the median's absolute error, over that of seasonal naive in the task's past. WQL is "
    "the quantile loss of the deciles, over the size of the targets."
)
_TONES = {"yes": "good", "hold": "good", "no": "bad", "narrow": "bad", "off": "bad"}


class Examples(NamedTuple):
    """A few tasks, and rows of theirs that the posterior and its prior never saw."""

    posterior: mb.Posterior
    given: pd.DataFrame
    later: pd.DataFrame


def examples(problem: Problem, result: Evaluation, shots: int | None) -> Examples:
    """As the evaluation held them out."""
    return _after_origin(problem, result) if shots is None else _held_out_tasks(problem, shots)


def _after_origin(problem: Problem, result: Evaluation) -> Examples:
    scores, data = result.scores, problem.data
    origin = scores["origin"].max()
    given = data[data[problem.options["time"]] <= origin]
    later = data.loc[scores["row"][scores["origin"] == origin].unique()]
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        return Examples(problem.fit(given).adapt(given), given, later)


def _held_out_tasks(problem: Problem, shots: int) -> Examples:
    task, test, shots = problem.options["task"], problem.test, max(shots, 1)
    random = np.random.default_rng(problem.options["seed"])
    pool = problem.data if test is None else test
    required, time = problem.required(), problem.options["time"]
    owner = pd.Series(Table.of(pool, task).owner, pool.index)
    complete = pool.dropna(subset=[*problem.task_names, *required.targets, *required.features])
    pool = pool if required.series else complete
    sizes = owner[complete.index].value_counts(sort=False)
    ids = random.permutation(sizes.index[sizes > min(shots, sizes.max() - 1)].to_numpy())
    ids = ids[: _EXAMPLES if test is not None else np.clip(len(sizes) // 3, 1, _EXAMPLES)]
    held = pool[owner[pool.index].isin(ids)]
    training = problem.data if test is not None else problem.data[~owner.isin(ids)]
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        views = Table.of(training, task), Table.of(held, task)
        held = held[~splits.unseen_categories([problem.model], *views).any(axis=1).to_numpy()]
        order = held.sample(frac=1, random_state=random)
        if problem.split == "first" or required.series:
            order = held.sort_values(time, kind="stable") if time else held
        observed = order[required.targets].notna().all(axis=1)
        given = order[observed.groupby(owner[order.index]).cumsum() - observed < shots]
        prior = problem.fit(training)
        return Examples(prior.adapt(given), given, held.drop(given.index))


def write_report(
    path: Path,
    source: str,
    problem: Problem,
    result: Evaluation,
    shown: Examples,
    prior: mb.Prior,
    credit: str = "",
    forecasts: Mapping[str, pd.DataFrame] | None = None,
) -> None:
    """With `forecasts`, the page leads with those tables, and `shown` are the future's rows."""
    task, verdict = " and ".join(problem.task_names), judge(result)
    _, targets = column_types(learned := learned_of(prior))
    target = problem.target or targets[0]
    notes = [*messages.warned, *result.notes]
    with warnings.catch_warnings(action="ignore"):
        drawn = _pictures(problem, result, verdict.shots, shown, with_tasks=not forecasts)
        pictures = [_section(*found) for found in drawn]
        future = _forecast(problem, shown, forecasts, result.level) if forecasts else ""
    text = {
        "title": f"Predicting {target}{predictors(learned)}, by {task}",
        "source": f"{source}: {', '.join(problem.size)}",
        "precision": findings.typical_error(result, verdict.shots, task, target),
        "reading": summary_caption(result.level),
        "helps": _TONES.get(verdict.helps, "open"),
        "holds": _TONES.get(verdict.intervals, "open"),
        "protocol": f"{result.held_out} All methods were scored on the same rows, and all tasks "
        "count equally.",
        "columns": _BY_SHOTS if "shots" in result else _IN_BACKTEST,
        "footer": f"{credit} Made by metabayes {mb.__version__}, seed {problem.options['seed']}.",
    } | {name: getattr(verdict, name) for name in ("headline", "gain", "trust_headline", "trust")}
    methods = (f"<dt>{name}</dt><dd>{_METHODS[name]}</dd>" for name in result["method"].unique())
    markup = {
        "effects": _list(findings.effects(prior, result.level)),
        "forecast": future,
        "pictures": "\n".join(pictures),
        "scores": _table(score_table(result)),
        "methods": "\n".join(methods),
        "summary": _table(prior.summary(level=result.level)),
        "diagnosis": _list(prior.info["notes"]),
        "warnings": f"<h2>Warnings</h2>{_list(notes)}" if notes else "",
    }
    template = Template(files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.substitute({name: escape(value) for name, value in text.items()} | markup)
    write_atomically(path, page.encode())


def _forecast(
    problem: Problem, shown: Examples, tables: Mapping[str, pd.DataFrame], level: float
) -> str:
    posterior, given, later = shown
    caption = "The first tasks, with the rows that they were fitted on and adapted to."
    draw = partial(plots.fan, posterior, later, given=given, target=problem.target)
    parts = [_section("The forecast", caption, draw)]
    for name, table in [*tables.items()][::-1]:
        title = f"{'Totals' if name == 'totals' else 'Each task'}, with {100 * level:g}% intervals"
        parts.append(f'<h2>{title}</h2><div class="scroll long">{_table(table)}</div>')
    return "\n".join([*parts, "<h2>How far to trust it</h2>"])


def _pictures(
    problem: Problem, result: Evaluation, shots: int | None, shown: Examples, with_tasks: bool
) -> Iterator[tuple[str, str, Callable[[], Figure]]]:
    """The title and caption of each picture, and what draws it."""
    (posterior, given, later), prior = shown, shown.posterior.prior
    level, target, terms = result.level, problem.target, learned_of(prior).program.traits.terms
    better = "Higher accuracy" if "accuracy" in result else "Lower error"
    caption = f"{better} and lower log-loss are better. Bars are one standard error over tasks."
    if shots is not None:
        yield "Error as rows arrive", caption, partial(plots.error, result)
    if result.horizons is not None:
        caption = (
            f"{setting(most_shots(result))}. A step is one of the task's own times. On the dashed "
            f"line, the intervals hold as often as they should. {TIMES_SEEN * (shots is not None)}"
        )
        yield "Error and coverage by horizon", caption, partial(plots.horizon, result)
    caption = (
        f"{setting(shots)}. On the dashed line a method is as sure as it should be; under it, too "
        "sure."
    )
    yield "Calibration", caption, partial(plots.calibration, result, shots=shots)
    if prior.time is not None or (terms and terms.curves):
        caption = "What the prior predicts for a task with no rows, whose other inputs are typical."
        curve = partial(plots.curve, prior, problem.data, level=level, target=target)
        yield "The shared curve", caption, curve
        caption = (
            "The main ways in which a task departs from that curve, each with its share of the "
            "variance between tasks."
        )
        yield "How tasks differ", caption, partial(plots.modes, prior, problem.data, target=target)
    if not with_tasks:
        return
    if shots is None:
        caption = "Forecasts from the last origin. The fit saw only the filled points."
        yield (
            "Some tasks",
            caption,
            partial(plots.fan, posterior, later, given=given, target=target),
        )
        return
    caption = "These tasks were adapted on their filled points alone."
    draw = partial(plots.band, level=level) if prior.time is None else partial(plots.fan)
    yield (
        "Some tasks that were scored",
        caption,
        lambda: draw(posterior, later, given=given, target=target),
    )
    caption = "Grey is what was learned from the other tasks. Each line is one task after its rows."
    yield "The prior and those tasks", caption, partial(plots.prior, posterior, level=level)


def _section(title: str, caption: str, draw: Callable[[], Figure]) -> str:
    try:
        figure = draw()
    except (DataError, ModelError) as error:
        return f"<h2>{title}</h2><p>There is no picture for this model: {escape(str(error))}</p>"
    # The browser sets the text, since it has fonts for more scripts than Matplotlib does.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "metabayes"}):
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<h2>{title}</h2><p>{escape(caption)}</p><img alt="{title}" src="{source}">'


def _table(frame: pd.DataFrame) -> str:
    shown = frame[:_TABLE_ROWS].to_html(index=False, border=0, float_format=rounded, na_rep="")
    cut = f"<p>These are the first {_TABLE_ROWS} of {len(frame):,} rows.</p>"
    return shown + cut * (len(frame) > _TABLE_ROWS)


def _list(items: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"
