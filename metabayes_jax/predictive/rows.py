"""Reading a query's rows and target, and refusing those that cannot be predicted."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ..data.screening import warn_of_extrapolation
from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, listing, require_choice, warn
from ..model.program import Program
from ..model.reading import cause, query_defaults, read_rows, unseen_levels
from ..model.rules import require_predictable
from ..model.sites import headline
from .learned import Learned
from .query import Query

MAX_DRAWN = 2**30  # numbers in one array of draws


def require_drawable(numbers: int) -> None:
    if numbers > MAX_DRAWN:
        raise ModelError(
            f"That is {numbers:,} drawn numbers; the limit is {MAX_DRAWN:,}. Ask for fewer draws."
        )


def target_argument(learned: Learned, target: Hashable) -> str:
    """The model's argument for a target named by its column, argument or site; or a
    deterministic site.
    """
    targets = learned.program.targets
    if target is None:
        if len(targets) > 1:
            raise ModelError(f"The model observes {listing(targets)}. Name one with target=.")
        return next(iter(targets))
    names: dict[Hashable, str] = {name: name for name in learned.program.analysis.deterministic}
    names |= {site: argument for argument, site in targets.items()} | {k: k for k in targets}
    names |= {learned.schema.sources[argument][0]: argument for argument in targets}
    require_choice("target", target, names)
    return names[target]


def query_rows(learned: Learned, query: Query, *, noise: bool = True) -> tuple[Rows, np.ndarray]:
    """The encoded rows, and which are complete. Without `noise`, targets are not read."""
    schema, program, table = replace(learned.schema, held=query.given), learned.program, query.table
    require_predictable(program)
    if not noise:
        table = table.without([name for k in program.targets for name in schema.sources[k]])
    for name in query_defaults(schema, False).keys() - query_defaults(schema, noise).keys():
        if name not in table:
            raise DataError(
                f"The data have no column {name!r}, which a new observation depends on. Add it, "
                "or ask for the expected value with noise=False (--expected on the command line)."
            )
    rows, complete = read_rows(schema, program, table, query_defaults(schema, noise))
    if not complete.all():
        features = (k for k in schema.sources if k not in program.targets)
        why = cause(schema, table, [name for k in features for name in schema.sources[k]])
        if not complete.any() and unseen_levels(schema, table):
            raise DataError(f"No row can be predicted: every row has {why}.")
        kind = "a missing or unknown" if unseen_levels(schema, table) else "a missing"
        warn(
            f"Predictions are NaN for {count((~complete).sum(), 'row')} with {kind} feature, "
            f"first {table.where(np.argmin(complete))}. The rows have {why}."
        )
    warn_of_extrapolation(schema.read, table, learned.ranges)
    return rows.unweighted(), complete


@contextmanager
def naming_site(program: Program, target: str) -> Iterator[None]:
    """A distribution may lack what a prediction needs in more ways than can be listed."""
    try:
        yield
    except (DataError, ModelError):
        raise
    except Exception as error:
        if target not in program.targets:
            raise
        raise ModelError(
            f"The {program.analysis.families[target].__name__} distribution at site "
            f"{program.targets[target]!r} cannot be predicted: {headline(error)}"
        ) from error
