"""`learner`: the steps of a fit, as pure functions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..data.table import Data, Task
from ..errors import ModelError, require_choice
from ..kernels.axes import Tree
from ..methods.abilities import Ability
from ..methods.base import Iteration, Method
from ..model.protocol import ModelLike
from ..predictive.learned import Learned
from ..runtime.devices import jointly, precision
from .preparation import Prepared, TaskSampler, log_jacobian, prepared
from .prior import Prior
from .refitting import checked_state


class LearnerState(NamedTuple):
    """A pytree of arrays.

    Attributes:
        values: What the steps move, in a form that depends on the method.
        rates: By the name of the method's option. Each step reads them anew.
        steps: How many have been taken.
    """

    values: Any
    rates: dict[str, Array]
    steps: Array


class Learner(NamedTuple):
    """What `learner` returns.

    Attributes:
        init: `init(key, **rates)` returns the first state. It is pure.
        step: `step(state, key)` returns the next state and the objective, which rises. It is pure.
        prior: `prior(state)` returns the `Prior` of one state. It runs on the host.
    """

    init: Callable[..., LearnerState]
    step: Callable[[LearnerState, Array], tuple[LearnerState, Array]]
    prior: Callable[[LearnerState], Prior]


def learner(
    model: ModelLike,
    data: Data | TaskSampler,
    *,
    method: Method,
    task: Task | None = None,
    time: Hashable | None = None,
    shared: Sequence[str] = (),
    fixed: Sequence[str] = (),
    columns: Mapping[str, Hashable | list[Hashable]] | None = None,
    seed: int = 0,
) -> Learner:
    """Return the pure `init` and `step` of a fit, for `jit`, `vmap` and `scan`; and `prior`.

    They compute in the precision that JAX is set to. The other arguments are as for `fit`, but the
    data must be in memory.

    Args:
        method: `Grid`, `Conjugate`, `Variational`, `Prototypes` or one of the baselines. Its
            `steps` are those over which a default optimiser's rate decays.
        seed: For what is drawn before `init`, such as the rows that scale the model.

    Raises:
        DataError: The data cannot be used. The message names the column or row.
        ModelError: The model, the method or an option cannot be used.

    Examples:
        >>> init, step, prior = mb.learner(model, history, task="Subject", method=mb.Conjugate())
        >>> keys = jax.random.split(jax.random.key(0), 50)
        >>> state, objective = jax.lax.scan(step, init(keys[0]), keys)
        >>> prior(state)
        Prior(Conjugate, 17 tasks, 170 rows)
    """
    if not isinstance(method, Method) or method.steps == 0:
        raise ModelError(f"method must be an instance that takes steps, not {method!r}.")
    options = task, time, (), shared, fixed, columns
    with prepared(model, data, *options, method, None, seed, joint=False) as work:
        plan = work.plan
        iteration = plan.method.iteration(plan.program, work.training)
        has_evidence = Ability.EVIDENCE in plan.method.abilities.can
        jacobian = log_jacobian(plan.schema, work.training.tasks) if has_evidence else 0.0
    return Learner(
        partial(_init, iteration),
        partial(_step, iteration, jacobian),
        partial(_prior, iteration, work),
    )


def _init(iteration: Iteration, key: Array, **rates: ArrayLike) -> LearnerState:
    for name in rates:
        if not iteration.rates:
            raise ModelError(f"This method's steps have no rate, so init takes no {name}=.")
        require_choice("rate", name, iteration.rates)
    values = _in_precision(_in_precision(iteration.init)(key))
    given = {name: jnp.asarray(x, float) for name, x in (iteration.rates | rates).items()}
    return LearnerState(values, given, jnp.zeros((), int))


def _step(
    iteration: Iteration, jacobian: float, state: LearnerState, key: Array
) -> tuple[LearnerState, Array]:
    with jax.default_matmul_precision("highest"):
        values, objective = _in_precision(iteration.step)(*state, key)
    return LearnerState(values, state.rates, state.steps + 1), objective - jacobian


def _prior(iteration: Iteration, work: Prepared, state: LearnerState) -> Prior:
    plan = work.plan
    with precision(plan.method.precision), jointly(False):
        if np.ndim(state.steps):
            raise ModelError(
                "prior takes one state, and this is a batch of them. Choose one, as with "
                "jax.tree.map(lambda x: x[0], states)."
            )
        values, rates = checked_state(plan.method, _in_precision((state.values, state.rates)))
        found, info = iteration.finish(values, rates)
        info |= {"steps": int(state.steps), "objective": np.zeros(0), "converged": False}
        found = checked_state(plan.method, found)
        return work.prior(Learned(plan.method, plan.program, found, plan.schema, info))


def _in_precision(tree: Tree) -> Tree:
    """As JAX arrays, with floats and integers of the precision in force."""

    def cast(leaf: Any) -> Array:
        kind = {"f": float, "i": int}.get(np.dtype(getattr(leaf, "dtype", type(leaf))).kind)
        return jnp.array(leaf, kind)

    return jax.tree.map(cast, tree)
