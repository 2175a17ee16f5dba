"""One run: fit a method on a protocol, choose its settings on validation tasks, and score it."""

import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

import metabayes_jax as mb

from ..resources import peak_megabytes
from . import figures
from .contenders import CONTENDERS, Contender
from .protocols import PROTOCOLS, SHOTS, Protocol

TEST_SHOTS = (5, 10, 20)
_LEVEL = 0.9
# Far from the training seeds. Every run meets the same validation and test tasks.
_VALIDATION_SEED, _TEST_SEED = 10**6, 10**6 + 1


class Job(NamedTuple):
    protocol: str
    method: str
    seed: int
    steps: int | None  # in place of the method's own
    quick: bool

    @property
    def name(self) -> str:
        return "-".join(str(part) for part in self[:4] if part is not None)


def run(job: Job) -> dict[str, Any]:
    protocol = PROTOCOLS[job.protocol]
    contender = CONTENDERS[job.method](protocol)
    lengths = (job.steps,) if job.steps else (50,) if job.quick else contender.steps
    rows = getattr(contender.method, "shots", SHOTS) + getattr(contender.method, "queries", SHOTS)
    with warnings.catch_warnings():
        # Divergence and conflict are part of the comparison, and show in the scores.
        warnings.simplefilter("ignore", mb.MetaBayesWarning)
        data = protocol.table(job.seed) if contender.time else protocol.training(job.seed, rows)
        fits, started = [], time.process_time()
        for steps in lengths:
            options = {"method": contender.method, "time": contender.time, "seed": job.seed}
            fits.append(mb.fit(contender.model, data, steps=steps, **options))
        facts = {"seconds": time.process_time() - started, "megabytes": peak_megabytes()}
        scores, prior = _scores(protocol, contender, fits, job)
        curves = figures.curves(protocol, prior) if job.seed == 0 and not job.steps else {}
    facts |= job._asdict() | {"curve": job.steps is not None, "steps": prior.info["steps"]}
    return {"scores": [facts | score for score in scores], "curves": curves}


def _scores(
    protocol: Protocol, contender: Contender, fits: list[mb.Prior], job: Job
) -> tuple[list[dict[str, Any]], mb.Prior]:
    """Test scores at each number of shots and inner steps, and the best prior at `SHOTS`."""
    n, rows = (16 if job.quick else 1000), max(TEST_SHOTS) + 40
    validation, test = (protocol.arrays(seed, n, rows) for seed in (_VALIDATION_SEED, _TEST_SEED))

    def stepped(prior: mb.Prior, steps: int | None) -> mb.Prior:
        return prior if steps is None else mb.baselines.with_test_steps(prior, steps)

    def error(prior: mb.Prior, shots: int) -> float:
        found = _predict(prior, validation, shots, None)
        return float(np.mean((found["mean"] - found["y"]).to_numpy() ** 2))

    options = contender.test_steps[:1] if job.quick else contender.test_steps
    fit = fits[0]
    if len(fits) > 1:
        fit = min(fits, key=lambda f: min(error(stepped(f, k), SHOTS) for k in options))
    scores, best = [], {}
    for shots in (SHOTS,) if job.steps or job.quick else TEST_SHOTS:
        priors = {k: stepped(fit, k) for k in options}
        tuned = contender.point or len(options) > 1
        errors = {k: error(prior, shots) if tuned else 0.0 for k, prior in priors.items()}
        chosen = min(options, key=errors.__getitem__)
        best[shots] = priors[chosen]
        for k, prior in priors.items():
            found = _predict(prior, test, shots, None if contender.point else _LEVEL)
            if contender.point:
                noise = norm(found["mean"], errors[k] ** 0.5)
                found["lower"], found["upper"] = noise.interval(_LEVEL)
                found["log_prob"] = noise.logpdf(found["y"])
            labels = {"shots": shots, "test_steps": k, "chosen": k == chosen}
            scores.append(labels | _measure(found, n))
    return scores, best[SHOTS]


def _predict(
    prior: mb.Prior, tasks: dict[str, np.ndarray], shots: int, level: float | None
) -> pd.DataFrame:
    support = mb.Tasks.from_arrays(**{k: v[:, :shots] for k, v in tasks.items()})
    query = {k: v[:, max(TEST_SHOTS) :] for k, v in tasks.items()}
    found = prior.adapt(support).predict(mb.Tasks.from_arrays(**query), level=level)
    return found.assign(y=query["y"].ravel())


def _measure(found: pd.DataFrame, n: int) -> dict[str, float]:
    errors = ((found["mean"] - found["y"]) ** 2).to_numpy().reshape(n, -1).mean(axis=1)
    return {
        "mse": float(errors.mean()),
        "mse_se": float(errors.std(ddof=1) / n**0.5),
        "log_loss": -float(found["log_prob"].to_numpy().mean()),
        "coverage": float(found["y"].between(found["lower"], found["upper"]).mean()),
    }
