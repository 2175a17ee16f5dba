"""The paper's method: the prior is a weight on each point of a grid."""
