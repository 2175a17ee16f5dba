"""The paper's study: predict body fat from abdomen size, for new groups of men, from three rows.

The data are Penrose, Nelson and Fisher's 252 men (1985), through Johnson (1996) and the `faraway`
package. They are free for non-commercial use.
"""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from faraway.datasets import fat
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

import metabayes_jax as mb

from .common import parser, publish

SEEDS, TEST_TASKS, WINDOW, SHOTS, NOISE = 10, 45, 30, 3, 5.0
AXES = {"intercept": np.linspace(-80, 20, 101), "slope": np.linspace(-0.25, 1.25, 101)}
STANDARD, POOLED = "N(0, I)", "pooled line"
PAPER = {STANDARD: 18.5, "mirror": 15.5}
COLOURS = {STANDARD: "#D55E00", "mirror": "#0072B2", "em": "#009E73", POOLED: "#8A8F98"}


def standard(abdom: Any, siri: Any = None) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 1.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    numpyro.sample("siri", dist.Normal(intercept + slope * abdom, NOISE), obs=siri)


def flat(abdom: Any, siri: Any = None) -> None:
    intercept, slope = (numpyro.sample(k, dist.Uniform(v[0], v[-1])) for k, v in AXES.items())
    numpyro.sample("siri", dist.Normal(intercept + slope * abdom, NOISE), obs=siri)


def setups(everything: bool) -> dict[str, tuple[Any, Any]]:
    """Each row of the table: a model, and a method. "Plain" is without the default calibration."""
    written = mb.Grid(AXES, steps=0)
    found: dict[str, tuple[Any, Any]] = {STANDARD: (standard, written), "flat": (flat, written)}
    for rule in ("mirror", "em"):
        found[rule] = (flat, mb.Grid(AXES, rule=rule))
        found[f"{rule}, plain"] = (flat, mb.Grid(AXES, rule=rule, calibrate=False))
    found["printed"] = (flat, mb.Grid(AXES, rule="printed", calibrate=False))  # the equation alone
    if everything:
        line = mb.Regression("siri", ["abdom"])
        one_noise = mb.Regression("siri", ["abdom"], noise="shared")
        found["mirror, placed axes"] = (standard, mb.Grid(rule="mirror"))
        found["mirror, Regression"] = (line, mb.Grid(rule="mirror"))
        found["Conjugate"] = (line, mb.Conjugate())
        found["Variational"] = (one_noise, mb.Variational())
        found["mixed model"] = (one_noise, mb.Conjugate(calibrate=False))
        found["MAML"] = (one_noise, mb.baselines.MAML(shots=SHOTS))  # type: ignore[abstract, unused-ignore]
        found["MAML, 2,000 steps"] = (one_noise, mb.baselines.MAML(shots=SHOTS, steps=2000))  # type: ignore[abstract, unused-ignore]
    return found


class Split(NamedTuple):
    """Two training tasks, and test tasks whose rows are numbered in order of `arrival`."""

    train: pd.DataFrame
    test: pd.DataFrame

    @classmethod
    def draw(cls, men: pd.DataFrame, seed: int) -> "Split":
        random = np.random.default_rng(seed)
        halves = np.split(random.permutation(len(men)), 2)
        train, rest = (men.iloc[half].sort_values("abdom", kind="stable") for half in halves)
        starts = random.choice(len(rest) - WINDOW + 1, TEST_TASKS, replace=False)
        windows = [
            rest.iloc[start : start + WINDOW].assign(task=i, arrival=random.permutation(WINDOW))
            for i, start in enumerate(starts)
        ]
        larger = np.arange(len(train)) >= len(train) // 2
        return cls(train.assign(task=larger * 1), pd.concat(windows, ignore_index=True))


def task_errors(prior: Any, support: pd.DataFrame, query: pd.DataFrame) -> pd.Series:
    """The MSE of each task's predictive mean."""
    return _mse(query, prior.adapt(support).predict(query, level=None)["mean"])


def _mse(query: pd.DataFrame, predicted: Any) -> pd.Series:
    return ((query["siri"] - predicted) ** 2).groupby(query["task"]).mean()


def run(split: Split, rows: dict[str, tuple[Any, Any]], seed: int) -> tuple[pd.DataFrame, Any]:
    """The test tasks' errors under each prior, and the priors."""
    priors = {
        label: mb.fit(model, split.train, task="task", method=method, seed=seed)
        for label, (model, method) in rows.items()
    }
    support, query = (part for _, part in split.test.groupby(split.test["arrival"] >= SHOTS))
    errors = {label: task_errors(prior, support, query) for label, prior in priors.items()}
    line = np.polyfit(split.train["abdom"], split.train["siri"], 1)
    errors[POOLED] = _mse(query, np.polyval(line, query["abdom"]))
    return pd.DataFrame(errors), priors


def levels(errors: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The paper's measure for each split: the 80th percentile of its tasks' errors."""
    return pd.DataFrame([by_task.quantile(0.8) for by_task in errors])


def tabulate(errors: Sequence[pd.DataFrame]) -> pd.DataFrame:
    by_split = levels(errors)
    ratios = by_split.div(by_split[STANDARD], axis=0)
    table = pd.DataFrame({"MSE": by_split.median(), "ratio": ratios.median()})
    table["least ratio"], table["most ratio"] = ratios.min(), ratios.max()
    table["paper MSE"] = pd.Series(PAPER)
    table["paper ratio"] = table["paper MSE"] / PAPER[STANDARD]
    return table


def arrivals_figure(split: Split, priors: dict[str, Any], most: int = 10) -> Figure:
    """The paper's figure 1, for the first test task. Its last 20 rows are the query."""
    rows, shots = split.test[split.test["task"] == 0], np.arange(1, most + 1)
    support = pd.concat([rows[rows["arrival"] < n].assign(task=n) for n in shots])
    query = pd.concat([rows[rows["arrival"] >= most].assign(task=n) for n in shots])
    figure = Figure((5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for label in (STANDARD, "mirror", "em"):
        errors = task_errors(priors[label], support, query.reset_index(drop=True))
        axes.plot(shots, errors, "o-", color=COLOURS[label], label=label, markersize=4)
    axes.set(
        xlabel="rows seen", ylabel="MSE", xticks=shots, title="One new task as its rows arrive"
    )
    axes.legend(frameon=False)
    return figure


def cdf_figure(errors: pd.DataFrame) -> Figure:
    """The paper's figure 2."""
    figure = Figure((5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, colour in COLOURS.items():
        axes.ecdf(errors[label], color=colour, label=label)
    axes.axhline(0.8, color="black", linewidth=0.6, linestyle=":")
    title = f"{len(errors)} new tasks, {SHOTS} rows each"
    axes.set(xlabel="MSE of a task", ylabel="share of tasks", title=title)
    axes.legend(frameon=False, loc="lower right")
    return figure


def priors_figure(split: Split, priors: dict[str, Any]) -> Figure:
    """Draws of each prior, binned on the grid, with each training task's least-squares line."""
    figure = Figure((11.4, 2.9), layout="constrained")
    labels = (STANDARD, "mirror, plain", "mirror", "em, plain", "em", "printed")
    edges = [np.append(v, 2 * v[-1] - v[-2]) - (v[1] - v[0]) / 2 for v in AXES.values()]
    lines = [np.polyfit(t["abdom"], t["siri"], 1)[::-1] for _, t in split.train.groupby("task")]
    panels = figure.subplots(1, len(labels), sharex=True, sharey=True)
    for axes, label in zip(panels, labels):
        draws = priors[label].sample(100_000)
        mass = np.histogram2d(draws["intercept"], draws["slope"], edges)[0]
        # Blurred, so that a prior on a single point can be seen.
        axes.pcolormesh(*edges, np.sqrt(gaussian_filter(mass, 0.7)).T, cmap="Blues")
        axes.scatter(
            *np.transpose(lines), marker="o", s=70, facecolors="none", edgecolors="#D55E00"
        )
        axes.set(title=label, xlabel="intercept")
    panels[0].set(ylabel="slope")
    figure.suptitle("Before and after learning. Circles mark the two training tasks' own lines.")
    return figure


def main(argv: list[str] | None = None) -> pd.DataFrame:
    arguments = parser("bodyfat", __doc__)
    arguments.add_argument("--all", action="store_true", help="add other grids and methods")
    arguments.add_argument("--seeds", type=int, default=SEEDS, help="the number of splits")
    arguments.add_argument("--first-seed", type=int, default=0)
    options = arguments.parse_args(argv)
    started, men, rows = time.process_time(), fat.load()[["abdom", "siri"]], setups(options.all)
    seeds = range(options.first_seed, options.first_seed + (2 if options.quick else options.seeds))
    splits = [Split.draw(men, seed) for seed in seeds]
    out: Path = options.out
    with warnings.catch_warnings():
        # N(0, I) conflicts with the data, and `printed` flees to an edge: that is the point.
        warnings.simplefilter("ignore", mb.MetaBayesWarning)
        errors, priors = zip(*(run(split, rows, seed) for seed, split in zip(seeds, splits)))
        figures = {
            "arrivals": arrivals_figure(splits[0], priors[0]),
            "cdf": cdf_figure(errors[0]),
            "priors": priors_figure(splits[0], priors[0]),
        }
    table = tabulate(errors)
    title = f"Body fat: 80th percentile of task MSE, median of {len(splits)} seeds"
    publish(table, title, out / "bodyfat.csv", digits=2)
    levels(errors).set_axis(seeds).rename_axis("seed").to_csv(out / "seeds.csv")
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=100)
    print(f"\nThe figures are in {out}. {time.process_time() - started:.0f} CPU seconds.")
    return table


if __name__ == "__main__":
    main()
