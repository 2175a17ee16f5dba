"""What VERSA and the black-box learners share: a network that reads rows and emits a model.

The network emits the model's latents or, if it has none, all its params. Its output is added
to a learned start, so an untrained network leaves the model as it was written.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from ..data.tasks import Rows
from ..errors import require_count
from ..fitting.episodes import Episode, pooled_rows
from ..fitting.outer_loop import Loss
from ..fitting.training import Training
from ..kernels.axes import take
from ..methods.abilities import TABLE, Abilities
from ..methods.episodic import Episodic, Trainable, for_compiling
from ..methods.results import Adapted, Atoms
from ..model import classes
from ..model.program import Program
from ..model.sites import Values
from .points import (
    POINT_NOTE,
    Point,
    adapted_values,
    in_units,
    mean_loss,
    select,
    to_phi,
    to_values,
)
from .tuning import first_point, is_small

Layers = dict[str, Any]
_SHORT = 0.25  # the share of episodes that lose some support rows


class EncoderState(NamedTuple):
    """`weights` is all that is trained; `centre` and `spread` standardise the network's inputs."""

    params: Float[np.ndarray, " param"]
    weights: Layers
    units: Point
    centre: Float[np.ndarray, " input"]
    spread: Float[np.ndarray, " input"]


class Code(NamedTuple):
    """A task's rows as one vector or, with `counts`, as one for each class."""

    code: Float[Array, "*class width"]
    counts: Float[Array, "*class"] | None = None


def layer(random: np.random.Generator, inputs: int, outputs: int, gain: float = 1.0) -> Layers:
    weights = random.normal(0, gain / math.sqrt(inputs), (inputs, outputs))
    return {"weights": weights, "bias": np.zeros(outputs)}


def dense(layer: Layers, x: Array) -> Array:
    return x @ layer["weights"] + layer["bias"]


def block(random: np.random.Generator, inputs: int, width: int) -> Layers:
    return {"first": layer(random, inputs, width, 1.4), "second": layer(random, width, width, 1.4)}


def perceptron(block: Layers, x: Array) -> Array:
    return jax.nn.silu(dense(block["second"], jax.nn.silu(dense(block["first"], x))))


@dataclass(frozen=True, kw_only=True)
class Encoder(Episodic):
    """Read a task's rows into a code of fixed length, and turn the code into a point.

    Args:
        width: The length of the code, and the width of the layers that make it.
    """

    width: int = 64
    _notes: ClassVar[tuple[str, ...]] = (POINT_NOTE,)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("width", self.width)

    @property
    def abilities(self) -> Abilities:
        return TABLE["VERSA"]

    def _trainable(self, program: Program, training: Training) -> Trainable:
        rows = pooled_rows(training)
        start, units = first_point(program, training, rows, self._standardises(program))
        inputs, features = jax.device_get(
            _read(for_compiling(self), program, in_units(start, units), rows)
        )
        # Learned features move in training, so only the columns are standardised.
        column = np.arange(inputs.shape[1]) >= (0 if features is None else features[0].size)
        spread = np.where(column & (np.ptp(inputs, axis=0) > 0), inputs.std(axis=0), 1.0)
        random = np.random.default_rng(training.seed)
        weights = {"start": start, "network": self._network(random, inputs.shape[1])}
        weights |= self._outputs(program, {name: start[name] for name in select(program, None)})
        state = EncoderState(np.zeros(0), weights, units, inputs.mean(axis=0) * column, spread)
        state = jax.tree.map(lambda x: x.astype(inputs.dtype), state)
        loss = Loss(_with_weights, (for_compiling(self), program))

        def trained(weights: Layers) -> EncoderState:
            params = to_phi(program, in_units(weights["start"], units))
            return state._replace(params=params, weights=weights)

        return Trainable(Partial(loss, state._replace(weights={})), state.weights, trained)

    def infer(self, program: Program, state: EncoderState, rows: Rows, key: Array) -> Adapted:
        inputs = self._inputs(program, in_units(state.weights["start"], state.units), rows)
        inputs = (inputs - state.centre) / state.spread
        return Adapted(self._encode(program, state.weights["network"], inputs, rows))

    def atoms(self, program: Program, state: EncoderState, belief: Code, key: Array) -> Atoms:
        values = self._values(program, state, emit(state.weights["mean"], belief.code))
        return Atoms.equal(take(values, None), 1)

    def row_cost(self, state: EncoderState) -> int:
        return max(state.params.size // 8, 4 * self.width)

    @abstractmethod
    def _network(self, random: np.random.Generator, inputs: int) -> Layers:
        """The first weights of `_encode`."""

    @abstractmethod
    def _encode(self, program: Program, network: Layers, inputs: Array, rows: Rows) -> Code:
        """The belief, from standardised inputs led by rows."""

    def _standardises(self, program: Program) -> bool:
        return is_small(program)

    def _inputs(self, program: Program, point: Point, rows: Rows) -> Array:
        """Each row as a vector: the model's `features` or else its columns, then the targets."""
        counts, n = classes.class_counts(program), len(rows.real)
        parts = self._features(program, point, rows)
        for target, seen in rows.seen.items():
            values = rows.columns[target]
            values = jax.nn.one_hot(values, counts[target]) if target in counts else values
            parts += [jnp.where(seen[:, None], values.reshape(n, -1), 0.0)]
            parts += [seen[:, None]] * (len(rows.seen) > 1)
        return jnp.concatenate(parts, axis=1, dtype=float)

    def _features(self, program: Program, point: Point, rows: Rows) -> list[Array]:
        features = classes.features(program, to_values(program, point), rows.columns)
        given = rows.unweighted().columns  # a weight counts its row, and is not a feature
        columns = [given[k] for k in sorted(given) if k not in program.targets]
        return [x.reshape(len(x), -1) for x in (columns if features is None else [features])]

    def _outputs(self, program: Program, emitted: Point) -> Layers:
        """The first weights of `emit`."""
        return {"mean": {k: np.zeros((self.width, *v.shape)) for k, v in emitted.items()}}

    def _point(self, state: EncoderState, shifts: Point) -> Point:
        moved = {name: state.weights["start"][name] + shift for name, shift in shifts.items()}
        return in_units(state.weights["start"] | moved, state.units)

    def _values(self, program: Program, state: EncoderState, shifts: Point) -> Values:
        return adapted_values(program, self._point(state, shifts), shifts)

    def _loss(self, program: Program, state: EncoderState, episode: Episode, key: Array) -> Array:
        belief = self.infer(program, state, shortened(episode.support, key), key).belief
        point = self._point(state, emit(state.weights["mean"], belief.code))
        return mean_loss(program, point, episode.query)


def _with_weights(
    method: Encoder,
    program: Program,
    fixed: EncoderState,
    weights: Layers,
    episode: Episode,
    step: Array,
    key: Array,
) -> Array:
    return method._loss(program, fixed._replace(weights=weights), episode, key)


def emit(outputs: Point, code: Array) -> Point:
    """A linear map from the code's last axis to each array."""
    scaled = code / math.sqrt(code.shape[-1])  # or Adam would move wide codes' outputs faster
    return {name: jnp.tensordot(scaled, weights, 1) for name, weights in outputs.items()}


def shortened(rows: Rows, key: Array) -> Rows:
    """Now and then only the first few rows, or none, so that those are not new at test time."""
    n = len(rows.real)
    return rows.masked(jnp.arange(n) + 1 <= jax.random.uniform(key) * n / _SHORT)


@partial(jax.jit, static_argnums=(0, 1))
def _read(
    method: Encoder, program: Program, point: Point, rows: Rows
) -> tuple[Array, Array | None]:
    features = classes.features(program, to_values(program, point), rows.columns)
    return method._inputs(program, point, rows), features
