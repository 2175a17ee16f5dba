"""The contents of a file of an earlier format version, as the current one has them."""

from typing import Any

import jax
import numpy as np

from ..baselines import MAML
from ..baselines.encoders import Encoder, EncoderState
from ..baselines.maml import Initialisation
from ..data.encoding import Encoding
from ..fitting.gaussians import Gaussians
from ..kernels.axes import take
from ..methods.gaussian.method import GaussianMethod
from ..methods.gaussian.prior import GaussianPrior, WrittenPrior
from ..methods.grid.method import Grid
from ..methods.grid.points import PlacedAxes
from ..methods.grid.prior import GridPrior
from ..methods.process import components
from ..methods.process.components.base import Component, Components
from ..methods.process.prior import ProcessPrior
from ..methods.prototypes import PrototypePrior, Prototypes
from ..methods.results import State

# The records of each version that have since changed their fields.
OUTDATED = {2: ("ProcessPrior", "Basis")}
Contents = dict[str, Any]


def from_version_2(old: Contents) -> Contents:
    """Version 2 kept a process's hyperparameters in a dict by name, and all else in a `Basis`."""
    if not (isinstance(state := old["state"], dict) and "groups" in old["schema"]):
        return old
    schema, state = old["schema"], dict(state)
    labels = [e for e in schema["attributes"] if e.levels is not None]
    n_labels = sum(e.name not in schema.get("contrasts", ()) for e in labels)
    parts = _components(state.pop("hyperparameters"), state.pop("basis"), n_labels)
    schema = schema | {"seasons": old["model"]["options"].get("season", ())}
    return old | {"schema": schema, "state": ProcessPrior(components=parts, **state)}


def _components(values: dict[str, np.ndarray], basis: Contents, n_labels: int) -> Components:
    """`n_labels` of the labels are attributes, and the rest are groups."""
    n = len(values["coefficient_sd"])
    fixed = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], n, axis=0), basis)
    of_attributes, of_groups = np.split(values["label_sd"], [n_labels], axis=1)
    values = {"noise_bumps": np.zeros((n, 0)), "scale_loadings": np.zeros((n, 1))} | values
    others: dict[type[Component], Contents] = {
        components.Attributes: {"log_label_sd": of_attributes},
        components.Groups: {"log_sd": of_groups},
        components.SharedSurface: {"points": fixed["inducing"]},
        components.OwnSurface: {"points": fixed["own_inducing"]},
        components.SharedCurve: {"knots": fixed["knots"]},
        components.Rounding: {"size": fixed["rounding"]},
        components.Scale: {"span": fixed["span"]},
        components.LogTransform: {"logarithm": fixed["box_cox"]},
        components.PowerTransform: {
            "logarithm": fixed["box_cox"],
            "most_stretch": np.full(n, 4.0),
            "resolution": np.zeros(n),
        },
    }
    absent = {
        components.Attributes: not (n_labels or values["effect_sd"].size),
        components.Groups: not of_groups.size,
        components.Noise: "noise_slopes" in values,
        components.LogTransform: "power" in values or basis["box_cox"] is None,
    }
    found = []
    for kind in components.COMPONENTS:
        names = {field: declared.name for field, declared in kind.hyperparameters().items()}
        if values.keys() >= {*names.values()} and not absent.get(kind):
            fitted = {field: values[name] for field, name in names.items()}
            found.append(kind(**fitted | others.get(kind, {})))
    return tuple(found)


def from_version_1(old: Contents, method: type | None) -> Contents:
    """Version 1 kept each state as a dict, and each `Encoding` as a tuple."""
    schema, model = dict(old["schema"]), None
    if "regression" in schema:
        model = {"name": "Regression", "options": schema.pop("regression")}
        schema |= {part: [*map(_encoding, schema[part])] for part in ("features", "shared")}
        schema |= {"target": _encoding(schema["target"]), "zoned": schema.get("zoned", {})}
    changed = {
        "method": {"name": old["method"], "options": old["options"], "custom": old["custom"]},
        "model": model,
        "schema": schema,
        "state": _state(old["state"], method or object, old["options"]),
    }
    return {"ranges": {}, "reference": None} | old | changed


def _encoding(values: tuple) -> Encoding:
    return Encoding(**dict(zip(("name", "kind", "centres", "scale", "levels", "origin"), values)))


def _state(old: Contents, method: type, options: Contents) -> State:
    if issubclass(method, GaussianMethod):
        return _gaussian(old, options["components"])
    if issubclass(method, Grid):
        kept = {name: old[name] for name in ("params", "log_weights", "points", "cells", "edge")}
        tail = {"log_tail": old["log_wide"], "tail_weight": old["wide_weight"]}
        return GridPrior(**kept, **tail, placed_axes=PlacedAxes(**old["frame"]))
    if issubclass(method, Prototypes):
        return PrototypePrior(old["params"], **old["prior"], concentration=old["novelty"])
    if issubclass(method, MAML):
        return Initialisation(old["params"], old["weights"], old.get("units", {}))
    if issubclass(method, Encoder):
        fixed = {name: old[name] for name in ("params", "units", "centre", "spread")}
        weights = {k.replace("novelty", "concentration"): old[k] for k in old if k not in fixed}
        return EncoderState(weights=weights, **fixed)
    return old  # a user's own method


def _gaussian(old: Contents, components: int) -> GaussianPrior:
    """One axis held each draw's components in turn, and then the tails."""
    flat, n_tails = Gaussians(old["log_weights"], old["mean"], old["root"]), old["wide"].sum()
    n = len(flat.mean) - n_tails
    components = n if n_tails < 2 else components  # only a prior with two tails had several draws
    body = jax.tree.map(lambda x: x[:n].reshape(n // components, components, *x.shape[1:]), flat)
    draws = old["component_params"][:n:components] if "component_params" in old else None
    kind = WrittenPrior if "written" in old else GaussianPrior
    return kind(old["params"], body, take(flat, slice(n, None)), draws)
