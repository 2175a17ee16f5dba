"""A model with latents in each row, as one step of a recursion over the rows.

The carry of that recursion is of three kinds. Some of it follows from the columns alone. Some is a
function of the discrete latents of the last row, and so has finitely many values. The rest is the
continuous state, of which a filter keeps a mean and a covariance.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, Var
from numpyro.distributions import constraints, transforms

from ..data.tasks import Rows
from ..distributions import plain
from ..errors import ModelError, listing
from .dependence import Dependence, dependences, last_affine, merge, reshaped_from
from .one_row import Outcome, Outputs, discrete, noise_size, outputs_of_row, run_row
from .recursions import Carry, as_function, continued
from .row_latents import RowLatent, joint_values
from .sites import Values
from .traced import TracedModel

MAX_LEVELS, MAX_CONTINUOUS, MAX_INTEGRATED = 1024, 64, 8
_LINKS = {"Positive": transforms.ExpTransform(), "UnitInterval": transforms.SigmoidTransform()}


class Given(NamedTuple):
    """The arguments of a step.

    Attributes:
        values: Of the task's latents and the params.
        row: With a row axis of length 1.
        noise: For the row's continuous latents, as one vector.
        levels: The values of its discrete ones.
    """

    values: Values
    row: Rows
    noise: Array
    levels: Values
    carry: Carry
    first: Array


@dataclass(frozen=True, eq=False)
class Step:
    """Traced for one set of shapes and dtypes, which `like` has.

    Attributes:
        structure: Of the jaxpr's `Outputs`.
        restricted: Whether the model has a factor, or a target that cannot be any real number.
    """

    model: TracedModel
    jaxpr: ClosedJaxpr
    like: Given
    structure: jax.tree_util.PyTreeDef
    restricted: bool

    @classmethod
    def of(cls, model: TracedModel, values: Values, rows: Rows) -> "Step":
        """For one task's `rows`."""
        shapes = jax.eval_shape(
            lambda x, y: (x, y.at(np.s_[:1])), values, rows._replace(unknown=None)
        )
        leaves, structure = jax.tree.flatten(shapes)
        return _traced(model, structure, tuple(leaves), jnp.result_type(float))

    def __call__(self, given: Given) -> Outcome[Array]:
        variables, structure = jax.tree.flatten(self._outputs.outcome)
        return jax.tree.unflatten(structure, self._evaluate(variables, given))

    def combinations(self, given: Given) -> Array:
        """The affine functions of the state and the noise on which the row's density depends."""
        found = self._evaluate(self._combinations, given)
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, found)])

    def residuals(self, given: Given) -> Array:
        return jnp.concatenate([x.ravel() for x in self._evaluate(self._outputs.residuals, given)])

    def distribution(self, given: Given, target: str) -> dist.Distribution:
        def alone(values: Values, row: Rows, noise: Array, levels: Values) -> dist.Distribution:
            trace = run_row(self.model, values, row.columns, noise, levels)[0]
            return plain(trace[self.model.targets[target]]["fn"])

        jaxpr, shapes = jax.make_jaxpr(alone, return_shape=True)(*self.like[:4])
        given = self._cast(given)
        found = continued(jaxpr, jax.tree.leaves(given[:4]), given.carry, given.first)[0]
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    # The discrete latents.

    @cached_property
    def levels(self) -> dict[str, np.ndarray]:
        """Their joint values. Those that lead to one discrete state are adjacent."""
        return joint_values(self._remembered | discrete(self.model))

    def levels_at(self, index: Array) -> Values:
        return {name: jnp.asarray(values)[index] for name, values in self.levels.items()}

    @property
    def joint_levels(self) -> int:
        return math.prod(site.joint_levels for site in discrete(self.model).values())

    @property
    def states(self) -> int:
        """How many discrete states there are."""
        return math.prod(site.joint_levels for site in self._remembered.values())

    # The continuous state.

    @property
    def state_size(self) -> int:
        return sum(self.like.carry[i].size for i in self._continuous)

    def state(self, carry: Carry) -> Array:
        """As one unconstrained vector."""
        found = (link.inv(carry[i]).ravel() for i, link in self._links.items())
        return jnp.concatenate([jnp.zeros(0), *found])

    def with_state(self, carry: Carry, state: Array) -> Carry:
        carry, start = [*carry], 0
        for i, link in self._links.items():
            piece, start = state[start : start + carry[i].size], start + carry[i].size
            carry[i] = link(piece).reshape(carry[i].shape).astype(carry[i].dtype)
        return carry

    def at(self, given: Given, state: Array, noise: Array) -> Given:
        return given._replace(carry=self.with_state(given.carry, state), noise=noise)

    # What a filter may assume.

    @property
    def may_rule_out(self) -> bool:
        """Whether a row may be impossible at some levels of its discrete latents."""
        return bool(self.levels and (self.restricted or self.dimension))

    @property
    def is_chain(self) -> bool:
        """Whether a row's latents bear on later rows."""
        return bool(self._random)

    @property
    def is_affine(self) -> bool:
        """Whether the continuous state is affine in the one before and in the noise."""
        return self._degree([self._outputs.outcome.carry[i] for i in self._continuous]) <= 1

    @property
    def is_gaussian(self) -> bool:
        """Whether the step is linear-Gaussian, given the discrete latents."""
        outcome, _, residuals, locations, parameters, terms = self._outputs
        others = self._degree([outcome.log_prior, *parameters, *terms])
        return self.is_affine and bool(residuals) and self._degree(locations) <= 1 and not others

    @property
    def dimension(self) -> int:
        """Of the integral over the continuous state and the noise."""
        whole = self.state_size + len(self.like.noise)
        needed = sum(cast(Array, var.aval).size for var in self._combinations)
        return min(needed, whole) if self.is_affine else whole

    @property
    def method(self) -> str:
        """How the latents of each row are integrated out, as a phrase."""
        if not (self.state_size or len(self.like.noise)):
            return "exactly, by the forward algorithm" if self.is_chain else "exactly, by a sum"
        if not self.state_size:
            return "exactly" if self.is_gaussian else "by quadrature"
        if self.is_gaussian and not self.levels:
            return "exactly, by the Kalman filter"
        return "approximately, by a filter that takes the continuous state to be normal"

    def require_tractable(self) -> None:
        names, outputs = listing(self.model.row_latents), self._outputs
        if any(self.like.carry[i].dtype.kind != "f" for i in self._continuous):
            raise ModelError(
                f"A whole number that the model carries from row to row depends on {names} in "
                "more than the last row. Sample the state itself, with one Categorical whose "
                "probabilities depend on the state before."
            )
        if self.joint_levels > MAX_LEVELS:
            raise ModelError(
                f"{names} can take {self.joint_levels:,} joint values in a row; the limit is "
                f"{MAX_LEVELS:,}. If a row holds independent units, give each a row of its own."
            )
        size, most = self.state_size + len(self.like.noise), MAX_CONTINUOUS
        if size <= most and not self.is_gaussian:
            size, most = self.dimension, MAX_INTEGRATED
        if size > most:
            raise ModelError(
                f"Integrating out {names} takes {size} dimensions in each row; the limit is "
                f"{MAX_INTEGRATED}, or {MAX_CONTINUOUS} for a linear-Gaussian model. If a row "
                "holds independent units, give each a row of its own."
            )
        used = self._merged([outputs.outcome.log_prior, *outputs.locations, *outputs.parameters])
        for target in sorted(self.model.targets):
            if ("column", target) in used.inputs:
                raise ModelError(
                    f"A distribution depends on the target {target!r} in its own row. That value "
                    "must come as a feature, in an argument of its own."
                )

    def _evaluate(self, variables: Sequence[Var | Literal], given: Given) -> list[Array]:
        return as_function(self.jaxpr, variables)(*jax.tree.leaves(self._cast(given)))

    def _cast(self, given: Given) -> Given:
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), given, self.like)

    @cached_property
    def _outputs(self) -> Outputs[Var]:
        return jax.tree.unflatten(self.structure, self.jaxpr.jaxpr.outvars)

    def _dependences(self, continuous: Sequence[int]) -> Callable[[Var | Literal], Dependence]:
        """With degrees in the noise, and in those parts of the carry."""

        def seed(name: Hashable, degree: bool = False) -> Dependence:
            return Dependence(frozenset({name}), int(degree))

        def constant(tree: object) -> list[Dependence]:
            return [Dependence()] * len(jax.tree.leaves(tree))

        values, row, noise, levels, carry, first = self.like
        seeds = constant(values) + [seed(("column", name)) for name in sorted(row.columns)]
        seeds += [*constant(row.seen), seed("noise", True) if noise.size else Dependence()]
        seeds += [seed(("level", name)) for name in sorted(levels)]
        seeds += [seed(("carry", i), i in continuous) for i in range(len(carry))]
        return dependences(self.jaxpr, seeds + constant(first))

    @cached_property
    def _sources(self) -> list[frozenset[Hashable]]:
        """Of each part of the carry."""
        read = self._dependences(())
        return [read(var).inputs for var in self._outputs.outcome.carry]

    @cached_property
    def _random(self) -> set[Hashable]:
        """The parts of the carry that depend on the latents of any row."""
        latents: set[Hashable] = {"noise", *(("level", name) for name in self.like.levels)}
        found: set[Hashable] = set()
        for _ in self._sources:
            found = {("carry", i) for i, x in enumerate(self._sources) if x & (latents | found)}
        return found

    @cached_property
    def _continuous(self) -> list[int]:
        return [i for i, used in enumerate(self._sources) if used & {"noise", *self._random}]

    @cached_property
    def _remembered(self) -> dict[str, RowLatent]:
        """The discrete latents that make up the discrete state."""
        others = (x for i, x in enumerate(self._sources) if i not in self._continuous)
        used = frozenset[Hashable]().union(*others)
        return {k: site for k, site in discrete(self.model).items() if ("level", k) in used}

    @cached_property
    def _read(self) -> Callable[[Var | Literal], Dependence]:
        return self._dependences(self._continuous)

    def _merged(self, variables: Sequence[Var]) -> Dependence:
        return merge([*map(self._read, variables)])

    def _degree(self, variables: Sequence[Var]) -> int:
        return self._merged(variables).degree

    @cached_property
    def _combinations(self) -> list[Var]:
        outcome, _, _, *others = self._outputs
        return last_affine(self.jaxpr, self._read, [outcome.log_prior, *chain(*others)])

    @cached_property
    def _links(self) -> dict[int, transforms.Transform]:
        """A state that is a positive latent is taken to be log-normal, and one that is a latent
        between 0 and 1 to be logit-normal.
        """
        outputs, origin = self._outputs, partial(reshaped_from, self.jaxpr)
        kinds = {origin(var): self.model.row_latents[k].kind for k, var in outputs.latents.items()}
        each = {i: kinds.get(origin(outputs.outcome.carry[i]), "") for i in self._continuous}
        return {i: _LINKS.get(kind, transforms.IdentityTransform()) for i, kind in each.items()}


@lru_cache(maxsize=64)
def _traced(
    model: TracedModel, structure: jax.tree_util.PyTreeDef, leaves: tuple, dtype: np.dtype
) -> Step:
    values, row = jax.tree.unflatten(structure, leaves)
    size = noise_size(model)
    integer = jnp.result_type(int)
    levels = {k: jax.ShapeDtypeStruct(x.shape, integer) for k, x in discrete(model).items()}
    inputs = values, row, jax.ShapeDtypeStruct((size,), dtype), levels
    supports: list[constraints.Constraint] = []
    alone, shapes = jax.make_jaxpr(partial(outputs_of_row, model, supports), return_shape=True)(
        *inputs
    )

    def step(given: Given) -> Outputs[Array]:
        found, carry = continued(alone, jax.tree.leaves(given[:4]), given.carry, given.first)
        outputs = jax.tree.unflatten(jax.tree.structure(shapes), found)
        return outputs._replace(outcome=outputs.outcome._replace(carry=carry))

    carry = jax.eval_shape(lambda *x: continued(alone, jax.tree.leaves(x), None, True)[1], *inputs)
    carry = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry]
    like = Given(*inputs, carry, jax.ShapeDtypeStruct((), bool))  # type: ignore[arg-type]
    jaxpr, outputs = jax.make_jaxpr(step, return_shape=True)(like)
    return Step(
        model,
        jaxpr,
        like,
        jax.tree.structure(outputs),
        any(x is not constraints.real for x in supports),
    )
