"""The paper's closed-form step on a Gaussian prior, from each task's posterior.

These functions run on the host for `fit`, and under `jit` for `learner`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from ....data.tasks import Rows
from ....errors import ModelError
from ....fitting.gaussians import Gaussians
from ....fitting.matrices import definite_inverse
from ....fitting.mixed.factors import FEW_PARAMS
from ....fitting.mixed.hyperprior import Parameterisation, Scaling
from ....fitting.training import Confounding, Training
from ....kernels.axes import AnyArray, namespace, take
from ....kernels.descent import updated
from ....model.program import Program
from ....model.sites import Values
from ....model.written import written_gaussian
from ..inference.variational import Expectations
from ..prior import GaussianPrior

DAMPING = 0.05  # of Newton's steps on the params
# Takes one task's rows, a key, the mean and root of a Gaussian, and `phi`.
EStep = Callable[[Rows, Array, Array, Array, Array], Expectations]


class Sums(NamedTuple):
    """Sums over tasks. The moments are by component, weighted by responsibility, about its mean."""

    weight: Any
    first: Any
    second: Any
    elbo: Any
    rows: Any
    gradient: Any
    curvature: Any
    variance_ratio: Any
    failed: Any

    @classmethod
    def of(cls, prior: Gaussians, found: Expectations, rows: AnyArray) -> Self:
        xp = namespace([found.elbo])
        joint = xp.nan_to_num(prior.log_weights + found.elbo, nan=-np.inf, neginf=-np.inf)
        found = jax.tree.map(lambda leaf: xp.nan_to_num(leaf.astype(float)), found)
        elbo = xp.logaddexp.reduce(joint, axis=1)
        # `r` holds the responsibilities of the components for each task.
        r, gaps, root = xp.exp(joint - elbo[:, None]), found.mean - prior.mean, found.root
        if found.in_latents is None:  # a diagonal prior
            second, ratio = gaps**2 + root**2, xp.zeros(())
        else:
            second = gaps[..., None] * gaps[..., None, :] + root @ root.mT
            relative = xp.linalg.solve(root, prior.root)
            # At an optimum this is about 1 at most. A failed guide's estimate may be of any size.
            curvature = found.in_latents[1].clip(-10, 10)
            ratio = xp.einsum("tc,tcia,tcij,tcja", r, relative, curvature, relative)
        moments = (xp.einsum("tc,tc...->c...", r, x) for x in (xp.ones_like(r), gaps, second))
        in_params = jax.tree.map(lambda x: xp.tensordot(r, x, 2), (found.gradient, found.curvature))
        failures = (r * found.failed).sum()
        return cls._make([*moments, elbo.sum(), rows.sum(), *in_params, ratio, failures])


def m_step(
    program: Program, confounding: Confounding, prior: Gaussians, sums: Sums, rate: AnyArray | float
) -> Gaussians:
    """Match the moments of the mean of the posteriors, `rate` of the way."""
    xp, per_task = namespace([sums.weight]), rate / sums.weight.sum()
    retained = (1 - rate) * xp.exp(prior.log_weights) + 1e-9  # a component with no tasks stays put
    weights = retained + per_task * sums.weight
    shift = per_task * sums.first / weights[:, None]
    before = prior.root**2 if prior.diagonal else prior.root @ prior.root.mT
    second = ((retained * before.T + per_task * sums.second.T) / weights).T
    if prior.diagonal:
        root = xp.sqrt(xp.maximum(second - shift**2, 1e-4 * before))
    else:
        root = xp.linalg.cholesky(second - shift[..., None] * shift[:, None] + 1e-9 * before)
    moved = Gaussians(xp.log(weights / weights.sum()), prior.mean + shift, root)
    return moved.standard_in_last(program.latents.kept.size).with_means(confounding.places(program))


def newton_step(
    program: Program, gradient: Any, curvature: Any, rate: AnyArray | float, damping: float
) -> Any:
    """On `phi`. It changes nothing on a log or logit scale by more than 1."""
    step = rate * definite_inverse(curvature, damping) @ gradient
    return step / namespace([step]).maximum(abs(step * program.params.constrained).max(), 1)


def param_optimizer(steps: int | None) -> optax.GradientTransformation:
    """For params that are too many for Newton's steps."""
    return optax.adam(optax.cosine_decay_schedule(0.02, steps) if steps else 0.02)


def first_prior(
    program: Program, training: Training, scaling: Scaling | None, components: int, calibrate: bool
) -> GaussianPrior:
    """`scaling` is None for a diagonal prior."""
    size, phi = program.size, training.params
    if scaling is None:
        # A network's weights start at a draw, as equal ones would stay equal.
        written = written_gaussian(program, phi, diagonal=True)
        noise = np.random.default_rng(training.seed).normal(size=(components, size))
        mean, root = written.mean + written.root * noise, 0.3 * written.root
    elif scaling.earlier is not None:
        layout = Parameterisation.of(program, training, components, calibrate)
        earlier, phi = layout.gaussians(scaling, scaling.earlier[0])
        return GaussianPrior.of(phi, earlier)
    else:
        offsets = np.linspace(-1, 1, components) * (components > 1)
        mean = scaling.origin + np.outer(offsets, scaling.unit.sum(axis=1) / np.sqrt(size))
        root, phi = 0.7 * scaling.unit, scaling.params
    equal = np.full(components, -np.log(components))
    start = Gaussians(equal, mean, np.stack([root] * components))
    return GaussianPrior.of(phi, start.standard_in_last(program.latents.kept.size))


def em_functions(
    program: Program,
    training: Training,
    e_step: EStep,
    start: GaussianPrior,
    batch_size: int,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[Partial, Partial]:
    """`Iteration.init` and `Iteration.step`, on the prior and an optimiser's state."""
    if training.attributes:
        raise ModelError("The closed-form step has no effects of attributes=. Use mb.fit.")
    n, confounding = len(training.tasks), training.confounding
    many = program.params.size > FEW_PARAMS
    optimizer = optimizer or param_optimizer(training.steps)

    def init(prior: GaussianPrior, key: Array) -> tuple[GaussianPrior, Any]:
        return prior, optimizer.init(prior.params) if many else ()

    def step(
        rows: Rows, at: tuple[GaussianPrior, Any], rates: Values, i: Array, key: Array
    ) -> tuple[tuple[GaussianPrior, Any], Array]:
        (prior, memory), rate, phi = at, rates["step_size"], at[0].params
        if batch_size < n:
            key, choosing = jax.random.split(key)
            rows = take(rows, jax.random.choice(choosing, n, (batch_size,), replace=False))
        found = jax.vmap(lambda own: prior.map(partial(e_step, own, key)))(rows)
        sums = Sums.of(prior.flat(), found, rows.real)
        if many:
            change, memory = updated(optimizer.update, -sums.gradient / batch_size, memory, phi)
            phi += change
        elif program.params:
            phi += newton_step(program, sums.gradient, sums.curvature, rate, DAMPING)
        moved = GaussianPrior.of(phi, m_step(program, confounding, prior.flat(), sums, rate))
        return (moved, memory), jnp.asarray(sums.elbo * n / batch_size)

    return Partial(init, start), Partial(step, training.tasks.rectangular())
