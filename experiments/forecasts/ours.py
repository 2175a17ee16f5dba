"""`Curves` with its defaults, given only the season."""

from functools import partial

import numpy as np

import metabayes_jax as mb

from .data import QUANTILES, Case, Forecaster


def fitted(case: Case) -> Forecaster:
    model = mb.Curves("y", season=case.season if case.season > 1 else None)
    prior = mb.fit(model, case.training, task="series", time="t", progress=False)
    return partial(forecast, prior)


def forecast(prior: mb.Prior, case: Case) -> np.ndarray:
    posterior, rows = prior.adapt(case.given), case.ahead.drop(columns="y")
    found = posterior.predict(rows, level=None, quantiles=QUANTILES.tolist())
    return found[[f"q{q}" for q in QUANTILES]].to_numpy()
