"""The figure of how tasks differ: their modes of variation, and their kinds."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..api.prior import Prior, noiseless_draws
from ..data.frames import as_pandas
from ..data.table import Data
from ..errors import ModelError
from ..methods.process.prior import ProcessPrior
from ..model.terms import KIND
from .style import COLOURS, GREY, finish, layout, short, tidy_ticks
from .variables import ID, Variables, draw_tasks, placed, typical_rows

_MOST_MODES, _LEAST_SHARE = 4, 0.001
_KEPT = 0.98  # of the draws: the furthest come from the prior's allowance for unusual tasks
_KIND_COLOURS, _BINS = (*COLOURS, GREY), 32


def modes(
    prior: Prior, data: Data, *, x: Hashable | None = None, target: str | None = None
) -> Figure:
    """Return a figure of the shared curve, the leading modes of variation, and any kinds of task.

    The modes are the principal components of the curves that the prior gives to a new task,
    without their noise. Each is drawn as the shared curve plus and minus two SDs of it, with its
    share of the variance. Other inputs take the values that are typical near each `x`. If the
    prior has several kinds, the tasks in `data` are coloured by their most likely one.

    Args:
        x: A column of numbers or dates. The default is that of `band`.

    Raises:
        ModelError: No input holds numbers or dates, the target is not one number in each row, or
            the prior's tasks do not differ.

    Examples:
        >>> mb.plots.modes(prior, history).savefig("modes.png")
    """
    variables = Variables.of(prior, x, target, data)
    rows, x = variables.along_x(data, "modes"), variables.x
    query = typical_rows(variables, rows)
    mean, functions, shares = _principal_components(noiseless_draws(prior, query, target))
    state = variables.learned.state
    several = isinstance(state, ProcessPrior) and state.kinds > 1
    kinds = _kinds(prior, data) if several and variables.y in rows else None
    figure, panels = layout(1 + len(shares) + (kinds is not None), (3.5, 2.8), share_y=True)
    where = placed(query[x])
    if variables.y in rows and not variables.binary:
        draw_tasks(panels[0], variables, rows, GREY, "tasks")
    panels[0].set_title("Shared curve")
    for i, (axes, function, share) in enumerate(zip(panels[1:], functions, shares), 1):
        axes.plot(where, mean + 2 * function, color=COLOURS[0], label="plus 2 SD")
        axes.plot(where, mean - 2 * function, "--", color=COLOURS[1], label="minus 2 SD")
        axes.set_title(f"Mode {i}: {share:.{int(not 0.1 <= share <= 0.99)}%} of the variance")
    for axes in panels[: 1 + len(shares)]:
        axes.plot(where, mean, color="k", linewidth=2, label="shared curve")
    if kinds is not None:
        _draw_kinds(panels[-1], variables, rows, kinds)
    for axes in panels:
        axes.set_xlabel(short(x))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(short(variables.y))
        tidy_ticks(axes, placed(rows[x]))
    return finish(figure, across=6)


def _principal_components(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of (row, draw) values: the mean, the leading functions at one SD, and their shares."""
    distance = np.linalg.norm(draws - np.median(draws, axis=1, keepdims=True), axis=0)
    draws = draws[:, distance <= np.quantile(distance, _KEPT)]
    mean = draws.mean(axis=1)
    _, sds, axes = np.linalg.svd((draws.T - mean) / draws.shape[1] ** 0.5, full_matrices=False)
    if not np.ptp(draws, axis=1).any():
        raise ModelError("The prior gives every task the same curve. Use a Bayesian method.")
    shares = sds**2 / (sds**2).sum()
    n = np.count_nonzero(shares[:_MOST_MODES] >= _LEAST_SHARE)
    signs = np.where(axes[:n].sum(axis=1) < 0, -1, 1)
    return mean, (signs * sds[:n])[:, None] * axes[:n], shares[:n]


def _kinds(prior: Prior, data: Data) -> pd.DataFrame:
    """Each task's chance of each kind."""
    posterior = prior.adapt(data)
    summary = as_pandas(posterior.summary())
    assert isinstance(summary, pd.DataFrame)
    chances = summary[summary["site"].str.startswith(f"{KIND}[")]
    values = chances["mean"].to_numpy().reshape(len(posterior.tasks), -1)
    return pd.DataFrame(values, posterior.tasks.to_flat_index())


def _draw_kinds(axes: Axes, variables: Variables, rows: pd.DataFrame, kinds: pd.DataFrame) -> None:
    likeliest = rows[ID].map(kinds.idxmax(axis=1).to_dict()).to_numpy()
    for kind, share in enumerate(kinds.mean()):
        if (own := rows[likeliest == kind]).empty:
            continue
        colour = _KIND_COLOURS[kind % len(_KIND_COLOURS)]
        if not variables.binary:
            draw_tasks(axes, variables, own, colour, None)
        bins = (own[variables.x].rank(method="min") - 1) * _BINS // len(own)
        points = pd.DataFrame({"x": placed(own[variables.x]), "y": variables.observed(own)})
        means = points.groupby(bins).mean()
        label = f"kind {kind}: {share:.0%}"
        axes.plot(means["x"], means["y"], color=colour, linewidth=2.2, zorder=3, label=label)
    axes.set_title("Kinds of task")
