"""Placing a grid from the data, whatever their units, with no derivative in the latents.

This is adaptive quadrature (Naylor and Smith, 1982). A small grid is laid over a Gaussian, which
starts as the written prior and is repeatedly matched to the moments of the tasks' posteriors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from ...errors import ModelError, listing
from ...fitting.training import Training
from ...model.written import written_gaussian
from ...runtime.devices import total
from ...runtime.loop import Advance, run
from .calibration import rank_deficiency_variance
from .params import best_params, expanded_step
from .points import MAX_ENTRIES, GridLayout, GridPoints, PlacedAxes
from .table import LikelihoodTable, ParamPrior

_POINTS = (401, 101, 33, 15)  # points along each placed axis, by their number
_SEARCH_POINTS = (65, 25, 15, 11, 7, 5)
_LEAST_POINTS = 9
_USUAL_POINTS = 2**17
_SEARCH_EXTENT = 4.0  # in SDs
_EVEN_EXTENT = 2.0  # the final ticks are even this far out, then ever wider apart
_STEPS = 40
_RESTARTS = 4
_LEAST_GAIN, _SIGNIFICANT = 0.01, 3.0  # nats of evidence


class Placement(NamedTuple):
    """The Gaussian under the search's grid, with the params and the listed points' weights."""

    mean: np.ndarray
    root: np.ndarray
    phi: np.ndarray
    log_listed: np.ndarray

    def log_weights(self, grid: GridPoints, scale: float = 1.0) -> np.ndarray:
        """Its Gaussian on the placed axes, times its weights on the listed ones."""
        t = grid.coordinates[:, -len(self.mean) :]
        logits = grid.log_volumes - np.sum(t**2, axis=1) / (2 * scale**2)
        return log_softmax(logits + self.log_listed.repeat(len(t) // len(self.log_listed)))


class _Posteriors(NamedTuple):
    """The posteriors under a placement, averaged over the possible tasks, in its whitened units."""

    tables: tuple[LikelihoodTable, LikelihoodTable]  # as it is, and tempered
    log_prior: np.ndarray
    tasks: int
    evidence: float
    centre: np.ndarray
    between: np.ndarray
    within: np.ndarray
    from_data: np.ndarray  # the part of `within` that the data, not the prior, decide
    mass: np.ndarray


def points_per_axis(layout: GridLayout, tasks: int) -> int:
    """The points along each placed axis, fewer where the grid or its table would be large."""
    d = layout.dimensions
    if d > len(_POINTS):
        raise ModelError(
            f"Grid places at most {len(_POINTS)} continuous dimensions, but there are {d} in "
            f"{listing(layout.placed)}. Use mb.Laplace or mb.Variational, or give a small points=."
        )
    room = min(_USUAL_POINTS, MAX_ENTRIES // 2 // tasks) / layout.listed_size
    return int(np.clip(room ** (1 / d), _LEAST_POINTS, _POINTS[d - 1])) if d else 1


def place(
    layout: GridLayout, training: Training, points: int, prior: ParamPrior
) -> tuple[PlacedAxes, Placement]:
    """The final axes, and the placement that the search ended on."""
    search = _PlacementSearch(layout, replace(training, checkpoint=None), points, prior)
    at, d = search.run(), layout.dimensions
    extent = np.full(d, max(7.0, 1.5 * points**0.5))
    if training.steps == 0:
        # The grid must resolve the posteriors, and still hold all of the written prior.
        offset = np.linalg.solve(at.root, search.start.mean - at.mean)
        rotation, spread, _ = np.linalg.svd(np.linalg.solve(at.root, search.start.root))
        extent = np.maximum(extent, np.abs(offset @ rotation) + 5 * spread)
    else:
        # Tempering may have hidden some of the spread.
        found = search.posteriors(at, temper=False)
        sizes, rotation = np.linalg.eigh(found.between + found.within)
        stretch = rotation * np.sqrt(np.maximum(sizes, 1.0))
        inverse = np.linalg.inv(stretch)
        rotation = stretch @ np.linalg.eigh(inverse @ found.within @ inverse.T)[1]
    ends = np.arcsinh(extent / _EVEN_EXTENT)
    ticks = _EVEN_EXTENT * np.sinh(ends[:, None] * np.linspace(-1, 1, points))
    return PlacedAxes(at.mean, at.root @ rotation, ticks), at


class _PlacementSearch:
    def __init__(
        self, layout: GridLayout, training: Training, points: int, prior: ParamPrior
    ) -> None:
        self.program, self.param_prior = layout.program, prior
        self.layout, self.training, self.learns = layout, training, training.steps != 0
        d = layout.dimensions
        points = min(points, _SEARCH_POINTS[min(d, len(_SEARCH_POINTS)) - 1])
        self.ticks = np.tile(np.linspace(-_SEARCH_EXTENT, _SEARCH_EXTENT, points), (d, 1))
        self.cell = 2 * _SEARCH_EXTENT / (points - 1)
        written = written_gaussian(self.program, training.params)
        sites = self.program.latents.continuous
        mine = np.repeat([k in layout.placed for k in sites], [s.size for s in sites.values()])
        mean, root = written.mean[mine], written.root[np.ix_(mine, mine)]
        masses = layout.grid(PlacedAxes(mean, root, self.ticks), training.params).log_written
        listed = logsumexp(masses.reshape(layout.listed_size, -1), axis=1)
        self.start = Placement(mean, root, training.params, listed)

    def run(self) -> Placement:
        at = self.start
        if self.posteriors(at).tasks < self.training.n_tasks:
            trials = [at._replace(root=at.root * 4.0**k) for k in (0, 1, -1, 2, -2, 4, 6, 9)]
            at = max(trials, key=lambda trial: self.posteriors(trial).tasks)
            if not self.posteriors(at).tasks:
                return at
        # The params are held at first, or a shared noise would grow to explain a misplaced grid.
        at = self.iterate(at, fit_params=False)
        if not self.learns:
            return at
        if at.phi.size and self.layout.spaced:  # given axes cannot follow the params' steps
            at = at._replace(log_listed=np.zeros_like(at.log_listed))
            found = self.posteriors(at, temper=False)
            at = at._replace(phi=best_params(found.tables[0], found.log_prior).phi)
        if at.phi.size:
            at = self.iterate(at, fit_params=True)
        for _ in range(_RESTARTS):
            if (wider := self.wider(at)) is None:
                break
            at = self.iterate(wider, fit_params=at.phi.size > 0)
        return at

    def wider(self, at: Placement) -> Placement | None:
        """A far wider placement of higher evidence, if the likelihood is flat across this one."""
        found, own = self.posteriors(at), np.linalg.inv(at.root)  # each latent's own axis
        directions = np.hstack([np.linalg.eigh(found.within)[1], own / np.linalg.norm(own, axis=0)])
        best, most = None, found.evidence + _SIGNIFICANT
        for direction in (d for d in directions.T if d @ found.within @ d > 0.9):
            stretch = np.outer(at.root @ direction, direction)
            for power in range(1, 13):
                trial = at._replace(root=at.root + 10.0**power * stretch)
                other = self.posteriors(trial)
                if other.tasks < found.tasks or other.evidence < found.evidence - _SIGNIFICANT:
                    break
                if other.evidence > most:
                    best, most = trial, other.evidence
        return best

    def posteriors(self, at: Placement, *, temper: bool = True) -> _Posteriors:
        grid = self.layout.grid(PlacedAxes(at.mean, at.root, self.ticks), at.phi)
        table = LikelihoodTable(self.program, self.training.tasks, grid, at.phi, self.param_prior)
        log_prior = at.log_weights(grid) if self.learns else grid.log_written
        # A posterior narrower than a cell falls on one arbitrary point, so it is tempered.
        d = len(at.mean)
        resolved = table.tempered(log_prior, 3**d, 1 + d / 2) if temper and self.learns else table
        each = resolved.moments(log_prior, grid.coordinates[:, -d:])
        possible, covariances = each.evidence > -np.inf, each.covariances
        n, evidence = total((possible.sum(), table.evidence(log_prior)[possible].sum()))
        terms = each.means, covariances, covariances - covariances @ covariances
        sums = total([each.means.T @ each.means, *(term.sum(axis=0) for term in terms)])
        second, centre, within, from_data = (_rounded(part / max(n, 1)) for part in sums)
        between = second - np.outer(centre, centre)
        mass = each.mass.reshape(self.layout.listed_size, -1).sum(axis=1)
        return _Posteriors(
            (table, resolved), log_prior, int(n), evidence, centre, between, within, from_data, mass
        )

    def iterate(self, at: Placement, *, fit_params: bool) -> Placement:
        def advance(carry: tuple[Placement, float], done: int, left: int) -> Advance:
            at, before = carry
            found = self.posteriors(at)
            if not found.tasks:
                return Advance((at._replace(root=at.root * 2), before), 0.0)
            step, covariance = self.update(at, found)
            gain, phi = 0.0, at.phi
            if fit_params:
                phi, shift, gain = expanded_step(*found.tables, found.log_prior, at.root)
                if gain < _LEAST_GAIN:  # where the evidence is flat, the step may be of any length
                    phi, shift = at.phi, 0 * shift
                step = found.centre + _rounded(shift)
            # The covariance cannot shrink below what the grid resolves.
            sizes, rotation = np.linalg.eigh(covariance)
            sizes = np.maximum(sizes, max(self.cell**2 / 3, 0.03))
            root = at.root @ np.linalg.cholesky(rotation * sizes @ rotation.T)
            shares = np.logaddexp(np.log(found.mass + 1e-300), self.start.log_listed)
            moved = Placement(at.mean + at.root @ step, root, phi, log_softmax(shares))
            change = max(np.abs(step).max(), np.abs(np.log(sizes)).max() / 2)
            small = change < max(0.03, self.cell / 8)
            flat = abs(found.evidence - before) < 1e-3 * found.tasks and change < 0.3
            converged = (small or flat) and gain < _LEAST_GAIN + 1e-3 * found.tasks
            return Advance((moved, found.evidence), found.evidence, converged)

        return run(advance, (at, -np.inf), _STEPS, self.training).carry[0]

    def update(self, at: Placement, found: _Posteriors) -> tuple[np.ndarray, np.ndarray]:
        """The step to take and the next covariance, in whitened units."""
        step, covariance = found.centre, found.between + found.within
        if self.learns:
            # Undo the shrinkage: a mean moves by the share of variance that its rows remove.
            remaining, rotation = np.linalg.eigh(found.within)
            step = rotation @ (step @ rotation / np.maximum(1 - remaining, 0.3))
            # Few tasks may agree by chance, and the grid must leave room for that.
            written = np.linalg.solve(at.root, self.start.root)
            rotation, spread, _ = np.linalg.svd(written)
            damping = rotation * (spread / np.hypot(spread, 1.0)) @ rotation.T
            covariance += min(3 / found.tasks**0.5, 1.5) * damping @ found.from_data @ damping
            noise = found.within + np.eye(len(step)) * self.cell**2 / 12
            covariance += rank_deficiency_variance(found.between, noise, found.tasks)
        # Taken about the old mean, it grows with the step, so long moves speed up.
        return step, covariance + np.outer(step, step)


def _rounded(array: np.ndarray) -> np.ndarray:
    """Without the last digits, which depend on the order of the sums and would alter the search."""
    return np.round(array * 2**16) / 2**16
