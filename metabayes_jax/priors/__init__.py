"""Learned priors, each a pytree with named axes."""
