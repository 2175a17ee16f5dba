"""The residuals of a fitted process, as one small linear model for each task.

Given a task's scale `s` and its working rows, that is `y = X (m + s^power (a + w)) + b u + e`.
`X` is a basis and `u` its first column. All tasks share `m` and `a`. `w` is the task's departure,
`b` a level that does not grow with its scale, and `e` white noise.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from scipy.linalg import block_diag

from ....data.tasks import Rows
from ....kernels import kalman
from ....kernels.axes import AnyArray, concatenate, take
from ....kernels.scale_mixture import Spectrum
from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import gather
from ....runtime.threads import in_parallel
from ..components import Modes
from ..components.base import Components
from ..components.basis import Basis
from ..components.modes import attribute_values
from ..evidence import Scales
from ..levels import level_sums
from ..maximum import Fitted
from ..observations import Working, observe
from ..process import Process
from .kernels import Space

_STEP = 4  # rows, by which batches differ in width


class Batch(NamedTuple):
    """Tasks of about one size. Rows of zeros are padding.

    Attributes:
        columns: `X` beside `y`. A long task has their triangular factor in their place.
        rows: How many rows the task has.
        log_scale, expected_log_scale: The task's own part, and that which its attributes give.
        baseline: The task's log-density under the fitted process, less the whitening's Jacobian.
        place: Among the tasks of this JAX process.
    """

    columns: Float[np.ndarray, "task row function+1"]
    rows: Float[np.ndarray, " task"]
    log_scale: Float[np.ndarray, " task"]
    expected_log_scale: Float[np.ndarray, " task"]
    baseline: Float[np.ndarray, " task"]
    attributes: Float[np.ndarray, "task attribute"]
    place: Int[np.ndarray, " task"]
    fold: Int[np.ndarray, " task"]

    @property
    def design(self) -> Float[np.ndarray, "task row function"]:
        return self.columns[..., :-1]


def batches(fitted: Fitted, space: Space, folds: np.ndarray, pooled: bool) -> Iterator[Batch]:
    """One for each chunk, of those of its tasks whose fold is not negative.

    If `pooled`, the residuals are from one shared mean for all values of the attributes.
    """
    objective, whitener = fitted.objective, block_diag(space.whitener, 1.0)
    components, levels = objective.unpack(fitted.theta)
    components = tuple(part for part in components if not isinstance(part, Modes))
    shared = components, objective.solved.weights.mean, levels.mean, space.basis, space.spacing
    compiled = partial(_whiten, objective.problem.terms, *shared, np.array(pooled))
    rows = (_without_folds(part.rows) for part in objective.parts)
    found = in_parallel(compiled, rows, objective.working, objective.scales)
    for part, fields in zip(objective.parts, found):
        places = part.places[kept := (part.places >= 0) & (folds[part.places] >= 0)]
        columns, *others = (x[kept].astype(float) for x in fields)
        if (columns := columns @ whitener).shape[1] > 2 * columns.shape[2]:
            columns = np.linalg.qr(columns, "r")
        yield Batch._make([columns, *others, places, folds[places]])


def _without_folds(rows: Rows) -> Rows:
    """So that all rounds share one compilation."""
    return rows._replace(
        columns={k: x for k, x in rows.columns.items() if k not in ("fold", "kind")}
    )


def regrouped(parts: list[Batch]) -> list[Batch]:
    """The tasks of all JAX processes, in batches of one fold and about one size, by fold."""
    used = [part.columns.any(axis=2) for part in parts]
    rows = _of_all_processes(np.vstack([part.columns[mask] for part, mask in zip(parts, used)]))
    sizes = _of_all_processes(np.concatenate([mask.sum(axis=1) for mask in used]))
    others = jax.tree.map(_of_all_processes, concatenate(*(part[1:] for part in parts)))
    rows, starts = np.pad(rows, [(0, 1), (0, 0)]), np.cumsum(sizes) - sizes
    unit = np.maximum(_STEP, 2 ** np.log2(sizes + 1).astype(int) // 4)
    keys = np.column_stack([others[-1], -(-sizes // unit) * unit])
    found = []
    for key in np.unique(keys, axis=0):
        members = np.flatnonzero((keys == key).all(axis=1))
        row = np.arange(max(sizes[members].max(), 1))
        index = np.where(row < sizes[members, None], starts[members, None] + row, -1)
        found.append(Batch(rows[index], *take(others, members)))
    return found


def _of_all_processes(array: np.ndarray) -> np.ndarray:
    lengths = gather(np.array(len(array)))
    padded = np.pad(array, [(0, lengths.max() - len(array))] + [(0, 0)] * (array.ndim - 1))
    return np.concatenate([own[:n] for own, n in zip(gather(padded), lengths)])


@jit(0)
def _whiten(
    terms: Terms,
    components: Components,
    weights: AnyArray,
    levels: AnyArray,
    basis: Basis,
    spacing: float,
    pooled: Array,
    rows: Rows,
    working: Working | None,
    scales: Scales,
) -> tuple[Array, ...]:
    """The first fields of a `Batch`. The errors are those that are too fine for the basis."""
    process = Process(terms, components)
    fine = Process(terms, tuple(part.beside_modes(spacing) for part in components))

    def one(rows: Rows, working: Working | None, scales: Scales) -> tuple[Array, ...]:
        x, observed = process.inputs(rows.columns), observe(process, rows, working, 0.0)
        log_scale, own = jnp.dot(*scales), process.own_design(x)
        mean = process.shared_design(x.without_attributes(pooled)) @ weights
        residual = observed.response - mean - process.offset(x)
        if terms.sparse:
            residual -= level_sums(x, levels[:, None])[:, 0]
        if (loadings := process.scale_loadings) is not None:
            residual -= log_scale * own[:, : loadings.shape[1]] @ loadings[0]

        def whiten(process: Process, design: Array) -> tuple[Array, Array]:
            errors = process.state_space(x, observed.variance / observed.weights)
            return kalman.whiten(errors, rows.real, jnp.column_stack([design, residual]))[:2]

        n = observed.rows
        white, log_determinant = whiten(process, own)
        gram = white.T @ white
        eigenvalues, axes = jnp.linalg.eigh(gram[:-1, :-1])
        spectrum = Spectrum(n, gram[-1, -1], jnp.abs(eigenvalues), (gram[-1, :-1] @ axes) ** 2)
        baseline = process.scale_prior.log_likelihood(log_scale, spectrum) - log_determinant
        white, log_determinant = whiten(fine, basis.design(x))
        baseline += log_determinant + n * (log_scale + np.log(2 * np.pi) / 2)
        expected, attributes = process.log_scale(x)[0], attribute_values(x)[0]
        return white * jnp.exp(-log_scale), n, log_scale, expected, baseline, attributes

    return jax.vmap(one)(rows, working, scales)
