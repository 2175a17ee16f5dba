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
        losses_at: Each held-out task's loss under some options.
    """

    losses_at: Callable[[Options], np.ndarray]
    candidates: Candidates
    options: Options
    losses: np.ndarray

    @classmethod
    def of(cls, losses_at: Callable[[Options], np.ndarray], candidates: Candidates) -> Self:
        options = {name: first for name, (first, _) in candidates.items()}
        return cls(losses_at, candidates, options, losses_at(options))

    def along(self, name: str, patience: int = 1) -> Self:
        """The best value of one option: a greater one, or else a smaller one."""
        greater = self.towards(name, 1, patience)
        return self.towards(name, -1, patience) if greater is self else greater

    def below(self, name: str) -> Self | None:
        """At the next smaller value, if there is one, whatever its loss."""
        smaller = [x for x in self.candidates.get(name, (0, ()))[1] if x < self.options[name]]
        if not smaller:
            return None
        options = {**self.options, name: smaller[-1]}
        return replace(self, options=options, losses=self.losses_at(options))

    @np.errstate(invalid="ignore")  # losses may be infinite
    def towards(self, name: str, direction: int, patience: int = 1) -> Self:
        """Take the next value until `patience` of them in a row gain under one standard error."""
        values, best = self.candidates.get(name, (0, ()))[1], self
        beyond = [x for x in values[::direction] if (x - self.options[name]) * direction > 0]
        reference, stalled = self.losses, 0
        for value in beyond:
            options = {**self.options, name: value}
            gains = reference - (losses := self.losses_at(options))
            if losses.mean() < best.losses.mean():
                best = replace(self, options=options, losses=losses)
            if gains.mean() > np.nan_to_num(gains.std()) / np.sqrt(len(gains)):
                reference, stalled = losses, 0
            elif (stalled := stalled + 1) == patience:
                break
        return best
