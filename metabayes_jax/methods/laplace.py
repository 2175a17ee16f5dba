"""`Laplace`: Newton's method on each task, for any smooth model of a few latents."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from ..data.tasks import Rows
from ..kernels.newton import find_mode, laplace_evidence
from ..learning.hyperprior import Frame
from ..learning.marginal import Hierarchy, Scored, row_parts
from ..learning.pooling import pooled_frame
from ..learning.tails import restrain, widen
from ..model.program import Program
from ..model.sites import constrained
from ..runtime.devices import span
from . import gaussian as base
from .base import Adapted, Atoms, Belief, State, Training
from .gaussian import GaussianMethod, Gaussians, whitened_density

MAX_LATENTS = 128
_DRAWS = 32
_POINTS = 1024
_MISSED = 0.01


@dataclass(frozen=True, kw_only=True)
class Laplace(GaussianMethod):
    """A Gaussian at each task's mode, found by safeguarded Newton steps.

    The prior maximises the Laplace evidence, differentiating through the modes. When adapting,
    points spread over each Gaussian are weighed against the true posterior, which restores
    most of its skew and corrects its evidence.
    """

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        self.require_continuous(program, MAX_LATENTS)
        if training.steps == 0:
            return base.keep_written(program, training)
        frame, size = pooled_frame(program, training), program.size
        parts = row_parts(training.tasks, 4 * (size + 1), size**2)
        hierarchy = Hierarchy(_Evidence(program), parts, frame, constrained(program.params), True)
        draws = _DRAWS if size <= 16 else 8
        state, info = hierarchy.fit(training, self.components, self.calibrate, draws)
        if self.calibrate:
            state = widen(program, state, frame.unit, span(len(training.tasks))[1])
            state = restrain(program, state, training, self.components)
        return state, info | {"spread": (info["spread"], size)}

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        priors = (state["mean"], state["root"], base.component_params(state))

        def density(*prior: Array) -> Any:
            return whitened_density(program, rows, *prior, written="written" in state)

        def approximate(*prior: Array) -> tuple[Array, ...]:
            mode = find_mode(density(*prior), jnp.zeros(program.size))
            factor = jnp.linalg.cholesky(mode.covariance)
            evidence = mode.value + jnp.log(jnp.diag(factor)).sum()
            sound = jnp.isfinite(evidence)
            factor = jnp.where(sound, factor, 0.0)
            return (
                jnp.where(sound, evidence, -jnp.inf),
                mode.position,
                factor,
                mode.value,
                mode.converged,
            )

        evidence, modes, factors, peaks, converged = jax.vmap(approximate)(*priors)
        log_evidence = logsumexp(state["log_weights"] + evidence)
        whitened = Gaussians(state["log_weights"] + evidence - log_evidence, modes, factors)

        def log_ratio(component: Array, standard: Array) -> Array:
            u = modes[component] + factors[component] @ standard
            exact = density(*(leaf[component] for leaf in priors))(u)
            return exact - peaks[component] + standard @ standard / 2

        component, standard, log_weights = whitened.points(_POINTS)
        ratios = jax.vmap(log_ratio)(component, standard)
        weighed = jnp.where(jnp.isnan(ratios), -jnp.inf, log_weights + ratios)
        correction = logsumexp(weighed)
        weighed -= correction
        log_evidence += jnp.where(jnp.isfinite(correction), correction, 0.0)
        belief = {
            "log_weights": whitened.log_weights,
            "mean": state["mean"] + jnp.einsum("cij,cj->ci", state["root"], modes),
            "root": state["root"] @ factors,
            # Truncated, so that no lucky point takes over.
            "points": jax.nn.log_softmax(jnp.minimum(weighed, -np.log(_POINTS) / 2)),
        }
        # With no rows the evidence is 1, so any other value is prior mass that the points missed.
        belief |= base.written_flag(program, state, rows, ~(jnp.abs(log_evidence) < _MISSED))
        flags = {
            "impossible": ~jnp.isfinite(log_evidence),
            "unconverged": jnp.exp(whitened.log_weights) @ converged < 0.5,
            "conflict": base.conflict(state, whitened.log_weights, (modes**2).sum(axis=1)),
        }
        return Adapted(belief, log_evidence, flags)

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        atoms = base.atoms_of(program, state, base.mixture_of(belief), _POINTS)
        atoms = atoms._replace(log_weights=belief["points"])
        return base.or_written(program, state, belief, atoms, jax.random.key(0))

    def samples_posterior(self, program: Program) -> bool:
        return True

    def breadth(self, state: State) -> int:
        return _POINTS + state["root"].size


@dataclass(frozen=True)
class _Evidence:
    program: Program

    def __call__(self, part: Rows, frame: Frame, mean: Array, root: Array, phi: Array) -> Scored:
        def one(rows: Rows) -> Scored:
            fixed = whitened_density(self.program, rows, *stop_gradient((mean, root, phi)))
            mode = find_mode(fixed, jnp.zeros_like(mean))
            density = whitened_density(self.program, rows, mean, root, phi)
            evidence, curvature = laplace_evidence(density, mode)
            return Scored(evidence, jnp.trace(curvature) - len(mean), rows.real.sum())

        return jax.vmap(one)(part)
