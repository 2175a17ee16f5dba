"""Linear mixed models from a data frame: beside peers, as the table grows, and from a CSV file."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import metabayes_jax as mb

from .harness import Contender, Trial, Workload, run_r


def simulate(tasks: int, coefficients: int, rows: int = 10, long_task: int = 0) -> pd.DataFrame:
    """Tasks with correlated coefficients and unit noise, and optionally one far longer task."""
    random = np.random.default_rng(0)
    sizes = np.append(np.full(tasks, rows), long_task)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    effects = (
        1 + random.normal(size=(coefficients, len(sizes))) + random.normal(size=len(sizes)) / 2
    )
    frame = pd.DataFrame({"g": owner, "y": effects[0, owner] + random.normal(size=len(owner))})
    for name, slopes in zip(_features(coefficients), effects[1:]):
        frame[name] = random.normal(size=len(owner))
        frame["y"] += slopes[owner] * frame[name]
    return frame


def _features(coefficients: int) -> list[str]:
    return [f"x{i}" for i in range(1, coefficients)]


def _formula(coefficients: int) -> str:
    terms = " + ".join(_features(coefficients))
    return f"y ~ {terms} + ({terms} | g)"


def _default(tasks: int, d: int, folder: Path, **shape: int) -> Trial:
    frame, model = simulate(tasks, d, **shape), mb.Regression("y", _features(d))
    return Trial(partial(mb.fit, model, frame, task="g"), lambda prior: prior.info["log_evidence"])


def _maximum_likelihood(tasks: int, d: int, folder: Path) -> Trial:
    frame, model = simulate(tasks, d), mb.Regression("y", _features(d), noise="shared")
    fit = partial(mb.fit, model, frame, task="g", method=mb.Conjugate(calibrate=False))
    return Trial(fit, lambda prior: prior.info["log_evidence"])


def _mixedlm(tasks: int, d: int, tuned: bool, folder: Path) -> Trial:
    import mixedlm

    # Its default asks for more digits than a large table has, then starts over without gradients.
    fastest = mixedlm.lmerControl("L-BFGS-B", ftol=1e-9, use_analytic_gradient=True)
    control = fastest if tuned else None
    fit = partial(mixedlm.lmer, _formula(d), simulate(tasks, d), REML=False, control=control)
    return Trial(fit, lambda fitted: -fitted.deviance / 2)


def _lme4(tasks: int, d: int, folder: Path) -> Trial:
    simulate(tasks, d).to_csv(folder / "table.csv", index=False)
    setup = "library(lme4); frame <- read.csv('table.csv', colClasses = 'numeric')"
    # Its check of the optimum by finite differences is no part of the fit.
    quick = "control = lmerControl(calc.derivs = FALSE)"
    fit = f"fit <- lmer({_formula(d)}, frame, REML = FALSE, {quick})"
    return Trial(partial(run_r, folder, setup, fit, "logLik(fit)"), lambda numbers: numbers[0])


def _command(tasks: int, ours: bool, folder: Path) -> Trial:
    simulate(tasks, 3).round(4).to_csv(folder / "table.csv", index=False)
    fit = "-m metabayes_jax fit table.csv --task g --target y --features x1,x2 --out prior"
    read = "from metabayes_jax import fit; import pandas; pandas.read_csv('table.csv')"
    command = [sys.executable, *(fit.split() if ours else ["-c", read])]

    def rows_fitted(_: Any) -> float:
        prior = mb.load(folder / "prior") if ours else None
        return prior.info["rows"] if isinstance(prior, mb.Prior) else np.nan

    run = partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
    return Trial(run, rows_fitted)


def _beside_peers(tasks: int, d: int) -> Workload:
    contenders = [
        Contender("metabayes, maximum likelihood", partial(_maximum_likelihood, tasks, d)),
        Contender("metabayes, default", partial(_default, tasks, d), checked=False),
        Contender("mixedlm, tuned", partial(_mixedlm, tasks, d, True), "mixedlm"),
        Contender("mixedlm", partial(_mixedlm, tasks, d, False), "mixedlm", once=True),
        Contender("lme4", partial(_lme4, tasks, d), "R:lme4", once=True),
    ]
    title = f"Linear mixed model: {tasks:,} tasks x 10 rows x {d} coefficients"
    return Workload(f"mixed-{d}", title, contenders)


def workloads(shrink: int) -> list[Workload]:
    n, other = 100_000 // shrink, partial(Contender, checked=False)
    sizes = [other(f"{tasks:,} tasks", partial(_default, tasks, 3)) for tasks in (n, 10 * n)]
    half = partial(_default, n // 2, 3)
    shapes = [
        other(f"{n // 2:,} tasks of 10 rows", half),
        other(f"{n // 2:,} of 8 rows and one of {n:,}", partial(half, rows=8, long_task=n)),
    ]
    wide = partial(_default, few := max(n // 50, 100), 51)
    commands = [
        other("import and pandas.read_csv", partial(_command, n, False)),
        other("metabayes fit", partial(_command, n, True)),
    ]
    return [
        _beside_peers(n, 3),
        _beside_peers(max(n // 10, 300), 8),
        Workload(
            "wide",
            f"50 features on {few:,} tasks of 20 rows",
            [Contender("metabayes", partial(wide, rows=20))],
            above=1.0,
            below=np.inf,
            twins_once=True,
        ),
        Workload("growth", "Ten times the tasks", sizes),
        Workload("ragged", "One long task among short ones", shapes),
        Workload("csv", f"The command line on a CSV file of {10 * n:,} rows", commands),
    ]
