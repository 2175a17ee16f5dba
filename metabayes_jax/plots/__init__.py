"""Figures of evaluations, predictions and priors.

Each function returns a Matplotlib `Figure` that pyplot does not know of: keep it with `savefig`,
or leave it as a notebook cell's last value.
"""

from .latents import prior
from .predictions import band, curve, fan
from .scores import calibration, error, horizon
from .variation import modes

__all__ = ["band", "calibration", "curve", "error", "fan", "horizon", "modes", "prior"]
