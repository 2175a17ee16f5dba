"""Seasonal naive, statsforecast's AutoETS, and Chronos-2."""

from functools import cache
from typing import Any

import numpy as np

from .data import QUANTILES, Case

_LEVELS = [20, 40, 60, 80]
_COLUMNS = [*(f"lo-{k}" for k in _LEVELS[::-1]), "mean", *(f"hi-{k}" for k in _LEVELS)]


def seasonal_naive(case: Case) -> np.ndarray:
    """Every quantile is the value a season before, as in the published scores."""
    last = [np.resize(y[-case.season :], case.horizon) for y in case.histories()]
    return np.tile(case.by_row(np.array(last))[:, None], len(QUANTILES))


def auto_ets(case: Case) -> np.ndarray:
    """It refuses fewer than seven rows, which get the naive forecast and its intervals."""
    from statsforecast.models import AutoETS, Naive

    def forecast(y: np.ndarray) -> np.ndarray:
        model = AutoETS(case.season) if len(y) > 6 else Naive()
        found = model.forecast(y, case.horizon, level=_LEVELS)
        return np.column_stack([found[name] for name in _COLUMNS])

    return case.by_row(np.array([*map(forecast, case.histories())]))


def chronos(case: Case, together: bool = False) -> np.ndarray:
    """If `together`, the series of a batch attend to each other, and training series fill it."""
    inputs, n = case.histories(), case.given["series"].nunique()
    order = np.arange(n)
    if together:
        others = case.training[~case.training["series"].isin(case.given["series"])]
        inputs += case._replace(given=others).histories()
        order = np.random.default_rng(0).permutation(len(inputs))
    options = {"cross_learning": True, "batch_size": 100} if together else {}
    found, _ = _chronos().predict_quantiles(
        [inputs[i] for i in order], case.horizon, QUANTILES.tolist(), **options
    )
    return case.by_row(np.concatenate(found)[np.argsort(order)[:n]])


@cache
def _chronos() -> Any:
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
