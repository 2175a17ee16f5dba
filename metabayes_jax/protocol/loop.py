"""An alias: the fitting loop, at its released path."""

from ..runtime.loop import Advance, Control, Run, run
