"""The effects of the times trade off with the shared curve and season, so they are not independent.

The tasks fix the sum at each time, and only the priors split it. A posterior that took the parts as
independent would be too sure of the curve and the season, and so of every total that is forecast.
Here an error `e` in the shared weights moves the effects of the times by `-X A e`, where `X` has a
row for each time, and `A` is the matrix that makes the bound on the evidence greatest.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from ...data.tasks import Rows
from ...kernels.axes import merge_axes
from ...runtime.compilation import jit
from .levels import level_positions
from .problem import Problem
from .process import Process

Matrix = Float[Array, "weight weight"]


@jit()
def gram_of_times(problem: Problem, rows: Rows) -> Matrix:
    """A chunk's part of `X' X`, which no hyperparameter changes."""
    process = Process(terms := problem.terms, problem.hyperprior.centre)
    assert terms.periods is not None
    effect = terms.sparse_effects.index((terms.periods, 0))

    def design(rows: Rows) -> Float[Array, "row weight"]:
        x = process.inputs(rows.columns)
        at = jnp.asarray(level_positions(terms, x.labels))[:, effect]
        share = rows.real / jnp.maximum(jnp.asarray(problem.level_rows)[at], 1)
        return process.shared_design(x) * _of_time(process) * jnp.sqrt(share)[:, None]

    stacked = merge_axes(jax.vmap(design)(rows))
    return stacked.T @ stacked


def integrated_out(process: Process, information: Matrix, gram: Matrix) -> tuple[Matrix, Matrix]:
    """`A`; and the precision that the prior of the effects then gives the weights.

    `information` is what the rows say of the weights given the effects, and `gram` is `X' X`.
    """
    assert process.terms.periods is not None
    free, identity = _of_time(process), jnp.eye(len(gram))
    prior = gram * jnp.exp(-2 * process.log_level_sds(process.terms.periods)[0])
    joint = jnp.where(free & free[:, None], information + stop_gradient(prior), identity)
    joint += 100 * jnp.finfo(gram.dtype).eps * identity * (jnp.diag(joint) + 1)
    regression = jnp.linalg.solve(joint, free[:, None] * information)
    return regression, regression.T @ prior @ regression


def _of_time(process: Process) -> Bool[np.ndarray, " weight"]:
    return np.repeat([part.of_time for part in process.components], process.sizes)
