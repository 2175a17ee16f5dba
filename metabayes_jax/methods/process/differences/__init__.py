"""Learning how tasks differ: the covariance between them, and their kinds."""
