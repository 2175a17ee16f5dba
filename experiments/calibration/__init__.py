"""Simulation-based calibration of every Bayesian method and family."""
