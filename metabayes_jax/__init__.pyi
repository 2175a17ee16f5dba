# The public names. `__init__.py` reads this file, and imports each on first use.
from . import baselines as baselines
from . import kernels as kernels
from . import plots as plots
from .api.fitting import fit as fit
from .api.learner import learner as learner
from .api.posterior import Posterior as Posterior
from .api.prior import Prior as Prior
from .api.prior import load as load
from .data.tasks import Tasks as Tasks
from .errors import DataError as DataError
from .errors import MetaBayesWarning as MetaBayesWarning
from .errors import ModelError as ModelError
from .evaluation import evaluate as evaluate
from .methods.base import Method as Method
from .methods.gaussian.conjugate import Conjugate as Conjugate
from .methods.gaussian.laplace import Laplace as Laplace
from .methods.gaussian.variational import Variational as Variational
from .methods.grid.method import Grid as Grid
from .methods.process.method import GaussianProcess as GaussianProcess
from .methods.prototypes import Prototypes as Prototypes
from .tabular.curves import Curves as Curves
from .tabular.regression import Regression as Regression

__version__: str
