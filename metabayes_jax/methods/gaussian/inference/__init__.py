"""One task's posterior under a Gaussian prior, as pure functions of its rows."""
