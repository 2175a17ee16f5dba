"""Black-box meta-learners: one forward pass turns a task's rows into its parameters."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import ModelError, require_count
from ..model.program import Program
from .encoders import Code, Encoder, Layers, block, dense, layer, perceptron


@dataclass(frozen=True, kw_only=True)
class Recurrent(Encoder):
    """A GRU reads the rows in order, and its last state gives the task's parameters.

    The same rows in another order give a slightly different result. So does a weight in place
    of repeated rows.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.Recurrent(steps=50))
        Prior(Recurrent, 17 tasks, 170 rows)
    """

    def _network(self, random: np.random.Generator, inputs: int) -> Layers:
        return {
            "embed": block(random, inputs, self.width),
            "row": layer(random, self.width, 3 * self.width),
            "memory": layer(random, self.width, 3 * self.width),
            "read": block(random, self.width, self.width),
        }

    def _encode(self, program: Program, network: Layers, inputs: Array, rows: Rows) -> Code:
        def step(memory: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            new, weight = row
            old = dense(network["memory"], memory).reshape(3, -1)
            proposal = jnp.tanh(new[2] + jax.nn.sigmoid(new[0] + old[0]) * old[2])
            # The update gate's share, taken as many times as the row's weight.
            update = -jnp.expm1(weight * jax.nn.log_sigmoid(-new[1] - old[1]))
            return jnp.where(weight > 0, memory + update * (proposal - memory), memory), None

        embedded = dense(network["row"], perceptron(network["embed"], inputs))
        sequence = (embedded.reshape(len(inputs), 3, -1), rows.weights)
        memory, _ = jax.lax.scan(step, jnp.zeros(self.width), sequence)
        return Code(perceptron(network["read"], memory))


@dataclass(frozen=True, kw_only=True)
class Attentive(Encoder):
    """A code attends to the rows several times over, and then gives the task's parameters.

    Each round forms its queries from what the earlier ones found. The order of the rows does
    not matter, and the cost is linear in their number.

    Args:
        heads: Attention heads; they must divide `width`.
        rounds: Rounds of attention.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.Attentive(steps=50))
        Prior(Attentive, 17 tasks, 170 rows)
    """

    heads: int = 8
    rounds: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("heads", self.heads)
        require_count("rounds", self.rounds)
        if self.width % self.heads:
            raise ModelError(f"heads must divide width, but they are {self.heads}, {self.width}.")

    def _network(self, random: np.random.Generator, inputs: int) -> Layers:
        def one_round() -> Layers:
            return {
                "query": layer(random, self.width, self.width),
                "rows": layer(random, self.width, 2 * self.width),
                "update": block(random, 2 * self.width, self.width),
            }

        rounds = {str(i): one_round() for i in range(self.rounds)}
        first = random.normal(size=self.width)
        return {"embed": block(random, inputs, self.width), "first": first, "rounds": rounds}

    def _encode(self, program: Program, network: Layers, inputs: Array, rows: Rows) -> Code:
        embedded, code = perceptron(network["embed"], inputs), network["first"]
        log_weights = jnp.log(rows.weights.astype(float))[:, None]
        for i in range(self.rounds):
            weights = network["rounds"][str(i)]
            query = dense(weights["query"], code).reshape(self.heads, -1)
            both = dense(weights["rows"], embedded).reshape(len(inputs), 2, self.heads, -1)
            scores = jnp.sum(both[:, 0] * query, axis=-1) / math.sqrt(query.shape[1])
            # An extra row of score 0 and value 0 makes the result depend on the number of rows.
            scores = jnp.where(rows.real[:, None], scores + log_weights, -jnp.inf)
            scores = jnp.pad(scores, ((0, 1), (0, 0)))
            found = jnp.sum(jax.nn.softmax(scores, axis=0)[:-1, :, None] * both[:, 1], axis=0)
            update = perceptron(weights["update"], jnp.concatenate([code, found.ravel()]))
            code = update + code if i else update
        return Code(code)
