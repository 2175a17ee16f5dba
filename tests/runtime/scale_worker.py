"""Small fits that the scale tests repeat on other devices, in other processes, and after a kill.

python tests/runtime/scale_worker.py FOLDER devices
python tests/runtime/scale_worker.py FOLDER process INDEX PORT NAME,NAME
python tests/runtime/scale_worker.py FOLDER killed
"""

import os
import signal
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.experimental import multihost_utils

import metabayes_jax as mb
from metabayes_jax.data.steps import Steps
from metabayes_jax.data.table import Table
from metabayes_jax.runtime import devices, loop

TASKS, FIRST_PROCESS = 23, 9  # neither count divides by 2 or 4


def table():
    """The first process sees no "c", and the second neither "a" nor the first dates."""
    random = np.random.default_rng(0)
    task = np.repeat(np.arange(TASKS), random.integers(5, 9, TASKS))
    x, late = random.normal(size=len(task)), task >= FIRST_PROCESS
    a, b = random.normal(size=(2, TASKS))
    frame = pd.DataFrame({"task": task, "x": x, "y": random.normal(a[task] + b[task] * x, 0.7)})
    frame["kind"] = np.array(["a", "b", "c"])[late + random.integers(2, size=len(task))]
    days = 9 * late + random.integers(30, size=len(task))
    return frame.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D"))


def line(x, y=None):
    a = numpyro.sample("a", dist.Normal(0.0, 2.0))
    b = numpyro.sample("b", dist.Normal(0.0, 2.0))
    numpyro.sample("y", dist.Normal(a + b * x, 0.7), obs=y)


AXIS = np.linspace(-5, 5, 41)
TABULAR = mb.Regression("y", "x", shared=["kind", "day"], noise="shared")
SPREAD = {
    "Grid": (line, mb.Grid({"a": AXIS, "b": AXIS}, calibrate=False, steps=60)),
    "Conjugate": (TABULAR, mb.Conjugate()),
    "Variational": (line, mb.Variational(calibrate=False)),
    "MAML": (line, mb.baselines.MAML(rate=0.05, shots=3, tasks_per_step=7, steps=250)),
}
CASES = SPREAD | {"Laplace": (line, mb.Laplace(calibrate=False))}

CURVES = mb.Curves("y", groups="kind")


def fit(name, frame, **options):
    if name == "Curves":
        return mb.fit(CURVES, frame, task="task", time="day", **options)
    model, method = CASES[name]
    return mb.fit(model, frame, task="task", method=method, **options)


def answer(prior):
    """Everything that was learned, and the objective on the way there."""
    leaves = [*jax.tree.leaves(prior._learned.state), prior.info["tasks"], prior.info["objective"]]
    return np.concatenate([np.ravel(leaf) for leaf in leaves]).astype(float)


def predictions(prior):
    return prior.adapt(table()).predict(table(), level=None)[["mean", "sd"]].to_numpy()


def streamed(prior):
    """Long tasks, updated from their statistics; and quantiles at many rows."""
    rows = table().assign(task=lambda f: f.task % 2, day=lambda f: f.day.max())
    with warnings.catch_warnings():  # each is made of many tasks, and so is noisier than any
        warnings.filterwarnings("ignore", ".*conflict with the prior")
        posterior = prior.adapt(rows[:1]).update(rows[1:])
    return posterior.predict(pd.concat([rows] * 2))["upper"].to_numpy()


@contextmanager
def stopping(stop):
    """Write a checkpoint at every chance, and call `stop` after the second."""
    save, saved = loop._save, []

    def save_and_stop(*arguments):
        saved.append(save(*arguments))
        if len(saved) == 2:
            stop()

    with mock.patch.multiple(loop, CHECKPOINT_SECONDS=0.0, _save=save_and_stop):
        yield


def interrupt(name, frame, checkpoint):
    with suppress(KeyboardInterrupt), stopping(lambda: signal.default_int_handler(0, None)):
        fit(name, frame, checkpoint=checkpoint)
        raise AssertionError(f"{name} ended before its second checkpoint")


def alone(frame, index):
    """The first process works by itself, then the second has bad rows, then both fit."""
    model, results = mb.Regression("y"), {}
    multihost_utils.sync_global_devices("started")
    if not index:
        try:
            with mock.patch.object(devices, "PATIENCE_SECONDS", 1):
                mb.fit(model, frame)
        except mb.ModelError as error:
            results["refusal"] = str(error)
        results["tasks alone"] = mb.fit(model, frame, joint=False).info["tasks"]
        scores = mb.evaluate(model, frame, shots=1, folds=2, methods=["MetaBayes"])
        results["tasks scored"] = scores.tasks[0]
    multihost_utils.sync_global_devices("done alone")
    try:
        mb.fit(model, frame.assign(y=np.inf) if index else frame)
    except mb.DataError as error:
        results["error"] = str(error)
    return results | {"tasks": mb.fit(model, frame).info["tasks"]}


def time_steps(tasks):
    """The step of each of four tables, whose first task alone would give another."""
    weekdays, months = (
        pd.bdate_range("2024", periods=30),
        pd.date_range("2024", periods=9, freq="ME"),
    )
    found = []
    for times in [
        (np.arange(0, 8, 2), np.arange(20)),
        (np.arange(5.0), np.array([0, 0.37, 2.9])),
        (weekdays[::5], weekdays),
        (months[:1], months),
    ]:
        rows = pd.concat([pd.DataFrame({"task": i, "t": times[i]}) for i in tasks])
        with devices.jointly(True):
            found.append(repr(Steps.of(Table.of(rows, "task"), "t")))
    return found


def main(folder, role, index="0", port=None, names="Grid,Conjugate,Variational,MAML,Curves"):
    frame, checkpoint, results = table(), Path(folder, "checkpoint"), {}
    if role == "killed":
        with stopping(lambda: os.kill(os.getpid(), signal.SIGKILL)):
            fit("MAML", frame, checkpoint=checkpoint)
    jax.config.update("jax_num_cpu_devices", 4 if role == "devices" else 1)
    if role == "process":
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        frame = frame[(frame["task"] >= FIRST_PROCESS) == int(index)]
    for name in names.split(","):
        if name == "alone":
            results |= alone(frame, int(index)) | {"steps": time_steps([int(index)])}
            continue
        if name == "Curves":
            results[name] = predictions(fit(name, frame))
            continue
        interrupt(name, frame, checkpoint)
        prior = fit(name, frame, checkpoint=checkpoint)
        results[name] = answer(prior)
        if name == "Conjugate":
            results["predictions"], results["streamed"] = predictions(prior), streamed(prior)
    np.savez(Path(folder, f"{index}.npz"), devices=jax.device_count(), **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
