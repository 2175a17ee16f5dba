"""Figures of evaluations, predictions and priors."""

from .evaluation.plots import band, calibration, error, prior

__all__ = ["band", "calibration", "error", "prior"]
