"""What each method can do. The refusals and the table in docs/methods.md both come from here."""

from enum import Enum
from typing import NamedTuple

from ..data.tasks import WEIGHTS
from ..errors import ModelError, listing
from ..model.program import Program


class Ability(Enum):
    """Each value completes the sentence "The method can ..."."""

    PLAIN = "fit a NumPyro function or a plain Regression"
    TERMS = "fit Curves, or a Regression with time, attributes or groups"
    DISCRETE = "take discrete latents"
    SERIES = "take rows that depend on earlier rows"
    ROW_LATENTS = "take a latent in each row"
    WEIGHTS = "take weights on the rows"
    ATTRIBUTES = "take attributes= with a NumPyro function"
    SHARED = "take shared= sites"
    FIXED = "take fixed= latents"
    PRIOR = "learn a distribution in place of the written prior"
    NESTED = "keep a prior that depends on other sites"
    MIXTURE = "mix several Gaussians, with components="
    QUADRATURE = "integrate a task's latents by quadrature="
    LEARN = "learn from further tasks without the earlier ones"
    STEPS = "give its steps to mb.learner"
    EVIDENCE = "give the evidence"
    NUMPYRO = "put its prior in a NumPyro model"
    DERIVATIVES = "give derivatives in a task's rows"
    RESIDUALS = "check its residuals"
    REFIT = "fit again with the terms that its residuals call for"


Needs = dict[Ability, str]  # each with the reason that a refusal gives, if it is not plain


class Abilities(NamedTuple):
    """What one method can do, and the most latents that it takes, if there is a limit."""

    can: frozenset[Ability]
    max_latents: int | None = None

    def adding(self, *others: Ability) -> "Abilities":
        """A copy that can do these too."""
        return self._replace(can=self.can | {*others})

    def without(self, *others: Ability) -> "Abilities":
        """A copy that cannot do these."""
        return self._replace(can=self.can - {*others})


def _row(names: str, max_latents: int | None = None) -> Abilities:
    return Abilities(frozenset(Ability[name] for name in names.split()), max_latents)


_MODELS = "PLAIN SERIES ROW_LATENTS WEIGHTS"
_GAUSSIAN = "ATTRIBUTES FIXED NESTED MIXTURE RESIDUALS REFIT"
_BAYESIAN = "PRIOR LEARN EVIDENCE NUMPYRO"

TABLE = {
    "Grid": _row(f"{_MODELS} {_BAYESIAN} STEPS DISCRETE DERIVATIVES RESIDUALS"),
    "Conjugate": _row(
        f"PLAIN SERIES WEIGHTS {_BAYESIAN} {_GAUSSIAN} STEPS SHARED DERIVATIVES", 256
    ),
    "Laplace": _row(f"{_MODELS} {_BAYESIAN} {_GAUSSIAN} SHARED QUADRATURE DERIVATIVES", 128),
    "Variational": _row(f"{_MODELS} {_BAYESIAN} {_GAUSSIAN} STEPS"),
    "GaussianProcess": _row(f"TERMS WEIGHTS {_BAYESIAN} MIXTURE RESIDUALS"),
    "Prototypes": _row("PLAIN STEPS SHARED FIXED DERIVATIVES"),
    "MAML": _row(f"{_MODELS} STEPS SHARED FIXED DERIVATIVES"),
    "VERSA": _row("PLAIN WEIGHTS STEPS SHARED FIXED DERIVATIVES"),
}
# A method's row under an option or a model that narrows it.
VARIANTS = {
    "Grid on mini-batches": TABLE["Grid"].without(Ability.SERIES),
    "Grid with rule='exact'": TABLE["Grid"].without(Ability.STEPS),
    "Conjugate on episodes": _row(
        "PLAIN WEIGHTS PRIOR EVIDENCE NUMPYRO MIXTURE DERIVATIVES RESIDUALS", 256
    ),
    "Variational on a large model": TABLE["Variational"].without(Ability.LEARN),
    "GaussianProcess on Curves": _row("TERMS WEIGHTS PRIOR LEARN MIXTURE EVIDENCE"),
    "GaussianProcess on a Regression": TABLE["GaussianProcess"].without(Ability.MIXTURE),
    "GaussianProcess by maximum likelihood": TABLE["GaussianProcess"].without(
        Ability.MIXTURE, Ability.LEARN
    ),
    "GaussianProcess with nugget=False": TABLE["GaussianProcess"].without(Ability.NUMPYRO),
    "VERSA by class": TABLE["VERSA"].without(Ability.WEIGHTS),
}
# For a user's method: every model that is a function is passed on to it.
DEFAULT = _row(f"{_MODELS} DISCRETE SHARED FIXED DERIVATIVES")

_ADVICE = {
    Ability.PLAIN: " Leave method= out, and one is chosen.",
    Ability.TERMS: (
        " Leave method= out, or use mb.GaussianProcess(), which takes calibrate= "
        "and components= too."
    ),
    Ability.DISCRETE: " Or sum the latent out in the model.",
    Ability.LEARN: " Or fit all the tasks together.",
    Ability.STEPS: (
        " So can the other baselines. A Regression with time or groups is always fitted by "
        "GaussianProcess."
    ),
    Ability.WEIGHTS: " Or repeat the rows.",
    Ability.SHARED: " Or make the shared sites params.",
}


def refusal(name: str, ability: Ability, reason: str = "") -> ModelError:
    """The error for a method that lacks an ability. It names the methods that have it."""
    able = ", ".join(method for method, row in TABLE.items() if ability in row.can)
    because = f", and {reason}" if reason else ""
    return ModelError(
        f"{name} cannot {ability.value}{because}. These can: {able}.{_ADVICE.get(ability, '')}"
    )


def require_able(name: str, abilities: Abilities, program: Program, needs: Needs) -> None:
    """Refuse a model that needs what the method lacks."""
    for ability, reason in needs.items():
        if ability not in abilities.can:
            raise refusal(name, ability, reason)
    if (most := abilities.max_latents) is not None and program.size > most:
        raise ModelError(
            f"The model has {program.size:,} latents; {name} takes {most}. Use Variational."
        )


def require_variant(name: str, program: Program, needs: Needs | None = None) -> None:
    require_able(name, VARIANTS[name], program, model_needs(program) | (needs or {}))


def model_needs(program: Program) -> Needs:
    """What it takes to adapt this model to a task."""
    needs = {Ability.TERMS if program.traits.terms else Ability.PLAIN: ""}
    if WEIGHTS in program.model.arguments:
        needs[Ability.WEIGHTS] = ""
    for site in program.analysis.weighted_sites:
        needs[Ability.WEIGHTS] = f"the model has a factor, scale or mask at site {site!r}"
    if program.latents.discrete:
        needs[Ability.DISCRETE] = (
            f"the model has the discrete latent {listing(program.latents.discrete)}"
        )
    if names := program.analysis.row_latents:
        needs[Ability.ROW_LATENTS] = f"the model has {listing(names)}"
    if program.series:
        needs[Ability.SERIES] = "it would take this model's rows one by one"
    return needs


def hierarchy_needs(program: Program, attributes: bool, fixed: bool) -> Needs:
    """What it takes to learn a prior under those options of `fit`, and under `shared=`."""
    needs = {}
    if attributes and not program.traits.terms:
        needs[Ability.ATTRIBUTES] = "it has no Gaussian prior here for them to move"
    if program.params.sampled:
        needs[Ability.SHARED] = ""
    if fixed:
        needs[Ability.FIXED] = ""
    return needs
