"""Fitting a prior that is a weight on each point of a grid."""
