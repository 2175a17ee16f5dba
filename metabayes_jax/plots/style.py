"""What the figures share: colours, panels, legends and labels."""

import io
import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias, cast

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from ..errors import DataError, ModelError, suggestion

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#8A8F98"
_MOST_PANELS = 12
Ids: TypeAlias = Hashable | Iterable[Hashable]  # one task's, or several


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows only pyplot's figures by itself."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def chosen(tasks: Ids, known: pd.Index) -> list[Hashable]:
    several = pd.api.types.is_list_like(tasks) and not isinstance(tasks, tuple)
    ids = list(cast(Iterable[Hashable], tasks if several else [tasks]))
    for task in ids:
        if task not in known:
            raise DataError(f"There is no task {task!r} to draw. {suggestion(task, known)}")
    return ids


def tidy_ticks(axes: Axes, values: pd.Series) -> None:
    if values.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif values.dtype.kind in "iuf":
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=values.dtype.kind != "f"))
    else:
        axes.set_xticks(axes.get_xticks())  # fixes the labels, so that they stay plain text


def short(label: object, most: int = 40) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(label))
    return text if len(text) <= most else f"{text[: most - 1]}\u2026"


def layout(
    n: int, size: tuple[float, float], *, share_y: bool = False, across: int = 3
) -> tuple[Figure, list[Axes]]:
    if not 0 < n <= _MOST_PANELS:
        raise ModelError(f"A figure holds 1 to {_MOST_PANELS} panels, not {n}.")
    down = math.ceil(n / across)
    across = math.ceil(n / down)
    figure = _Figure((size[0] * across, size[1] * down + 0.4), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=share_y, squeeze=False).flat)
    for axes in panels[n:]:
        axes.remove()
    for axes in panels[:n]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#E6E8EB", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=9)
        axes.ticklabel_format(useMathText=False)  # `finish` lets no text be parsed
    return figure, panels[:n]


def entry(name: object) -> str:
    """A user's name as a label. A legend would leave out one that starts with an underscore."""
    return f" {name}"


def finish(figure: Figure, across: int = 5) -> Figure:
    """Add one legend for the labels in all panels, and keep users' text from being read as TeX."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels())}
    across = min(across, int(figure.get_figwidth() / 1.7))
    placing: Any = {"loc": "outside lower center", "ncols": across, "frameon": False, "fontsize": 9}
    for text in figure.legend(list(handles.values()), list(handles), **placing).get_texts():
        text.set_text(short(text.get_text().removeprefix(" ")))
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    return figure
