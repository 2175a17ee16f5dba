"""Complete pooling: one set of values for every task, whatever a task's own rows say."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data.tasks import Rows
from ..fitting.pooling import joint_levels, sample_rows, written_mode
from ..fitting.training import Training
from ..kernels.axes import AnyArray
from ..model.program import Program
from ..model.sites import Values
from ..model.written import written_gaussian
from ..runtime.devices import span
from .base import Info, Method
from .results import Adapted, Atoms


class PooledPrior(NamedTuple):
    params: Float[AnyArray, " param"]
    z: Float[AnyArray, " latent"]
    log_weights: Float[AnyArray, " level"]  # over the joint values of any discrete latents


@dataclass(frozen=True, kw_only=True)
class Pooled(Method):
    """The posterior mode given all training rows as one task."""

    def fit(self, program: Program, training: Training) -> tuple[PooledPrior, Info]:
        # Padding to a power of two lets the folds share one compilation.
        n = max(2 ** (span(int(training.tasks.sizes.sum()))[1] - 1).bit_length(), 256)
        z = written_gaussian(program, training.params, diagonal=True).mean
        rows = sample_rows(training.tasks, n)
        z, phi, log_weights, info = written_mode(program, rows, z, training.params)
        return PooledPrior(phi, z, log_weights), info

    def infer(self, program: Program, state: PooledPrior, rows: Rows, key: Array) -> Adapted:
        return Adapted(state.z)

    def atoms(self, program: Program, state: PooledPrior, belief: Array, key: Array) -> Atoms:
        def latents(level: Values) -> Values:
            values = program.values(belief, state.params, level)
            return {name: values[name] for name in program.latents}

        each = jax.vmap(latents, axis_size=len(state.log_weights))
        return Atoms(jnp.asarray(state.log_weights), each(joint_levels(program)))
