"""Learned features: a shared network and a Gaussian prior on its linear head, trained on episodes.

The head is integrated out exactly, so the loss is the predictive log-density of an episode's
query rows given its support rows. There is no inner loop.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial
from scipy.special import log_softmax

from ....data.tasks import Rows
from ....errors import count
from ....fitting.episodes import Episode, Episodes, pooled_rows
from ....fitting.gaussians import Gaussians
from ....fitting.mixed.hyperprior import Parameterisation
from ....fitting.outer_loop import Loss, adam, train
from ....fitting.training import Training
from ....kernels.axes import AnyArray, concatenate, namespace
from ....kernels.normal_points import normal_nodes
from ....model.likelihood import standardised_design
from ....model.program import Program
from ....model.structure import Linear
from ....model.written import written_gaussian
from ....runtime.devices import gather
from ....runtime.loop import Run
from ..prior import GaussianPrior
from .estimate import Estimate

Weights = dict[str, AnyArray]

_STEPS = 2000
_RATE = 0.01
_LOG_RATE = 3.0  # log-scales have this times the weights' learning rate, as they may have far to go
_QUERIES = 4  # more would favour predictions from many rows over those from `shots`
_ROWS = 16  # in an episode without `shots`, where each row is predicted from those before it
_NOISE_NODES = 9
_NOISE_FLOOR = 1e-3  # relative to how far a task's rows lie from the prior's mean
_SUPPORT_SHARE = 0.1  # when calibrating, so that predictions from fewer rows hold too
_HELD_EPISODES = 256
_BLOCK = 50  # steps between validations
_TAIL_NOISE_UNIT = 0.5  # of the log of the noise


def estimate_features(
    program: Program,
    linear: Linear,
    training: Training,
    layout: Parameterisation,
    shots: int | None,
    tasks_per_step: int,
    optimizer: optax.GradientTransformation | None,
) -> Estimate:
    """The options are those of `Conjugate`."""
    components, calibrate = layout.components, layout.calibrate
    steps = _STEPS if training.steps is None else training.steps
    weights, base = _first_weights(program, linear, components, training.params, training.seed)
    longest = int(gather(training.tasks.sizes.max()).max())
    episodes = Episodes(shots or 0, min(_QUERIES if shots else _ROWS, longest), tasks_per_step)
    share = _SUPPORT_SHARE if calibrate else 0.0
    loss = Partial(Loss(_loss, (program, linear, share)), base)

    def optimise(steps: int, training: Training, **stopping: Any) -> Run:
        chosen = optimizer or adam(_RATE, steps)
        return train(loss, weights, chosen, episodes, steps, training, block=_BLOCK, **stopping)

    notes, stopped = [], False
    if training.sampler is None and (split := episodes.held_out(training, _HELD_EPISODES)):
        validate, patience = partial(_mean_loss, loss, batch=split.episodes), steps // (4 * _BLOCK)
        trial = optimise(steps, split.training, validate=validate, patience=max(patience, 4))
        steps, stopped = len(trial.objective), trial.converged
        notes.append(
            f"The shared params were trained for {count(steps, 'step')}, which predicted best "
            f"on {count(split.tasks, 'held-out task')}."
        )
        training = replace(training, checkpoint=None)  # it holds the trial's progress
    result = optimise(steps, training)
    prior, unit = _prior(result.carry, base, linear), np.eye(program.size) * _TAIL_NOISE_UNIT
    if calibrate:
        # Training removes the variance of directions in which its tasks did not differ. The written
        # prior, scaled to the pooled residuals, restores some.
        head, centre = linear.coefficients(program.size), prior.flat().moments()[0]
        given = (centre[head], base["root"], prior.params, pooled_rows(training))
        unit[np.ix_(head, head)] = float(_residual_scale(program, linear, *given)) * base["root"]
    info = result.info() | {"converged": stopped, "notes": notes}
    return Estimate(prior, info, unit, low_rank=True, tasks=np.inf if training.sampler else None)


@jax.jit
def _mean_loss(loss: Partial, weights: Weights, batch: Episode) -> Array:
    return jax.vmap(lambda episode: loss(weights, episode, None, None))(batch).mean()


def _first_weights(
    program: Program, linear: Linear, components: int, phi: np.ndarray, seed: int
) -> tuple[Weights, Weights]:
    """What is learned, and the written prior that it is measured from."""
    mean, root, _ = written_gaussian(program, phi)
    head = linear.coefficients(len(mean))
    base = {"mean": mean[head], "root": root[np.ix_(head, head)]}
    random, size = np.random.default_rng(seed), len(head)
    # Equal components would stay equal, so they start apart.
    jitter = random.normal(size=(components, size, size + 1)) * (components > 1) / size**0.5
    weights = {
        "params": phi,
        "logits": np.zeros(components),
        "log_scale": np.zeros(size),
        "mean": jitter[..., 0],
        "root": np.eye(size) + jitter[..., 1:],
    }
    if linear.noise is not None:
        base["noise"] = np.array([mean[linear.noise], np.log(root[linear.noise, linear.noise])])
        weights["noise"] = np.zeros((components, 2))
    dtype = jnp.result_type(float)
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), (weights, base))


def _head(weights: Weights, base: Weights) -> tuple[AnyArray, AnyArray]:
    """Each component's mean and root, for the coefficients."""
    xp = namespace(weights.values())
    unit = base["root"] * xp.exp(_LOG_RATE * weights["log_scale"])
    return base["mean"] + weights["mean"] @ unit.T, unit @ weights["root"]


def _noise(weights: Weights, base: Weights) -> tuple[AnyArray, AnyArray]:
    """Each component's mean and SD, for the log of a task's noise."""
    mean, log_sd = (base["noise"] + _LOG_RATE * weights["noise"]).T
    return mean, namespace([log_sd]).exp(log_sd)


def _loss(
    program: Program,
    linear: Linear,
    share: float,
    base: Weights,
    weights: Weights,
    episode: Episode,
    step: Array | None,
    key: Array | None,
) -> Array:
    """Minus the log-density of the query rows given the support rows, per query row."""
    means, roots = _head(weights, base)
    log_weights = jax.nn.log_softmax(weights["logits"])[:, None]
    log_noise = jnp.zeros_like(log_weights)
    if linear.noise is not None:
        nodes, mass = normal_nodes(_NOISE_NODES)
        centre, spread = _noise(weights, base)
        log_noise = jnp.asarray(centre[:, None] + spread[:, None] * nodes)
        log_weights += np.log(mass)

    rows = concatenate(*episode)

    def log_evidence(keep: AnyArray) -> Array:
        design, n, constant = standardised_design(
            program, linear, base["mean"], weights["params"], rows.masked(keep)
        )

        def component(mean: AnyArray, root: AnyArray, log_noise: Array) -> Array:
            residual = -design[-1] - (mean - base["mean"]) @ design[:-1]
            fit = _log_marginal(root.T @ design[:-1], residual, jnp.exp(2 * log_noise))
            return fit - n * log_noise

        fits = jax.vmap(component)(means, roots, log_noise)
        return constant + jax.nn.logsumexp(log_weights + fits)

    # All rows and then the support rows, through one copy of the code: it compiles sooner.
    shots, position = len(episode.support.real), np.arange(len(rows.real))
    masks = np.array([position >= 0, position < shots][: 1 + bool(shots)])
    signs = np.array([-1.0, 1 - share][: len(masks)])
    return episode.query.per_row(signs @ jax.vmap(log_evidence)(masks))


def _log_marginal(slopes: AnyArray, residual: Array, variances: Array) -> Array:
    """The log of `exp(-|residual - w @ slopes|^2 / 2 variance)` averaged over `w ~ N(0, I)`.

    One decomposition, in row space or feature space, whichever is smaller, serves every
    variance. Its vectors and the best `w` are stationary points, so no derivative has to pass
    through them.
    """
    by_rows = slopes.shape[1] <= slopes.shape[0]
    tall = slopes if by_rows else slopes.T
    _, basis = jnp.linalg.eigh(stop_gradient(tall.T @ tall), symmetrize_input=False)
    rotated = tall @ basis
    spectrum = jnp.sum(rotated**2, axis=0)
    shrink = 1 / (spectrum + variances[:, None])
    if by_rows:
        best = (residual @ basis * shrink) @ rotated.T
    else:
        best = (residual @ rotated * shrink) @ basis.T
    best = stop_gradient(best)
    # A small residual that no head explains keeps the noise from collapsing on exact data.
    squares = jnp.sum((residual - best @ slopes) ** 2, 1) + _NOISE_FLOOR**2 * residual @ residual
    log_det = jnp.log1p(spectrum / variances[:, None]).sum(1)
    return -(squares / variances + jnp.sum(best**2, 1) + log_det) / 2


def _prior(weights: Weights, base: Weights, linear: Linear) -> GaussianPrior:
    mean, root = _head(weights, base)
    if (at := linear.noise) is not None:
        centre, spread = _noise(weights, base)
        mean = np.insert(mean, at, centre, axis=1)
        root = np.insert(np.insert(root, at, 0.0, axis=1), at, 0.0, axis=2)
        root[:, at, at] = spread
    components = Gaussians(log_softmax(weights["logits"]), mean, root)
    return GaussianPrior.of(weights["params"], components)


@partial(jax.jit, static_argnums=(0, 1))
def _residual_scale(
    program: Program, linear: Linear, centre: Array, unit: Array, phi: Array, rows: Rows
) -> Array:
    """The multiple of `unit` that spreads predictions as far as `rows` lie from the mean."""
    design, *_ = standardised_design(program, linear, centre, phi, rows)
    return 1e-9 + jnp.linalg.norm(design[-1]) / (jnp.linalg.norm(unit.T @ design[:-1]) + 1e-30)
