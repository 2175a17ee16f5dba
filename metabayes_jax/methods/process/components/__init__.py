"""The components that a Gaussian process may have."""

from .attributes import Attributes, BetweenTasks
from .base import Component
from .coefficients import Coefficients
from .curve import SharedCurve
from .groups import Groups
from .modes import Modes as Modes
from .noise import Noise, Rounding, VaryingNoise
from .scale import Scale, ScaleCoupling
from .season import DriftingSeason, Season
from .serial import Drift, SerialEnvelope, SmoothDrift
from .shocks import Shocks as Shocks
from .surfaces import OwnSurface, SharedSurface
from .transform import LogTransform, PowerTransform, PowerTransformWithZeros
from .unseen import UnseenInputs as UnseenInputs
from .variances import VarianceKinds as VarianceKinds

# The order of the weights and of the summary's rows. The linear components come first.
# `Modes`, `UnseenInputs`, `VarianceKinds` and `Shocks` are added once these have been fitted.
COMPONENTS: tuple[type[Component], ...] = (
    Coefficients,
    Attributes,
    BetweenTasks,
    Groups,
    SharedSurface,
    OwnSurface,
    Season,
    DriftingSeason,
    SharedCurve,
    Drift,
    SmoothDrift,
    SerialEnvelope,
    Noise,
    VaryingNoise,
    Rounding,
    Scale,
    ScaleCoupling,
    LogTransform,
    PowerTransform,
    PowerTransformWithZeros,
)
