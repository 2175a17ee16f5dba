"""Which of twenty models fit unchanged, and whether their intervals hold."""

import time
import warnings
from inspect import signature
from typing import Any

import numpy as np

import metabayes_jax as mb

from .row_latents import covered
from .twenty_models import Example, gaussian_process

_TRAINING, _NEW, _ROWS, _GIVEN = 30, 64, 24, 16


def attempt(example: Example) -> dict[str, Any]:
    """Fit tasks simulated from the written prior, and adapt on the first rows of others."""
    random, started = np.random.default_rng(0), time.process_time()
    (training, _), (new, truth) = (_simulated(example, random, n) for n in (_TRAINING, _NEW))
    given, later = (
        mb.Tasks.from_arrays(**{name: column[:, rows] for name, column in new.items()})
        for rows in (np.s_[:_GIVEN], np.s_[_GIVEN:])
    )
    timed = example.ordered or example.model is gaussian_process
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            tasks = mb.Tasks.from_arrays(**training)
            prior = mb.fit(example.model, tasks, time="t" if timed else None, progress=False)
        except mb.ModelError as error:
            return {"result": str(error)}
        record = _coverage(prior.adapt(given), given, later, truth)
    assert caught is not None
    said = [str(x.message) for x in caught if x.category is mb.MetaBayesWarning]
    seconds = time.process_time() - started
    return {"result": prior.info["method"], **record, "seconds": seconds, "warnings": said}


def _simulated(
    example: Example, random: np.random.Generator, tasks: int
) -> list[dict[str, np.ndarray]]:
    each = zip(*(example.simulate(random, _ROWS) for _ in range(tasks)))
    columns, truth = ({k: np.stack([x[k] for x in parts]) for k in parts[0]} for parts in each)
    return [columns | {"t": np.tile(np.arange(_ROWS), (tasks, 1))}, truth]


def _coverage(
    posterior: mb.Posterior, given: mb.Tasks, later: mb.Tasks, truth: dict[str, np.ndarray]
) -> dict[str, float]:
    """Of 90% intervals: for the tasks' latents, those of each row, and the later targets."""
    inside, found = [], {}
    for name, draws in (sampled := posterior.sample(1000)).items():
        if name in truth:
            low, high = np.quantile(draws, [0.05, 0.95], axis=0)
            inside.append(((low <= truth[name]) & (truth[name] <= high)).ravel())
    found["latents"] = np.concatenate(inside).mean()
    for name in truth.keys() - sampled.keys():
        state = posterior.predict(given, target=name)
        found["row latents"] = covered(state, truth[name][:, :_GIVEN].ravel())
    try:
        predicted = posterior.predict(later, sequential=True)
    except mb.ModelError:  # a factor is no distribution
        return found
    model = posterior.prior.model
    target = next(
        k for k, p in signature(getattr(model, "fn", model)).parameters.items() if p.default is None
    )
    return found | {"targets": covered(predicted, later.columns[target])}
