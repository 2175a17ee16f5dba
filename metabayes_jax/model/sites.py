"""A model's sites, and the vectors that hold its latents and params."""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import PyTreeDef
from numpyro import handlers
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.primitives import Message

from ..distributions import plain
from ..kernels.axes import AnyArray
from .nested import non_centred

Values = dict[str, Any]  # by site: an array, or a neural module's tree of them
Columns = dict[str, Any]  # by argument: a NumPy or JAX array that is led by rows
Trace = dict[str, Message]

_LINKS = dict.fromkeys(("Positive", "Nonnegative", "GreaterThan", "GreaterThanEq"), "log")
_LINKS |= dict.fromkeys(("Interval", "OpenInterval", "UnitInterval"), "logit")
_BOUNDS = {"log": (0.0, np.inf), "logit": (0.0, 1.0), "Simplex": (0.0, 1.0)}
_BOUNDS |= dict.fromkeys(("CorrMatrix", "CorrCholesky"), (-1.0, 1.0))
_LOCK = threading.RLock()


class Site(NamedTuple):
    """A latent or param.

    Attributes:
        shapes: The shape of each leaf; only a neural module's param has several.
        free_shapes: The same when unconstrained, where a simplex is one shorter.
        support: A param's constraint. For a latent, only its type is kept, as it may vary.
        levels: The values of a discrete latent.
        kept: Whether a latent keeps its written prior. Its part of `z` is then non-centred.
        sampled: Whether a param is a `sample` site that tasks share, and so has a written prior.
    """

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    free_shapes: tuple[tuple[int, ...], ...]
    support: constraints.Constraint
    levels: tuple[int, ...] | None = None
    kept: bool = False
    sampled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.free_shapes))

    @property
    def kind(self) -> str:
        """The name of its support, such as `Positive`."""
        kind = (
            self.support if isinstance(self.support, type) else type(base_constraint(self.support))
        )
        return kind.__name__.strip("_")

    @property
    def constrained(self) -> bool:
        return self.kind != "Real"

    @property
    def link(self) -> str:
        return _LINKS.get(self.kind, "unconstrained")

    @property
    def bounds(self) -> tuple[float, float]:
        """Of all its numbers. A latent's own are not kept, so it gets those that are usual."""
        usual = _BOUNDS.get(self.kind) or _BOUNDS.get(self.link, (-np.inf, np.inf))
        if isinstance(self.support, type):
            return usual
        low, high = (
            getattr(base_constraint(self.support), k, None) for k in ("lower_bound", "upper_bound")
        )
        return usual[0] if low is None else np.min(low), usual[1] if high is None else np.max(high)

    def abstract(self) -> object:
        dtype = jnp.result_type(float if self.levels is None else int)
        leaves = [jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes]
        return jax.tree.unflatten(self.structure, leaves)

    def free_labels(self, name: str) -> list[str]:
        """A name for each of its numbers in `z`."""
        labels = [f"{name}{list(at) if at else ''}" for at in np.ndindex(self.free_shapes[0])]
        return [f"{self.link}({label})" for label in labels] if self.constrained else labels

    def describe(self) -> str:
        return f"{self.kind} {' '.join(str(list(shape)) for shape in self.shapes)}"


class Sites(dict[str, Site]):
    """Latents or params by name, in the order of their vector `z` or `phi`."""

    @property
    def size(self) -> int:
        """The length of the vector, in which discrete latents have no place."""
        return sum(site.size for site in self.continuous.values())

    @property
    def continuous(self) -> Self:
        return self._where(lambda site: site.levels is None)

    @property
    def discrete(self) -> Self:
        return self._where(lambda site: site.levels is not None)

    @property
    def kept(self) -> Self:
        return self._where(lambda site: site.kept)

    @property
    def sampled(self) -> Self:
        return self._where(lambda site: site.sampled)

    @property
    def constrained(self) -> np.ndarray:
        """Which entries of the vector are logarithms, logits or the like."""
        return self.among(self._where(lambda site: site.constrained))

    def among(self, names: Collection[str]) -> np.ndarray:
        """Which entries of the vector belong to those sites."""
        sizes = np.array([site.size for site in self.values()], int)
        return np.repeat(np.array([name in names for name in self], bool), sizes)

    def split(self, vector: AnyArray) -> Values:
        """Cut the vector into its sites, still unconstrained."""
        pieces, start = {}, 0
        for name, site in self.items():
            leaves = []
            for shape in site.free_shapes:
                stop = start + math.prod(shape)
                leaves.append(vector[start:stop].reshape(shape))
                start = stop
            pieces[name] = jax.tree.unflatten(site.structure, leaves)
        return pieces

    def constrain(self, phi: AnyArray) -> Values:
        """Params in their own units."""
        return {
            name: jax.tree.map(biject_to(self[name].support), piece)
            for name, piece in self.split(phi).items()
        }

    def transform(self, site: Message) -> transforms.Transform:
        """From a traced site's part of the vector to its value. It may depend on earlier sites."""
        fn = site["fn"]
        return non_centred(fn) if site["name"] in self.kept else biject_to(fn.support)

    def _where(self, condition: Callable[[Site], bool]) -> Self:
        return type(self)({name: site for name, site in self.items() if condition(site)})


def base_constraint(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_factor(site: Message) -> bool:
    return isinstance(plain(site["fn"]), dist.Unit)


def is_one_event(site: Message) -> bool:
    """Whether an observed site has one event for all rows."""
    return not is_factor(site) and plain(site["fn"]).event_dim >= jnp.ndim(site["value"])


def observed_sites(trace: Trace) -> Trace:
    return {
        k: site for k, site in trace.items() if site["type"] == "sample" and not is_latent(site)
    }


@contextmanager
def tracing() -> Iterator[None]:
    """Run NumPyro code out of reach of outer handlers, and without validation.

    NumPyro keeps its handlers and settings in globals, so threads must take turns.
    """
    with _LOCK, handlers.block(), numpyro.validation_enabled(False):
        yield


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
