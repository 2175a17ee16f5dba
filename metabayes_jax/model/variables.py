"""What a schema says of each of its columns, and of the units of its target."""

from typing import NamedTuple

import numpy as np

from ..data.encoding import Encoding, Label
from ..data.tasks import Rows


class Variable(NamedTuple):
    """One column of the user's table.

    Attributes:
        encoding: Its kind, and any levels.
        feature: Whether the target is regressed on it, as it is not on a weight or an offset.
        random: Whether its levels have random effects, so that it may take an unseen one.
        moves_prior: Whether it is an attribute that moves the means of the latents.
        distinct: Whether it is a time that no task may have twice.
        continuous: Whether the model takes values between those seen. None if it may be an index.
        place: The argument and the column there that hold it, if it is one number.
        default: What is read if a query leaves it out.
        default_without_noise: The same, for a query of expected values.
    """

    encoding: Encoding = Encoding(None, "number", [])
    feature: bool = True
    random: bool = False
    moves_prior: bool = False
    distinct: bool = False
    continuous: bool | None = True
    place: tuple[str, int] | None = None
    default: float | None = None
    default_without_noise: float | None = None


class Units(NamedTuple):
    """The user's target is `shift + scale * y`, or one of several classes.

    Attributes:
        classes: Their labels.
        scores: The number that each class stands for, if they have an order.
        exposure: Arguments, and their values for one trial and one unit of exposure.
    """

    shift: float = 0.0
    scale: float = 1.0
    classes: list[Label] | None = None
    scores: np.ndarray | None = None
    exposure: tuple[tuple[str, float], ...] = ()

    def decode(self, y: np.ndarray) -> np.ndarray:
        """Values of the model's target, in the user's units."""
        if self.scores is not None:
            return self.scores[y.astype(int)]
        same = (self.shift, self.scale) == (0, 1)
        return y if same else y.astype(float) * self.scale + self.shift

    def per_exposure(self, rows: Rows) -> Rows:
        """With one trial and one unit of exposure, so that their expected values are rates."""
        ones = {k: 0 * rows.columns[k] + value for k, value in self.exposure if k in rows.columns}
        return rows._replace(columns=rows.columns | ones)
