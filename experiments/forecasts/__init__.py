"""Forecasts of twelve public sets of series."""
