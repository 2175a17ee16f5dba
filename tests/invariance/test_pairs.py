"""Every pair of options is right or is refused.

The table is simulated with the effects that the options describe, and with no others. Held-out
tasks must then be predicted nearly as well as the noise allows, with intervals that hold.
"""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from invariance.cases import NOISE, observed, predictions

import metabayes_jax as mb

OPTIONS = ("weights", "time", "groups", "attributes", "season", "censored", "se")
TASKS, ROWS, GIVEN = 60, 12, 8
QUICK = {("Regression", "normal", "censored", "se")}


def simulated(family, options):
    random, task = np.random.default_rng(1), np.arange(TASKS).repeat(ROWS)
    n, t = len(task), np.tile(np.arange(ROWS), TASKS)
    rows = pd.DataFrame({"task": task, "t": t * 1.0, "x": random.normal(size=n)})
    rows["rater"], rows["size"] = random.integers(6, size=n), random.normal(size=TASKS)[task]
    rows["error"] = NOISE * random.uniform(0.5, 1.5, n)
    lags = np.abs(np.arange(ROWS) - np.arange(ROWS)[:, None])
    effects = {
        "time": random.multivariate_normal(0 * lags[0], 0.2**2 * 0.8**lags, TASKS).ravel(),
        "groups": np.linspace(-0.9, 0.9, 6)[rows.rater],
        "attributes": 0.8 * rows["size"],
        "season": np.array([0.8, 0, -0.8, 0])[t % 4],
    }
    truth = random.normal(0, 0.5, TASKS)[task] + random.normal(0.3, 0.1, TASKS)[task] * rows.x
    truth += sum(effects.get(name, 0) for name in options)
    # Frequency weights arise where rows are measured twice and coarsely, and so sometimes agree.
    rows = rows.assign(truth=truth).loc[rows.index.repeat(1 + ("weights" in options))]
    y, ideal = (observed(family, rows.truth.to_numpy(), random) for _ in range(2))
    y = (rows.truth + rows.error * random.normal(size=len(y))).to_numpy() if "se" in options else y
    y = np.round(4 * y) / 4 if "weights" in options else y
    limit = np.round(np.median(y), 0 if family == "poisson" else 2)
    censored = (y >= limit) & (rows.t % 3 == 0) & ("censored" in options)
    rows["side"] = np.where(censored, "right", "none")
    return rows.assign(y=np.where(censored, limit, y), true=y, ideal=ideal).reset_index(drop=True)


def counted(rows):
    return rows.drop(columns=["true", "ideal"]).value_counts(sort=False).reset_index(name="weight")


def arguments(kind, family, options):
    columns = {"weights": "weight", "groups": ["rater"], "censored": "side", "se": "error"}
    given = {name: value for name, value in (columns | {"season": 4}).items() if name in options}
    roles = {"time": "t"} if {"time", "season"} & {*options} else {}
    roles |= {"attributes": ["size"]} if "attributes" in options else {}
    return getattr(mb, kind)("y", ["x"], family=family, **given), roles


def pairs():
    for kind, family in (("Regression", "normal"), ("Regression", "poisson"), ("Curves", "normal")):
        for pair in combinations(OPTIONS, 2):
            if (kind == "Curves" or "season" not in pair) and (
                family == "normal" or "se" not in pair
            ):
                case = (kind, family, *pair)
                yield pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for name in ("weights", "groups", "attributes", "censored"):
        yield pytest.param("Curves", "poisson", "season", name, marks=pytest.mark.slow)


@pytest.mark.parametrize(("kind", "family", "first", "second"), [*pairs()])
def test_a_pair_of_options_predicts_held_out_tasks(kind, family, first, second):
    rows = simulated(family, (first, second))
    model, roles = arguments(kind, family, (first, second))
    history, new = rows[rows.task < TASKS // 2], rows[rows.task >= TASKS // 2]
    given, later = new[new.t < GIVEN], new[new.t >= GIVEN]
    history, given = counted(history), counted(given)
    found = predictions(model, history, given, later.drop(columns=["y", "side"]), **roles)
    # Two draws of a row differ by the noise of both, and a good forecast errs by little over one.
    noise = np.mean(np.abs(later.true - later.ideal)) / np.sqrt(2)
    assert np.mean(np.abs(found["mean"] - later.true)) < 1.5 * noise
    assert np.mean(found.upper - found.lower) < 1.6 * 4.12 * noise  # the width for normal noise
    assert 0.8 <= later.true.between(found.lower, found.upper).mean() <= 0.985


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: mb.Curves("y", season=4), "name the column of times"),
        (lambda: mb.Regression("y", family="poisson", se="error"), "se= is for the normal"),
        (lambda: mb.Regression("y", family="bernoulli", censored="side"), "no censoring"),
        (lambda: mb.Regression("y", weights="error", se="error"), "For another use, copy it"),
        (lambda: mb.Curves("y", transform="log", se="error"), "takes no se= or censored="),
    ],
)
def test_options_that_do_not_go_together_are_refused(model, words):
    with pytest.raises(mb.ModelError, match=words):
        mb.fit(model(), counted(simulated("normal", ())))
