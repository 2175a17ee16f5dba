"""Python values as JSON in which every object is one tag and its content."""

import datetime
import decimal
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..baselines.encoders import EncoderState
from ..baselines.maml import Initialisation
from ..data.calendar import in_utc, zone_of
from ..data.encoding import Encoding, kind_of
from ..data.interactions import Interaction
from ..data.steps import Steps
from ..distributions.box_cox import BoxCox
from ..errors import ModelError
from ..fitting.gaussians import Effects, Gaussians, PosteriorSample
from ..methods.gaussian.prior import GaussianPrior, WrittenPrior
from ..methods.grid.points import PlacedAxes
from ..methods.grid.prior import GridPosterior, GridPrior, Shape
from ..methods.process.components.base import Component
from ..methods.process.components.basis import Basis
from ..methods.process.components.modes import Kinds
from ..methods.process.levels import Levels
from ..methods.process.prior import PointEstimate, ProcessPrior, SharedWeights, Uncertainty
from ..methods.process.task_means import TaskMeans
from ..methods.prototypes import PrototypePrior
from ..model.additions import Drift, Overdispersion

# The typed priors and their parts, which are saved by the names of their fields.
_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Gaussians, GaussianPrior, WrittenPrior, GridPrior, PlacedAxes, PrototypePrior),
        *(GridPosterior, Shape),
        *(Effects, PosteriorSample, Initialisation, EncoderState, Encoding, Interaction, Steps),
        *(Drift, Overdispersion, PointEstimate),
        *(ProcessPrior, SharedWeights, Levels, BoxCox, TaskMeans, Uncertainty, Basis, Kinds),
    )
}
# Values that are kept as text, and how each is read back. Subclasses come first.
_TEXTS: dict[str, tuple[type | tuple[type, ...], Callable[..., object]]] = {
    "timestamp": ((datetime.datetime, np.datetime64), pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": ((datetime.timedelta, np.timedelta64), pd.Timedelta),
    "uuid": (uuid.UUID, uuid.UUID),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


class UnsavableError(Exception):
    pass


def is_savable(value: object) -> bool:
    try:
        pack(value, {})
    except UnsavableError:
        return False
    return True


def pack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Arrays move to `arrays`, and leave their names there."""
    if isinstance(value, pd.DataFrame):
        return {"frame": pack([(k, *_column(x)) for k, x in value.items()], arrays)}
    if isinstance(value, pd.Index):
        plain = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"
        return {"index": pack(value.to_numpy() if plain else value.tolist(), arrays)}
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
        arrays[name := str(len(arrays))] = np.array(value, order="C")
        return {"array": name}
    for tag, (kinds, parse) in _TEXTS.items():
        if isinstance(value, kinds):
            return {tag: str(parse(value) if tag in ("timestamp", "duration") else value)}
    if isinstance(value, pd.Period):
        return {"period": [str(value), value.freqstr]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[pack(k, arrays), pack(v, arrays)] for k, v in value.items()]}
    if type(value) in _RECORDS.values():
        return {"record": [type(value).__name__, pack(value._asdict(), arrays)]}
    if isinstance(value, Component):
        return {"component": [value.saved_name, pack(vars(value), arrays)]}
    if isinstance(value, list | tuple):
        items = [pack(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise UnsavableError(f"a value of type {type(value).__name__}")


def unpack(value: object, arrays: dict[str, np.ndarray], outdated: Collection[str] = ()) -> Any:
    """The records that are `outdated` become dicts, for a migration to read."""
    if isinstance(value, list):
        return [unpack(item, arrays, outdated) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    readers: dict[str, Callable[..., object]] = {
        "array": arrays.__getitem__,
        "index": lambda labels: pd.Index(labels, tupleize_cols=False),
        "frame": lambda columns: pd.DataFrame({k: _series(*rest) for k, *rest in columns}),
        "period": lambda pair: pd.Period(*pair),
        "bytes": bytes.fromhex,
        "record": lambda pair: pair[1] if pair[0] in outdated else _RECORDS[pair[0]](**pair[1]),
        "component": lambda pair: _component(*pair),
        "dict": dict,
        "tuple": tuple,
    }
    return (readers[tag] if tag in readers else _TEXTS[tag][1])(unpack(content, arrays, outdated))


def _column(values: pd.Series) -> tuple[list[object], str | None]:
    """Its values, and any time zone, which the text of a date would lose."""
    zone = zone_of(values) if kind_of(values) == "date" else None
    values = in_utc(values) if zone else values
    return values.astype(object).where(values.notna(), None).tolist(), zone


def _series(values: list[object], zone: str | None) -> pd.Series:
    return in_utc(pd.Series(values)).dt.tz_convert(zone) if zone else pd.Series(values)


def _component(name: str, fields: dict[str, np.ndarray]) -> Component:
    if name not in Component.subclasses:
        raise ModelError(f"The file was fitted with the component {name}. Import it first.")
    return Component.subclasses[name](**fields)
