"""A NumPyro function and the shapes of its arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.primitives import Message

from ..data.tasks import EVERY_ROW
from .row_latents import RowLatent
from .sites import Columns, Trace, Values, is_latent, tracing
from .survey import SURVEYED_ROWS, feasible, survey
from .wrappers import Constants, ScanStarts

_CHECK: ContextVar[tuple[object, Callable[[], None]] | None] = ContextVar("check", default=None)


class Argument(NamedTuple):
    shape: tuple[int, ...]  # of one row
    whole: bool


class TracedModel:
    """A function for one task, and the sites that it was found to have.

    Attributes:
        timed: Whether its rows have a time.
        latents, params, row_latents, targets, conditioned: As in a `Survey`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        shapes: Mapping[str, Sequence[int]],
        whole: Iterable[str],
        shared: Sequence[str],
        timed: bool,
    ) -> None:
        self.function, self.timed = function, timed
        self.arguments = {k: Argument(tuple(shape), k in whole) for k, shape in shapes.items()}
        self.conditioned: dict[str, tuple[int, ...]] = {}  # until the survey has found them
        self.row_latents: dict[str, RowLatent] = {}
        found = survey(self.trace_with, self.example, shared)
        self.latents, self.params, self.row_latents, self.targets, self.conditioned = found

    @property
    def observed(self) -> list[str]:
        """The keys of `Rows.seen`."""
        return [*self.targets] or [EVERY_ROW]

    def example(self, n: int | None = None) -> Columns:
        """Made-up arguments of `n` rows, for runs in which the rows do not matter."""
        n = n or (SURVEYED_ROWS[0] if self.timed else 1)  # a lag needs a few
        return {
            name: jnp.ones((n, *shape), int if whole else float)
            for name, (shape, whole) in self.arguments.items()
        }

    def trace(self, values: Values, columns: Columns | None = None, key: Array | int = 0) -> Trace:
        """Run it with these values of its latents and params."""
        return self.trace_with(lambda site: values.get(site["name"]), columns, key)

    def trace_with(
        self,
        supply: Callable[[Message], object],
        columns: Columns | None = None,
        key: Array | int = 0,
    ) -> Trace:
        """Run it out of reach of outer handlers; `supply(site)` may set a site's value.

        A latent of each row that it does not set gets some value in its support.
        """

        def choose(site: Message) -> object:
            value = supply(site) if is_latent(site) or site["type"] == "param" else None
            return feasible(site) if value is None and site["name"] in self.row_latents else value

        if (pending := _CHECK.get()) and pending[0] is self:
            _CHECK.set(None)
            pending[1]()
        model = handlers.seed(ScanStarts(Constants(self.function, self.conditioned)), key)
        model = handlers.substitute(model, substitute_fn=choose)
        given = columns or self.example()
        with tracing():
            return handlers.trace(model).get_trace(
                **{k: given[k] for k in self.arguments if k in given}
            )

    @contextmanager
    def before_next_trace(self, check: Callable[[], None]) -> Iterator[None]:
        token = _CHECK.set((self, check))
        try:
            yield
        finally:
            _CHECK.reset(token)
