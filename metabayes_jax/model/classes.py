"""What few-shot classifiers share: a model's classes and features, and classes with no rows."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..distributions import CLASSES
from .program import Program, placeholder
from .sites import Columns, Values

FEATURES = "features"  # the name of a model's deterministic site
_CONCENTRATION, _LOG_RATE = 0.01, 10.0  # its initial value, and its log's relative learning rate


@lru_cache(maxsize=16)
def class_counts(program: Program) -> dict[str, int]:
    """The number of classes of each target that has one categorical label in a row."""
    found = {}

    def look() -> None:
        fns = program.distributions(placeholder(program), program.model.example())
        for target, fn in fns.items():
            if isinstance(fn, CLASSES) and not program.model.arguments[target].shape:
                found[target] = fn.probs.shape[-1]

    jax.eval_shape(look)
    return found


def features(program: Program, shared: Values, columns: Columns) -> Array | None:
    """The model's `features` site as (row, feature), if it has one."""
    values = placeholder(program) | shared
    site = program.model.trace(values, columns).get(FEATURES)
    return site["value"] if site is not None and site["type"] == "deterministic" else None


def class_sums(values: Array, rows: Rows, target: str, classes: int) -> tuple[Array, Array]:
    """The number of rows in each class, and the sum of their `values`."""
    member = (rows.columns[target] == jnp.arange(classes)[:, None]) & rows.seen[target]
    member = member.astype(values.dtype)
    return member.sum(axis=1), member @ values


def initial_concentration() -> np.ndarray:
    """The learned argument of `class_log_probs`, before any training."""
    return np.zeros((), jnp.result_type(float))


def class_log_probs(logits: Array, counts: Array, concentration: Array) -> Array:
    """Normalise `logits` over the classes that have rows, and leave a share for the others.

    After `n` rows that share is `a / (a + n)`, as in the Chinese restaurant process, and
    `concentration` sets `a`. So a model of many classes also serves a task of few.
    """
    present = counts > 0
    n, absent = counts.sum(), jnp.sum(~present)
    log_odds = np.log(_CONCENTRATION) + _LOG_RATE * concentration - jnp.log(jnp.maximum(n, 1))
    known = jax.nn.log_softmax(jnp.where(present, logits, -1e30))
    known += jnp.where(absent > 0, jax.nn.log_sigmoid(-log_odds), 0.0)
    new = jnp.where(n > 0, jax.nn.log_sigmoid(log_odds), 0.0) - jnp.log(jnp.maximum(absent, 1))
    return jnp.where(present, known, new)


def label_log_probs(log_probs: Array, rows: Rows, target: str) -> Array:
    """Each row's entry of (..., row, class) log-probabilities; 0 where masked."""
    chosen = rows.columns[target][:, None] == jnp.arange(log_probs.shape[-1])
    return jnp.where(chosen & rows.seen[target][:, None], log_probs, 0.0).sum(axis=-1)
