"""NumPyro's distributions of counts, with formulas that hold from 0 to a billion."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ..kernels import counts
from .operations import TakesFloats, cdf, plain

_LOGIT_LIMIT = 60.0  # beyond it a probability may underflow, and its log is linear in the logit


def _floats(*values: ArrayLike) -> list[Array]:
    single = all(jnp.result_type(value) == jnp.float32 for value in values)
    return [jnp.asarray(value, jnp.float32 if single else float) for value in values]


class Poisson(dist.Poisson, TakesFloats):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return counts.poisson_log_pmf(*_floats(value, self.rate))

    def cdf(self, value: Array) -> Array:
        return counts.poisson_cdf(*_floats(value, self.rate))

    def ratio(self, k: Array) -> Array:
        """The probability of `k + 1` over that of `k`."""
        return self.rate / (k + 1)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (rate,) = _floats(self.rate)
        return counts.poisson_draws(key, jnp.broadcast_to(rate, self.shape(sample_shape)))


class NegativeBinomial(dist.GammaPoisson, TakesFloats):
    def _chances(self) -> list[Array]:
        return _floats(1 / (1 + 1 / self.rate), 1 / (1 + self.rate))

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        k, size = _floats(value, self.concentration)
        return counts.negative_binomial_log_pmf(k, size, *self._chances())

    def cdf(self, value: Array) -> Array:
        return counts.incomplete_beta(*_floats(self.concentration, value + 1), *self._chances())

    def ratio(self, k: Array) -> Array:
        return (k + self.concentration) / ((k + 1) * (1 + self.rate))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        return counts.poisson_draws(second, self._gamma.sample(first, sample_shape))


class BernoulliProbs(dist.BernoulliProbs):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        """Clamped as NumPyro's is, but with finite derivatives of any order at a chance of 0."""
        (p,) = _floats(self.probs)
        limits, never = jnp.finfo(p.dtype), (value == 0) | (p <= 0)
        log_p = jnp.where(never, jnp.log(limits.tiny), jnp.log(jnp.where(never, 1.0, p)))
        return jnp.where(value == 0, jnp.log1p(-jnp.minimum(p, 1 - limits.eps)), log_p)


class BinomialProbs(dist.BinomialProbs, TakesFloats):
    def _chances(self) -> list[Array]:
        return _floats(self.probs, 1 - self.probs)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        n, k = _floats(self.total_count, value)
        return counts.binomial_log_pmf(k, n - k, *self._chances())

    def cdf(self, value: Array) -> Array:
        (n, k), (p, q) = _floats(self.total_count, value), self._chances()
        return jnp.where(k < n, counts.incomplete_beta(jnp.maximum(n - k, 1), k + 1, q, p), 1)

    def log_ratio(self, k: Array) -> Array:
        """Of the probability of `k + 1` to that of `k`."""
        return jnp.log(jnp.maximum(self.total_count - k, 0) / (k + 1)) + self.logits

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        arguments = (*_floats(self.total_count), *self._chances())
        shape = self.shape(sample_shape)
        return counts.binomial_draws(key, *(jnp.broadcast_to(v, shape) for v in arguments))


class BinomialLogits(dist.BinomialLogits, TakesFloats):
    cdf, log_ratio, sample = BinomialProbs.cdf, BinomialProbs.log_ratio, BinomialProbs.sample

    def _limited(self) -> Array:
        return jnp.clip(self.logits, -_LOGIT_LIMIT, _LOGIT_LIMIT)

    def _chances(self) -> list[Array]:
        return _floats(jax.nn.sigmoid(self._limited()), jax.nn.sigmoid(-self._limited()))

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        n, k = _floats(self.total_count, value)
        slope, beyond = jnp.where(self.logits < 0, k, k - n), self.logits - self._limited()
        return counts.binomial_log_pmf(k, n - k, *self._chances()) + slope * beyond


def _beta_binomial_log_pmf(
    fn: dist.BetaBinomial | dist.BetaNegativeBinomial, k: ArrayLike, rest: ArrayLike
) -> Array:
    both = jnp.broadcast_arrays(*_floats(k, rest, fn.concentration1, fn.concentration0))
    return counts.dirichlet_multinomial_log_pmf(jnp.stack(both[:2], -1), jnp.stack(both[2:], -1))


class BetaNegativeBinomial(dist.BetaNegativeBinomial, TakesFloats):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return _beta_binomial_log_pmf(self, value, self.n) - jnp.log1p(value / self.n)


class BetaBinomial(dist.BetaBinomial, TakesFloats):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return _beta_binomial_log_pmf(self, value, self.total_count - value)

    def log_ratio(self, k: Array) -> Array:
        rest = jnp.maximum(self.total_count - k, 0)
        odds = (k + self.concentration1) / (jnp.maximum(rest - 1, 0) + self.concentration0)
        return jnp.log(odds * rest / (k + 1))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        probs = self._beta.sample(first, sample_shape)
        return BinomialProbs(probs, self.total_count).sample(second)


class ZeroInflated(dist.discrete.ZeroInflatedProbs):
    def cdf(self, value: Array) -> Array:
        return self.gate * (value >= 0) + (1 - self.gate) * cdf(plain(self.base_dist), value)


class ZeroInflatedLogits(dist.discrete.ZeroInflatedLogits):
    cdf = ZeroInflated.cdf


class Multinomial(dist.MultinomialProbs):
    """NumPyro's sampler needs the total as a constant, and time in proportion to it."""

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        probs = jnp.broadcast_to(self.probs, self.shape(sample_shape))
        return _multinomial_draws(key, self.total_count, probs)


class MultinomialLogits(dist.MultinomialLogits):
    sample = Multinomial.sample


class DirichletMultinomial(dist.DirichletMultinomial):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return counts.dirichlet_multinomial_log_pmf(*_floats(value, self.concentration))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        probs = self._dirichlet.sample(first, sample_shape)
        return _multinomial_draws(second, self.total_count, probs)


def _multinomial_draws(key: Array, total: ArrayLike, probs: Array) -> Array:
    """Each class takes a binomial share of what the classes before it left."""
    probs = jnp.moveaxis(probs, -1, 0)
    later = jnp.concatenate([jnp.cumsum(probs[:0:-1], axis=0)[::-1], 0 * probs[:1]])
    whole = jnp.maximum(probs + later, jnp.finfo(probs.dtype).tiny)

    def take(left: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        drawn = counts.binomial_draws(step[0], left, *step[1:])
        return left - drawn, drawn

    left = jnp.broadcast_to(total, probs.shape[1:]).astype(probs.dtype)
    steps = (jax.random.split(key, len(probs)), probs / whole, later / whole)
    return jnp.moveaxis(jax.lax.scan(take, left, steps)[1], 0, -1)
