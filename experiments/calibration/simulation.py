"""Tables from known mixed models, drawn with NumPy alone.

A task has an intercept of its own, and all tasks share the slope of one feature.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

ROWS, TRIALS = 8, 10
Values = dict[str, float]


class Family(NamedTuple):
    """How a target is drawn.

    Attributes:
        draw: From the linear predictor, each task's noise scale and the params.
        level: The usual mean of the intercepts.
        params: The range of each param, on which it is log-uniform.
    """

    draw: Callable[[Generator, np.ndarray, np.ndarray, Values], np.ndarray]
    level: float = 0.0
    params: tuple[tuple[str, float, float], ...] = ()
    discrete: bool = False


def _negative_binomial(r: Generator, eta: np.ndarray, _: np.ndarray, p: Values) -> np.ndarray:
    return r.poisson(np.exp(eta) * r.gamma(p["concentration"], 1 / p["concentration"], eta.shape))


def _poisson(r: Generator, eta: np.ndarray, *_: object) -> np.ndarray:
    return r.poisson(np.exp(eta))


def _zero_inflated(counts: Family) -> Family:
    def draw(r: Generator, eta: np.ndarray, noise: np.ndarray, p: Values) -> np.ndarray:
        return counts.draw(r, eta, noise, p) * (r.random(eta.shape) > p["zero_share"])

    return Family(draw, 2.0, (*counts.params, ("zero_share", 0.1, 0.4)), True)


def _beta(r: Generator, eta: np.ndarray, _: np.ndarray, p: Values) -> np.ndarray:
    return r.beta(p["precision"] * expit(eta), p["precision"] * expit(-eta)).clip(1e-9, 1 - 1e-9)


def _ordinal(r: Generator, eta: np.ndarray, *_: object) -> np.ndarray:
    return np.digitize(r.logistic(eta), [0.0, 1.6])


_POISSON = Family(_poisson, 1.5, discrete=True)
_OVERDISPERSED = Family(_negative_binomial, 1.5, (("concentration", 1.5, 8.0),), True)
FAMILIES = {
    "normal": Family(lambda r, eta, noise, p: r.normal(eta, noise)),
    "lognormal": Family(lambda r, eta, noise, p: r.lognormal(eta, noise)),
    "student_t": Family(
        lambda r, eta, noise, p: eta + noise * r.standard_t(p["df"], eta.shape),
        params=(("df", 3.0, 10.0),),
    ),
    "gamma": Family(
        lambda r, eta, _, p: r.gamma(p["shape"], np.exp(eta) / p["shape"]),
        params=(("shape", 2.0, 10.0),),
    ),
    "beta": Family(_beta, params=(("precision", 8.0, 40.0),)),
    "bernoulli": Family(lambda r, eta, *_: r.binomial(1, expit(eta)), discrete=True),
    "binomial": Family(lambda r, eta, *_: r.binomial(TRIALS, expit(eta)), discrete=True),
    "ordinal": Family(_ordinal, 0.8, discrete=True),
    "poisson": _POISSON,
    "negative_binomial": _OVERDISPERSED,
    "zero_inflated_poisson": _zero_inflated(_POISSON),
    "zero_inflated_negative_binomial": _zero_inflated(_OVERDISPERSED),
}


class Population(NamedTuple):
    """The intercepts: standardised draws, and the range of their SD."""

    draw: Callable[[Generator, int], np.ndarray]
    sds: tuple[float, float] = (0.4, 1.2)


POPULATIONS = {
    "normal": Population(lambda r, n: r.normal(size=n)),
    "alike": Population(lambda r, n: r.normal(size=n), (0.1, 0.25)),
    "two-peaked": Population(lambda r, n: r.normal(r.choice([-0.96, 0.96], n), 0.28)),
    "skewed": Population(lambda r, n: r.exponential(size=n) - 1),
}


class Truth(NamedTuple):
    """One replicate's model. `serial` is the SD of a correlated deviation in each task."""

    family: Family
    population: Population
    mean: float
    sd: float
    noise: float
    serial: float
    shared: Values

    @classmethod
    def draw(cls, random: Generator, family: str, population: str, serial: bool) -> "Truth":
        def between(low: float, high: float) -> float:
            return float(np.exp(random.uniform(np.log(low), np.log(high))))

        kind, tasks = FAMILIES[family], POPULATIONS[population]
        shared = {"x": random.normal(0, 0.4)} | {k: between(*ends) for k, *ends in kind.params}
        scales = between(*tasks.sds), between(0.4, 0.9), serial * between(0.2, 0.4)
        return cls(kind, tasks, random.normal(kind.level, 0.3), *scales, shared)

    def table(self, random: Generator, tasks: int) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows of so many tasks, and their intercepts."""
        intercepts = self.mean + self.sd * self.population.draw(random, tasks)
        t, x = np.arange(ROWS), random.normal(size=(tasks, ROWS))
        correlation = np.exp(-np.abs(t - t[:, None]) / 2)
        deviations = self.serial * random.multivariate_normal(np.zeros(ROWS), correlation, tasks)
        predictor = intercepts[:, None] + self.shared["x"] * x + deviations
        noise = self.noise * random.lognormal(0, 0.25, (tasks, 1))
        y = self.family.draw(random, predictor, noise, self.shared)
        columns = {"task": np.arange(tasks).repeat(ROWS), "t": np.tile(t, tasks), "trials": TRIALS}
        return pd.DataFrame(columns | {"x": x.ravel(), "y": y.ravel()}), intercepts
