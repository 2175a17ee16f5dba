"""Variational EM: the tasks' guides, then the closed-form prior step, in turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy.special import logsumexp

from ..data.tasks import Ragged
from ..errors import DataError, listing, warn
from ..methods.base import State, Training
from ..model.program import Program
from ..model.sites import constrained
from ..model.written import written_gaussian
from ..runtime.devices import span, total
from ..runtime.loop import Advance, run
from .bfgs import definite_inverse
from .hyperprior import Frame
from .marginal import collapsed_noise
from .separation import log_f, log_f_slopes

NEWTON_PARAMS = 64
_EXACT_STEPS, _NOISY_STEPS = 500, 100


class Expected(NamedTuple):
    """The tasks' guides under each component, led by (task, component).

    Attributes:
        gradient, curvature: Of the expected log-likelihood in `phi`.
        site: Its gradient and curvature in the latents, where the guide is standard normal.
    """

    elbo: Any
    mean: Any
    root: Any
    gradient: Any
    curvature: Any
    site: Any


class Schedule(NamedTuple):
    """`rough` is for a fit that calibration will refine. `link` is for the params' log-F prior."""

    batch: int
    optimizer: Any
    rough: bool
    link: Any = None


def first_state(
    program: Program, training: Training, frame: Frame | None, components: int
) -> State:
    random = np.random.default_rng(training.seed)
    if frame is None:
        # A network's weights start at a draw, as equal ones would stay equal.
        written = written_gaussian(program, training.params, diagonal=True)
        mean = written.mean + written.root * random.normal(size=(components, program.size))
        root, params = 0.3 * written.root, training.params
    else:
        offsets = np.linspace(-1, 1, components) * (components > 1)
        mean = frame.origin + np.outer(offsets, frame.unit.sum(axis=1) / np.sqrt(program.size))
        root, params = 0.7 * frame.unit, frame.params
    return {
        "log_weights": np.full(components, -np.log(components)),
        "mean": mean,
        "root": np.stack([root] * components),
        "wide": np.zeros(components, bool),
        "params": params,
    }


def alternate(
    expect: Callable[[State, Ragged, int], Expected],
    program: Program,
    start: State,
    training: Training,
    schedule: Schedule,
) -> tuple[State, dict[str, Any]]:
    """With all tasks in each step and few latents, steps repeat exactly and stop by themselves.

    Otherwise they are noisy, and the second half of the run averages over them.
    """
    tasks, (first, n) = training.tasks, span(len(training.tasks))
    exact = schedule.batch == n and start["root"].ndim == 3 and program.param_size <= NEWTON_PARAMS
    steps = training.steps or (_EXACT_STEPS if exact else _NOISY_STEPS)
    optimizer = schedule.optimizer or optax.adam(optax.cosine_decay_schedule(0.02, steps))
    reach = np.where(constrained(program.params), 1.0, np.inf)
    tolerance = (1e-2 if schedule.rough else 1e-4) * max(n / 50, 1)

    def advance(carry: dict[str, Any], done: int, left: int) -> Advance:
        state, memory = carry["state"], carry["memory"]
        random = np.random.default_rng((training.seed, done))
        chosen = np.sort(random.choice(n, schedule.batch, replace=False)) - first
        mine = chosen[(chosen >= 0) & (chosen < len(tasks))]
        batch = tasks.take(mine if len(mine) else np.zeros(1, int))
        found = expect(state, batch, training.seed + done * (not exact))
        sums = total(_sums(state, jax.tree.map(lambda x: x[: len(mine)], found), batch))
        shift, share = state["params"] - start["params"], schedule.batch / n
        objective, damping = sums["elbo"] / share, carry["damping"]
        if schedule.link is not None and "curvature" in sums:  # Adam's few steps cannot run away
            objective += log_f(schedule.link @ shift)
            for name, term in zip(("gradient", "curvature"), log_f_slopes(schedule.link, shift)):
                sums[name] = sums[name] + share * term
        if exact and "curvature" in sums and objective < carry["best"] - 0.1 and damping < 1e3:
            # The Newton step on the params overshot: go back, and take a shorter one.
            retreat = {"state": carry["before"], "damping": 30 * damping, "idle": 0}
            return Advance(carry | retreat, carry["best"])
        rate = 1.0 if exact else max(done - steps // 2, 1) ** -0.7
        moved = _prior_step(state, sums, rate)
        if "curvature" in sums:
            step = rate * definite_inverse(sums["curvature"], damping) @ sums["gradient"]
            moved["params"] = state["params"] + step / max(np.max(np.abs(step) / reach), 1)
        elif program.params:
            update, memory = optimizer.update(
                -sums["gradient"] / schedule.batch, memory, state["params"]
            )
            moved["params"] = state["params"] + np.asarray(update)
        spread = sums["spread"] / sums["rows"]
        if spread > 1e11:
            raise collapsed_noise()
        idle = (carry["idle"] + 1) * (objective - carry["best"] < tolerance)
        progress = {"best": max(objective, carry["best"]), "idle": idle, "spread": spread}
        progress |= {"before": state, "damping": max(damping / 2, 1e-4) if exact else damping}
        return Advance(
            {"state": moved, "memory": memory} | progress, objective, exact and idle >= 3
        )

    memory = optimizer.init(start["params"]) if program.param_size > NEWTON_PARAMS else ()
    carry = {"state": start, "memory": memory, "best": -np.inf, "idle": 0, "spread": 0.0}
    result = run(advance, carry | {"before": start, "damping": 0.05}, steps, training)
    info = result.info() | {"log_evidence": float(result.objective[-1])}
    if not exact:
        earlier, later = np.array_split(result.objective[-max(steps // 2, 2) :], 2)
        noise = np.sqrt(earlier.var() / len(earlier) + later.var() / len(later)) if steps > 7 else 0
        info["log_evidence"] = float(np.mean(later if len(later) else earlier))
        info["converged"] = bool(steps > 7 and later.mean() - earlier.mean() < 3 * noise)
    elif not result.converged and training.steps is None:
        warn("The fit of the prior did not converge. Check the model, or give it more steps.")
    if start["root"].ndim == 3:
        info["spread"] = (max(float(result.carry["spread"]), 0), program.size)
    return result.carry["state"], info


def _sums(state: State, found: Expected, tasks: Ragged) -> dict[str, Any]:
    """Sums over tasks, weighted by each component's share of them, about the prior's means."""
    joint = np.nan_to_num(state["log_weights"] + found.elbo, nan=-np.inf, neginf=-np.inf)
    if (failed := ~np.isfinite(joint).any(axis=1)).any():
        raise DataError(
            f"SVI failed on task {listing(tasks.ids[: len(failed)][failed])}: the likelihood is "
            "zero or undefined near the prior. Check those rows, and the model's priors."
        )
    found = jax.tree.map(lambda leaf: np.nan_to_num(leaf.astype(float)), found)
    elbo = logsumexp(joint, axis=1)
    shares, gaps, root = np.exp(joint - elbo[:, None]), found.mean - state["mean"], found.root
    diagonal = root.ndim == 3
    second = (
        gaps**2 + root**2 if diagonal else gaps[..., None] * gaps[..., None, :] + root @ root.mT
    )
    each = {"weight": np.ones_like(shares), "first": gaps, "second": second}
    sums = {name: np.einsum("tc,tc...->c...", shares, value) for name, value in each.items()}
    sums |= {"elbo": elbo.sum(), "rows": tasks.sizes[: len(elbo)].sum(), "spread": np.zeros(())}
    sums["gradient"] = np.tensordot(shares, found.gradient, 2)
    if found.curvature is not None:
        sums["curvature"] = np.tensordot(shares, found.curvature, 2)
    if found.site is not None:
        relative = np.linalg.solve(root, state["root"])
        sums["spread"] = np.einsum("tc,tcia,tcij,tcja", shares, relative, found.site[1], relative)
    return sums


def _prior_step(state: State, sums: dict[str, Any], rate: float) -> State:
    """The Gaussians closest to the mean of the posteriors, `rate` of the way there."""
    old, root = np.exp(state["log_weights"]), state["root"]
    per_task = rate / sums["weight"].sum()
    kept = (1 - rate) * old + 1e-9  # a component that loses every task stays where it is
    weights = kept + per_task * sums["weight"]
    shift = per_task * sums["first"] / weights[:, None]
    before = root**2 if root.ndim == 2 else root @ root.mT
    second = ((kept * before.T + per_task * sums["second"].T) / weights).T
    if root.ndim == 2:
        root = np.sqrt(np.maximum(second - shift**2, 1e-4 * before))
    else:
        root = np.linalg.cholesky(second - shift[..., None] * shift[:, None] + 1e-9 * before)
    moved = {"log_weights": np.log(weights / weights.sum()), "mean": state["mean"] + shift}
    return state | moved | {"root": root}


def loosened(state: State, unit: np.ndarray) -> State:
    """Every component as one Gaussian that covers the mixture, and is nowhere collapsed."""
    weights, n = np.exp(state["log_weights"]), len(state["mean"])
    gaps = state["mean"] - weights @ state["mean"]
    white = np.linalg.solve(unit, np.concatenate([state["root"], gaps[..., None]], axis=2))
    covariance = np.tensordot(weights, white @ white.mT, 1) + 0.05 * np.eye(len(unit))
    root = np.stack([unit @ np.linalg.cholesky(covariance)] * n)
    return state | {"mean": state["mean"] - gaps, "root": root}


def site_statistics(found: Expected, sizes: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The Gaussian stand-ins for the tasks' likelihoods, as flat statistics about `origin`."""
    mean, root, (slope, bend) = jax.tree.map(
        lambda x: x[:, 0], (found.mean, found.root, found.site)
    )
    values, vectors = np.linalg.eigh((bend + bend.mT) / 2)
    slope = np.einsum("tij,ti->tj", vectors, slope)
    # A slope with no curvature to stop it would promise unbounded evidence.
    values = np.sqrt(np.maximum(values, np.clip(slope**2 / 9, 1e-12, 0.1)))
    design = values[..., None] * vectors.mT @ np.linalg.inv(root)
    misfit = np.einsum("tij,tj->ti", design, origin - mean) - slope / values
    design = np.concatenate([design, misfit[..., None]], axis=2)
    gram = (design.mT @ design).reshape(len(design), -1).T
    return np.vstack([gram, sizes, np.zeros(len(sizes))])
