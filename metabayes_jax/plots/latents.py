"""The figure of a prior's latents, beside those of some tasks."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..api.posterior import Posterior
from ..data.frames import as_pandas
from ..errors import ModelError, require_choice
from .style import COLOURS, GREY, Ids, chosen, finish, layout, short


def prior(
    posterior: Posterior,
    *,
    sites: Sequence[str] | None = None,
    tasks: Ids = None,
    level: float = 0.9,
) -> Figure:
    """Return a figure of each latent's prior interval, with each task's posterior beside it.

    Args:
        sites: Names from `posterior.summary()`; by default the first four.
        tasks: An id or a list of ids; by default up to 25, spread over the first site's range.

    Raises:
        DataError: A task is not in the posterior.
        ModelError: A site is unknown, or the model has no latents.

    Examples:
        >>> mb.plots.prior(posterior, sites=["Days"]).savefig("prior.png")
    """
    found = as_pandas(posterior.summary(level=level))
    if found.empty:
        raise ModelError("The model has no latents to draw.")
    found.index = posterior.tasks.to_flat_index().repeat(len(found) // len(posterior.tasks))
    known = list(found["site"].unique())
    sites = known[:4] if sites is None else [sites] if isinstance(sites, str) else sites
    if not len(sites):
        raise ModelError("sites is empty. Name at least one, or leave the option out.")
    for site in sites:
        require_choice("site", site, known)
    ranked = found[found["site"] == sites[0]].sort_values("mean").index
    spread = np.unique(np.linspace(0, len(ranked) - 1, 25).round().astype(int))
    ids = ranked[spread] if tasks is None else chosen(tasks, ranked)
    before = as_pandas(posterior.prior.summary(level=level)).set_index("site")
    size = (3.1 if len(sites) > 1 else 5, 1.4 + 0.17 * len(ids))
    figure, panels = layout(len(sites), size, share_y=True, across=4)
    for axes, site in zip(panels, sites):
        lower, mean, upper = before.loc[site, ["lower", "mean", "upper"]]
        label = f"prior {100 * level:g}% interval"
        axes.axvspan(lower, upper, color=GREY, alpha=0.16, linewidth=0, label=label)
        axes.axvline(mean, color=GREY, linewidth=1, label="prior mean")
        part = found[found["site"] == site].loc[ids]
        for conflict, label in enumerate(("task's posterior", "conflicts with the prior")):
            if len(at := np.flatnonzero(part["conflict"] == conflict)):
                rows, colour = part.iloc[at], COLOURS[conflict]
                axes.hlines(at, rows["lower"], rows["upper"], color=colour, linewidth=1.2)
                axes.scatter(rows["mean"], at, 14, color=colour, zorder=3, label=label)
        axes.set_yticks(range(len(ids)), [short(task, 24) for task in ids])
        axes.set_xlabel(short(site))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(False, axis="y")
    return finish(figure)
