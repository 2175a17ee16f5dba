"""`Conjugate`: exact posteriors for any model that is linear-Gaussian in its latents."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ..data.tasks import Rows
from ..errors import ModelError, require_count
from ..kernels.linear import nodes
from ..kernels.sweep import condition
from ..learning.features import fit_features
from ..learning.linear import fit_linear, task_statistics
from ..learning.tails import restrain
from ..model.linearity import Linear, linear_structure, linearise
from ..model.program import Program, Values
from ..tabular.regression import Predictor
from . import gaussian as base
from .base import Adapted, Atoms, Belief, State, Training
from .gaussian import GaussianMethod, Gaussians

MAX_LATENTS = 256
NETWORK = 64  # a model with more shared numbers than this is trained on episodes
_NODES = 7
_POINTS = 2048
_SMOOTHING = 0.5  # of the noise's posterior SD, to fill the gaps between its nodes


@dataclass(frozen=True, kw_only=True)
class Conjugate(GaussianMethod):
    """Closed-form posteriors, where a Normal or LogNormal has a mean linear in the latents.

    The noise may be fixed, a param, or one positive latent, which is integrated by quadrature.
    With `calibrate=False` and shared noise this is the linear mixed model by maximum likelihood.

    A model with a network in its params, or any model given `shots`, is trained on episodes.

    Args:
        shots: The support rows of an episode. None scores all of its rows from the prior.
        tasks_per_step: The episodes in a step.
        optimizer: Any Optax optimiser for those steps; by default Adam with a decaying rate.
    """

    shots: int | None = None
    tasks_per_step: int = 25
    optimizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("tasks_per_step", self.tasks_per_step)
        if self.shots is not None:
            require_count("shots", self.shots)

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        self.require_continuous(program, MAX_LATENTS)
        linear = _structure(program)
        if training.steps == 0:
            state, info = base.keep_written(program, training)
            if "written" in state:
                raise ModelError(
                    "With steps=0, Conjugate needs written priors that are Normal, or LogNormal "
                    "for the noise. Use Laplace."
                )
            return state, info
        if self.shots is not None or has_network(program):
            return fit_features(self, program, linear, training)
        state, info = fit_linear(program, linear, training, self.components, self.calibrate)
        if self.calibrate and _lognormal(program):
            state = restrain(program, state, training, self.components, _lognormal_moments)
        return state, info

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """The belief is led by (component, noise node). Its `root` is for the coefficients."""
        linear = _structure(program)
        head = linear.coefficients(program.size)
        centre, alone = state["mean"][0, head], jax.tree.map(lambda leaf: leaf[None], rows)

        def component(phi: Array, mean: Array, root: Array) -> tuple[Array, ...]:
            statistics = task_statistics(program, linear, centre, phi, alone)
            found = nodes(statistics, mean.at[head].add(-centre), root, linear.noise, _NODES)
            value, v, covariance = condition(found.quadratic[..., 0])
            u, jitter = found.position[:, 0], 1 + 8 * jnp.finfo(v.dtype).eps * jnp.eye(len(v))
            z = (mean + u[:, None] * found.shift).at[:, head].add((found.root @ v).T)
            factor = found.root @ jnp.linalg.cholesky(covariance.T * jitter)
            return found.log_weights[:, 0] + value, z, factor, (v**2).sum(axis=0) + u**2

        evidence, mean, root, distance = _by_component(
            component, state, state["mean"], state["root"]
        )
        # Rounding can spoil a very wide component in float32; the others carry on without it.
        sound = jnp.isfinite(evidence + distance + root.sum(axis=(2, 3)))
        joint = jnp.where(sound, state["log_weights"][:, None] + evidence, -1e30)
        log_evidence = logsumexp(joint)
        belief = {"log_weights": joint - log_evidence, "mean": mean, "root": root}
        distance = jnp.where(sound, jax.nn.softmax(joint, axis=1) * distance, 0).sum(axis=1)
        flags = {
            "impossible": ~sound.any(),
            "conflict": base.conflict(state, logsumexp(belief["log_weights"], axis=1), distance),
        }
        return Adapted(jax.tree.map(jnp.nan_to_num, belief), log_evidence, flags)

    def predictive(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        linear = _structure(program)
        head = linear.coefficients(program.size)
        centre = state["mean"][0, head]

        def component(phi: Array, mean: Array, root: Array) -> Any:
            found = linearise(program, linear, centre, phi, columns)
            location, slopes, scale, family = found[target]

            def node(mean: Array, root: Array) -> Any:
                moved = location + jnp.tensordot(mean[head] - centre, slopes, 1)
                variance = (jnp.tensordot(root.T, slopes, 1) ** 2).sum(axis=0)
                noise = scale if linear.noise is None else scale * jnp.exp(mean[linear.noise])
                return family(moved, jnp.sqrt(variance + noise**2))

            return jax.vmap(node)(mean, root)

        fns = _by_component(component, state, belief["mean"], belief["root"])
        return belief["log_weights"].ravel(), jax.tree.map(_merged, fns)

    def joint_predictive(
        self,
        program: Program,
        state: State,
        belief: Belief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        n: int,
    ) -> Any:
        shared, draws = program.shared(state["params"]), self.draw(program, state, belief, key, n)
        return jax.vmap(lambda drawn: program.distributions(shared | drawn, columns)[target])(draws)

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        return base.atoms_of(program, state, _gaussians(program, belief), _POINTS)

    def draw(self, program: Program, state: State, belief: Belief, key: Array, n: int) -> Values:
        return base.draws_of(program, state, _gaussians(program, belief), key, n)

    def breadth(self, state: State) -> int:
        return state["root"].size * _NODES // 2


def has_network(program: Program) -> bool:
    if isinstance(program.model, Predictor):
        return bool(program.model.hidden)
    return program.param_size > NETWORK


def _structure(program: Program) -> Linear:
    linear = linear_structure(program)
    if isinstance(linear, str):
        raise ModelError(f"Conjugate needs a linear-Gaussian model, but {linear}. Use Laplace.")
    return linear


def _lognormal(program: Program) -> list[str]:
    signature = program.signature
    return [k for k, site in program.targets.items() if signature[site].endswith("LogNormal")]


@partial(jax.jit, static_argnums=0)
def _lognormal_moments(program: Program, state: State, rows: Rows) -> Array:
    """For `restrain`, exactly: a closed-form predictive reaches further than any points do."""
    method, key, found = Conjugate(), jax.random.key(0), []
    belief = method.infer(program, state, rows.masked(False), key).belief
    log_weights = jax.nn.log_softmax(belief["log_weights"], axis=1)[..., None]
    for target in _lognormal(program):
        _, fns = method.predictive(program, state, belief, rows.columns, target, key)
        loc, sd = (leaf.reshape(*log_weights.shape[:2], -1) for leaf in (fns.loc, fns.scale))
        each = [logsumexp(log_weights + k * loc + (k * sd) ** 2 / 2, axis=1) for k in (1, 2)]
        found.append(jnp.stack(each))
    return jnp.concatenate(found, axis=2)


def _by_component(fn: Any, state: State, mean: Array, root: Array) -> Any:
    """Map `fn(phi, mean, root)`. What depends on `phi` alone is done once if all share it."""
    if "component_params" in state:
        return jax.vmap(fn)(state["component_params"], mean, root)
    return jax.vmap(partial(fn, state["params"]))(mean, root)


def _merged(leaf: Array) -> Array:
    return leaf.reshape(-1, *leaf.shape[2:])


def _gaussians(program: Program, belief: Belief) -> Gaussians:
    """The posterior over `z`, with the noise's nodes smoothed into a density."""
    linear, (log_weights, mean, root) = _structure(program), Gaussians(**belief)
    if linear.noise is not None:
        weights = jax.nn.softmax(log_weights, axis=1)[..., None]
        gaps = mean - (weights * mean).sum(axis=1, keepdims=True)
        noise = gaps[..., linear.noise, None]
        sd = jnp.sqrt((weights * noise**2).sum(axis=1, keepdims=True))
        trend = (weights * gaps * noise).sum(axis=1, keepdims=True) / jnp.where(sd > 0, sd, 1)
        # Drawing the nodes together by as much as the smoothing spreads them keeps both moments.
        mean -= (1 - np.sqrt(1 - _SMOOTHING**2)) * trend * noise / jnp.where(sd > 0, sd, 1)
        column = jnp.broadcast_to(_SMOOTHING * trend, mean.shape)[..., None]
        root = jnp.concatenate([jnp.insert(root, linear.noise, 0, axis=2), column], axis=3)
    return Gaussians(log_weights.ravel(), _merged(mean), _merged(root))
