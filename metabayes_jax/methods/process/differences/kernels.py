"""The basis for a table, and the stationary kernels towards which its covariance is shrunk."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag

from ....kernels.axes import AnyArray
from ....runtime.devices import agreed, epsilon, span
from ..components import Coefficients, Drift, OwnSurface, Season, SharedSurface, SmoothDrift
from ..components.basis import Basis
from ..components.kernels import k_means, matern
from ..components.season import harmonic_sds
from ..inputs import TrainingSet
from ..process import Process

_SIZES = np.array([32, 64, 128, 192, 288, 384])  # few, so that new tables rarely compile anew
_MOST_TIMES, _MOST_POINTS = 64, 192  # unless tasks share their inputs
_MODES, _POINTS = 16, 96  # so many modes for so many points in the features
_SMOOTH_RANGES = 0.05 * 1.5 ** np.arange(6)  # of squared-exponential kernels, in spans of the times
_SHORTER = np.log([1.0, 2.0, 4.0])


class Space(NamedTuple):
    """A basis, and coordinates in it under which its own kernels are standard normal.

    Attributes:
        whiteners: For the kernel in time, and for that in the features.
        spacing: The mean gap between the times of the basis.
        kernels: Covariances in those coordinates, each of about the size that it may have.
    """

    basis: Basis
    whiteners: tuple[np.ndarray, np.ndarray]
    spacing: float
    kernels: Float[np.ndarray, "kernel function function"]

    @classmethod
    def of(cls, data: TrainingSet, process: Process) -> Self:
        """`process` is the stationary fit, whose components are on the host."""
        times, spacing = _times(data)
        basis = agreed(Basis(times, *_serial(process, times, spacing), *_points(data, process)))
        whiteners = _whitener(basis.in_time(times)), _whitener(basis.in_features(basis.points))
        blocks = [
            _linear_kernels(process),
            _season_kernels(process),
            [whiteners[0].T @ k @ whiteners[0] for k in _time_kernels(basis)],
            [whiteners[1].T @ k @ whiteners[1] for k in _feature_kernels(basis, process)],
        ]
        zeros = [np.zeros_like(block[0]) for block in blocks if block]
        kernels = [
            block_diag(*zeros[:i], kernel, *zeros[i + 1 :])
            for i, block in enumerate(filter(None, blocks))
            for kernel in block
        ]
        return cls(basis, whiteners, spacing, np.stack(kernels))

    @property
    def modes(self) -> int:
        """How many are kept. Time needs no more, since the drift takes what they leave."""
        return _MODES * max(len(self.basis.points) // _POINTS, 1)

    @property
    def whitener(self) -> Float[np.ndarray, "column function"]:
        """From the columns of the basis to the coordinates."""
        plain = self.kernels.shape[1] - sum(w.shape[1] for w in self.whiteners)
        return block_diag(np.eye(plain), *self.whiteners)


def _size(data: TrainingSet, distinct: int, most: int) -> int:
    """All distinct inputs if they recur, and otherwise about as many as a task has rows."""
    rows, tasks = span(int(data.tasks.sizes.sum()))[1], span(len(data.tasks))[1]
    shared = distinct <= min(_SIZES[-1], rows / 4)
    return _SIZES[np.searchsorted(_SIZES, distinct if shared else min(rows / tasks, most))]


def _times(data: TrainingSet) -> tuple[np.ndarray, float]:
    if not data.terms.time:
        return np.zeros(0), 1.0
    times = data.times
    size = _size(data, len(times), _MOST_TIMES)
    if len(times) > size:
        times = np.quantile(times, np.linspace(0, 1, size))
    spacing = np.ptp(times) / max(len(times) - 1, 1) or 1.0
    return np.pad(times, (0, size - len(times)), "edge"), spacing


def _serial(process: Process, times: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """The SDs and ranges of the kernel in time.

    A range shorter than two spacings could not join its points, and one longer than the times
    would make its matrix singular.
    """
    if not len(times):
        return np.ones(2), np.ones(2)
    width = max(np.ptp(times), spacing)
    rough, smooth = (
        process.get(Drift).beside_modes(width),
        process.get(SmoothDrift).beside_modes(width),
    )
    sds, ranges = np.exp(np.array([(part.log_sd, part.log_range) for part in (rough, smooth)])).T
    return sds, np.maximum(ranges, 2 * spacing)


def _points(data: TrainingSet, process: Process) -> tuple[np.ndarray, np.ndarray]:
    features = data.covariates[:, : data.terms.features]
    if process.find(OwnSurface) is None:
        return features[:0], np.zeros(features.shape[1])
    log_range = np.minimum(*_log_ranges(process))
    size = _size(data, len(np.unique(features, axis=0)), _MOST_POINTS)
    return k_means(features / np.exp(log_range), max(size, 64)) * np.exp(log_range), log_range


def _log_ranges(process: Process) -> tuple[np.ndarray, np.ndarray]:
    """Along each feature: of the shared surface, and of each task's own, which ignores time."""
    shared = np.asarray(process.get(SharedSurface).log_range[: process.terms.features])
    own = np.asarray(process.get(OwnSurface).log_range)
    return shared, np.append(np.full(len(shared) - len(own), 5.0), own)


def _linear_kernels(process: Process) -> list[np.ndarray]:
    root = np.asarray(process.get(Coefficients).root, float)
    level = np.outer(root[:, 0], root[:, 0])
    return [level, root @ root.T - level]


def _season_kernels(process: Process) -> list[np.ndarray]:
    if (season := process.find(Season)) is None:
        return []
    return [np.diag(np.square(harmonic_sds(process.terms, season.own_log_sd, season.own_decay)))]


def _time_kernels(basis: Basis) -> list[np.ndarray]:
    if not len(times := basis.times):
        return []
    lags, variance = (times[:, None] - times) / (np.ptp(times) or 1.0), (basis.serial_sd**2).sum()
    parts = [
        sd**2 * basis._replace(serial_sd=np.eye(2)[i]).in_time(times)
        for i, sd in enumerate(basis.serial_sd)
    ]
    return parts + [variance / 4 * np.exp(-((lags / r) ** 2) / 2) for r in _SMOOTH_RANGES]


def _feature_kernels(basis: Basis, process: Process) -> list[np.ndarray]:
    if not len(points := basis.points):
        return []
    ranges = [log_range - shorter for log_range in _log_ranges(process) for shorter in _SHORTER]
    same = (points[:, None] == points).all(axis=2)
    kernels = np.array([*(matern(points, points, log_range) for log_range in ranges), same])
    return [*nonlinear_variance(process) / 10 * kernels]


def nonlinear_variance(process: Process) -> float:
    """Of a task's own surface and its noise, in which the surface's finer detail counts."""
    own, noise = process.get(OwnSurface).log_sd, process.typical_log_noise
    return float(np.exp(2 * own) + np.exp(2 * noise))


def _whitener(correlation: Float[AnyArray, "point point"]) -> Float[np.ndarray, "point function"]:
    """From a kernel's columns to functions whose weights are standard normal under that kernel.

    The largest come first. Points that repeat, or nearly so, add no function.
    """
    values, axes = agreed(tuple(np.linalg.eigh(correlation)))
    kept = values > max(1e-10, epsilon()) * values.max(initial=0.0)
    return (axes[:, kept] / np.sqrt(values[kept]))[:, ::-1]
