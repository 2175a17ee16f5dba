"""A fit as other tools take it: names for columns, HTML for a notebook, and draws for ArviZ."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd


def summary_caption(level: float, tasks: str = "tasks") -> str:
    """How to read a prior's summary."""
    return (
        f"{100 * level:g}% of {tasks} lie between lower and upper. From mean_lower to mean_upper "
        f"is a {100 * level:g}% interval for their mean, and from sd_lower to sd_upper one for "
        "their SD."
    )


def input_names(names: Collection[Hashable], results: pd.DataFrame) -> dict[Hashable, str]:
    """New names for those of a query's columns that have the name of a result."""
    renamed, taken = {}, {*results, *names}
    for name in filter(results.__contains__, names):
        renamed[name] = f"{name}_input"
        while renamed[name] in taken:
            renamed[name] += "_input"
    return renamed


def as_html(title: str, table: pd.DataFrame, notes: Iterable[str]) -> str:
    """The classes keep a notebook from reading `$` in a user's names as mathematics."""
    body = table.to_html(index=False, border=0, float_format="{:.5g}".format, max_rows=60)
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(title)}</strong></p>'
        f"{body}<ul>{items}</ul></div>"
    )


def as_arviz(draws: Mapping[str, object], tasks: pd.Index) -> Any:
    """`draws` are led by (draw, task), and become one chain."""
    try:
        import arviz
    except ImportError:
        raise ImportError(
            "to_arviz needs ArviZ: pip install arviz, or this package's extra of that name."
        ) from None
    arrays = {k: v[None] for k, v in draws.items() if isinstance(v, np.ndarray)}
    axis = str(tasks.name or "task")
    while axis in (*arrays, "chain", "draw"):
        axis = f"task_{axis}"
    labels = tasks.map(lambda ids: ", ".join(map(str, ids))) if tasks.nlevels > 1 else tasks
    dims = {k: [axis, *(f"{k}_dim_{i}" for i in range(v.ndim - 3))] for k, v in arrays.items()}
    options: dict[str, Any] = {"coords": {axis: labels.to_numpy()}, "dims": dims}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(posterior=arrays, **options)
    return arviz.from_dict({"posterior": arrays}, **options)
