"""An alias: `Method` and the types in its signatures, at their released path."""

from ..data.tasks import Ragged, Rows
from ..methods.base import Adapted, Atoms, Belief, Method, State, Training, choose
from ..model.program import Program, Values
from ..runtime.loop import Control
