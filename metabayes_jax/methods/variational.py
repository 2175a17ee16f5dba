"""`Variational`: SVI on each task, alternating with the closed-form prior step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.special import logsumexp

from ..data.chunks import chunks, map_tasks
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, require_count
from ..inference.variational import Inference, is_guide, require_spread
from ..learning import variational_em as alternation
from ..learning.marginal import Hierarchy
from ..learning.pooling import pooled_frame
from ..learning.statistics import SiteEvidence, even_parts
from ..learning.tails import restrain, widen
from ..learning.variational_em import Expected
from ..model.program import Program, Values
from ..runtime.devices import span
from . import gaussian as base
from .base import Adapted, Atoms, Belief, State, Training
from .gaussian import FULL_RANK, GaussianMethod, Gaussians, scale, whitened_density

_DRAWS = 16
_POINTS = (1024, 128)  # for few latents and for many, as below
_PARTICLES = (4, 1)
_QUADRATURE = (128, 8)
_MISFIT = 0.05


class Fitted(NamedTuple):
    """A task's guide under one component, in that component's whitened coordinates.

    Attributes:
        log_evidence: By importance sampling from the guide; the ELBO for a large model.
        misfit: The spread of the log importance ratios, which is 0 for an exact guide.
    """

    mean: Array
    root: Array
    elbo: Array
    log_evidence: Array
    misfit: Array


@dataclass(frozen=True, kw_only=True)
class Variational(GaussianMethod):
    """Section III-C of the paper, for any differentiable model up to a Bayesian network.

    Args:
        guide: A NumPyro autoguide class. By default full-rank up to 32 latents, and mean-field
            (Bayes by Backprop) above. One that is not Gaussian is reduced to its two moments.
        optimizer: Any Optax optimiser for the guides; by default Adam with a decaying rate.
        inner_steps: SVI steps for each task.
        tasks_per_step: The mini-batch. By default up to 256 tasks, or 16 above 32 latents.
        shared_optimizer: For the params, if there are more than 64; fewer take Newton steps.
    """

    guide: Any = None
    optimizer: Any = None
    inner_steps: int = 150
    tasks_per_step: int | None = None
    shared_optimizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("inner_steps", self.inner_steps)
        if self.tasks_per_step is not None:
            require_count("tasks_per_step", self.tasks_per_step)
        if self.guide is not None and not is_guide(self.guide):
            raise ModelError(
                f"guide must be an autoguide class such as AutoNormal: {self.guide!r}."
            )
        for optimizer in (self.optimizer, self.shared_optimizer):
            if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
                raise ModelError(
                    f"Expected an Optax optimiser such as optax.adam(0.01): {optimizer!r}."
                )

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        self.require_continuous(program)
        require_spread(self.guide)
        large = program.size > FULL_RANK
        if training.steps == 0:
            return base.keep_written(program, training, diagonal=large)
        frame = None if large else pooled_frame(program, training)
        start = alternation.first_state(program, training, frame, self.components)
        expect, n = partial(self._expect, program), span(len(training.tasks))[1]
        batch = min(self.tasks_per_step or (16 if large else 256), n)
        link, on_means, size = None, None, program.size
        if self.calibrate and frame is not None and frame.link is not None:
            link, on_means = frame.link[size:, size:], frame.link[:size, :size]
        schedule = alternation.Schedule(batch, self.shared_optimizer, self.calibrate, link)
        state, info = alternation.alternate(expect, program, start, training, schedule)
        if not self.calibrate:
            return state, info
        if frame is None:
            # The mean and the spread are each estimated from n tasks.
            state["root"] = state["root"] * np.sqrt((n + 1) / max(n - 1, 0.5))
            state = widen(program, state, state["root"][0], n)
            return restrain(program, state, training, self.components), info
        # Each task's likelihood, as its guide sees it, is Gaussian. Given those, the posterior
        # of the prior's own parameters is as cheap as for a linear model.
        sites = expect(alternation.loosened(state, frame.unit), training.tasks, 0)
        flat = alternation.site_statistics(sites, training.tasks.sizes, frame.origin)
        none = np.zeros(0)
        bare = frame._replace(
            params=none, param_centre=none, param_scale=none, link=on_means, coupling=None
        )
        hierarchy = Hierarchy(SiteEvidence(), even_parts([flat], 1), bare, none, False)
        aside = replace(training, steps=None, checkpoint=None)
        drawn, _ = hierarchy.fit(aside, self.components, True, _DRAWS)
        state = widen(program, drawn | {"params": state["params"]}, frame.unit, n)
        return restrain(program, state, training, self.components), info

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        def component(*prior: Array) -> Fitted:
            return self._fit_guide(program, rows, key, *prior, written="written" in state)

        priors = (state["mean"], state["root"], base.component_params(state))
        fitted = jax.vmap(component)(*priors)
        sound = jnp.isfinite(fitted.elbo)
        joint = jnp.where(sound, state["log_weights"] + fitted.elbo, -jnp.inf)
        evidence = jnp.where(sound, state["log_weights"] + fitted.log_evidence, -jnp.inf)
        mean, root = jnp.nan_to_num(fitted.mean), jnp.nan_to_num(fitted.root)
        belief = {
            "log_weights": joint - logsumexp(joint),
            "mean": state["mean"] + jax.vmap(scale)(state["root"], mean),
            "root": jax.vmap(scale)(state["root"], root),
        }
        if "written" not in state:  # with no rows the answer is known, whatever the guide
            prior = {name: state[name] for name in belief}
            belief = jax.tree.map(partial(jnp.where, rows.real.any()), belief, prior)
        belief |= base.written_flag(program, state, rows, ~(fitted.misfit[0] < _MISFIT))
        flags = {
            "impossible": ~sound.any(),
            "conflict": base.conflict(state, belief["log_weights"], (mean**2).sum(axis=1)),
        }
        return Adapted(belief, logsumexp(evidence), flags)

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        atoms = base.atoms_of(
            program, state, base.mixture_of(belief), _POINTS[program.size > FULL_RANK]
        )
        return base.or_written(program, state, belief, atoms, jax.random.key(0))

    def draw(self, program: Program, state: State, belief: Belief, key: Array, n: int) -> Values:
        draws = base.draws_of(program, state, base.mixture_of(belief), key, n)
        return base.or_written(program, state, belief, Atoms(jnp.zeros(n), draws), key).values

    def samples_posterior(self, program: Program) -> bool:
        return program.size <= FULL_RANK

    def breadth(self, state: State) -> int:
        return _POINTS[0] + 4 * state["mean"].size

    def _fit_guide(
        self, program: Program, rows: Rows, key: Array, *prior: Array, written: bool = False
    ) -> Fitted:
        large = program.size > FULL_RANK
        density = whitened_density(program, rows, *prior, written=written)
        inference = Inference(self.guide, self.optimizer, self.inner_steps, _PARTICLES[large])
        mean, root = inference.run(density, prior[1], key)
        u, standard, weights = _quadrature(mean, root, key)
        log_det = jnp.log(root).sum() if large else jnp.linalg.slogdet(root)[1]
        densities = jax.vmap(density)(u) + log_det
        elbo, ratios = weights @ densities + program.size / 2, densities + (standard**2).sum(1) / 2
        misfit = jnp.sqrt(weights @ (ratios - weights @ ratios) ** 2)
        return Fitted(mean, root, elbo, elbo if large else logsumexp(ratios, b=weights), misfit)

    def _expect(self, program: Program, state: State, tasks: Ragged, seed: Any) -> Expected:
        compiled = partial(_expect, self, program, jax.device_put(state), seed)
        parts = chunks(tasks, per_row=256, per_task=4 * (state["mean"].size + program.param_size))
        return map_tasks(lambda chunk: compiled(chunk.rows), parts, len(tasks))


def _quadrature(mean: Array, root: Array, key: Array) -> tuple[Array, Array, Array]:
    """Points of a Gaussian, their standard positions and their weights."""
    gaussian = Gaussians(jnp.zeros(1), mean[None], root[None])
    component, standard, log_weights = gaussian.points(_QUADRATURE[root.ndim == 1])
    if root.ndim == 1:  # so few points must at least change from step to step
        standard *= jax.random.rademacher(key, mean.shape, mean.dtype)
    return gaussian.at(component, standard), standard, jnp.exp(log_weights)


@partial(jax.jit, static_argnums=(0, 1))
def _expect(method: Variational, program: Program, state: State, seed: Any, part: Rows) -> Expected:
    key, phi = jax.random.key(seed), state["params"]

    def one(rows: Rows, mean: Array, root: Array) -> Expected:
        fitted = method._fit_guide(program, rows, key, mean, root, phi)
        centre, factor = mean + scale(root, fitted.mean), scale(root, fitted.root)
        z, standard, weights = _quadrature(centre, factor, key)

        def expected(z: Array, phi: Array) -> Array:
            each = jax.vmap(lambda z: program.log_likelihood(program.values(z, phi), rows).sum())
            return weights @ each(z)

        pulls, gradient = jax.grad(expected, (0, 1))(z, phi)
        newton = 0 < len(phi) <= alternation.NEWTON_PARAMS
        curvature = -jax.hessian(expected, 1)(z, phi) if newton else None
        # By Stein's lemma, gradients alone give the mean curvature, even across a kink.
        site = None if root.ndim == 1 else (pulls.sum(0) @ factor, -standard.T @ pulls @ factor)
        return Expected(fitted.elbo, centre, factor, gradient, curvature, site)

    return jax.vmap(lambda rows: jax.vmap(partial(one, rows))(state["mean"], state["root"]))(part)
