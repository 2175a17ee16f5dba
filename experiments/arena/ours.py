"""The contenders that this library fits. Each gives a function from rows to predictions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import metabayes_jax as mb

from .data import Table

# From a protocol, the rows given and the rows to score: `median`, `lower`, `upper`, `log_prob`.
Predict = Callable[[str, pd.DataFrame, pd.DataFrame], pd.DataFrame]


def fit_curves(table: Table, train: pd.DataFrame) -> mb.Prior:
    model = mb.Curves(table.target, table.features, groups=table.groups)
    return mb.fit(model, train, task=table.task, time=table.time, attributes=table.attributes)


def curves(table: Table, train: pd.DataFrame, seed: int) -> Predict:
    return partial(_predict, fit_curves(table, train))


def regression(table: Table, train: pd.DataFrame, seed: int, mixed: bool = False) -> Predict:
    """An intercept and a slope on the first input by task, and one effect for each other column."""
    first, *others = [*table.inputs, *table.attributes]
    columns = pd.get_dummies(train[others], drop_first=True) if others else train[[]]
    shared = list(columns.columns[columns.nunique() > 1])

    def design(rows: pd.DataFrame) -> pd.DataFrame:
        """A level that training lacks counts as the reference."""
        indicators = pd.get_dummies(rows[[first, *others]], dtype=float)[shared]
        return rows[[table.task, table.target, first]].join(indicators)

    model = mb.Regression(table.target, first, shared=shared, noise="shared" if mixed else "task")
    prior = mb.fit(model, design(train), task=table.task, method=mb.Conjugate(calibrate=not mixed))
    return lambda protocol, given, query: _predict(prior, protocol, design(given), design(query))


def _predict(prior: Any, protocol: str, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
    return (prior.adapt(given) if len(given) else prior).predict(query)
