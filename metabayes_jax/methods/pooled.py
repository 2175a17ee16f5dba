"""Complete pooling: one set of values for every task, whatever a task's own rows say."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from ..data.tasks import Ragged, Rows
from ..errors import ModelError
from ..model.program import Program, Values
from ..model.written import written_gaussian
from .base import Adapted, Atoms, Belief, Method, State, Training

_STEPS = 500
_STARTS = 4  # the written prior's centre and draws from it, since a curve has several modes
_MOST_LEVELS = 4096


@dataclass(frozen=True, kw_only=True)
class Pooled(Method):
    """The posterior mode given all training rows as one task. Discrete latents are summed out."""

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        tasks = training.tasks
        total = int(tasks.sizes.sum())
        merged = Ragged(tasks.rows, np.array([total]), tasks.ids[:1])
        # Padding to a power of two lets the folds share one compilation.
        padded = merged.padded(np.zeros(1, int), max(2 ** (total - 1).bit_length(), 256))
        rows, levels = jax.device_put(padded.at(0)), _levels(program)

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            (value, _), gradient = jax.device_get(_loss(program, vector, rows, levels))
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                return 1e100, np.zeros_like(vector)  # the line search backs off from this
            return float(value), np.asarray(gradient, float)

        written = written_gaussian(program, training.params, diagonal=True)
        offsets = np.random.default_rng(training.seed).normal(size=(_STARTS, program.size)) / 2
        offsets[0] = 0
        starts = [np.append(written.mean + written.root * o, training.params) for o in offsets]
        options = {"maxiter": training.steps or _STEPS, "ftol": 1e-12}
        runs = [
            minimize(objective, x, jac=True, method="L-BFGS-B", options=options) for x in starts
        ]
        best = min(runs, key=lambda run: run.fun)
        if best.fun >= 1e100:
            raise ModelError("The pooled rows are impossible at the model's initial values.")
        (_, log_weights), _ = jax.device_get(_loss(program, best.x, rows, levels))
        z, params = np.split(best.x, [program.size])
        state = {"z": z, "params": params, "log_weights": log_weights}
        return state, {"steps": int(best.nit), "converged": bool(best.success)}

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        return Adapted({"z": state["z"]})

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        def latents(level: Values) -> Values:
            values = program.values(belief["z"], state["params"], level)
            return {name: values[name] for name in program.latents}

        weights = state["log_weights"]
        return Atoms(weights, jax.vmap(latents, axis_size=len(weights))(_levels(program)))


def _levels(program: Program) -> Values:
    """Every joint value of the discrete latents, along the first axis."""
    choices = [
        np.reshape(list(itertools.islice(_site_values(site), _MOST_LEVELS + 1)), (-1, *site.shape))
        for site in program.discrete.values()
    ]
    if np.prod([float(len(choice)) for choice in choices]) > _MOST_LEVELS:
        raise ModelError(f"The discrete latents have more than {_MOST_LEVELS:,} joint values.")
    picks = np.indices([len(choice) for choice in choices])
    return {name: c[pick.ravel()] for name, c, pick in zip(program.discrete, choices, picks)}


def _site_values(site: Any) -> Any:
    return itertools.product(site.levels, repeat=int(np.prod(site.shape)))


@partial(jax.jit, static_argnums=0)
@partial(jax.value_and_grad, argnums=1, has_aux=True)
def _loss(program: Program, vector: Array, rows: Rows, levels: Values) -> tuple[Array, Array]:
    z, phi = vector[: program.size], vector[program.size :]

    def log_joint(level: Values) -> Array:
        likelihood = program.log_likelihood(program.values(z, phi, level), rows).sum()
        return program.log_prior(z, phi, level) + likelihood

    joint = jax.vmap(log_joint)(levels) if levels else log_joint({})[None]
    return -jax.nn.logsumexp(joint) / jnp.sum(rows.real), jax.nn.log_softmax(joint)
