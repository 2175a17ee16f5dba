"""One task's posterior, as pure functions of a prior and the task's rows."""
