"""What a method learns from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..data.chunks import Chunk
from ..data.tasks import Ragged, Rows
from ..errors import ModelError
from ..kernels.axes import AnyArray
from ..model.program import Program
from ..runtime.devices import span, total
from ..runtime.loop import Control
from .effects import Attributes
from .gaussians import Effects, Gaussians


class Confounding(NamedTuple):
    """What the data cannot tell from the params, and so is kept as it is written.

    Attributes:
        latents: Those that keep their whole prior.
        means: The site, position in it and value of each number that keeps only its mean.
        params: Those that set the location or scale of a latent that keeps its prior.
    """

    latents: tuple[str, ...] = ()
    means: tuple[tuple[str, int, float], ...] = ()
    params: tuple[str, ...] = ()

    def places(self, program: Program) -> dict[int, float]:
        """`means` by position in `z`."""
        sizes = [site.size for site in program.latents.values()]
        starts = dict(zip(program.latents, accumulate(sizes, initial=0)))
        return {starts[name] + i: value for name, i, value in self.means}


class Earlier(NamedTuple):
    """The posterior of a Gaussian prior's own parameters, given so many earlier `tasks` and `rows`.

    Attributes:
        components, params: Equally likely draws, or one point estimate.
        effects, mean_root, unit: As for `GaussianPrior`.
    """

    tasks: int
    rows: int
    components: Gaussians
    params: AnyArray
    effects: Effects | None = None
    mean_root: AnyArray | None = None
    unit: AnyArray | None = None


@dataclass(frozen=True)
class Training(Control):
    """The tasks and the settings of one fit.

    Attributes:
        tasks: This process's tasks. With a sampler, a fixed set drawn from it.
        sampler: Draws the rows of one fresh task from a key, under `jit`.
        params: `phi` at the values written in the model.
        steps: The user's choice, or None for the method's own.
        attributes: Those of `tasks`, if they are to move the prior's means.
        so_far: Under `Prior.learn`, the state and the facts that earlier tasks gave.
        earlier: What a method makes of those, for a Gaussian prior.
    """

    tasks: Ragged
    sampler: Callable[[Array], Rows] | None
    params: np.ndarray
    steps: int | None
    seed: int = 0
    attributes: Attributes | None = None
    confounding: Confounding = Confounding()  # noqa: RUF009
    so_far: tuple[Any, dict[str, Any]] | None = None
    earlier: Earlier | None = None

    def with_attributes(self, parts: Iterable[Chunk], length: int | None = None) -> Iterable[Chunk]:
        """Each chunk paired with its tasks' attributes, if any, which are repeated to `length`."""
        if self.attributes is None:
            return parts
        design = self.attributes.design[:, : len(self.attributes.owner)]
        return (
            Chunk(places, (rows, design[np.resize(places, length or len(places))]))
            for places, rows in parts
        )

    @property
    def n_tasks(self) -> int:
        """Over all processes."""
        return span(len(self.tasks))[1]

    @property
    def tasks_so_far(self) -> int:
        """With any earlier ones."""
        return self.n_tasks + (self.earlier.tasks if self.earlier else 0)

    @property
    def task_size(self) -> float:
        """The mean number of rows in a task, counting their weights, over all processes."""
        return float(total(np.array(self.tasks.rows.weights.sum()))) / self.n_tasks


def require_optimizer(value: object, option: str = "optimizer") -> None:
    if value is None:
        return
    import optax  # slow to import

    if not isinstance(value, optax.GradientTransformation):
        raise ModelError(
            f"{option} must be an Optax optimiser such as optax.adam(1e-3): {value!r}."
        )
