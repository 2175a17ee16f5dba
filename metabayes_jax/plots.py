"""Figures of evaluations, predictions and priors."""

from .evaluation.plots import band, calibration, curve, error, fan, horizon, prior

__all__ = ["band", "calibration", "curve", "error", "fan", "horizon", "prior"]
