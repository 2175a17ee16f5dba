"""The NumPyro function behind `Regression`: a linear predictor, and a family."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from ..model.sites import tracing

Noise = Callable[[], Array]
Trials = Array | None
Bound = np.ndarray | float
GAPS = "gaps between cutpoints"


def _whole_numbers(y: np.ndarray, upper: Bound) -> np.ndarray:
    return (y >= 0) & (y <= upper) & (y % 1 == 0) & (np.floor(upper) == upper)


def _positive(y: np.ndarray, upper: Bound) -> np.ndarray:
    return y > 0


def _share(y: np.ndarray, upper: Bound) -> np.ndarray:
    return (y > 0) & (y < 1)


class Family(NamedTuple):
    """A distribution for the target, given the linear predictor.

    Attributes:
        distribution: Takes the predictor, a function that gives the noise scale, and the trials
            or the number of ordered classes. It may declare params of its own.
        link: `identity`, `log` or `logit`. It decides how the target is standardised.
        support: The values that the target may take, in words.
        contains: Which targets are such values, given their upper bound: the trials, or infinity.
        binary: Whether the target is one of two classes, which may be labels.
        trials: Whether it needs a column of trials.
        ordered: Whether the target is one of several classes that have an order.
        errors: `normal` or `student_t`, if the target or its log is the predictor plus such noise.
    """

    distribution: Callable[..., dist.Distribution]
    link: str
    support: str = "real numbers"
    contains: Callable[[np.ndarray, Bound], np.ndarray] | None = None
    binary: bool = False
    trials: bool = False
    ordered: bool = False
    errors: str | None = None

    @property
    def builtin(self) -> bool:
        return getattr(self.distribution, "__module__", None) == __name__

    @property
    def discrete(self) -> bool:
        with tracing():
            return self.distribution(0.0, lambda: 1.0, 2).support.is_discrete


def _normal(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return dist.Normal(predictor, noise())


def _student_t(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    df = numpyro.param("df", 6.0, constraint=constraints.greater_than(2.0))
    # The floor keeps a task that lies exactly on a line from having infinite density.
    return dist.StudentT(df, predictor, jnp.hypot(noise(), 1e-4))


def _bernoulli(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return dist.Bernoulli(logits=predictor)


def _binomial(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return dist.Binomial(trials, logits=predictor)


def _poisson(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return dist.Poisson(jnp.exp(predictor))


def _negative_binomial(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    concentration = numpyro.param("concentration", 2.0, constraint=constraints.positive)
    return dist.NegativeBinomial2(jnp.exp(predictor), concentration)


def _lognormal(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return dist.LogNormal(predictor, noise())


def _gamma_by_mean(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    shape = numpyro.param("shape", 5.0, constraint=constraints.positive)
    return dist.Gamma(shape, shape * jnp.exp(-predictor))


def _beta_by_mean(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    precision = numpyro.param("precision", 10.0, constraint=constraints.positive)
    return dist.Beta(precision * jax.nn.sigmoid(predictor), precision * jax.nn.sigmoid(-predictor))


def _ordinal(predictor: Array, noise: Noise, classes: int) -> dist.Distribution:
    """The cumulative logit model. The first cutpoint is 0, since tasks have an intercept."""
    gaps = jnp.zeros(0)
    if classes > 2:
        start = np.full(classes - 2, 4 / classes)
        gaps = numpyro.param(GAPS, start, constraint=constraints.positive)
    above = jnp.asarray(predictor)[..., None] - jnp.pad(jnp.cumsum(gaps), (1, 0))
    # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which does not cancel.
    edges = [(0, 0)] * (above.ndim - 1)
    logits = jnp.pad(jax.nn.log_sigmoid(above), [*edges, (1, 0)])
    logits += jnp.pad(jax.nn.log_sigmoid(-above), [*edges, (0, 1)])
    return dist.Categorical(logits=logits + jnp.pad(jnp.log(-jnp.expm1(-gaps)), 1))


def _zero_inflated(counts: dist.Distribution) -> dist.Distribution:
    share = numpyro.param("zero_share", 0.2, constraint=constraints.unit_interval)
    return dist.ZeroInflatedDistribution(counts, gate=share)


def _zero_inflated_poisson(predictor: Array, noise: Noise, trials: Trials) -> dist.Distribution:
    return _zero_inflated(_poisson(predictor, noise, trials))


def _zero_inflated_negative_binomial(
    predictor: Array, noise: Noise, trials: Trials
) -> dist.Distribution:
    return _zero_inflated(_negative_binomial(predictor, noise, trials))


_COUNTS = ("log", "whole numbers from 0", _whole_numbers)
_POSITIVE = ("log", "positive numbers (for a zero, give a limit and use censored=)", _positive)
_SHARES = "shares strictly between 0 and 1 (divide percentages by 100; censor a 0 or 1 at a limit)"

FAMILIES = {
    "normal": Family(_normal, "identity", errors="normal"),
    "student_t": Family(_student_t, "identity", errors="student_t"),
    "bernoulli": Family(_bernoulli, "logit", "0 or 1", _whole_numbers, binary=True),
    "binomial": Family(_binomial, "logit", "whole numbers", _whole_numbers, trials=True),
    "poisson": Family(_poisson, *_COUNTS),
    "negative_binomial": Family(_negative_binomial, *_COUNTS),
    "zero_inflated_poisson": Family(_zero_inflated_poisson, *_COUNTS),
    "zero_inflated_negative_binomial": Family(_zero_inflated_negative_binomial, *_COUNTS),
    "lognormal": Family(_lognormal, *_POSITIVE, errors="normal"),
    "gamma": Family(_gamma_by_mean, *_POSITIVE),
    "beta": Family(_beta_by_mean, "logit", _SHARES, _share),
    "ordinal": Family(_ordinal, "logit", ordered=True),
}


@dataclass(frozen=True)
class LinearPredictor:
    """A generalised linear model. Its priors suit standardised columns, times `prior_scale`."""

    family: Family
    noise: str
    hidden: tuple[int, ...] = ()
    prior_scale: float = 1.0
    site: str = "y"
    classes: int | None = None

    def __call__(
        self,
        features: Array | None = None,
        shared: Array | None = None,
        offset: Array | None = None,
        trials: Array | None = None,
        y: Array | None = None,
        se: Array | None = None,
        **_: Array,  # the columns of the parts that `Terms` describes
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
        noise = cache(self._noise) if se is None else lambda: se
        fn = self.family.distribution(predictor, noise, self.classes or trials)
        numpyro.sample(self.site, fn, obs=y)

    def _noise(self) -> Array:
        if self.noise == "task":
            return numpyro.sample("noise", dist.LogNormal(-0.7, 1.0 + np.log(self.prior_scale)))
        return numpyro.param("noise", 0.5, constraint=constraints.positive)

    def _learned(self, x: Array) -> Array:
        for layer, shape in enumerate(itertools.pairwise((x.shape[-1], *self.hidden))):
            weights = numpyro.param(
                f"weights_{layer}", lambda key, s=shape: jax.random.normal(key, s) / s[0] ** 0.5
            )
            bias = numpyro.param(
                f"bias_{layer}", lambda key, s=shape: jax.random.normal(key, s[1:])
            )
            x = jnp.tanh(x @ weights + bias)
        return x
