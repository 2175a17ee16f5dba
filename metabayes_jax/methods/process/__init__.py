"""The Gaussian process behind `Curves`, and a `Regression` with time, attributes or groups."""
