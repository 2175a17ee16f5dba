"""The marginal likelihood, the product of all tasks' evidences, times the hyperprior."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Float

from ...data.chunks import Chunk, sum_chunks
from ...data.tasks import Rows
from ...kernels.axes import Tree, take
from ...runtime.compilation import effort, jit
from ...runtime.devices import epsilon, total
from ..bfgs import BFGS
from ..matrices import finite_differences
from .factors import Factored
from .hyperprior import Parameterisation, Scaling

MAX_HESSIAN = 700  # the most parameters whose whole Hessian is computed
_SUBSAMPLE = 240  # tasks


class TaskEvidence(NamedTuple):
    """A chunk's tasks under one Gaussian. Padding has no rows.

    Attributes:
        variance_ratio: The prior's variance in a fitted value over the noise's, summed over rows.
    """

    log_evidence: Float[Array, " task"]
    variance_ratio: Float[Array, " task"]
    rows: Float[Array, " task"]


# Takes a chunk's arrays, the scaling, a mean, a root and `phi`. Equal ones share compiled code.
Evidence = Callable[[Any, Scaling, Array, Array, Array], TaskEvidence]


class Totals(NamedTuple):
    """`TaskEvidence` summed over all tasks, and the gradient of the log-evidence in `theta`."""

    log_evidence: float
    variance_ratio: float
    rows: float
    gradient: np.ndarray


@dataclass(frozen=True)
class MarginalLikelihood:
    """The tasks, in chunks, and how a method computes the evidence of each.

    Attributes:
        layout: What each entry of `theta` stands for.
        approximate: Whether the evidence comes from an inner optimisation or quadrature.
        iterative: Whether it comes from an inner optimisation, whose code is slow unless optimised.
        weight: How many times each task counts, so that a subsample can stand for all.
    """

    evidence: Evidence
    chunks: list[Chunk]
    scaling: Scaling
    layout: Parameterisation
    approximate: bool = False
    iterative: bool = False
    weight: float = 1.0
    _latest: dict[bytes, np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def tasks(self) -> float:
        return float(total(np.array(sum(chunk.size for chunk in self.chunks))))

    @cached_property
    def subsample(self) -> Self | None:
        """A few chunks weighted to stand for all, if they hold enough tasks yet a small share."""
        largest = max(self.chunks, key=lambda chunk: chunk.size)
        needed = max(_SUBSAMPLE, 2 * (self.layout.length + len(self.scaling.params)))
        n = -(-needed // max(largest.size, 1))
        spread = self.chunks[:: max(len(self.chunks) // n, 1)][:n]
        few = replace(self, chunks=[largest] if n == 1 else spread)
        small = needed / 2 <= few.tasks <= self.tasks / 3
        return replace(few, weight=self.tasks / few.tasks) if small else None

    @property
    def for_standard_errors(self) -> Self:
        """The subsample, unless there are slopes: it may lack the rows of a rare category."""
        has_slopes = self.layout.attributes or not self.scaling.log_params.all()
        return self if has_slopes or self.subsample is None else self.subsample

    @cached_property
    def _on_device(self) -> Scaling:
        return jax.device_put(self.scaling)

    def totals(self, theta: np.ndarray) -> Totals:
        if (key := theta.tobytes()) not in self._latest:
            compiled = partial(_totals, self.evidence, self.layout, self._on_device, theta)
            self._latest.clear()
            self._latest[key] = self.weight * sum_chunks(compiled, self.chunks)
        flat = self._latest[key]
        return Totals(flat[0], flat[1], flat[2], flat[3:])

    def log_hyperprior(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        if not self.layout.has_hyperprior and self.scaling.earlier is None:
            return 0.0, np.zeros(len(theta))
        flat = np.asarray(_hyperprior(self.layout, self._on_device, theta))
        return flat[0], flat[1:]

    def log_posterior(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient."""
        totals, (value, gradient) = self.totals(theta), self.log_hyperprior(theta)
        return totals.log_evidence + value, totals.gradient + gradient

    def log_posteriors(self, thetas: np.ndarray) -> np.ndarray:
        compiled = partial(_values, self.evidence, self.layout, self.scaling, thetas)
        hyperprior = np.asarray(_hyperpriors(self.layout, self.scaling, thetas))
        with effort(small=False) if self.iterative else nullcontext():
            return sum_chunks(compiled, self.chunks) + hyperprior

    def curvature(self, theta: np.ndarray) -> np.ndarray:
        """Minus the Hessian of `log_posterior`."""
        if len(theta) > MAX_HESSIAN:
            return self.weight * self.tasks * np.eye(len(theta))
        return finite_differences(lambda at: self.log_posterior(at)[1], theta, epsilon())

    def optimiser(self, *, reuse_hessian: bool = False) -> BFGS:
        log_scale = np.append(np.ones(self.layout.length), self.scaling.log_params)
        rounding = 10 * epsilon() * self.tasks * self.scaling.task_size
        # The tolerance grows with the tasks, as each step costs a pass over them all.
        loosest = 0.05 if self.layout.calibrate else 1e-3  # 0.05 is a third of a standard error
        return BFGS(
            self.log_posterior,
            self.curvature,
            max_step=np.where(log_scale, 2.0, np.inf),
            tolerance=max(min(1e-10 * max(self.tasks / 100, 1) ** 3, loosest), rounding / 100),
            value_error=100 * rounding + self.approximate * (1e-3 + 1e-5 * self.tasks),
            reuse_hessian=reuse_hessian or len(log_scale) > 60,
        )


def _sums(
    evidence: Evidence, layout: Parameterisation, scaling: Scaling, theta: Array, chunk: Any
) -> tuple[Array, Array]:
    components, phi = layout.gaussians(scaling, theta)
    log_weights, means, roots = map(jnp.asarray, components)
    if layout.attributes:
        chunk, design = chunk
        shifts = design @ layout.effects(theta) @ scaling.unit[:, : layout.size].T
        evidence = partial(_shifted, evidence, shifts)
    if layout.components == 1:
        found = evidence(chunk, scaling, means[0], roots[0], phi)
    else:
        each = jax.vmap(evidence, (None, None, 0, 0, None))(chunk, scaling, means, roots, phi)
        mixed = logsumexp(log_weights[:, None] + each.log_evidence, axis=0)
        found = TaskEvidence(mixed, jnp.exp(log_weights) @ each.variance_ratio, each.rows[0])
    value, *rest = (jnp.where(found.rows > 0, part, 0).sum() for part in found)
    return value, jnp.array(rest, theta.dtype)


def _shifted(
    evidence: Evidence, shifts: Array, chunk: Tree, scaling: Scaling, mean: Array, *rest: Array
) -> TaskEvidence:
    """With a mean for each task. Statistics, unlike rows, have their task axis last."""
    axis = 0 if isinstance(chunk, Rows | Factored) else 1

    def one(task: Tree, shift: Array) -> TaskEvidence:
        alone = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), task)
        return take(evidence(alone, scaling, mean + shift, *rest), 0)

    return jax.vmap(one, (axis, 0))(chunk, shifts)


@jit(0, 1)
def _totals(
    evidence: Evidence, layout: Parameterisation, scaling: Scaling, theta: Array, chunk: Tree
) -> Array:
    sums = partial(_sums, evidence, layout, scaling, chunk=chunk)
    (value, rest), gradient = jax.value_and_grad(sums, has_aux=True)(theta)
    return jnp.concatenate([value[None], rest, gradient])


@jit(0, 1)
def _values(
    evidence: Evidence, layout: Parameterisation, scaling: Scaling, thetas: Array, chunk: Tree
) -> Array:
    return jax.lax.map(lambda theta: _sums(evidence, layout, scaling, theta, chunk)[0], thetas)


@jit(0)
def _hyperprior(layout: Parameterisation, scaling: Scaling, theta: Array) -> Array:
    value, gradient = jax.value_and_grad(partial(layout.log_hyperprior, scaling))(theta)
    return jnp.concatenate([value[None], gradient])


@jit(0)
def _hyperpriors(layout: Parameterisation, scaling: Scaling, thetas: Array) -> Array:
    return jax.vmap(partial(layout.log_hyperprior, scaling))(thetas)
