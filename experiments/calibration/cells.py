"""One setting of the study, and how often its 90% intervals cover the truth."""

import warnings
import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd

import metabayes_jax as mb

from .simulation import FAMILIES, POPULATIONS, ROWS, Truth

METHODS = ("Conjugate", "Laplace", "Variational", "Grid", "GaussianProcess")
SIZES = (5, 100)  # training tasks
MEASURES = ("predictions", "latents", "shared")
_NEW_TASKS = 32
_TAILS = (0.05, 0.95)


class Cell(NamedTuple):
    method: str
    family: str
    tasks: int
    population: str = "normal"

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    def replicate(self, number: int) -> dict[str, float]:
        """Draw a model, fit it, and adapt to the first half of each new task's rows.

        Every method that is not a Gaussian process gets the same tables.
        """
        seed = zlib.crc32(f"{self.family}{self.population}".encode())
        random, serial = (
            np.random.default_rng((seed, self.tasks, number)),
            self.method == "GaussianProcess",
        )
        truth = Truth.draw(random, self.family, self.population, serial)
        (history, _), (new, intercepts) = (truth.table(random, n) for n in (self.tasks, _NEW_TASKS))
        trials = "trials" if self.family == "binomial" else None
        model = mb.Regression("y", shared=["x"], family=self.family, trials=trials)
        method, given = getattr(mb, self.method)(), new["t"] < ROWS // 2
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mb.MetaBayesWarning)
            prior = mb.fit(
                model, history, time="t" if serial else None, method=method, progress=False
            )
            posterior = prior.adapt(new[given])
            predictions = _predictions(posterior, new[~given], truth.family.discrete)
            own = posterior.summary().query("site == 'intercept'")
            shared = _shared(prior.summary().set_index("site"), truth)
        return {
            "predictions": predictions,
            "latents": np.mean((own["lower"] <= intercepts) & (intercepts <= own["upper"])),
            "shared": np.mean([*shared.values()]),
            "converged": prior.info["converged"],
        } | shared


def cells() -> list[Cell]:
    """Every method on every family that it takes; and two on populations of other shapes."""
    linear = ("normal", "lognormal")
    usual = [(m, f, "normal") for f in FAMILIES for m in METHODS if m != "Conjugate" or f in linear]
    others = [(m, "normal", p) for m in ("Conjugate", "Grid") for p in POPULATIONS if p != "normal"]
    settings = sorted(usual + others, key=lambda s: ([*FAMILIES].index(s[1]), METHODS.index(s[0])))
    return [Cell(method, family, n, shape) for method, family, shape in settings for n in SIZES]


def _predictions(posterior: mb.Posterior, rows: pd.DataFrame, discrete: bool) -> float:
    """An interval of whole numbers holds more than 90%, so a value at its end counts in part."""
    if not discrete:
        found = posterior.predict(rows)
        return rows["y"].between(found["lower"], found["upper"]).mean()
    found = posterior.predict(rows, level=None, above="y")
    high = 1 - found["p_above"].to_numpy()
    low = high - np.maximum(np.exp(found["log_prob"].to_numpy()), 1e-9)
    return np.mean((high.clip(*_TAILS) - low.clip(*_TAILS)) / (high - low))


def _shared(summary: pd.DataFrame, truth: Truth) -> dict[str, float]:
    """Whether each interval covers: of the intercepts' mean and SD, the slope, and any params."""
    wanted = {"mean": ("intercept", "mean_", truth.mean), "sd": ("intercept", "sd_", truth.sd)}
    wanted |= {name: (name, "", value) for name, value in truth.shared.items()}
    return {
        name: float(summary.loc[site, f"{of}lower"] <= value <= summary.loc[site, f"{of}upper"])
        for name, (site, of, value) in wanted.items()
    }
