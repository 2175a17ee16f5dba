"""Logistic and Poisson mixed models, each fitted to the maximum of the Laplace likelihood."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import metabayes_jax as mb

from .harness import Contender, Trial, Workload, run_r

_FORMULA = "y ~ x + (x | g)"


def simulate(tasks: int, family: str, rows: int = 10) -> pd.DataFrame:
    """Intercepts and slopes are independent, as GPBoost has no parameter for their correlation."""
    random, owner = np.random.default_rng(0), np.repeat(np.arange(tasks), rows)
    intercept, slope = random.normal([[-0.3], [0.6]], [[0.9], [0.5]], (2, tasks))[:, owner]
    predictor = intercept + slope * (x := random.normal(size=len(owner)))
    binary = family == "bernoulli"
    y = random.binomial(1, expit(predictor)) if binary else random.poisson(np.exp(predictor))
    return pd.DataFrame({"g": owner, "x": x, "y": y})


def _ours(tasks: int, family: str, default: bool, folder: Path) -> Trial:
    model, method = mb.Regression("y", ["x"], family=family), mb.Laplace(calibrate=default)
    fit = partial(mb.fit, model, simulate(tasks, family), task="g", method=method)
    return Trial(fit, lambda prior: prior.info["log_evidence"])


def _mixedlm(tasks: int, family: str, folder: Path) -> Trial:
    import mixedlm

    kind = mixedlm.families.Binomial if family == "bernoulli" else mixedlm.families.Poisson
    control = mixedlm.glmerControl("L-BFGS-B", ftol=1e-9)
    fit = partial(mixedlm.glmer, _FORMULA, simulate(tasks, family), kind(), control=control)
    return Trial(fit, lambda fitted: float(fitted.logLik()))


def _gpboost(tasks: int, family: str, folder: Path) -> Trial:
    import gpboost

    frame = simulate(tasks, family)

    def fit() -> Any:
        model = gpboost.GPModel(
            group_data=frame["g"].to_numpy(),
            group_rand_coef_data=frame["x"].to_numpy(),
            ind_effect_group_rand_coef=[1],
            likelihood="bernoulli_logit" if family == "bernoulli" else family,
            matrix_inversion_method="cholesky",
        )
        return model.fit(frame["y"].to_numpy(), np.column_stack([np.ones(len(frame)), frame["x"]]))

    return Trial(fit, lambda fitted: -fitted.get_current_neg_log_likelihood())


def _lme4(tasks: int, family: str, folder: Path) -> Trial:
    simulate(tasks, family).to_csv(folder / "table.csv", index=False)
    setup = "library(lme4); frame <- read.csv('table.csv', colClasses = 'numeric')"
    quick = "control = glmerControl(optimizer = 'nloptwrap', calc.derivs = FALSE)"
    name = "binomial" if family == "bernoulli" else family
    fit = f"fit <- glmer({_FORMULA}, frame, {name}, {quick})"
    return Trial(partial(run_r, folder, setup, fit, "logLik(fit)"), lambda numbers: numbers[0])


def _beside_peers(name: str, family: str, tasks: int) -> Workload:
    given = tasks, family
    contenders = [
        Contender("metabayes, maximum likelihood", partial(_ours, *given, False)),
        Contender("metabayes, default", partial(_ours, *given, True), checked=False),
        Contender("mixedlm, tuned", partial(_mixedlm, *given), "mixedlm", once=True),
        Contender("GPBoost, uncorrelated", partial(_gpboost, *given), "gpboost", checked=False),
        Contender("lme4", partial(_lme4, *given), "R:lme4", once=True),
    ]
    if family == "poisson":  # mixedlm 1.3.0 then asks for over 20 GB
        del contenders[2]
    title = f"Mixed model, family {family}: {tasks:,} tasks x 10 rows x 2 coefficients"
    # lme4 stops its search for the modes early, which costs it a little of the likelihood.
    return Workload(name, title, contenders, below=1e-4 * tasks)


def workloads(shrink: int) -> list[Workload]:
    tasks = 20_000 // shrink
    return [
        _beside_peers("logistic", "bernoulli", tasks),
        _beside_peers("counts", "poisson", tasks),
    ]
