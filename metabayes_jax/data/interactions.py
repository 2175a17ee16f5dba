"""Interactions: terms such as `"dose:sex"`, which are products of columns."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, suggestion
from ..kernels.axes import AnyArray
from ..runtime.devices import mean_and_sd
from .encoding import MAX_LEVELS, Encoding
from .table import Table


class Interaction(NamedTuple):
    """The products of its `factors` in their own units, standardised like an `Encoding`.

    Attributes:
        skipped: For each factor that is a category, 1 if its reference level has no product.
        aliased: Whether the first product is left out, since the intercept stands for it.
    """

    name: Hashable
    factors: list[Encoding]
    skipped: list[int]
    aliased: bool
    centres: list[float]
    scale: float

    @classmethod
    def learn(
        cls,
        table: Table,
        name: Hashable,
        factors: list[Encoding],
        terms: Collection[Counter[Hashable]],
    ) -> "Interaction":
        """As in R, a category has a reference level if the term without it is among `terms`."""
        names = Counter(e.name for e in factors)
        skipped = [int(names - Counter([e.name]) in terms) for e in factors]
        aliased = not any(skipped) and all(e.levels for e in factors)
        size = math.prod(len(e.levels) - n for e, n in zip(factors, skipped) if e.levels)
        if size > MAX_LEVELS:
            raise DataError(f"{name!r} makes {size:,} coefficients; the limit is {MAX_LEVELS:,}.")
        found = cls(name, factors, skipped, aliased, [], 1.0)
        raw = {e.name: e.read(table) for e in factors}
        complete = ~np.isnan(np.sum([*raw.values()], axis=0, dtype=float))
        products = found.products({k: column[complete] for k, column in raw.items()})
        weights = None if table.weights is None else table.weights[complete]
        moments = [mean_and_sd(np.asarray(x), weights) for x in products]
        centres, sds = np.reshape(moments, (-1, 2)).T
        return found._replace(centres=centres.tolist(), scale=float(sds.max(initial=0)) or 1.0)

    @property
    def terms(self) -> list[str]:
        names = [
            [f"{e.name}[{level}]" for level in e.levels[n:]] if e.levels else [str(e.name)]
            for e, n in zip(self.factors, self.skipped)
        ]
        return [*map(":".join, itertools.product(*names))][self.aliased :]

    def products(self, raw: Mapping[Hashable, AnyArray]) -> Iterator[AnyArray]:
        parts = [
            [raw[e.name] == code for code in range(n, len(e.levels))] if e.levels else [raw[e.name]]
            for e, n in zip(self.factors, self.skipped)
        ]
        chosen = itertools.islice(itertools.product(*parts), self.aliased, None)
        return (reduce(operator.mul, columns[1:], 1.0 * columns[0]) for columns in chosen)

    def design(self, raw: Mapping[Hashable, AnyArray]) -> list[AnyArray]:
        return [(x - centre) / self.scale for x, centre in zip(self.products(raw), self.centres)]


def factor_names(term: Hashable, columns: Collection[Hashable]) -> Sequence[Any]:
    """The columns that a term multiplies. A column's own name is never split."""
    if term in columns or not isinstance(term, str) or not {":", "*"} & {*term}:
        return [term]
    if "*" in term:
        raise DataError(
            f"The data have no column {term!r}, and no formula is evaluated. For a*b, list 'a', "
            "'b' and 'a:b'."
        )
    names = [name.strip() for name in term.split(":")]
    for name in (name for name in names if name not in columns):
        raise DataError(
            f"The data have no column {term!r}, and no column {name!r} to make that interaction "
            f"from. {suggestion(name, columns)}"
        )
    return names
