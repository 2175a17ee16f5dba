"""MASE, weighted quantile loss and coverage, as the published benchmark defines them."""

import numpy as np

from .data import QUANTILES, Case


def scores(case: Case, quantiles: np.ndarray) -> dict[str, float]:
    """MASE leaves out a series that is shorter than its season, or repeats it exactly."""
    y, series = case.ahead["y"].to_numpy(float), case.given.groupby("series")["y"]
    scale = series.diff(case.season).abs().groupby(case.given["series"]).mean()
    errors = (case.ahead["y"] - quantiles[:, len(QUANTILES) // 2]).abs()
    excess = y[:, None] - quantiles
    pinball = np.maximum(QUANTILES * excess, (QUANTILES - 1) * excess)
    return {
        "MASE": (errors.groupby(case.ahead["series"]).mean() / scale[scale > 0]).mean(),
        "WQL": 2 * pinball.sum(axis=0).mean() / np.abs(y).sum(),
        "coverage": np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, -1])),
    }
