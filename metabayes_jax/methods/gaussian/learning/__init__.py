"""Fitting a Gaussian prior to many tasks, and calibrating it."""
