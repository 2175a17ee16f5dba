"""`fit`, `Prior`, `Posterior` and `load`, and the checks that they report."""
