"""Wide components, through which an unusual task can overrule the prior."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from ..data.tasks import Rows
from ..distributions import corrected, moments
from ..methods.base import State, Training
from ..methods.gaussian import Gaussians, component_params
from ..model.program import Program
from ..model.sites import constrained
from ..runtime.devices import span
from .pooling import sample_rows

# Times the prior's SD; the weight, over one more than the number of tasks; and the most variance
# added to a latent on a log scale, where a product would be astronomical.
LADDER = ((3.0, 0.25, 1.0), (30.0, 1e-4, 2.0))
ROW_SHARE = 0.1  # of the frame's unit covariance, so that a narrow prior is widened too
_POINTS = 256
_ROWS = 64
_LEEWAY = 8.0  # over the number of tasks: how far a draw's log-mean may exceed the median's
_WORST_ROW = 4.0  # times that, in any one row


def widen(program: Program, state: State, unit: np.ndarray, tasks: int) -> State:
    """Add the ladder of wide components. Their weight fades as tasks grow."""
    weights, mean, root = np.exp(state["log_weights"]), state["mean"], state["root"]
    centre = weights @ mean
    gaps = mean - centre
    if root.ndim == 2:
        base = np.sqrt(weights @ (root**2 + gaps**2) + ROW_SHARE * unit**2)
        variance = base**2
    else:
        # Medians, since with few tasks the draws' mean covariance is ruled by the widest.
        white = np.linalg.solve(unit, np.concatenate([root, gaps[..., None]], axis=2))
        each = white @ white.swapaxes(1, 2)
        sizes = np.trace(each, axis1=1, axis2=2)
        typical = weights * np.minimum(1, 3 * np.median(sizes) / np.maximum(sizes, 1e-300))
        covariance = np.tensordot(typical, each, 1) + ROW_SHARE * np.eye(len(unit))
        base = unit @ np.linalg.cholesky(covariance)
        variance = (base**2).sum(axis=1)
    ladder = LADDER[:1] if root.ndim == 2 else LADDER  # a large model pays dearly for each
    times, shares, added = (np.array(column)[:, None] for column in zip(*ladder))
    factors = np.where(
        constrained(program.latents), np.minimum(times, np.sqrt(1 + added / variance)), times
    )
    shares = shares[:, 0] / (tasks + 1)
    wide = {
        "log_weights": np.log(shares / (1 - shares.sum())),
        "mean": np.tile(centre, (len(ladder), 1)),
        "root": factors * base if root.ndim == 2 else factors[..., None] * base,
        "wide": np.ones(len(ladder), bool),
        "component_params": np.tile(state["params"], (len(ladder), 1)),
    }
    state = state | {k: np.concatenate([state[k], v]) for k, v in wide.items() if k in state}
    return _reweighed(state, state["log_weights"])


def restrain(
    program: Program, state: State, training: Training, components: int, exact: Any = None
) -> State:
    """Lower the weight of any component that would take over the predictive mean or SD.

    Under a log link, a component a few times wider has a mean thousands of times higher.
    `exact(program, state, rows)` gives the logs of each component's mean and mean square at
    each row; the first is NaN for a target that may be negative.
    """
    found = (exact or _sampled_moments)(program, state, sample_rows(training, _ROWS))
    first, second = np.asarray(found, float)
    first = first[:, ~np.isnan(first).all(axis=0)]
    first, second = (np.clip(np.nan_to_num(x, nan=1e4), -1e4, 1e4) for x in (first, second))
    wide, log_weights = state["wide"], state["log_weights"]
    # A mixture's own components differ by design, and come round once in every draw.
    kinds = np.where(wide, 0, np.arange(len(wide)) % components)

    def excess(values: np.ndarray) -> np.ndarray:
        usual = [np.median(values[~wide & (kinds == k)], axis=0) for k in range(kinds.max() + 1)]
        return values - np.where(wide[:, None], np.max(usual, axis=0), np.array(usual)[kinds])

    over = excess(first) - _LEEWAY / span(len(training.tasks))[1]
    if over.size:
        typical, worst = np.median(over, axis=1), over.max(axis=1) - np.log(_WORST_ROW)
        log_weights = log_weights - np.maximum(np.maximum(typical, worst), 0) * ~wide
    cap = np.where(wide, np.log(0.5) - excess(second).max(axis=1), 0)
    return _reweighed(state, np.minimum(log_weights, cap))


def _reweighed(state: State, log_weights: np.ndarray) -> State:
    return state | {"log_weights": log_weights - logsumexp(log_weights)}


@partial(jax.jit, static_argnums=0)
def _sampled_moments(program: Program, state: State, rows: Rows) -> Array:
    def by_row(z: Array, phi: Array) -> Array:
        found = [jnp.ones((3, 1)).at[2].set(0)]
        for target, fn in program.distributions(program.values(z, phi), rows.columns).items():
            if (known := moments(fn := corrected(fn))) is not None:
                shape = rows.columns[target].shape
                positive = ~fn.support.check(-jnp.ones(shape)).any()
                parts = [jnp.broadcast_to(x, shape) for x in (*known, positive)]
                found.append(jnp.stack(parts).reshape(3, -1))
        return jnp.hstack(found)

    usual, _, positive = by_row(jnp.median(state["mean"], axis=0), state["params"])

    def one(mean: Array, root: Array, phi: Array) -> Array:
        gaussian = Gaussians(jnp.zeros(1), mean[None], root[None])
        component, standard, log_weights = gaussian.points(_POINTS)
        z, weights = gaussian.at(component, standard), jnp.exp(log_weights)
        means, variances, _ = jax.vmap(by_row, (0, None), 1)(z, phi)
        first = jnp.where(positive, weights @ means, jnp.nan)
        return jnp.log(jnp.stack([first, weights @ ((means - usual) ** 2 + variances)]))

    return jax.vmap(one, out_axes=1)(state["mean"], state["root"], component_params(state))
