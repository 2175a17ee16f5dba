"""`Regression`: a ready model, so that a table needs no model code."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ..errors import ModelError, listing, require_choice, require_count

CONTINUOUS = ("normal", "student_t")
FAMILIES = (*CONTINUOUS, "bernoulli", "binomial", "poisson", "negative_binomial")
_RESERVED = ("intercept", "noise", "df", "concentration")


@dataclass(frozen=True)
class Regression:
    """A generalised linear model whose coefficients differ from task to task.

    Columns are scaled internally and results come back in their own units. Text, Boolean and
    `categorical` columns are categories, with the first sorted level as the reference. Dates
    become elapsed days.

    Args:
        target: The column to predict.
        features: Columns whose coefficients vary by task, as the intercept does.
        shared: Columns with one coefficient for all tasks.
        categorical: Those features and shared columns whose numbers are only labels.
        family: `normal`, `student_t`, `bernoulli`, `binomial`, `poisson` or `negative_binomial`.
        noise: Whether each `"task"` has a noise scale of its own, or one is `"shared"` as in
            the classical mixed model. It matters for `normal` and `student_t`.
        trials: The column with the number of trials, for `binomial`.
        offset: A column added to the linear predictor, such as log exposure.
        hidden: Layer widths of a shared network that turns `features` into learned ones.
    """

    target: Any
    features: Sequence[Any] = ()
    _: KW_ONLY
    shared: Sequence[Any] = ()
    categorical: Sequence[Any] = ()
    family: str = "normal"
    noise: str = "task"
    trials: Any = None
    offset: Any = None
    hidden: Sequence[int] = ()

    def __post_init__(self) -> None:
        for option in ("features", "shared", "categorical", "hidden"):
            value = getattr(self, option)
            object.__setattr__(self, option, (value,) if np.isscalar(value) else tuple(value))
        require_choice("family", self.family, FAMILIES)
        require_choice("noise", self.noise, ("task", "shared"))
        for width in self.hidden:
            require_count("Each hidden width", width)
        inputs = [*self.features, *self.shared]
        used = [self.target, *inputs]
        if repeated := {name for name in used if used.count(name) > 1}:
            raise ModelError(f"Name {listing(repeated)} once only, as target, feature or shared.")
        if self.target in (self.trials, self.offset):
            raise ModelError(f"The target {self.target!r} cannot also be trials or offset.")
        if stray := [name for name in self.categorical if name not in used]:
            raise ModelError(f"categorical names {listing(stray)}; add it to features or shared.")
        if clash := [name for name in inputs if name in _RESERVED]:
            raise ModelError(f"{listing(clash)} names one of the model's own terms. Rename it.")
        if (self.family == "binomial") != (self.trials is not None):
            raise ModelError("family='binomial' and trials= go together: give both or neither.")
        if self.hidden and not self.features:
            raise ModelError("hidden= needs features to learn from.")

    def __call__(self, **columns: Any) -> None:
        """Run as a plain NumPyro model for one task: numeric columns, unscaled, vague priors."""

        def matrix(names: Sequence[Any]) -> Any:
            return jnp.stack([jnp.asarray(columns[k], float) for k in names], -1) if names else None

        Predictor(self.family, self.noise, tuple(self.hidden), spread=100.0, site=self.target)(
            features=matrix(self.features),
            shared=matrix(self.shared),
            offset=columns.get(self.offset),
            trials=columns.get(self.trials),
            y=columns.get(self.target),
        )


@dataclass(frozen=True)
class Predictor:
    """The NumPyro model behind `Regression`, on standardised columns."""

    family: str
    noise: str
    hidden: tuple[int, ...] = ()
    spread: float = 1.0
    site: str = "y"

    def __call__(
        self,
        features: Any = None,
        shared: Any = None,
        offset: Any = None,
        trials: Any = None,
        y: Any = None,
    ) -> None:
        numpyro.sample(self.site, self.likelihood(features, shared, offset, trials), obs=y)

    def likelihood(self, features: Any, shared: Any, offset: Any, trials: Any) -> Any:
        predictor = numpyro.sample("intercept", dist.Normal(0.0, 2.0 * self.spread))
        if features is not None:
            features = self._learned(features) if self.hidden else features
            prior = dist.Normal(0.0, self.spread).expand([features.shape[-1]]).to_event(1)
            predictor += features @ numpyro.sample("slopes", prior)
        if shared is not None:
            predictor += shared @ numpyro.param("shared", np.zeros(shared.shape[-1]))
        if offset is not None:
            predictor += offset
        match self.family:
            case "normal":
                return dist.Normal(predictor, self._noise())
            case "student_t":
                df = numpyro.param("df", 6.0, constraint=constraints.greater_than(2.0))
                # The floor keeps a task that lies exactly on a line from having infinite density.
                return dist.StudentT(df, predictor, jnp.hypot(self._noise(), 1e-4))
            case "bernoulli":
                return dist.Bernoulli(logits=predictor)
            case "binomial":
                return dist.Binomial(trials, logits=predictor)
            case "poisson":
                return dist.Poisson(jnp.exp(predictor))
        concentration = numpyro.param("concentration", 2.0, constraint=constraints.positive)
        return dist.NegativeBinomial2(jnp.exp(predictor), concentration)

    def _noise(self) -> Any:
        if self.noise == "task":
            return numpyro.sample("noise", dist.LogNormal(-0.7, 1.0 + np.log(self.spread)))
        return numpyro.param("noise", 0.5, constraint=constraints.positive)

    def _learned(self, x: Any) -> Any:
        for layer, shape in enumerate(itertools.pairwise((x.shape[-1], *self.hidden))):
            weights = numpyro.param(
                f"weights_{layer}", lambda key, s=shape: jax.random.normal(key, s) / s[0] ** 0.5
            )
            bias = numpyro.param(
                f"bias_{layer}", lambda key, s=shape: jax.random.normal(key, s[1:])
            )
            x = jnp.tanh(x @ weights + bias)
        return x
