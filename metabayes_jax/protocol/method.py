"""An alias: `Method` and the types in its signatures, at their released path."""

from ..data.tasks import Ragged, Rows
from ..inference.results import Adapted, Atoms, Belief
from ..kernels.axes import choose
from ..learning.training import Training
from ..methods.base import Method, State
from ..model.program import Program, Values
from ..runtime.loop import Control
