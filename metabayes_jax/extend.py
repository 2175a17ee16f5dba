"""Every name that a method, a family, a model or a process component of your own needs.

docs/architecture.md shows one of each. Other modules of the package may move between releases.
"""

from .data.table import Table
from .data.tasks import Ragged, Rows
from .fitting.training import Training
from .kernels.kalman import Markov
from .methods.abilities import Abilities, Ability
from .methods.base import Compilation, Conditioner, Iteration, Method, Streaming
from .methods.population import Draws, Moments, Population
from .methods.predictor import Predictor
from .methods.process.components.base import Component, hyperparameter
from .methods.process.inputs import Inputs, TrainingSet
from .methods.results import Adapted, Atoms
from .model.function import Arguments
from .model.likelihood import likelihood_table
from .model.program import Program
from .model.protocol import Model, Schema
from .model.terms import Estimate, Roles, Terms
from .model.variables import Units, Variable
from .runtime.loop import Advance, run
from .tabular.families import FAMILIES, Family

__all__ = [
    "FAMILIES",
    "Abilities",
    "Ability",
    "Adapted",
    "Advance",
    "Arguments",
    "Atoms",
    "Compilation",
    "Component",
    "Conditioner",
    "Draws",
    "Estimate",
    "Family",
    "Inputs",
    "Iteration",
    "Markov",
    "Method",
    "Model",
    "Moments",
    "Population",
    "Predictor",
    "Program",
    "Ragged",
    "Roles",
    "Rows",
    "Schema",
    "Streaming",
    "Table",
    "Terms",
    "Training",
    "TrainingSet",
    "Units",
    "Variable",
    "hyperparameter",
    "likelihood_table",
    "run",
]
