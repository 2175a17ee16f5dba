"""Adapting to held-out tasks, and scoring the prediction of each row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..api.prior import Prior, independent_draws, learned_of
from ..data.table import Table
from ..data.tasks import CENSORED, WEIGHTS
from ..model.reading import read_target
from .candidates import DRIFT, NAIVE, Candidate, Fitter, timed
from .naive import History, Naive
from .splits import Split, Times, subset, with_targets_of

_INTERVAL = ("mean", "lower", "upper")
_DRAWN_ROWS = 2**13  # rows whose draws are held at once


class Scored(NamedTuple):
    """One method on one fold at one number of shots. `seconds` leaves out the scoring."""

    shots: int
    scores: pd.DataFrame
    fit_seconds: float
    seconds: float


@dataclass(frozen=True)
class Scorer:
    """The held-out table, and `evaluate`'s options. `times` is None unless rows are forecast."""

    table: Table
    times: Times | None
    shots: list[int]
    queries: int | None
    level: float
    target: str | None
    seed: int

    def __call__(self, fitter: Fitter, candidate: Candidate, split: Split) -> list[Scored]:
        usable = [shots for shots in self.shots if np.any(split.max_shots >= shots)]
        if candidate.method not in NAIVE:
            prior, seconds = fitter(candidate.model, candidate.method)
            return [self._score(prior, seconds, split, shots) for shots in usable]
        assert self.times is not None
        (target,), *_, support = candidate.required
        table = Table.of(fitter.data, fitter.options["task"])
        training = History.of(table, target, fitter.roles.time)
        naive = Naive(candidate.method == DRIFT, support == "count", training)
        history = History(self.table.numbers(target).astype(float), self.times, split)
        return [self._score_naive(naive, history, shots) for shots in usable if shots]

    def _score_naive(self, naive: Naive, history: History, shots: int) -> Scored:
        rows = history.split.query(shots, self.queries)
        y, random = history.y[rows], self._random(rows)
        forecast, seconds = timed(lambda: naive.forecast(history, shots, rows))
        predicted = forecast.frame(y, self.level)
        found = self._described(history.split, shots, rows) | {"log_loss": -predicted["log_prob"]}
        found |= interval_scores(predicted, y)
        found |= _by_draws(partial(forecast.sample, random), y, random)
        return Scored(shots, pd.DataFrame(found), 0.0, seconds)

    def _described(self, split: Split, shots: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        table, times = self.table, self.times
        found = {"task": table.ids[table.owner[rows]], "row": table.index[rows].to_flat_index()}
        return found if times is None else found | {"horizon": times.horizon(split, shots, rows)}

    def _random(self, rows: np.ndarray) -> np.random.Generator:
        """The same noise for every method keeps it out of their differences."""
        return np.random.default_rng((self.seed, rows[0]))

    def _score(self, prior: Prior, fit_seconds: float, split: Split, shots: int) -> Scored:
        table, rows, learned = self.table, split.query(shots, self.queries), learned_of(prior)
        query, support = subset(table, rows), subset(table, split.support(shots))
        schema, program = learned.schema, learned.program
        if series := program.series:
            targets = [name for k in program.targets for name in schema.sources[k]]
            support = with_targets_of(table, split.support(shots), rows, targets)
        fitted, adapting = timed(lambda: prior.adapt(support) if shots or series else prior)
        predicted, predicting = timed(
            partial(fitted.predict, query, level=self.level, target=self.target, seed=self.seed)
        )
        predicted = predicted.loc[:, "n_rows":]
        log_prob = predicted["log_prob"].to_numpy(float)
        found = self._described(split, shots, rows) | {"log_loss": -log_prob}
        argument = learned.target_argument(self.target)
        if not predicted.columns.str.startswith("mean").any():
            found |= class_scores(predicted.filter(regex="^p_").to_numpy(float), log_prob)
        else:
            view = Table.of(query, prior.task)
            parts = [read_target(schema, view, name) for name in schema.sources[argument]]
            observed = np.stack(parts, axis=-1).astype(float)
            found |= interval_scores(predicted, observed)
            random, censored = self._random(rows), schema.sources.get(CENSORED)
            side = schema.read(view, censored[0]) if censored else np.zeros(len(rows))

            def draw(block: slice) -> np.ndarray:
                asked = subset(table, rows[block])
                draws = independent_draws(fitted, asked, argument, self.seed, random)
                return _as_censored(draws, observed[block, 0], side[block]) if censored else draws

            found |= _by_draws(draw, observed, random)
            if censored:
                errors = _as_censored(found["mean"], observed[:, 0], side) - observed[:, 0]
                inside = np.abs(2 * found["quantile"] - 1) <= self.level
                found["squared_error"] = errors**2
                found["covered"] = np.where(side == 0, found["covered"], inside)
            if "Bernoulli" in program.analysis.families[argument].__name__ and "mean" in found:
                found |= class_scores(np.stack([1 - found["mean"], found["mean"]], 1), log_prob)
        if weighted := schema.sources.get(WEIGHTS):
            found["weight"] = table.numbers(weighted[0])[rows]
        return Scored(shots, pd.DataFrame(found), fit_seconds, fit_seconds + adapting + predicting)


def _as_censored(values: np.ndarray, limits: np.ndarray, side: np.ndarray) -> np.ndarray:
    """All values on a censored row's side of its limit are equally right, and so tie with it."""
    return np.where(side * (values - limits) > 0, limits, values)


def _by_draws(
    draw: Callable[[slice], np.ndarray], observed: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """`draw_scores`, a block of rows at a time."""
    step = max(_DRAWN_ROWS // observed[0].size, 1)
    blocks = (slice(start, start + step) for start in range(0, len(observed), step))
    parts = [draw_scores(draw(block), observed[block], random) for block in blocks]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def interval_scores(predicted: pd.DataFrame, observed: np.ndarray) -> dict[str, np.ndarray]:
    """Scores of the mean and the interval. A vector target's components are averaged."""
    observed = observed.reshape(len(observed), -1)
    stems = predicted.columns.astype(str).str.split("[").str[0]
    mean, lower, upper = (predicted.loc[:, stems == k].to_numpy(float) for k in _INTERVAL)
    shown = {"observed": observed, "mean": mean, "lower": lower, "upper": upper}
    with np.errstate(over="ignore"):
        squared = np.square(observed - mean).mean(axis=1)
    return {name: values[:, 0] for name, values in shown.items() if observed.shape[1] == 1} | {
        "squared_error": squared,
        "covered": ((lower <= observed) & (observed <= upper)).mean(axis=1),
        "width": (upper - lower).mean(axis=1),
    }


def draw_scores(
    draws: np.ndarray, observed: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """The CRPS, without bias, and the observation's quantile among draws led by (draw, row).

    Ties are broken at random, so the quantile is uniform under a right prediction, of counts
    too. For a vector target it is that of one component picked at random.
    """
    n, rows = len(draws), len(observed)
    errors = np.sort(np.reshape(draws, (n, rows, -1)) - observed.reshape(rows, -1).astype(float), 0)
    half_spread = np.tensordot((2 * np.arange(n) - n + 1) / (n * (n - 1)), errors, 1)
    crps = (np.abs(errors).mean(axis=0) - half_spread).mean(axis=1)
    errors = errors[:, np.arange(rows), random.integers(errors.shape[2], size=rows)]
    below, tied = (errors < 0).sum(axis=0), (errors == 0).sum(axis=0)
    return {"crps": crps, "quantile": (below + random.random(rows) * (tied + 1)) / (n + 1)}


def class_scores(probabilities: np.ndarray, log_prob: np.ndarray) -> dict[str, np.ndarray]:
    """Whether the likeliest class was the true one; classes that tie share the credit."""
    confidence = probabilities.max(axis=1)
    ties = np.isclose(probabilities, confidence[:, None]).sum(axis=1)
    correct = np.isclose(np.exp(log_prob), confidence) / np.maximum(ties, 1)
    return {"confidence": confidence, "correct": np.where(np.isnan(confidence), np.nan, correct)}
