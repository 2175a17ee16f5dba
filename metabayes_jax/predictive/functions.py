"""A fitted prior as pure functions of one task, for the user's own JAX transformations."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from ..data.series import TimeSeries, selection
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import DataError, ModelError, suggestion
from ..kernels.axes import Tree, concatenate, replaced_if, take
from ..methods.abilities import Ability, refusal
from ..methods.base import Method
from ..methods.results import Adapted, Belief
from ..model.likelihood import deterministic
from ..model.reading import attribute_design, cause, query_defaults
from ..model.sites import Values
from .distribution import Predictive
from .learned import Fit, Learned
from .targets import predictive


class Functions(NamedTuple):
    """Pure functions of one task. `rows` is a dict of arrays by column name, in the user's units.

    Attributes:
        adapt: `adapt(rows, mask=None)` gives a belief, a pytree with the task's `log_evidence`.
            Rows where `mask` is False are absent, and may hold anything.
        predict: `predict(belief, rows, *, target=None)` gives a NumPyro distribution for each row.
        draw: `draw(belief, key)` gives one draw of the latents and params, by name.
    """

    adapt: Callable[..., "TaskBelief"]
    predict: Callable[..., Predictive]
    draw: Callable[["TaskBelief", Array], Values]


class TaskBelief(NamedTuple):
    """`rows` and `present` are kept only if predictions need them."""

    belief: Belief
    log_evidence: Array | None
    attributes: dict[Hashable, Array]
    rows: Rows | None
    present: Array | None


def functions(learned: Learned) -> Functions:
    return Functions(partial(_adapt, learned), partial(_predict, learned), partial(_draw, learned))


def _adapt(
    learned: Learned, rows: Mapping[Hashable, ArrayLike], mask: ArrayLike | None = None
) -> TaskBelief:
    schema, program = learned.schema, learned.program
    targets = [schema.sources[argument][0] for argument in program.targets]
    if targets and not any(name in rows for name in targets):
        raise DataError(f"The rows have no {targets[0]!r}. For the prior alone, mask every row.")
    encoded, present, attributes = _encoded(learned, rows, mask, {})
    values = jnp.array([[attributes[name] for name in schema.roles.attributes]])
    design = attribute_design(schema, values)
    with jax.default_matmul_precision("highest"):
        found = _infer(_in_precision(learned), encoded, present, design and design[0][0])
    evidence = found.log_evidence
    if evidence is not None:
        evidence -= encoded.density_weights.sum() * float(np.log(schema.units.scale))
    if program.series or learned.conditioner:
        return TaskBelief(found.belief, evidence, attributes, encoded, present)
    return TaskBelief(found.belief, evidence, attributes, None, None)


def _predict(
    learned: Learned,
    belief: TaskBelief,
    rows: Mapping[Hashable, ArrayLike],
    *,
    target: Hashable = None,
) -> Predictive:
    if (argument := learned.target_argument(target)) not in learned.program.targets:
        raise ModelError(f"{target!r} is not observed, so it has no distribution here.")
    defaults, units = query_defaults(learned.schema, True), learned.schema.units[:2]
    asked, _, _ = _encoded(learned, {**rows, **belief.attributes}, None, defaults)
    with jax.default_matmul_precision("highest"):
        return _predictive(_in_precision(learned), argument, units, belief, asked.masked(False))


def _draw(learned: Learned, belief: TaskBelief, key: Array) -> Values:
    program, predictor = learned.program, _in_precision(learned).predictor(belief.belief)
    values = predictor.params | take(predictor.draw_alone(key, 1), 0)
    values = {name: values[name] for name in program.latents | program.params}
    return learned.schema.report(values | deterministic(program, values))


def _in_precision(learned: Learned) -> Fit:
    """The caller's, and not the method's."""

    def cast(leaf: ArrayLike) -> Array:
        return jnp.asarray(leaf, float if np.asarray(leaf).dtype.kind == "f" else None)

    return Fit(learned.method, learned.program, jax.tree.map(cast, learned.state))


def _encoded(
    learned: Learned,
    given: Mapping[Hashable, ArrayLike],
    mask: ArrayLike | None,
    defaults: Mapping[Hashable, float],
) -> tuple[Rows, Array, dict[Hashable, Array]]:
    """The model's rows, which of them are present, and the task's attributes."""
    schema, targets = learned.schema, learned.program.targets
    optional = {name: k for k in targets for name in schema.sources[k]}
    raw = {}
    for name in (name for names in schema.sources.values() for name in names):
        if name in given:
            raw[name] = _numbers(learned, name, given[name])
        elif name not in optional and name not in defaults:
            raise DataError(f"The rows have no column {name!r}. {suggestion(name, given)}")
    first = 0 if mask is None else jnp.argmax(jnp.asarray(mask, bool))
    attributes = {k: raw[k].ravel().take(first, mode="clip") * 1.0 for k in schema.roles.attributes}
    lengths = {np.shape(column)[:1] for name, column in raw.items() if name not in attributes}
    lengths = (lengths | {() if mask is None else np.shape(mask)} - {()}) or {
        np.shape(next(iter(given.values()), [0]))[:1] or (1,)
    }
    if len(lengths) > 1 or not min(lengths) > (0,):
        raise DataError("The columns and the mask must be arrays with one length, of at least 1.")
    ((n,),) = lengths
    raw |= {name: jnp.full(n, value, raw[name].dtype) for name, value in attributes.items()}
    raw = {name: jnp.full(n, value) for name, value in defaults.items()} | raw
    present = jnp.ones(n, bool) & (True if mask is None else jnp.asarray(mask, bool))
    seen = dict.fromkeys(learned.program.model.observed, present)
    for name, argument in optional.items():
        is_whole = len(schema.sources[argument]) == 1
        shape = learned.program.model.arguments[argument].shape if is_whole else ()
        y = raw.setdefault(name, jnp.full((n, *shape), jnp.nan))
        seen[argument] &= ~jnp.isnan(y).reshape(n, -1).any(axis=1)
    # What is masked is replaced by a real value, since a NaN would reach the gradients.
    raw = {k: _repaired(v, seen[optional[k]] if k in optional else present) for k, v in raw.items()}
    return Rows(schema.encode(raw), seen), present, attributes


def _numbers(learned: Learned, name: Hashable, column: ArrayLike) -> Array:
    """Labels and dates are read on the host. A JAX array must hold their codes or days."""
    if isinstance(column, jax.Array) or learned.schema.variables[name].encoding.kind == "number":
        return jnp.asarray(column)
    table = Table.of(pd.DataFrame({name: column if np.ndim(column) else [column]}), None)
    if np.isnan(values := learned.schema.read(table, name)).any():
        raise DataError(f"The rows have {cause(learned.schema, table, [name])}.")
    return jnp.asarray(values)


def _repaired(column: Array, real: Array) -> Array:
    filler = jnp.where(real.any(), column[real.argmax()], 1).astype(column.dtype)
    return jnp.where(real.reshape(-1, *[1] * (column.ndim - 1)), column, filler)


def _guarded(method: Method, inputs: Tree) -> Tree:
    """`inputs`, with an error in place of a derivative that would be wrong."""

    def refuse(*_: object) -> NoReturn:
        raise refusal(type(method).__name__, Ability.DERIVATIVES)

    identity = jax.custom_jvp(lambda inputs: inputs)
    identity.defjvp(refuse)
    return inputs if Ability.DERIVATIVES in method.abilities.can else identity(inputs)


def _in_time_order(series: TimeSeries, rows: Rows, present: Array) -> tuple[Rows, Array]:
    """As `Ragged.padded` gives them, and where each row has gone."""
    order = jnp.argsort(jnp.where(present, rows.times, jnp.inf))
    slot, size = jnp.arange(max(len(order), series.narrowest)), jnp.maximum(present.sum(), 1)
    rows = rows.at(order[jnp.minimum(slot, size - 1)]).masked(slot < size)
    rows = rows._replace(columns=series.advanced(rows.columns, slot + 1 - size))
    if series.autoregressive:
        rows = rows._replace(unknown=selection(rows.incomplete & (slot < size), len(order)))
    return rows, jnp.argsort(order)


@jax.jit
def _infer(fit: Fit, rows: Rows, present: Array, attributes: Array | None) -> Adapted:
    method, program = fit.method, fit.program
    rows, attributes = _guarded(method, (rows, attributes))
    rows = _in_time_order(program.series, rows, present)[0] if program.series else rows
    given = program, fit.given(attributes).state, rows, jax.random.key(0)
    found, refine = method.infer(*given), method.refinements().get("several modes")
    if refine is None or (several := (found.flags or {}).get("several modes")) is None:
        return found
    return replaced_if(several, partial(refine, *given), found)


@partial(jax.jit, static_argnums=(1, 2))
def _predictive(
    fit: Fit, target: str, units: tuple[float, float], task: TaskBelief, rows: Rows
) -> Predictive:
    key, belief, index = jax.random.key(0), task.belief, jnp.arange(n := len(rows.real))
    if task.rows is not None and task.present is not None:
        both = concatenate(task.rows, rows)
        if series := fit.program.series:
            present = jnp.pad(task.present, (0, n), constant_values=True)
            rows, places = _in_time_order(series, both, present)
            index = places[-n:]
        elif condition := fit.conditioner:
            by_row = condition(fit.state, _guarded(fit.method, both), key, key, None, None)
            belief = take(by_row, np.s_[-n:])
    parts = predictive(fit.predictor(belief), rows, target, key)
    return Predictive(*parts, rows.columns[target].shape, index, units)
