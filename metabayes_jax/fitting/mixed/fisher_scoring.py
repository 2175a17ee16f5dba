"""Fisher scoring of one Gaussian prior, for tables so large that a pass over them is costly.

The evidence of many tasks is nearly quadratic in the prior's *moments*: its mean, the entries
of its covariance, and `phi`. That holds up to a singular covariance, where it is far from
quadratic in `theta`. So each step maximises that quadratic times the hyperprior.
SciPy's BFGS and L-BFGS-B take 1.5 to 2.1 times as long (`python -m experiments.optimisers`).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lstsq

from ...runtime.devices import agreed, epsilon
from ...runtime.loop import Advance, Control, Run, run
from ..bfgs import BFGS, Iterate
from ..matrices import finite_differences
from .hyperprior import Parameterisation
from .marginal import MarginalLikelihood

_DIFFERENCE = 1e-4
_STEPS, _FAILURES, _INNER_STEPS = 60, 5, 50


class _Moments(NamedTuple):
    """With a row of first and of second derivatives for each entry of `theta`."""

    values: np.ndarray
    jacobian: np.ndarray
    second: np.ndarray


@dataclass(frozen=True)
class FisherScoring:
    """Each step corrects the information by a secant update. If several steps running gain under
    a quarter of what was expected, BFGS takes over.

    Attributes:
        subsample: Gives the Hessian's rows for the mean and `phi`, at `start`. Those for the
            covariance, which are most, follow from them.
        least_sd: The least SD to restart from. An SD of zero is a stationary point.
    """

    likelihood: MarginalLikelihood
    subsample: MarginalLikelihood
    start: np.ndarray
    least_sd: float

    @property
    def layout(self) -> Parameterisation:
        return self.likelihood.layout

    def maximise(self, steps: int, control: Control | None) -> Run:
        bfgs, layout = self.likelihood.optimiser(reuse_hessian=True), self.layout

        def advance(at: Iterate, done: int, left: int) -> Advance:
            if at.age >= 0:
                return bfgs.step(at)
            # Until BFGS takes over, `inverse` holds the information, and `age` counts failures.
            information = at.inverse if at.inverse.any() else self._information(at.position)
            proposal = self._propose(at, information, bfgs.tolerance / 3)
            if proposal.value < bfgs.tolerance:
                return Advance(at._replace(inverse=0 * information), at.value, True)
            reached = agreed(bfgs.objective(proposal.position))
            moved = Iterate(proposal.position, *reached, information, -1)
            gain = moved.value - at.value if np.isfinite(moved.gradient).all() else np.nan
            better, failed = moved if gain > 0 else at, not gain > proposal.value / 4
            if (failed and at.age <= -_FAILURES) or np.isnan(gain) or done >= _STEPS:
                better = bfgs.restart(bfgs.start(layout.at_least(better.position, self.least_sd)))
            else:
                age = at.age - 1 if failed else -1
                better = better._replace(inverse=self._secant(at, moved), age=age)
            return Advance(better, better.value)

        return bfgs.finish(run(advance, bfgs.start(self.start), steps, control or Control()))

    def _score(self, at: Iterate) -> tuple[np.ndarray, np.ndarray]:
        """The moments, and the gradient of the evidence in them."""
        values, jacobian, _ = self._moments(at.position)
        of_hyperprior = self.likelihood.log_hyperprior(at.position)[1]
        return values, _solve(jacobian, at.gradient - of_hyperprior)

    def _secant(self, at: Iterate, moved: Iterate) -> np.ndarray:
        """The information after a step, by Powell's damped BFGS update."""
        (before, score), (after, new_score) = self._score(at), self._score(moved)
        s, y, information = after - before, score - new_score, moved.inverse
        expected = s @ (along := information @ s)
        if s @ y < expected / 5:
            y = along + 0.8 * expected / (expected - s @ y) * (y - along)
        return information + np.outer(y, y) / (s @ y) - np.outer(along, along) / expected

    def _propose(self, at: Iterate, information: np.ndarray, tolerance: float) -> Iterate:
        """The maximum of the quadratic approximation, whose value is the gain to expect."""
        hyperprior, layout = self.likelihood.log_hyperprior, self.layout
        (here, score), before = self._score(at), hyperprior(at.position)[0]

        def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
            there, (after, prior_gradient) = self._moments(theta), hyperprior(theta)
            move = there.values - here
            value = move @ (score - information @ move / 2) + after - before
            return value, there.jacobian @ (score - information @ move) + prior_gradient

        def curvature(theta: np.ndarray) -> np.ndarray:
            values, jacobian, second = self._moments(theta)
            # The Gauss-Newton term vanishes where a variance is zero, so keep the other too.
            rest = np.maximum(second @ (information @ (values - here) - score), 0)
            prior = finite_differences(lambda at: hyperprior(at)[1], theta, 1e-8)
            return jacobian @ information @ jacobian.T + np.diag(rest) + prior

        max_step = np.where(np.arange(len(at.position)) < layout.length, 2.0, np.inf)
        bfgs = BFGS(objective, curvature, max_step, tolerance, reuse_hessian=True)
        return bfgs.maximise(layout.at_least(at.position, self.least_sd), _INNER_STEPS).carry

    @cached_property
    def _at_start(self) -> tuple[np.ndarray, np.ndarray]:
        """Those rows of the Hessian with a column for each moment, and one task's precision."""
        n, jacobian = self.layout.size, self._moments(self.start).jacobian
        axes, totals = np.r_[:n, self.layout.length : len(self.start)], self.subsample.totals
        rows = finite_differences(lambda at: totals(at).gradient, self.start, epsilon(), axes)
        rows = _solve(jacobian, rows.T).T
        return rows, rows[:n, :n] / np.diag(jacobian)[:n, None] / self.likelihood.tasks

    def _information(self, theta: np.ndarray) -> np.ndarray:
        """About the moments, as if every task measured its latents equally well."""
        n, length, (i, j) = self.layout.size, self.layout.length, self._entries()
        rows, first = self._at_start
        wider = self._covariance(theta) - self._covariance(self.start)
        p = _solve(np.eye(n) + first @ wider, first)  # one task's precision, at `theta`
        half, matrix = np.where(i == j, 0.5, 1.0), np.zeros((len(theta), len(theta)))
        pairs = p[np.ix_(i, i)] * p[np.ix_(j, j)] + p[np.ix_(i, j)] * p[np.ix_(j, i)]
        matrix[:n, :n] = self.likelihood.tasks * p
        matrix[n:length, n:length] = self.likelihood.tasks * pairs * np.outer(half, half)
        matrix[length:], matrix[:, length:] = rows[n:], rows[n:].T
        return (matrix + matrix.T) / 2

    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance's entries that are free, in the order of `theta`."""
        diagonal, (rows, columns) = np.arange(self.layout.size), self.layout.below
        return np.append(diagonal, rows), np.append(diagonal, columns)

    def _covariance(self, theta: np.ndarray) -> np.ndarray:
        (factor,) = self.layout.unpack(self.likelihood.scaling, theta)[2]
        return factor @ factor.T

    def _moments(self, theta: np.ndarray) -> _Moments:
        """By central differences. An entry of `theta` moves one latent's mean and row of the
        factor, so one entry of each latent is moved at a time.
        """
        layout, (i, j) = self.layout, self._entries()
        n, size = layout.length, layout.size
        latent = np.append(np.arange(size), i)
        group = np.concatenate([np.zeros(size, int), np.where(i == j, 1, 2 + j)])
        groups = group.max() + 1
        moves = _DIFFERENCE * (group == np.arange(groups)[:, None])
        thetas = theta + np.pad(np.vstack([moves, -moves]), [(0, 1), (0, len(theta) - n)])
        _, means, factors, _ = layout.unpack(self.likelihood.scaling, thetas)
        means, factors = means[:, 0], factors[:, 0]
        mean, factor, own = means[-1], factors[-1], latent[:, None] == np.arange(size)

        def change(move: np.ndarray) -> np.ndarray:
            rows = factors[move, latent] - factor[latent]
            cross = rows @ factor.T + own * (rows**2).sum(axis=1, keepdims=True) / 2
            of_covariance = own[:, i] * cross[:, j] + own[:, j] * cross[:, i]
            return np.hstack([own * (means[move] - mean), of_covariance])

        ahead, behind = change(group), change(groups + group)
        jacobian, second = np.eye(len(theta)), np.zeros((len(theta),) * 2)
        jacobian[:n, :n] = (ahead - behind) / (2 * _DIFFERENCE)
        second[:n, :n] = (ahead + behind) / _DIFFERENCE**2
        values = np.concatenate([mean, (factor @ factor.T)[i, j], theta[n:]])
        return _Moments(values, jacobian, second)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """By least squares, since the Jacobian is singular where a variance is zero."""
    return lstsq(matrix, right, cond=1e-13, check_finite=False, lapack_driver="gelsy")[0]
