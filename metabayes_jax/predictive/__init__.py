"""From beliefs to moments, quantiles, densities and draws."""
