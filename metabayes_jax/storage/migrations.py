"""The contents of a file of an earlier format version, as the current one has them."""

from typing import Any

import jax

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
from ..methods.prototypes import PrototypePrior, Prototypes
from ..methods.results import State


def from_version_1(old: dict[str, Any], method: type | None) -> dict[str, Any]:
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


def _encoding(values: tuple[Any, ...]) -> Encoding:
    return Encoding(**dict(zip(("name", "kind", "centres", "scale", "levels", "origin"), values)))


def _state(old: dict[str, Any], method: type, options: dict[str, Any]) -> State:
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


def _gaussian(old: dict[str, Any], components: int) -> GaussianPrior:
    """One axis held each draw's components in turn, and then the tails."""
    flat, n_tails = Gaussians(old["log_weights"], old["mean"], old["root"]), old["wide"].sum()
    n = len(flat.mean) - n_tails
    components = n if n_tails < 2 else components  # only a prior with two tails had several draws
    body = jax.tree.map(lambda x: x[:n].reshape(n // components, components, *x.shape[1:]), flat)
    draws = old["component_params"][:n:components] if "component_params" in old else None
    kind = WrittenPrior if "written" in old else GaussianPrior
    return kind(old["params"], body, take(flat, slice(n, None)), draws)
