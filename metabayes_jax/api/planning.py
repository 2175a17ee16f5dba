"""Before a fit: which method runs, on which form of the model, and whether it can."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.tasks import Ragged
from ..errors import ModelError, listing, warn
from ..fitting import identification
from ..fitting.training import Confounding
from ..methods.abilities import Ability, hierarchy_needs, model_needs, require_able
from ..methods.base import Method
from ..methods.choice import choose_method, suited
from ..model.program import Program, checked_step
from ..model.protocol import Schema
from ..model.rules import require_fittable


class Plan(NamedTuple):
    """`notes` give the reasons for it, and `problems` are what it has warned of."""

    schema: Schema
    program: Program
    method: Method
    steps: int | None
    notes: tuple[str, ...]
    confounding: Confounding = Confounding()
    problems: tuple[str, ...] = ()


def make_plan(bound: Schema, method: Method | None, steps: int | None) -> Plan:
    """For the user's method, or for the best that applies."""
    schema = replace(bound, keeps_nested=steps != 0 and (method is None or _keeps_nested(method)))
    program, notes = schema.program(), []
    learned = program.latents.kept.size < program.size or program.params or program.latents.discrete
    if program.latents.kept and not learned:
        steps, schema = 0, bound  # nothing is left to learn
        program = schema.program()
    if method is None:
        method, reason = choose_method(program, steps, bool(bound.roles.attributes))
        notes.append(f"{type(method).__name__} was chosen, as {reason}.")
    if names := program.analysis.row_latents:
        how = checked_step(program).method
        notes.append(f"The latents of each row ({listing(names)}) are integrated out {how}.")
    method, substitution = suited(method, program)
    needs = model_needs(program)
    if steps != 0:
        needs |= hierarchy_needs(program, bool(bound.roles.attributes), bool(bound.roles.fixed))
    require_able(type(method).__name__, method.abilities, program, needs)
    if not (_keeps_nested(method) or program.traits.terms):
        schema, program = bound, bound.program() if program.latents.kept else program
    return Plan(schema, program, method, steps, (*notes, *substitution))


def identified(
    plan: Plan, bound: Schema, method: Method | None, tasks: Ragged, params: np.ndarray
) -> Plan:
    """The plan that keeps as written whatever part of the prior the data cannot tell apart."""
    program, roles = plan.program, bound.roles
    require_fittable(program, Ability.PRIOR in plan.method.abilities.can and plan.steps != 0)
    confounding, problems = Confounding(), []
    if program.traits.non_centred:
        confounding = identification.confounding(program, tasks, params)
    unmoved = {*program.latents.kept, *confounding.latents}
    moves_none = program.latents.kept.size == program.size
    if roles.attributes and (unmoved := unmoved if moves_none else unmoved - {*roles.fixed}):
        problem = (
            f"attributes= cannot move {listing(sorted(unmoved))}, whose prior is fixed or set by "
            "other sites. For an effect there, use those columns in the likelihood."
        )
        if confounding.latents or moves_none:
            raise ModelError(problem)
        warn(problem)
        problems.append(problem)
    if confounding.latents:
        fixed = (*bound.fixed, *confounding.latents)
        plan = make_plan(replace(bound, fixed=fixed), method, plan.steps)
    notes = (*plan.notes, *identification.notes(plan.program, confounding))
    return plan._replace(notes=notes, confounding=confounding, problems=(*problems,))


def _keeps_nested(method: Method) -> bool:
    return Ability.NESTED in method.abilities.can
