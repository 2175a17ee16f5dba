"""The NumPyro function behind `Regression`: a linear predictor, and a family."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ..model.sites import tracing


def _whole_numbers(y: np.ndarray, upper: Any) -> np.ndarray:
    return (y >= 0) & (y <= upper) & (y % 1 == 0) & (np.floor(upper) == upper)


class Family(NamedTuple):
    """A distribution for the target, given the linear predictor.

    Attributes:
        distribution: Takes the predictor, a function that gives the noise scale, and the trials.
            It may declare params of its own.
        link: `identity`, `log` or `logit`. It decides how the target is standardised.
        support: The values that the target may take, in words.
        contains: Which targets are such values, given their upper bound: the trials, or infinity.
        binary: Whether the target is one of two classes, which may be labels.
        trials: Whether it needs a column of trials.
    """

    distribution: Callable[[Any, Callable[[], Any], Any], dist.Distribution]
    link: str
    support: str = "real numbers"
    contains: Callable[[np.ndarray, Any], np.ndarray] | None = None
    binary: bool = False
    trials: bool = False

    @property
    def builtin(self) -> bool:
        return getattr(self.distribution, "__module__", None) == __name__

    @property
    def discrete(self) -> bool:
        with tracing():
            return self.distribution(0.0, lambda: 1.0, 1).support.is_discrete


def _normal(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    return dist.Normal(predictor, noise())


def _student_t(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    df = numpyro.param("df", 6.0, constraint=constraints.greater_than(2.0))
    # The floor keeps a task that lies exactly on a line from having infinite density.
    return dist.StudentT(df, predictor, jnp.hypot(noise(), 1e-4))


def _bernoulli(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    return dist.Bernoulli(logits=predictor)


def _binomial(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    return dist.Binomial(trials, logits=predictor)


def _poisson(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    return dist.Poisson(jnp.exp(predictor))


def _negative_binomial(predictor: Any, noise: Any, trials: Any) -> dist.Distribution:
    concentration = numpyro.param("concentration", 2.0, constraint=constraints.positive)
    return dist.NegativeBinomial2(jnp.exp(predictor), concentration)


FAMILIES = {
    "normal": Family(_normal, "identity"),
    "student_t": Family(_student_t, "identity"),
    "bernoulli": Family(_bernoulli, "logit", "0 or 1", _whole_numbers, binary=True),
    "binomial": Family(_binomial, "logit", "whole numbers", _whole_numbers, trials=True),
    "poisson": Family(_poisson, "log", "whole numbers from 0", _whole_numbers),
    "negative_binomial": Family(_negative_binomial, "log", "whole numbers from 0", _whole_numbers),
}


@dataclass(frozen=True)
class Predictor:
    """A generalised linear model. Its priors suit standardised columns, times `prior_scale`."""

    family: Family
    noise: str
    hidden: tuple[int, ...] = ()
    prior_scale: float = 1.0
    site: str = "y"

    def __call__(
        self,
        features: Any = None,
        shared: Any = None,
        offset: Any = None,
        trials: Any = None,
        y: Any = None,
        **_: Any,  # the columns of the parts that `Terms` describes
    ) -> None:
        predictor = numpyro.sample("intercept", dist.Normal(0.0, 2.0 * self.prior_scale))
        if features is not None:
            features = self._learned(features) if self.hidden else features
            prior = dist.Normal(0.0, self.prior_scale).expand([features.shape[-1]]).to_event(1)
            predictor += features @ numpyro.sample("slopes", prior)
        if shared is not None:
            predictor += shared @ numpyro.param("shared", np.zeros(shared.shape[-1]))
        if offset is not None:
            predictor += offset
        numpyro.sample(
            self.site, self.family.distribution(predictor, cache(self._noise), trials), obs=y
        )

    def _noise(self) -> Any:
        if self.noise == "task":
            return numpyro.sample("noise", dist.LogNormal(-0.7, 1.0 + np.log(self.prior_scale)))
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
