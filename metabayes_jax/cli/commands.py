"""What the commands do. Results go to standard output, and progress to standard error."""

import textwrap
from pathlib import Path

import metabayes_jax as mb

from ..api.exports import summary_caption
from ..api.prior import learned_of
from ..errors import ModelError, count
from ..evaluation.comparison import DEFAULT_SHOTS
from . import asking, datasets, messages, writing
from .models import announced_problem, column_types, locating_errors, model_file, predictors
from .options import Cluster, Dialect, Request, Scoring, counts
from .reading import read_table
from .verdict import horizon_text, judge, score_table


def fit(
    table: Path, request: Request, dialect: Dialect, cluster: Cluster, out: Path, as_json: bool
) -> None:
    if writes := not cluster.process:
        writing.check_outputs([out], [table, model_file(request.model)])
    with locating_errors(request.model):
        if table.is_dir() or cluster.processes > 1:
            with datasets.joined(cluster):
                prior = datasets.fit(table, request, dialect)
        else:
            problem = announced_problem(table, request, dialect)
            prior = problem.fit(problem.data)
        if writes:
            prior.save(out)
            messages.say(f"Wrote {out}.")
            _describe(prior, 0.9, as_json)


def show(
    file: Path,
    given: Path | None,
    model: str | None,
    dialect: Dialect,
    level: float,
    above: float | None,
    as_json: bool,
) -> None:
    with locating_errors(model):
        fitted = asking.load(file, model)
        if given is not None:
            fitted = asking.adapted(fitted, asking.read_given(fitted, given, dialect, []))
        if above is not None and not isinstance(fitted, mb.Posterior):
            raise ModelError("--above is for each task's terms. Give the tasks' rows with --given.")
        _describe(fitted, level, as_json, above)


def evaluate(
    table: Path, request: Request, scoring: Scoring, dialect: Dialect, as_json: bool
) -> None:
    shots = DEFAULT_SHOTS if scoring.shots is None else counts(scoring.shots)
    report, out = scoring.report, scoring.out
    writing.check_outputs([report, out], [table, scoring.test, model_file(request.model)])
    writing.check_table_path(out)
    with locating_errors(request.model):
        problem = announced_problem(table, request, dialect)
        test = None if scoring.test is None else read_table(scoring.test, problem.types, dialect)
        problem = problem._replace(test=test, split=scoring.split or problem.split)
        given = {
            k: getattr(scoring, k) for k in ("folds", "queries", "horizon", "origins", "split")
        }
        result = problem.evaluate(level=scoring.level, shots=shots, **given)
        verdict = judge(result)
        if report is not None:
            from .report import examples, write_report

            shown = examples(problem, result, verdict.shots)
            write_report(report, table.name, problem, result, shown, problem.fit(problem.data))
            messages.say(f"Wrote {report}.")
    if out is not None:
        writing.write_table(result, out)
        messages.say(f"Wrote {out}.")
    ahead = {} if result.horizons is None else {"horizons": result.horizons}
    if as_json:
        found = {"verdict": verdict._asdict(), "scores": result, "notes": result.notes}
        found["held_out"] = result.held_out
        writing.print_json(found | ahead)
    else:
        by_horizon = [horizon_text(result)] if ahead else []
        print(
            verdict,
            textwrap.fill(result.held_out, 100),
            writing.as_text(score_table(result)),
            *by_horizon,
            *result.notes,
            sep="\n\n",
        )


def _describe(
    fitted: asking.Fitted, level: float, as_json: bool, above: float | None = None
) -> None:
    prior = fitted.prior if isinstance(fitted, mb.Posterior) else fitted
    by_task = {}
    if isinstance(fitted, mb.Posterior):
        by_task["posterior"] = fitted.summary(level=level, above=above)
    info, summary = prior.info, prior.summary(level=level)
    types, targets = column_types(learned_of(prior))
    inputs = [name for name in types if name not in targets]
    if as_json:
        facts = {name: info.get(name) for name in ("method", "tasks", "rows", "converged")}
        columns = {"task": prior.task, "targets": targets, "inputs": inputs}
        columns |= {"time": prior.time, "attributes": prior.attributes}
        found = {"level": level, "summary": summary, "notes": info["notes"]}
        writing.print_json(facts | columns | found | by_task)
        return
    by = " and ".join(map(str, learned_of(prior).task_names))
    source = predictors(learned_of(prior))
    tasks = "tasks with average attributes" if prior.attributes else "tasks"
    print(
        f"A prior for {', '.join(map(str, targets))}{source}, by {by}: "
        f"{info['method']}, on {count(info['tasks'], 'task')} and {count(info['rows'], 'row')}.",
        writing.as_text(summary),
        "\n".join([summary_caption(level, tasks), *info["notes"]]),
        *map(writing.as_text, by_task.values()),
        sep="\n\n",
    )
