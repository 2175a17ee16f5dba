"""Learn a prior from many small tasks, adapt it to new ones, and predict."""

import lazy_loader

from .runtime import forks as _forks

__version__ = "0.1.0"
# Names load on first use, so that `metabayes --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_forks.watch()
