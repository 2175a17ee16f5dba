"""The scales on which the boosted peers may model a target: as it is, or its logarithm."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Scale(NamedTuple):
    log: bool
    centre: float
    unit: float

    def __call__(self, y: pd.Series) -> np.ndarray:
        return np.asarray(((np.log(y) if self.log else y) - self.centre) / self.unit)

    def predictions(self, distribution: Any, y: pd.Series) -> pd.DataFrame:
        """In the target's own units, from a SciPy distribution on this scale."""
        levels = {"median": 0.5, "lower": 0.05, "upper": 0.95}
        found = pd.DataFrame({k: distribution.ppf(p) for k, p in levels.items()}, y.index)
        found = self.centre + self.unit * found
        log_prob = distribution.logpdf(self(y)) - np.log(self.unit * (y if self.log else 1))
        return (np.exp(found) if self.log else found).assign(log_prob=log_prob)


def scales(y: pd.Series) -> list[Scale]:
    logged = [Scale(True, np.log(y).mean(), np.log(y).std())] if y.min() > 0 else []
    return [Scale(False, y.mean(), y.std()), *logged]
