"""Choosing a method's options by its loss on held-out tasks, one option at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

Options = Mapping[str, float]
Candidates = dict[str, tuple[float, Sequence[float]]]  # the first value, and all in ascending order


@dataclass(frozen=True)
class Search:
    """The best options so far.

    Attributes:
        losses_at: Each held-out episode's loss under some options.
    """

    losses_at: Callable[[Options], np.ndarray]
    candidates: Candidates
    options: Options
    losses: np.ndarray

    @classmethod
    def of(cls, losses_at: Callable[[Options], np.ndarray], candidates: Candidates) -> Self:
        options = {name: first for name, (first, _) in candidates.items()}
        return cls(losses_at, candidates, options, losses_at(options))

    def along(self, name: str) -> Self:
        """The best value of one option: a greater one, or else a smaller one."""
        greater = self.towards(name, 1)
        return self.towards(name, -1) if greater is self else greater

    @np.errstate(invalid="ignore")  # losses may be infinite
    def towards(self, name: str, direction: int) -> Self:
        """Take the next value while the loss falls, until it falls by under one standard error."""
        values, best = self.candidates.get(name, (0, ()))[1], self
        beyond = [x for x in values[::direction] if (x - self.options[name]) * direction > 0]
        for value in beyond:
            options = {**self.options, name: value}
            gains = best.losses - (losses := self.losses_at(options))
            if not gains.mean() > 0:
                break
            best = replace(self, options=options, losses=losses)
            if gains.mean() < gains.std() / np.sqrt(len(gains)):
                break
        return best
