"""A Gaussian process for each task, about a mean that all tasks share: the sum of its components.

With `z` the transformed target or the linear predictor, and `s` the task's scale,

    z = X beta + offsets + sparse levels + Z (A g(s) + b l + s^power v) + s (processes + noise)

`X` is the components' shared designs side by side, and `Z` their own designs; `b` and `v` are
standard normal. `A g(s)` moves the intercept and first slope with `log s`. With modes it also moves
the shape of the mean with `s^power`, and `b l` is a level that does not grow with the scale.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...distributions.box_cox import BoxCox
from ...kernels import kalman
from ...kernels.axes import AnyArray
from ...kernels.scale_mixture import ScalePrior
from ...model.terms import Estimate, Terms
from .components import (
    Attributes,
    Drift,
    Groups,
    LogTransform,
    Modes,
    Noise,
    Scale,
    ScaleCoupling,
    SmoothDrift,
    VarianceKinds,
)
from .components.base import Component, Components, Extrapolation
from .components.serial import unexplained_share
from .inputs import Columns, Inputs

Part = TypeVar("Part", bound=Component)
_LEAST_NOISE = 1e-5


def find(components: Components, cls: type[Part]) -> Part | None:
    return next((part for part in components if isinstance(part, cls)), None)


class Process(NamedTuple):
    """The model at one value of its hyperparameters. Its methods take one task's inputs."""

    terms: Terms
    components: Components

    def find(self, cls: type[Part]) -> Part | None:
        return find(self.components, cls)

    def get(self, cls: type[Part]) -> Part:
        """A component that this model is known to have."""
        found = self.find(cls)
        assert found is not None, cls
        return found

    def inputs(self, columns: Columns) -> Inputs:
        return Inputs.of(self.terms, columns)

    def of_kind(self, kind: AnyArray) -> "Process":
        """With the SDs of that kind of task, if kinds differ in them."""
        kinds = self.find(VarianceKinds)
        return self._replace(components=kinds.applied(self.components, kind)) if kinds else self

    # The target.

    @property
    def box_cox(self) -> BoxCox | None:
        transform = self.find(LogTransform)
        return transform.box_cox if transform else None

    def transformed(self, columns: Columns) -> tuple[Array, Array]:
        """The target less any offset, on the model's scale; and each row's log-Jacobian."""
        y, offset = jnp.asarray(columns["y"]), columns.get("offset", 0.0)
        if (box_cox := self.box_cox) is None:
            return y - offset, jnp.zeros_like(y)
        y, log_jacobian = box_cox(y)
        return y - offset / box_cox.unit, log_jacobian  # only the logarithm goes with an offset

    # What all tasks share.

    def shared_design(self, x: Inputs) -> Float[Array, "row weight"]:
        """`X`."""
        return jnp.hstack([part.shared_design(x) for part in self.components])

    def offset(self, x: Inputs) -> Float[Array, " row"] | float:
        return sum(part.offset(x) for part in self.components)

    def extrapolation(self, x: Inputs) -> Extrapolation:
        designs, bases, *each = zip(*(part.extrapolation(x) for part in self.components))
        variances = (sum(parts, 0 * x.time) for parts in each)
        return Extrapolation(jnp.hstack(designs), jnp.hstack(bases), *variances)

    def precision(self) -> Float[Array, "weight weight"]:
        """Of the prior on `beta`."""
        blocks = (part.precision(self.terms) for part in self.components)
        return jax.scipy.linalg.block_diag(*(block for block in blocks if len(block)))

    @property
    def sizes(self) -> list[int]:
        """How many of the weights each component has."""
        each = (partial(part.precision, self.terms) for part in self.components)
        return [jax.eval_shape(precision).shape[0] for precision in each]

    def split(self, weights: AnyArray) -> list[tuple[Component, AnyArray]]:
        """Each component, with its part of `beta`."""
        ends = np.cumsum([0, *self.sizes])
        return [(part, weights[ends[i] : ends[i + 1]]) for i, part in enumerate(self.components)]

    def log_level_sds(self, label: int) -> AnyArray:
        """Between the label's levels, in the intercept and in any slopes that it moves."""
        owner = self.get(Attributes) if self.terms.labels[label].attribute else self.get(Groups)
        return owner.log_level_sds(self.terms, label)

    # What each task has of its own.

    @property
    def scale_prior(self) -> ScalePrior:
        scale, coupling = self.find(Scale), self.find(ScaleCoupling)
        sd = jnp.exp(scale.log_sd) if scale else None
        return ScalePrior(sd, jnp.asarray(coupling.power) if coupling else 0.0)

    @property
    def scale_loadings(self) -> Float[Array, "shift coefficient"] | None:
        """The first columns of `A`, which are those of the intercept, the slopes and the modes."""
        if (coupling := self.find(ScaleCoupling)) is None:
            return None
        first = jnp.exp(-self.get(Scale).log_sd) * coupling.loadings
        if (modes := self.find(Modes)) is None:
            return first[None]
        first = jnp.pad(first, (0, 1 + self.terms.features - len(first)))
        return jax.scipy.linalg.block_diag(first, modes.loadings[0])

    @property
    def level_loadings(self) -> Float[np.ndarray, " coefficient"] | None:
        """The first entries of `l`."""
        if not (self.find(ScaleCoupling) and self.find(Modes)):
            return None
        return np.pad(self.get(Modes).loadings[1], (1 + self.terms.features, 0))

    def log_scale(self, x: Inputs) -> Float[Array, " row"]:
        """How far the attributes move the log of the task's scale."""
        scale = self.find(Scale)
        return scale.mean(x) if scale else jnp.zeros_like(x.time)

    def own_design(self, x: Inputs) -> Float[Array, "row coefficient"]:
        """`Z`."""
        design = jnp.hstack([part.own_design(x) for part in self.components])
        return design * jnp.exp(self.scale_prior.power * self.log_scale(x))[:, None]

    def white_noise(self, columns: Columns) -> Float[Array, " row"]:
        """Its variance, for a task of scale 1."""
        if self.terms.known_noise:
            return jnp.square(columns["se"])
        x, least = self.inputs(columns), _LEAST_NOISE**2 if self.terms.noise else 0.0
        variance = sum(part.white_noise(x) for part in self.components)
        return jnp.exp(2 * self.log_scale(x)) * variance + least

    @property
    def typical_log_noise(self) -> AnyArray:
        """Without white noise, the noise is the drift."""
        noise, drift = self.find(Noise), self.find(Drift)
        return noise.mean_log_sd if noise else drift.log_sd if drift else jnp.zeros(())

    def forecast_variance(self, lead: Array | float) -> Array:
        """Of the drift and the smooth drift, this far ahead of a known state."""
        parts = self.get(Drift), self.get(SmoothDrift)
        rough, smooth = (jnp.exp(2 * x.log_sd) * unexplained_share(x, lead) for x in parts)
        return rough + smooth

    def state_space(self, x: Inputs, noise: Array, since: Array | None = None) -> kalman.StateSpace:
        """The processes in time, plus `noise`. `since` is the time of a state to start from."""
        before = x.time[:1] if since is None else jnp.minimum(since, x.time[:1])
        gaps = jnp.diff(x.time, prepend=before)
        envelope = jnp.exp(sum(part.serial_log_scale(x) for part in self.components))
        processes = [
            found.scaled(envelope) if isinstance(found, kalman.Markov) else found
            for part in self.components
            if (found := part.state_space(x, gaps))
        ]
        return kalman.state_space(processes, jnp.exp(self.log_scale(x)), noise)

    # The rows of the summary.

    def summary(self) -> dict[str, Estimate]:
        kinds = self.find(VarianceKinds)
        parts = kinds.averaged(self.components) if kinds else self.components
        rows = [row for part in parts for row in part.summary(self.terms).items()]
        return {name: replace(row, position=i) for i, (name, row) in enumerate(rows)}

    def effects(self, weights: AnyArray) -> dict[str, Estimate]:
        each = (part.effects(self.terms, own) for part, own in self.split(weights))
        return {name: row for rows in each for name, row in rows.items()}
