"""The model protocol, the only tracing of NumPyro, and the analysis of a model's structure."""
