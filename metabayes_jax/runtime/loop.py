"""The one fitting loop. It owns stopping, failure, progress and checkpoints for all methods."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import PyTree

from ..errors import DataError, ModelError
from .devices import agreed, gather, is_joint
from .files import write_atomically
from .progress import progress_bar

CHECKPOINT_SECONDS = 30.0


class NotFiniteError(ModelError):
    """A search over options takes this for a poor choice of them."""


@dataclass(frozen=True, kw_only=True)
class Control:
    """How a run shows and keeps its progress. `identity` tells its checkpoint from another's."""

    progress: bool = False
    checkpoint: Path | None = None
    identity: str = ""


class Advance(NamedTuple):
    """The result of one or more steps, usually a compiled block of them."""

    carry: PyTree
    objective: Any  # one value for each step taken; higher is better
    converged: bool | np.bool_ | jax.Array = False


class Run(NamedTuple):
    carry: PyTree
    objective: np.ndarray
    converged: bool

    def info(self) -> dict[str, Any]:
        """The entries that every method's `info` has."""
        steps = len(self.objective)
        return {"objective": self.objective, "steps": steps, "converged": self.converged}


def run(
    advance: Callable[[PyTree, int, int], Advance], carry: PyTree, steps: int, control: Control
) -> Run:
    """Call `advance(carry, steps done, steps left)` until it converges or the steps run out.

    `advance` must depend on its arguments alone, so that a resumed fit repeats an unbroken one.
    After each call, all processes take the first one's result.

    Returns:
        The last `carry`, the `objective` at each step, and whether it `converged`. Its `info()`
        gives the last two as `Method.fit` should.

    Raises:
        DataError: The checkpoint cannot be used.
        ModelError: The objective is not finite.
    """
    traces, converged = [np.zeros(0)], False
    if has_checkpoint(control):
        carry, traces[0], converged = _restore(control, carry)
    done = len(traces[0])
    saved = time.monotonic()
    with progress_bar("Fitting", steps, control.progress, done) as bar:
        while done < steps and not converged:
            carry, objective, stop = advance(carry, done, steps - done)
            objective = np.atleast_1d(np.asarray(objective, float))
            carry, objective, converged = agreed((carry, objective, bool(stop)))
            traces.append(objective)
            if not np.isfinite(objective).all():
                step = done + np.argmin(np.isfinite(objective)) + 1
                raise NotFiniteError(
                    f"The objective is not finite at step {step}. Check the model's initial "
                    "values and the scale of the data, or lower the learning rate."
                )
            done, now = done + len(objective), time.monotonic()
            bar.update(len(objective))
            if control.checkpoint and gather(now - saved >= CHECKPOINT_SECONDS)[0]:
                _save(control, Run(carry, np.concatenate(traces), converged))
                saved = now
    return Run(jax.device_get(carry), np.concatenate(traces), converged)


def has_checkpoint(control: Control) -> bool:
    """Whether there is one to resume from. Any other file at its path is refused."""
    if (path := control.checkpoint) is None:
        return False
    usable, found = gather(np.array([path.parent.is_dir() and not path.is_dir(), path.exists()])).T
    if not usable.all():
        raise DataError(f"The checkpoint {path} must be a file in a folder that exists.")
    if found.any() != found.all():
        raise DataError(f"Only some processes see {path}. Put it on a file system they all share.")
    if found.all() and _identity_in(path) != control.identity:
        raise DataError(
            f"{path} is not a checkpoint of this fit: the model, data, method, steps "
            "and seed must all be the same. Delete it, or choose another path."
        )
    return bool(found.all())


def _identity_in(path: Path) -> str | None:
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("checkpoint")
    return None


def _save(control: Control, progress: Run) -> None:
    assert control.checkpoint is not None
    if is_joint() and jax.process_index():
        return
    leaves = jax.device_get(jax.tree.leaves(progress))
    arrays = {str(i): np.array(leaf, order="C") for i, leaf in enumerate(leaves)}
    content = safetensors.numpy.save(arrays, {"checkpoint": control.identity})
    write_atomically(control.checkpoint, content)


def _restore(control: Control, carry: PyTree) -> Run:
    arrays = safetensors.numpy.load_file(str(control.checkpoint))
    leaves = [arrays[str(i)] for i in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(Run(carry, np.zeros(0), False)), leaves)
