"""Priors and posteriors as one safetensors file: arrays, and a JSON description of the rest."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import jax
import numpy as np
import pandas as pd
import safetensors.numpy

from ..errors import DataError, ModelError, listing, warn
from ..methods.base import Method
from ..model.independence import reference_values
from ..model.schema import Mapped, Schema
from ..predictive.learned import Learned
from ..runtime.devices import precision
from ..runtime.files import write_atomically
from ..tabular.design import Design, Encoding
from ..tabular.regression import Regression

FORMAT, VERSION = "metabayes-jax", 1

# Values that are kept as text, and how each is read back. Subclasses come first.
_TEXTS: dict[str, tuple[Any, Any]] = {
    "timestamp": ((datetime.datetime, np.datetime64), pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": ((datetime.timedelta, np.timedelta64), pd.Timedelta),
    "uuid": (uuid.UUID, uuid.UUID),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


class _UnsavableError(Exception):
    pass


def write(path: str | os.PathLike[str], learned: Learned, posterior: Any = None) -> None:
    arrays: dict[str, np.ndarray] = {}
    options = {f.name: getattr(learned.method, f.name) for f in dataclasses.fields(learned.method)}
    defaults = {f.name: f.default for f in dataclasses.fields(learned.method)}
    custom = [name for name, value in options.items() if not _savable(value)]
    contents = {
        "method": type(learned.method).__name__,
        "options": {name: value for name, value in options.items() if name not in custom},
        "custom": [name for name in custom if options[name] is not defaults[name]],
        "schema": _describe(learned.schema),
        "signature": learned.program.signature,
        "state": learned.state,
        "task": learned.task,
        "info": learned.info,
        "ranges": learned.ranges,
        "reference": learned.reference,
        "posterior": posterior,
    }
    try:
        text = json.dumps(_pack(contents, arrays))
    except _UnsavableError as error:
        raise DataError(f"Cannot save {error}. Use text or numbers as ids and names.") from None
    metadata = {"format": FORMAT, "version": str(VERSION), "contents": text}
    metadata["checksum"] = _checksum(text, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read(path: str | os.PathLike[str], model: Any, method: Method | None) -> tuple[Learned, Any]:
    contents = _open(path)
    method, schema = _method(contents, method), _schema(contents["schema"], model)
    try:
        with precision(method.precision):
            program = schema.program()
    except ModelError as error:
        raise ModelError(
            f"{path} belongs to another model, which takes {listing(schema.sources)}. {error}"
        ) from None
    saved, found = contents["signature"], program.signature
    for name in saved | found:
        if saved.get(name) != found.get(name):
            raise ModelError(
                f"{path} belongs to another model: site {name!r} is {saved.get(name, 'absent')} "
                f"in the file but {found.get(name, 'absent')} in this model."
            )
    if list(saved) != list(found):
        raise ModelError(f"{path} belongs to another model, with sites in the order {list(saved)}.")
    state, task, info = contents["state"], contents["task"], contents["info"]
    if (reference := contents.get("reference")) is not None:
        with precision(method.precision):
            now = reference_values(program, state["params"])
        if not np.allclose(now, reference, rtol=1e-3, atol=1e-3, equal_nan=True):
            warn(
                f"The model no longer computes what it did when {path} was fitted, so results "
                "will be wrong. Restore the function, or fit again."
            )
    ranges = contents.get("ranges", {})
    learned = Learned(schema, program, method, state, task, info, ranges, reference)
    return learned, contents["posterior"]


def _open(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb"):  # names a missing file or a folder better than safetensors does
        pass
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise DataError(f"{path} is a safetensors file, but not a prior or posterior.")
            if metadata.get("version") != str(VERSION):
                raise DataError(
                    f"{path} has format version {metadata.get('version')}, and this release "
                    f"reads up to {VERSION}. Upgrade metabayes-jax."
                )
            arrays = file.get_tensors()
    except safetensors.SafetensorError as error:
        raise DataError(f"{path} is cut short, or is not a saved prior ({error}).") from None
    text = metadata.get("contents", "")
    if metadata.get("checksum") != _checksum(text, arrays):
        raise DataError(f"{path} is damaged: its checksum does not match. Copy or save it again.")
    return _unpack(json.loads(text), arrays)


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}{arrays[name].dtype}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _method(contents: dict[str, Any], given: Method | None) -> Method:
    name = contents["method"]
    if given is not None:
        if type(given).__name__ != name:
            raise ModelError(f"The file was fitted with {name}, not {type(given).__name__}.")
        return given
    # Only the library's own public methods can be named: a file never picks code to import.
    for module in map(import_module, ("metabayes_jax", "metabayes_jax.baselines")):
        kind = getattr(module, name) if name in module.__all__ else None
        if isinstance(kind, type) and issubclass(kind, Method) and not contents["custom"]:
            return kind(**contents["options"])
    custom = " and ".join(contents["custom"]) or "method"
    raise ModelError(
        f"The file was fitted with a custom {custom}. Pass the same {name} as method=."
    )


def _describe(schema: Schema) -> dict[str, Any]:
    described = {f.name: getattr(schema, f.name) for f in dataclasses.fields(schema)}  # type: ignore[arg-type]
    model = described.pop("model")
    return described | ({"regression": vars(model)} if isinstance(schema, Design) else {})


def _schema(described: dict[str, Any], model: Any) -> Schema:
    if "regression" not in described:
        if not callable(model) or isinstance(model, Regression):
            raise ModelError(
                "The file was fitted on a NumPyro model of your own. Pass that function as "
                "model= (--model on the command line)."
            )
        return Mapped(model, **described)
    regression = Regression(**described["regression"])
    if model is not None and model != regression:
        raise ModelError(f"The file belongs to another model: {regression}.")
    features, shared = ([Encoding(*e) for e in described[k]] for k in ("features", "shared"))
    target = Encoding(*described["target"])
    return Design(
        regression, features, shared, target, described["offset_centre"], described.get("zoned", {})
    )


def _savable(value: Any) -> bool:
    try:
        _pack(value, {})
    except _UnsavableError:
        return False
    return True


def _pack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON in which every object is a tag and its content. Arrays move to `arrays`."""
    if isinstance(value, pd.Index):
        plain = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"
        return {"index": _pack(value.to_numpy() if plain else value.tolist(), arrays)}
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
        return {"dict": [[_pack(k, arrays), _pack(v, arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_pack(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise _UnsavableError(f"a value of type {type(value).__name__}")


def _unpack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    readers: dict[str, Any] = {
        "array": arrays.__getitem__,
        "index": lambda labels: pd.Index(labels, tupleize_cols=False),
        "period": lambda pair: pd.Period(*pair),
        "bytes": bytes.fromhex,
        "dict": dict,
        "tuple": tuple,
    }
    return (readers[tag] if tag in readers else _TEXTS[tag][1])(_unpack(content, arrays))
