"""What stays fixed during a fit, and the model at each point that the optimiser tries."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Bool, Float

from ...data.tasks import Ragged
from ...kernels.axes import AnyArray
from ...model.terms import Terms
from ...runtime.devices import total
from .components import Coefficients, Drift, Noise
from .hyperprior import Hyperprior
from .levels import Levels, effect_of_levels, level_positions, level_sds
from .prior import SharedWeights
from .process import Process

PROBES = 8
# The effect of a time has a scale mixture of normals as its prior, so that a rare, large shock to
# all tasks is not taken for part of a season. These are the multiples of its SD, and their weights.
_SHOCK_WIDTHS = np.array([[1.0, 4.0, 16.0, 64.0], [0.98, 0.014, 0.004, 0.002]])


class EarlierFit(NamedTuple):
    """What earlier tasks said of the shared weights, the levels and `phi`.

    The weights' posterior, which has this `precision`, is their prior now. The levels are held.
    """

    weights: SharedWeights
    precision: Float[AnyArray, "weight weight"]
    levels: Levels
    param_precision: Float[AnyArray, " param"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Its argument `theta` is that of the hyperprior, and then the posterior of the sparse labels'
    levels: each one's mean and log SD, roughly whitened.

    Attributes:
        penalised: False for plain maximum likelihood, with fixed effects and no hyperprior.
        level_rows: The number of rows at each of those levels. An attribute's counts its tasks.
        probes: Random unit vectors, for Hutchinson's estimate of what their variances add.
    """

    terms: Terms = field(metadata={"static": True})
    penalised: bool = field(metadata={"static": True})
    hyperprior: Hyperprior
    level_rows: Float[AnyArray, " level"]
    probes: Float[AnyArray, "level probe"]
    earlier: EarlierFit | None = None

    @classmethod
    def of(
        cls,
        terms: Terms,
        penalised: bool,
        hyperprior: Hyperprior,
        tasks: Ragged,
        earlier: EarlierFit | None = None,
    ) -> Self:
        labels = [terms.labels[i] for i, _ in terms.sparse_effects]
        counts = np.zeros(n := sum(label.levels for label in labels))
        positions = level_positions(terms, tasks.rows.columns["labels"]).T if n else ()
        for label, at in zip(labels, positions):
            counts += np.bincount(at[tasks.starts] if label.attribute else at, minlength=n)
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (n, PROBES)) / PROBES**0.5
        return cls(
            terms, penalised, hyperprior, counts[:0] if earlier else total(counts), probes, earlier
        )

    def unpack(self, theta: Array) -> tuple[Process, Levels, Array]:
        """The model, and the levels' posterior with its divergence from their prior."""
        n = len(self.level_rows)
        own, mean, log_sd = jnp.split(theta, [len(theta) - 2 * n, len(theta) - n])
        process = Process(self.terms, self.hyperprior.at(own))
        if not n:
            return (
                process,
                self.earlier.levels if self.earlier else Levels(mean, log_sd),
                jnp.zeros(()),
            )
        prior = level_sds(process)
        unit = jax.lax.rsqrt(1 + prior**2 * self.level_rows / _row_variance(process))
        mean, sd = unit * mean, unit * jnp.exp(log_sd / 2**0.5)
        squares, is_period = mean**2 + sd**2, _is_period(self.terms)
        widths, weights = _SHOCK_WIDTHS.copy()
        of_periods = logsumexp(np.log(weights / widths) - squares[:, None] / widths**2 / 2, axis=1)
        divergence = -jnp.where(is_period, of_periods, -squares / 2) - 0.5 - jnp.log(sd)
        return process, Levels(prior * mean, prior * sd), divergence.sum()

    def weight_prior(self, process: Process) -> tuple[AnyArray | float, AnyArray]:
        """The mean and precision of the shared weights."""
        if self.earlier:
            return self.earlier.weights.mean, self.earlier.precision
        return 0.0, process.precision()

    def log_hyperprior(self, theta: Array) -> Array:
        own = theta[: len(theta) - 2 * len(self.level_rows)]
        return self.penalised * self.hyperprior.log_density(own)

    def random(self, size: int) -> Bool[np.ndarray, " weight"]:
        """Which of the weights have a prior."""
        terms = self.terms
        fixed = 1 + terms.features + terms.shared + terms.attributes * terms.moderated
        return self.penalised | (np.arange(size) >= fixed)


def _is_period(terms: Terms) -> Bool[np.ndarray, " level"]:
    found = np.array([terms.labels[i].period for i, _ in terms.sparse_effects])
    return found[effect_of_levels(terms)]


def _row_variance(process: Process) -> Float[Array, " level"]:
    """About the error with which a row shows its level: the noise, and more for an attribute."""
    terms, between = process.terms, jnp.exp(2 * process.get(Coefficients).log_sd)
    nested = jnp.stack([terms.labels[i].attribute * between[j] for i, j in terms.sparse_effects])
    noise, drift = process.find(Noise), process.find(Drift)
    white = (jnp.exp(2 * noise.log_sd) if noise else 0.0) if terms.noise else 2.0
    serial = jnp.exp(2 * drift.log_sd) if drift else 0.0
    return nested[effect_of_levels(terms)] + (white + 0.5 * terms.known_noise + serial)
