"""The mixed model: a Gaussian population of tasks, its marginal likelihood and its posterior."""
