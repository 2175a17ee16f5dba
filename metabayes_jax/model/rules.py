"""Refusing the parts of a model that a fit or a prediction would otherwise ignore."""

from ..errors import ModelError, warn
from .program import Program


def require_fittable(program: Program, learns_prior: bool) -> None:
    """These are not checked on loading, so that any saved file opens."""
    analysis = program.analysis
    for name in program.latents:
        if name in analysis.scaled:
            raise ModelError(
                f"Latent {name!r} is under handlers.scale, so its prior is not a distribution. "
                "Write the prior that you mean, and scale only the observed sites."
            )
        if program.latents[name].describe().startswith("Circular"):
            warn(
                f"Latent {name!r} is an angle, but is treated as a number from -pi to pi. Results "
                "will be wrong for tasks near those ends: rotate the data away from them."
            )
        # A bound that depends on another latent is kept, since the latent is mapped into it.
        parents = analysis.sources("prior", name, "site") - analysis.sources("bounds", name, "site")
        if learns_prior and (parents := parents & program.latents.keys() - {name}):
            raise ModelError(
                f"The prior of {name!r} depends on the latent {min(parents)!r}, which a learned "
                "prior would lose. Write it non-centred: for b ~ Normal(mu, tau), sample raw ~ "
                "Normal(0, 1) and set b = mu + tau * raw. steps=0 keeps the prior as written."
            )
    for part, name in analysis.uses:
        if part in ("prior", "likelihood") and analysis.sources(part, name, "key"):
            raise ModelError(
                f"Site {name!r} depends on random numbers that no numpyro.sample site draws, as "
                "with numpyro.prng_key() or dropout. Make them a latent, or turn them off."
            )


def require_unweighted(program: Program, method: str) -> None:
    """For a method that counts each row of a class once."""
    for name in program.weighted_sites:
        raise ModelError(f"{method} cannot use the factor, scale or mask at site {name!r}.")


def require_predictable(program: Program) -> None:
    for name in program.analysis.factors:
        raise ModelError(
            f"Factor {name!r} changes the likelihood but is no distribution of the target, so "
            "nothing can be predicted or drawn. adapt, summary and log_evidence do count it. To "
            "predict, write it into the target's distribution, such as a TruncatedNormal."
        )
