"""Devices, precision, the fitting loop and writing files."""
