"""Fitting a prior to many tasks, and calibrating it."""
