"""Priors and posteriors as one safetensors file: arrays, and a JSON description of the rest."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy

from ..baselines import METHODS as BASELINES
from ..errors import DataError, ModelError, listing, warn
from ..methods.base import Method
from ..methods.gaussian.conjugate import Conjugate
from ..methods.gaussian.laplace import Laplace
from ..methods.gaussian.variational import Variational
from ..methods.grid.method import Grid
from ..methods.process.method import GaussianProcess
from ..methods.prototypes import Prototypes
from ..model.function import as_model
from ..model.protocol import Model, ModelLike, saved_fields
from ..model.rules import reference_values, signature
from ..predictive.learned import Learned
from ..runtime.devices import precision
from ..runtime.files import write_atomically
from ..tabular.curves import Curves
from ..tabular.regression import Regression
from .migrations import OUTDATED, from_version_1, from_version_2
from .values import UnsavableError, is_savable, pack, unpack

Record = dict[str, Any]  # named values of the kinds that `pack` takes

FORMAT, VERSION = "metabayes-jax", 3

# A file names its method and its model, and never picks other code than these.
_METHODS: dict[str, type[Method]] = {
    kind.__name__: kind
    for kind in (Conjugate, GaussianProcess, Grid, Laplace, Prototypes, Variational, *BASELINES)
}
_MODELS: dict[str, type[Model]] = {"Curves": Curves, "Regression": Regression}


def write(path: str | os.PathLike[str], learned: Learned, posterior: Record | None = None) -> None:
    arrays: dict[str, np.ndarray] = {}
    contents = {
        "method": _describe(learned.method),
        "model": as_model(learned.schema.model).describe(),
        "schema": saved_fields(learned.schema),
        "signature": signature(learned.program),
        "state": learned.state,
        "task": learned.task,
        "info": learned.info,
        "ranges": learned.ranges,
        "reference": learned.reference,
        "steps": learned.steps,
        "posterior": posterior,
    }
    try:
        text = json.dumps(pack(contents, arrays))
    except UnsavableError as error:
        raise DataError(f"Cannot save {error}. Use text or numbers as ids and names.") from None
    metadata = {"format": FORMAT, "version": str(VERSION), "contents": text}
    metadata["checksum"] = _checksum(text, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read(
    path: str | os.PathLike[str], model: ModelLike | None, method: Method | None
) -> tuple[Learned, Record | None]:
    version, contents = _open(path)
    if version == 1:
        kind = _METHODS.get(contents["method"]) if method is None else type(method)
        contents = from_version_1(contents, kind)
    elif version == 2:
        contents = from_version_2(contents)
    method = _method(contents["method"], method)
    schema = _model(contents["model"], model).restore(contents["schema"])
    try:
        with precision(method.precision):
            program = schema.program()
    except ModelError as error:
        raise ModelError(
            f"{path} belongs to another model, which takes {listing(schema.sources)}. {error}"
        ) from None
    saved, found = contents["signature"], signature(program)
    for name in saved | found:
        if saved.get(name) != found.get(name):
            raise ModelError(
                f"{path} belongs to another model: site {name!r} is {saved.get(name, 'absent')} "
                f"in the file but {found.get(name, 'absent')} in this model."
            )
    if list(saved) != list(found):
        raise ModelError(f"{path} belongs to another model, with sites in the order {list(saved)}.")
    kept = {name: contents[name] for name in ("state", "info", "task", "ranges", "reference")}
    learned = Learned(method, program, schema=schema, steps=contents.get("steps"), **kept)
    if (reference := learned.reference) is not None:
        with precision(method.precision):
            now = reference_values(program, learned.params)
        if now is None or not np.allclose(now, reference, rtol=1e-3, atol=1e-3, equal_nan=True):
            warn(
                f"The model no longer computes what it did when {path} was fitted, so results "
                "will be wrong. Restore the function, or fit again."
            )
    return learned, contents["posterior"]


def _open(path: str | os.PathLike[str]) -> tuple[int, Record]:
    with open(path, "rb"):  # names a missing file or a folder better than safetensors does
        pass
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise DataError(f"{path} is a safetensors file, but not a prior or posterior.")
            if metadata.get("version") not in [*map(str, range(1, VERSION + 1))]:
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
    version = int(metadata["version"])
    return version, unpack(json.loads(text), arrays, OUTDATED.get(version, ()))


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}{arrays[name].dtype}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _describe(method: Method) -> Record:
    """A method by its class and options. `custom` names those that cannot be saved."""
    fields = [(f, getattr(method, f.name)) for f in dataclasses.fields(method)]
    return {
        "name": type(method).__name__,
        "options": {f.name: value for f, value in fields if is_savable(value)},
        "custom": [
            f.name for f, value in fields if not is_savable(value) and value is not f.default
        ],
    }


def _method(saved: Record, given: Method | None) -> Method:
    name = saved["name"]
    if given is not None:
        if type(given).__name__ != name:
            raise ModelError(f"The file was fitted with {name}, not {type(given).__name__}.")
        return given
    if (kind := _METHODS.get(name)) is None or saved["custom"]:
        custom = " and ".join(saved["custom"]) or "method"
        raise ModelError(
            f"The file was fitted with a custom {custom}. Pass the same {name} as method=."
        )
    return kind(**saved["options"])


def _model(saved: Record | None, given: ModelLike | None) -> Model:
    kind = saved and _MODELS.get(saved["name"])
    if saved and kind and given is None:
        return kind(**saved["options"])
    if given is None or (saved is None and as_model(given).describe() is not None):
        raise ModelError(
            "The file was fitted on a model of your own. Pass that function or object as model= "
            "(--model on the command line)."
        )
    if saved and as_model(given).describe() != saved:
        shown = kind(**saved["options"]) if kind else saved
        raise ModelError(f"The file belongs to another model: {shown}.")
    return as_model(given)
