"""Models with dynamics and nested priors, against nlme, lme4 and hierarchical NUTS."""
