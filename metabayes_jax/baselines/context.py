"""The variants that give each task a context vector.

A context joined to a layer's input adds `context @ matrix` to that layer's bias. Written that
way, it needs no change to the model.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from ..errors import require_count
from ..model.program import Program
from .inner import InnerLoop, Step, Weights
from .maml import MAML, as_names
from .points import Point, select

# Keys among the model's own arrays, under names that no site is likely to have.
_CONTEXT, _MATRIX = "$context", "$matrix."


@dataclass(frozen=True, kw_only=True)
class _Contextual(MAML):
    context: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("context", self.context)

    def _shifted(self, program: Program) -> list[str]:
        """The arrays that the context enters: the latents, or else the network's first bias."""
        arrays = select(program, None)
        shapes = [shape for site in program.params.values() for shape in site.shapes]
        biases = [name for name, shape in zip(arrays, shapes) if len(shape) == 1]
        return arrays if program.latents or not biases else biases[:1]

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        dtype, matrices = jnp.result_type(float), {}
        for name in self._shifted(program):
            shape = (self.context, *start[name].shape)
            matrices[_MATRIX + name] = random.normal(0, self.context**-0.5, shape).astype(dtype)
        weights = super()._weights(program, start, rate, random)
        return weights | {"context": matrices | {_CONTEXT: np.zeros(self.context, dtype)}}

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        def combine(moved: Point, i: Step) -> Point:
            arrays = weights["start"] | weights["context"] | moved
            point = {name: arrays[name] for name in weights["start"]}
            for name in self._shifted(program):
                point[name] += jnp.tensordot(arrays[_CONTEXT], arrays[_MATRIX + name], 1)
            return point

        return replace(super()._inner_loop(program, units, weights), combine=combine)


@dataclass(frozen=True, kw_only=True)
class CAVIA(_Contextual):
    """CAVIA (Zintgraf et al. 2019): the inner loop moves only a context, from zero.

    Args:
        context: The length of the context.
        adapt: The sites that the context enters. By default the latents, or else the first
            vector among the params, which in a network is the first layer's bias.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.CAVIA(steps=50))
        Prior(CAVIA, 17 tasks, 170 rows)
    """

    def _shifted(self, program: Program) -> list[str]:
        return super()._shifted(program) if self.adapt is None else super()._sites(program)

    def _sites(self, program: Program) -> list[str]:
        return self._shifted(program)

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        loop = super()._inner_loop(program, units, weights)
        return replace(loop, start={_CONTEXT: jnp.zeros(self.context)})


@dataclass(frozen=True, kw_only=True)
class BiasTransformation(_Contextual):
    """MAML with a learned context (Finn et al. 2017), which moves along with the weights.

    Args:
        context: The length of the context.
        biases: The sites that the context enters. The default is the same as for `CAVIA`.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.BiasTransformation(steps=50))
        Prior(BiasTransformation, 17 tasks, 170 rows)
    """

    biases: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "biases", as_names(self.biases))

    def _shifted(self, program: Program) -> list[str]:
        return super()._shifted(program) if self.biases is None else select(program, self.biases)

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        loop = super()._inner_loop(program, units, weights)
        changed = select(program, [*loop.changed, *self._shifted(program)])
        return replace(loop, start=loop.start | weights["context"], changed=changed)
