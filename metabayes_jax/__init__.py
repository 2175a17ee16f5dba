"""Learn a prior from many small tasks, adapt it to new ones, and predict."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, MetaBayesWarning, ModelError
from .runtime import forks as _forks

if TYPE_CHECKING:
    from . import baselines, kernels, plots
    from .api.fitting import fit
    from .api.prior import Posterior, Prior, load
    from .data.tasks import Tasks
    from .evaluation import evaluate
    from .methods.base import Method
    from .methods.gaussian.conjugate import Conjugate
    from .methods.gaussian.laplace import Laplace
    from .methods.gaussian.variational import Variational
    from .methods.grid.method import Grid
    from .methods.process.method import GaussianProcess
    from .methods.prototypes import Prototypes
    from .tabular.curves import Curves
    from .tabular.regression import Regression

__version__ = "0.1.0"
__all__ = [
    "Conjugate",
    "Curves",
    "DataError",
    "GaussianProcess",
    "Grid",
    "Laplace",
    "MetaBayesWarning",
    "Method",
    "ModelError",
    "Posterior",
    "Prior",
    "Prototypes",
    "Regression",
    "Tasks",
    "Variational",
    "baselines",
    "evaluate",
    "fit",
    "kernels",
    "load",
    "plots",
]

# Names load on first use, so that `metabayes --help` does not wait for JAX.
_HOMES = {
    "Conjugate": "methods.gaussian.conjugate",
    "Curves": "tabular.curves",
    "GaussianProcess": "methods.process.method",
    "Grid": "methods.grid.method",
    "Laplace": "methods.gaussian.laplace",
    "Method": "methods.base",
    "Posterior": "api.prior",
    "Prior": "api.prior",
    "Prototypes": "methods.prototypes",
    "Regression": "tabular.regression",
    "Tasks": "data.tasks",
    "Variational": "methods.gaussian.variational",
    "evaluate": "evaluation",
    "fit": "api.fitting",
    "load": "api.prior",
}
_forks.watch()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
