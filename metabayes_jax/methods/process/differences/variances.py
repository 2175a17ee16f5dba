"""Kinds of task that differ in their variance components, by maximum likelihood for the mixture."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from ....data.chunks import Chunk, map_tasks, sum_chunks
from ....data.tasks import Rows
from ....kernels.axes import AnyArray
from ....kernels.normal_points import sobol_normal
from ....runtime.compilation import jit
from ....runtime.devices import total
from ....runtime.optimisation import Minimum, minimize
from ..components import Scale, ScaleCoupling, VarianceKinds
from ..evidence import task_evidence
from ..levels import Levels
from ..observations import Working, with_kind
from ..prior import SharedWeights
from ..problem import Problem
from ..process import Process

MOST_KINDS = 8
_FIRST_SD, _FACTOR_SD = 0.7, 1.5  # of the log factors: at the start, and under their prior
_STEPS, _GAIN = 30, 3e-4  # of L-BFGS; and nats per row, below which a step is not worth taking
_PARAMETER_COST, _ROW_COST = 2.0, 1e-3  # the nats that a kind must gain, for each of those
_EM_STEPS = 50


class Mixture(NamedTuple):
    """`theta` is as for `Hyperprior`."""

    theta: Float[AnyArray, " coordinate"]
    log_factors: Float[AnyArray, "kind component"]
    logits: Float[AnyArray, " kind"]

    @classmethod
    def start(cls, theta: np.ndarray, components: int) -> "Mixture":
        half = sobol_normal(MOST_KINDS // 2, components, 0.5)
        points = np.vstack([half, -half])
        return cls(theta, _FIRST_SD * points / points.std(axis=0), np.zeros(MOST_KINDS))


class Fixed(NamedTuple):
    """What is held while the kinds are learned: the shared mean, and so the transform too."""

    problem: Problem
    weights: SharedWeights
    levels: Levels

    def process(self, mixture: Mixture) -> Process:
        kinds = VarianceKinds(mixture.log_factors, jnp.exp(mixture.logits))
        return Process(self.problem.terms, (*self.problem.hyperprior.at(mixture.theta), kinds))

    @property
    def free(self) -> np.ndarray:
        """Which coordinates of `theta` describe the variation within a task."""
        return self.problem.hyperprior.of_components(
            lambda part: bool(part.by_kind) or isinstance(part, Scale | ScaleCoupling)
        )


def improved(fixed: Fixed, start: Mixture, parts: list[Chunk], rows: float) -> Mixture:
    """By L-BFGS. Each chunk has its rows beside their working rows."""
    scales, ends = fixed.problem.hyperprior.scales, np.cumsum([x.size for x in start[:2]])
    of_factors = np.full(start.log_factors.size, _FACTOR_SD)
    prior_sds = np.concatenate([scales, of_factors, np.ones(MOST_KINDS)])
    shares = np.where(np.arange(len(prior_sds)) < ends[0], 1.0, 1 / MOST_KINDS)
    unit = (prior_sds**-2 + shares * rows / 200) ** -0.5
    unit[: ends[0]] *= fixed.free
    origin, trace = np.concatenate([*map(np.ravel, start)]), list[float]()
    on_device = jax.device_put(fixed)

    def at(x: np.ndarray) -> Mixture:
        theta, log_factors, logits = np.split(origin + unit * x, ends)
        return Mixture(theta, log_factors.reshape(start.log_factors.shape), logits)

    def negative(x: np.ndarray) -> tuple[float, np.ndarray]:
        compiled, standard = partial(_evidence, on_device, at(x)), (origin + unit * x) / prior_sds
        flat = sum_chunks(lambda rows: compiled(*rows)[0], parts)
        if not np.isfinite(flat).all():  # the line search can back away from a finite value only
            return 1e3 * rows, 0 * x
        return standard @ standard / 2 - flat[0], unit * (standard / prior_sds - flat[1:])

    def record(reached: Minimum) -> None:
        trace.append(reached.fun)
        if len(trace) > 3 and trace[-4] - trace[-1] < 3 * max(_GAIN * rows, 0.1):
            raise StopIteration

    options = {"maxiter": _STEPS, "maxcor": 40, "ftol": 0.0}
    return at(minimize(negative, 0 * origin, options=options, callback=record).x)


def evidences(
    fixed: Fixed, mixture: Mixture, parts: list[Chunk], n: int
) -> Float[np.ndarray, "task kind"]:
    return map_tasks(lambda chunk: _evidence(fixed, mixture, *chunk.rows)[1], parts, n)


def pruned(
    mixture: Mixture, by_kind: Float[np.ndarray, "task kind"], rows: float
) -> tuple[Mixture, float]:
    """Without each kind that gains too little, and with the commonest first; and its evidence.

    A kind that is gone has a logit of minus infinity.
    """
    cost = max(_PARAMETER_COST * (mixture.log_factors.shape[1] + 1), _ROW_COST * rows)
    logits, value = _weights(by_kind, np.asarray(mixture.logits))
    while len(kept := np.flatnonzero(logits > -np.inf)) > 1:
        without = (np.where(np.arange(MOST_KINDS) == k, -np.inf, logits) for k in kept)
        fewer = max((_weights(by_kind, each) for each in without), key=lambda found: found[1])
        if value - fewer[1] > cost:
            break
        logits, value = fewer
    order = np.argsort(-logits, kind="stable")
    value -= cost * (len(kept) - 1)
    return Mixture(mixture.theta, mixture.log_factors[order], logits[order]), value


def _weights(by_kind: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, float]:
    """The kinds' log-weights by EM, with one more task shared between them; and the evidence."""
    present = logits > -np.inf
    likelihoods, weights = softmax(by_kind[:, present], axis=1), softmax(logits[present])
    for _ in range(_EM_STEPS):
        counts = weights * total(1 / (likelihoods @ weights) @ likelihoods) + 1 / len(weights)
        weights = counts / counts.sum()
    logits = np.full(len(logits), -np.inf)
    logits[present] = np.log(weights)
    return logits, float(total(logsumexp(by_kind + logits, axis=1).sum()))


@jit()
def _evidence(
    fixed: Fixed, mixture: Mixture, rows: Rows, working: Working | None
) -> tuple[Array, Float[Array, "task kind"]]:
    """A chunk's evidence under the mixture, followed by its gradient; and that under each kind."""
    problem, weights, levels = fixed

    def summed(mixture: Mixture) -> tuple[Array, Array]:
        process = fixed.process(mixture)

        def one(rows: Rows, working: Working | None, kind: Array) -> Array:
            own = with_kind(rows, kind)
            return task_evidence(process, levels, problem, weights, own, working)[0]

        by_kind = jax.vmap(one, (None, None, 0))
        found = jax.vmap(by_kind, (0, 0, None))(rows, working, jnp.arange(MOST_KINDS))
        return jax.nn.logsumexp(found + jax.nn.log_softmax(mixture.logits), axis=1).sum(), found

    (value, by_kind), gradient = jax.value_and_grad(summed, has_aux=True)(mixture)
    return jnp.concatenate([value[None], *map(jnp.ravel, gradient)]), by_kind
