"""An alias: training on episodes, at its released path."""

from ..errors import require_positive
from ..learning.episodes import Episode, Episodes, Loss, adam, pooled_rows, train
from ..learning.training import require_optimizer
