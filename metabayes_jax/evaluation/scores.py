"""Adapting to held-out tasks, and scoring the prediction of each row."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..api.prior import Prior, independent_draws, learned_of
from ..data.seasons import Period
from ..data.table import Table
from ..data.tasks import CENSORED
from ..model.protocol import target_columns
from ..model.reading import read_target
from .candidates import Candidate, Fitter, timed
from .naive import NAIVE, History, Naive, naive_season
from .splits import Cut, Times, subset, with_targets_of

_INTERVAL = ("mean", "lower", "upper")
_DECILES = tuple(k / 10 for k in range(1, 10))
_DRAWN_ROWS = 2**13  # rows whose draws are held at once


class Scored(NamedTuple):
    """One method on one `Cut`. `seconds` leaves out the scoring."""

    shots: int | None
    scores: pd.DataFrame
    fit_seconds: float
    seconds: float


@dataclass(frozen=True)
class Scorer:
    """The held-out table, and `evaluate`'s options. `times` is None unless rows are forecast.

    Attributes:
        seasons: Those of `evaluate`'s model, for seasonal naive and for the scale of the MASE.
        weights: The column that weights the scores of every method.
    """

    table: Table
    times: Times | None
    seasons: Sequence[Period]
    weights: Hashable | None
    level: float
    target: str | None
    seed: int

    def __call__(self, fitter: Fitter, candidate: Candidate, cuts: list[Cut]) -> list[Scored]:
        """The `cuts` are those that one fit serves."""
        naive = candidate.method in NAIVE
        if naive or (cuts[0].shots is None and candidate.required.support):
            assert self.times is not None
            (target,) = candidate.required.targets
            table = Table.of(fitter.data, fitter.options["task"])
            training = History.of(table, target, fitter.roles.time)
            season = naive_season(self.seasons, table, training.times)
            y = self.table.numbers(target).astype(float)
            history = History(y, self.table.owner, self.times)
        if naive:
            whole = candidate.required.support == "count"
            method = Naive(str(candidate.method), whole, training, season)
            found = [self._score_naive(method, history, cut) for cut in cuts if len(cut.given)]
        else:
            prior, seconds = fitter(candidate.model, candidate.method)
            found = [self._score(prior, seconds, cut) for cut in cuts]
        for cut, (_, scores, *_) in zip(cuts, found):
            if "absolute_error" in scores and candidate.required.support:
                scale = history.seasonal_errors(cut.given, season)[self.table.owner[cut.asked]]
                scores["scaled_error"] = scores["absolute_error"] / scale
        return found

    def _score_naive(self, naive: Naive, history: History, cut: Cut) -> Scored:
        y, random = history.y[cut.asked], self._random(cut.asked)
        forecast, seconds = timed(lambda: naive.forecast(history, cut))
        predicted = forecast.frame(y, self.level, _quantiles(cut))
        found = self._described(cut) | {"log_loss": -predicted["log_prob"]}
        found |= interval_scores(predicted, y) | quantile_scores(predicted, y)
        found |= _by_draws(partial(forecast.sample, random), y, random)
        return Scored(cut.shots, pd.DataFrame(found), 0.0, seconds)

    def _described(self, cut: Cut) -> dict[str, np.ndarray]:
        table, rows = self.table, cut.asked
        found = {"task": table.ids[table.owner[rows]], "row": table.index[rows].to_flat_index()}
        if self.weights is not None:
            found["weight"] = table.numbers(self.weights)[rows]
        if cut.shots is None and (times := self.times):
            last = cut.given[[times.values[cut.given].argmax()]]
            found["origin"] = table.column(times.encoding.name).array[last.repeat(len(rows))]
        return found if cut.horizon is None else found | {"horizon": cut.horizon}

    def _random(self, rows: np.ndarray) -> np.random.Generator:
        """The same noise for every method keeps it out of their differences."""
        return np.random.default_rng((self.seed, rows[0]))

    def _score(self, prior: Prior, fit_seconds: float, cut: Cut) -> Scored:
        table, rows, learned = self.table, cut.asked, learned_of(prior)
        given = cut.given[np.isin(table.owner[cut.given], table.owner[rows])]
        query, support = subset(table, rows), subset(table, given)
        schema, program = learned.schema, learned.program
        if series := program.series:
            support = with_targets_of(table, given, rows, target_columns(schema, program))
        fitted, adapting = timed(lambda: prior.adapt(support) if len(given) or series else prior)
        argument, numeric = learned.target_argument(self.target), schema.units.classes is None
        options: dict[str, Any] = {"level": self.level, "target": self.target, "seed": self.seed}
        if numeric and "Categorical" not in program.analysis.families[argument].__name__:
            options["quantiles"] = _quantiles(cut)
        predicted, predicting = timed(partial(fitted.predict, query, **options))
        predicted = predicted.loc[:, "n_rows":]
        log_prob = predicted["log_prob"].to_numpy(float)
        found = self._described(cut) | {"log_loss": -log_prob}
        if not predicted.columns.str.startswith("mean").any():
            found |= class_scores(predicted.filter(regex="^p_").to_numpy(float), log_prob)
        else:
            view = Table.of(query, prior.task)
            parts = [read_target(schema, view, name) for name in schema.sources[argument]]
            observed = np.stack(parts, axis=-1).astype(float)
            found |= interval_scores(predicted, observed)
            found |= quantile_scores(predicted, observed[:, 0])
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
        seconds = fit_seconds + adapting + predicting
        return Scored(cut.shots, pd.DataFrame(found), fit_seconds, seconds)


def _quantiles(cut: Cut) -> Sequence[float]:
    """Those that are scored, which is only in a backtest."""
    return _DECILES if cut.shots is None else ()


def quantile_scores(predicted: pd.DataFrame, observed: np.ndarray) -> dict[str, np.ndarray]:
    """If the deciles were predicted: the median's error, and twice their mean pinball loss."""
    if (names := [f"q{q}" for q in _DECILES])[0] not in predicted:
        return {}
    excess, levels = observed[:, None] - predicted[names].to_numpy(float), np.array(_DECILES)
    loss = 2 * np.maximum(levels * excess, (levels - 1) * excess).mean(axis=1)
    return {"absolute_error": np.abs(excess[:, len(levels) // 2]), "quantile_loss": loss}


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
