"""Terms that a calibrated fit adds to a model whose residuals call for them.

Each is a handler on a target's distribution, so it serves any model. Rows stay independent given
the latents, and so every Gaussian method fits the result.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.primitives import Message, Messenger

from ..distributions import plain
from .wrappers import parameters_of

DRIFT_PARAMS = ("drift_sd", "slope_drift_sd")
_CURVE_TERMS = 3
_DAMPING = 0.5  # of the knots' range: how far beyond it a change of slope goes on
_LOG_CEILING = 2.0
_POSITIVE = dist.constraints.positive
_LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.Logistic, dist.Gumbel)
_BERNOULLI = (dist.BernoulliLogits, dist.BernoulliProbs)
_BINOMIAL = (dist.BinomialLogits, dist.BinomialProbs)
_ZERO_INFLATED = (dist.discrete.ZeroInflatedProbs, dist.discrete.ZeroInflatedLogits)
_Change = Callable[[dist.Distribution], dist.Distribution]


class Overdispersion(NamedTuple):
    """Makes a Poisson a negative binomial, and a binomial a beta-binomial, of the same mean."""

    site: str
    param: str

    def sample(self, columns: dict[str, Array]) -> _Change:
        concentration = numpyro.param(self.param, 5.0, constraint=_POSITIVE)
        return partial(_overdispersed, concentration=concentration)


class Drift(NamedTuple):
    """Adds a local linear trend along one feature to each task's linear predictor.

    That is a random walk in the level plus one in the slope. It is linear between its knots, and
    its variance goes on growing beyond them. Each of `params` is the SD of what one walk adds
    over the knots' whole range. Series often fan out, so the steps at the end are `drift_growth`
    times as large as those at the start.

    Attributes:
        argument, column: Where the feature is among the model's arguments.
        start: The first value of the params.
        curved: Whether the walks have a mean, which is a smooth curve that all tasks share.
    """

    site: str
    prefix: str
    argument: str
    column: int
    knots: tuple[float, ...]
    start: float
    curved: bool

    @property
    def params(self) -> list[str]:
        return [self.prefix + name for name in DRIFT_PARAMS]

    @property
    def latent(self) -> str:
        return f"steps of the drift of {self.site}"

    def sample(self, columns: dict[str, Array]) -> _Change:
        feature, knots = jnp.asarray(columns[self.argument]), np.array(self.knots)
        x = (feature.reshape(len(feature), -1)[:, self.column] - knots[0]) / np.ptp(knots)
        trend = partial(_local_trend, x, (knots - knots[0]) / np.ptp(knots))
        level, slope = (numpyro.param(k, self.start, constraint=_POSITIVE) for k in self.params)
        growth = numpyro.param(f"{self.prefix}drift_growth", 1.0, constraint=_POSITIVE)
        basis = trend(level, slope, growth)
        steps = numpyro.sample(self.latent, dist.Normal().expand([basis.shape[1]]).to_event(1))
        shift = basis @ steps
        if self.curved:
            smoothest = trend(1e-9, self.start, 1.0)[:, 1:-2][:, -_CURVE_TERMS:]
            mean = numpyro.param(f"{self.prefix}drift_mean", np.zeros(smoothest.shape[1]))
            shift += smoothest @ mean
        return partial(_shifted, shift=shift)


Addition = Overdispersion | Drift


def hidden_latents(additions: Sequence[Addition]) -> list[str]:
    """They keep their written priors, and are not reported."""
    return [addition.latent for addition in additions if isinstance(addition, Drift)]


def with_additions(
    model: Callable[..., object], additions: Sequence[Addition]
) -> Callable[..., object]:
    return partial(_extended, model, additions) if additions else model


def _extended(
    model: Callable[..., object], additions: Sequence[Addition], /, *args: Array, **columns: Array
) -> object:
    named = dict(zip((parameter.name for parameter in parameters_of(model)), args)) | columns
    with ExitStack() as stack:
        for addition in reversed(additions):  # the innermost handler acts first
            stack.enter_context(_Changed(addition.site, addition.sample(named)))
        return model(*args, **columns)


class _Changed(Messenger):
    def __init__(self, site: str, change: _Change) -> None:
        super().__init__()
        self.site, self.change = site, change

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or msg["name"] != self.site:
            return
        if type(fn := plain(msg["fn"])) in _ZERO_INFLATED:
            fn = dist.ZeroInflatedDistribution(self.change(plain(fn.base_dist)), gate=fn.gate)
        else:
            fn = self.change(fn)
        msg["fn"] = fn.expand(np.broadcast_shapes(fn.batch_shape, msg["fn"].batch_shape))


def _local_trend(
    x: Array, knots: np.ndarray, level_sd: ArrayLike, slope_sd: ArrayLike, growth: ArrayLike
) -> Array:
    """Its value at each `x` for each standard normal step. The knots run from 0 to 1.

    The level and the slope are both centred, since the model has its own. The steps are in order
    of smoothness, and the last two are for beyond the knots.
    """
    widths, middles = np.diff(knots), (knots[1:] + knots[:-1]) / 2
    root, centring = np.sqrt(widths), np.eye(len(widths)) - widths
    # The covariance of the slopes between knots, for an integrated walk that has variance 1 at 1.
    slopes = 3 * centring @ np.minimum.outer(middles, middles) @ centring.T
    # On these axes the steps of both walks are independent.
    sizes, axes = np.linalg.eigh(root[:, None] * slopes * root)
    smooth = slope_sd**2 * sizes.clip(0)
    sd = jnp.sqrt(level_sd**2 + smooth)
    passed = jnp.clip((x[:, None] - knots[:-1]) / widths, 0, 1) - (1 - middles)
    beyond = jnp.maximum(jnp.stack([-x, x - 1], axis=1), 0)
    damped = _DAMPING * jnp.tanh(beyond / _DAMPING)
    outwards = axes[[0, -1]] / root[[0, -1], None] * np.array([[-1], [1]])
    ends = growth ** np.array([-0.5, 0.5])
    continued = (passed * root * growth ** (middles - 0.5)) @ axes * sd
    continued += (damped * ends) @ outwards * smooth / sd
    further = jnp.where(beyond > 0, level_sd**2 * beyond + slope_sd**2 * damped**3, 1.0)
    return jnp.hstack([continued, (beyond > 0) * ends * jnp.sqrt(further)])


def _overdispersed(fn: dist.Distribution, concentration: ArrayLike) -> dist.Distribution:
    if type(fn) is dist.Poisson:
        return dist.NegativeBinomial2(fn.rate, concentration)
    if type(fn) in _BINOMIAL:
        return dist.BetaBinomial(*_shares(fn.logits, concentration), fn.total_count)
    raise NotImplementedError(f"{type(fn).__name__} has no overdispersed form")


def _shifted(fn: dist.Distribution, shift: Array) -> dist.Distribution:
    """On the scale of the family's usual link."""
    kind = type(fn)
    if kind in _LOCATION_SCALE:
        return kind(fn.loc + shift, fn.scale)
    if kind is dist.StudentT:
        return kind(fn.df, fn.loc + shift, fn.scale)
    if kind is dist.Poisson:
        return kind(fn.rate * _factor(shift))
    if kind is dist.NegativeBinomial2:
        return kind(fn.mean * _factor(shift), fn.concentration)
    if kind in (dist.Gamma, dist.GammaPoisson):
        return kind(fn.concentration, fn.rate / _factor(shift))
    if kind in _BERNOULLI:
        return dist.BernoulliLogits(fn.logits + shift)
    if kind in _BINOMIAL:
        return dist.BinomialLogits(fn.logits + shift, fn.total_count)
    if kind in (dist.Beta, dist.BetaBinomial):
        a, b = fn.concentration1, fn.concentration0
        trials = [fn.total_count] if kind is dist.BetaBinomial else []
        return kind(*_shares(jnp.log(a / b) + shift, a + b), *trials)
    raise NotImplementedError(f"{kind.__name__} has no linear predictor")


def _factor(shift: Array) -> Array:
    """The exponential, continued by its tangent, so that an uncertain drift keeps a usual mean."""
    low = jnp.minimum(shift, _LOG_CEILING)
    return jnp.exp(low) * (1 + shift - low)


def _shares(logits: Array, whole: ArrayLike) -> tuple[Array, Array]:
    return jax.nn.sigmoid(logits) * whole, jax.nn.sigmoid(-logits) * whole
