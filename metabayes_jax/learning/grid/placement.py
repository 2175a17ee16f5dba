"""Placing a grid from the data, whatever their units, with no derivative in the latents.

A small lattice follows a Gaussian. It starts as the written prior, and moves, turns and zooms
to the moments of the tasks' posteriors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ...errors import ModelError, listing
from ...methods.base import Training
from ...model.written import written_gaussian
from ...priors.lattice import MAX_CELLS, Frame, Lattice, Layout
from ...runtime.devices import total
from ...runtime.loop import Advance, run
from .params import expanded_step
from .smoothing import unseen_directions
from .table import ParamPrior, Table

_SIDES = (401, 101, 33, 15)  # points along each placed axis, by their number
_SCOUT_SIDES = (65, 25, 15, 11, 7, 5)
_LEAST_SIDE = 9
_USUAL_POINTS = 2**17
_SCOUT_REACH = 4.0  # in SDs
_EVEN_REACH = 2.0  # the final ticks are even this far out, then ever wider apart
_STEPS = 40
_RESTARTS = 4
_CLEARLY = 3.0  # nats of evidence


class View(NamedTuple):
    """Where the scouting lattice stands, with the params and the listed points' weights."""

    mean: np.ndarray
    root: np.ndarray
    phi: np.ndarray
    log_listed: np.ndarray


class Sight(NamedTuple):
    """The posteriors seen from a view, averaged over the possible tasks, in its own units."""

    tables: tuple[Table, Table]  # as it is, and tempered
    log_prior: np.ndarray
    tasks: int
    evidence: float
    centre: np.ndarray
    between: np.ndarray
    within: np.ndarray
    informed: np.ndarray  # the part of `within` that the data, not the prior, decide
    mass: np.ndarray


def choose_side(layout: Layout, tasks: int) -> int:
    """The points along each placed axis, fewer where the grid or its table would be large."""
    d = layout.dimensions
    if d > len(_SIDES):
        raise ModelError(
            f"Grid places at most {len(_SIDES)} continuous dimensions, but there are {d} in "
            f"{listing(layout.placed)}. Use mb.Laplace or mb.Variational, or give a small points=."
        )
    room = min(_USUAL_POINTS, MAX_CELLS // 2 // tasks) / layout.listed_size
    return int(np.clip(room ** (1 / d), _LEAST_SIDE, _SIDES[d - 1])) if d else 1


def place(layout: Layout, training: Training, side: int, prior: ParamPrior) -> tuple[Frame, View]:
    """The final frame, and the view that the search ended on."""
    scout = _Scout(layout, replace(training, checkpoint=None), side, prior)
    view, d = scout.search(), layout.dimensions
    reach = np.full(d, max(7.0, 1.5 * side**0.5))
    if training.steps == 0:
        # The grid must resolve the posteriors, and still hold all of the written prior.
        offset = np.linalg.solve(view.root, scout.start.mean - view.mean)
        turn, spread, _ = np.linalg.svd(np.linalg.solve(view.root, scout.start.root))
        reach = np.maximum(reach, np.abs(offset @ turn) + 5 * spread)
    else:
        # Tempering may have hidden some of the spread.
        sight = scout.look(view, temper=False)
        sizes, turn = np.linalg.eigh(sight.between + sight.within)
        stretch = turn * np.sqrt(np.maximum(sizes, 1.0))
        inverse = np.linalg.inv(stretch)
        turn = stretch @ np.linalg.eigh(inverse @ sight.within @ inverse.T)[1]
    ends = np.arcsinh(reach / _EVEN_REACH)
    ticks = _EVEN_REACH * np.sinh(ends[:, None] * np.linspace(-1, 1, side))
    return Frame(view.mean, view.root @ turn, ticks), view


def log_start(lattice: Lattice, view: View, scale: float = 1.0) -> np.ndarray:
    """The view's Gaussian on the placed axes, times its weights on the listed ones."""
    t = lattice.places[:, lattice.places.shape[1] - len(view.mean) :]
    logits = lattice.log_volumes - np.sum(t**2, axis=1) / (2 * scale**2)
    logits += view.log_listed.repeat(len(logits) // len(view.log_listed))
    logits[lattice.log_written == -np.inf] = -np.inf
    return logits - logsumexp(logits)


class _Scout:
    def __init__(self, layout: Layout, training: Training, side: int, prior: ParamPrior) -> None:
        self.param_prior = prior
        self.layout, self.training, self.learns = layout, training, training.steps != 0
        program, d = layout.program, layout.dimensions
        side = min(side, _SCOUT_SIDES[min(d, len(_SCOUT_SIDES)) - 1])
        self.ticks = np.tile(np.linspace(-_SCOUT_REACH, _SCOUT_REACH, side), (d, 1))
        self.cell = 2 * _SCOUT_REACH / (side - 1)
        self.n_tasks = int(total(np.array(len(training.tasks))))
        written = written_gaussian(program, training.params)
        sites = program.continuous
        mine = np.repeat([k in layout.placed for k in sites], [s.size for s in sites.values()])
        mean, root = written.mean[mine], written.root[np.ix_(mine, mine)]
        masses = layout.lattice(Frame(mean, root, self.ticks), training.params).log_written
        listed = logsumexp(masses.reshape(layout.listed_size, -1), axis=1)
        self.start = View(mean, root, training.params, listed)

    def search(self) -> View:
        view = self.start
        if self.look(view).tasks < self.n_tasks:
            trials = [view._replace(root=view.root * 4.0**k) for k in (0, 1, -1, 2, -2, 4, 6, 9)]
            view = max(trials, key=lambda trial: self.look(trial).tasks)
            if not self.look(view).tasks:
                return view
        # Params wait, or a shared noise would grow to explain why the lattice is far off.
        view = self.settle(view, moving=False)
        if not self.learns:
            return view
        if self.layout.program.param_size:
            view = self.settle(view, moving=True)
        for _ in range(_RESTARTS):
            if (wider := self.wider(view)) is None:
                break
            view = self.settle(wider, moving=bool(self.layout.program.param_size))
        return view

    def wider(self, view: View) -> View | None:
        """A far wider view of higher evidence, where this one is too small to see a change."""
        sight, own = self.look(view), np.linalg.inv(view.root)  # each latent's own axis
        directions = np.hstack([np.linalg.eigh(sight.within)[1], own / np.linalg.norm(own, axis=0)])
        best, most = None, sight.evidence + _CLEARLY
        for direction in (d for d in directions.T if d @ sight.within @ d > 0.9):
            stretch = np.outer(view.root @ direction, direction)
            for power in range(1, 13):
                trial = view._replace(root=view.root + 10.0**power * stretch)
                seen = self.look(trial)
                if seen.tasks < sight.tasks or seen.evidence < sight.evidence - _CLEARLY:
                    break
                if seen.evidence > most:
                    best, most = trial, seen.evidence
        return best

    def look(self, view: View, *, temper: bool = True) -> Sight:
        lattice = self.layout.lattice(Frame(view.mean, view.root, self.ticks), view.phi)
        table = Table(self.layout.program, self.training.tasks, lattice, view.phi, self.param_prior)
        log_prior = log_start(lattice, view) if self.learns else lattice.log_written
        # A posterior narrower than a cell lands on whichever point is lucky, however far out.
        d = len(view.mean)
        resolved = table.tempered(log_prior, 3**d, 1 + d / 2) if temper and self.learns else table
        found = resolved.moments(log_prior, lattice.places[:, -d:])
        possible, covariances = found.evidence > -np.inf, found.covariances
        n, evidence, *sums = total(
            (
                possible.sum(),
                table.evidence(log_prior)[possible].sum(),
                found.means.sum(axis=0),
                found.means.T @ found.means,
                covariances.sum(axis=0),
                (covariances - covariances @ covariances).sum(axis=0),
            )
        )
        centre, second, within, informed = (_rounded(part / max(n, 1)) for part in sums)
        between = second - np.outer(centre, centre)
        mass = found.mass.reshape(self.layout.listed_size, -1).sum(axis=1)
        return Sight(
            (table, resolved), log_prior, int(n), evidence, centre, between, within, informed, mass
        )

    def settle(self, view: View, *, moving: bool) -> View:
        def advance(carry: tuple[View, float], done: int, left: int) -> Advance:
            view, before = carry
            sight = self.look(view)
            if not sight.tasks:
                return Advance((view._replace(root=view.root * 2), before), 0.0)
            step, covariance = self.follow(view, sight)
            gain, phi = 0.0, view.phi
            if moving:
                phi, shift, gain = expanded_step(*sight.tables, sight.log_prior, view.root)
                step = sight.centre + _rounded(shift)
            # No step shrinks the view past what the lattice could resolve.
            sizes, turn = np.linalg.eigh(covariance)
            sizes = np.maximum(sizes, max(self.cell**2 / 3, 0.03))
            root = view.root @ np.linalg.cholesky(turn * sizes @ turn.T)
            shares = np.logaddexp(np.log(sight.mass + 1e-300), self.start.log_listed)
            moved = View(view.mean + view.root @ step, root, phi, shares - logsumexp(shares))
            change = max(np.abs(step).max(), np.abs(np.log(sizes)).max() / 2)
            still = change < max(0.03, self.cell / 8)
            level = abs(sight.evidence - before) < 1e-3 * sight.tasks and change < 0.3
            settled = (still or level) and gain < 0.01 + 1e-3 * sight.tasks
            return Advance((moved, sight.evidence), sight.evidence, settled)

        return run(advance, (view, -np.inf), _STEPS, self.training).carry[0]

    def follow(self, view: View, sight: Sight) -> tuple[np.ndarray, np.ndarray]:
        """The step to take and the next covariance, in the view's units."""
        step, covariance = sight.centre, sight.between + sight.within
        if self.learns:
            # Weak tasks move a mean only part of the way, by the share of variance they remove.
            kept, turn = np.linalg.eigh(sight.within)
            step = turn @ (step @ turn / np.maximum(1 - kept, 0.3))
            # Few tasks may agree by chance, and the grid must leave room for that.
            written = np.linalg.solve(view.root, self.start.root)
            turn, spread, _ = np.linalg.svd(written)
            gate = turn * (spread / np.hypot(spread, 1.0)) @ turn.T
            covariance += min(3 / sight.tasks**0.5, 1.5) * gate @ sight.informed @ gate
            noise = sight.within + np.eye(len(step)) * self.cell**2 / 12
            covariance += unseen_directions(sight.between, noise, sight.tasks)
        # Spread about the old mean widens a view that is travelling, so it gathers speed.
        return step, covariance + np.outer(step, step)


def _rounded(array: np.ndarray) -> np.ndarray:
    """Without the last digits, which depend on the order of the sums and would steer the search."""
    return np.round(array * 2**16) / 2**16
