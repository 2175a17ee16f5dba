"""Five-way Omniglot: Prototypes against MAML, Reptile and VERSA at about equal CPU time.

Each run is kept in the results folder, and the table covers all the runs there.
"""

import json
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import metabayes_jax as mb
from metabayes_jax import baselines
from metabayes_jax.runtime.files import write_atomically

from .. import common
from ..resources import turn_off_disk_cache
from . import data
from .network import LAYERS, Classifier

WAYS, SHOTS, QUERIES = 5, (1, 5), 8  # the last two for each class
_BLOCK = 64  # episodes scored at once, since MAML keeps a whole network for each
_VALIDATION_BLOCKS, _TEST_BLOCKS = 1, 16
_SLOW_TEST_BLOCKS = 4  # for methods that take gradient steps on every episode
_BINS = 15


class Contender(NamedTuple):
    """A method and its settings, from short trials on the validation alphabets.

    Attributes:
        ways: Classes in a training task, which has `shots` rows and one query for each.
        test_steps: Inner steps at test time, of which validation episodes choose one.
    """

    kind: Any
    steps: int
    rate: float
    ways: int
    shots: int
    options: dict[str, Any]
    test_steps: tuple[int, ...] = ()
    linear: bool = True


_MAML = {"adapt": "*", "tasks_per_step": 4}
_REPTILE = {"adapt": "*", "rate": 0.1, "inner_steps": 3}
CONTENDERS = {
    "Prototypes": Contender(mb.Prototypes, 1500, 0.006, 48, 1, {}, linear=False),
    "VERSA": Contender(baselines.VERSA, 1300, 0.006, 48, 1, {"width": 128, "draws": 4}),
    "MAML": Contender(baselines.MAML, 1400, 0.004, 5, 1, _MAML, test_steps=(1, 3)),
    "Reptile": Contender(baselines.Reptile, 1700, 0.004, 5, 5, _REPTILE, test_steps=(3, 10)),
}


def _optimizer(rate: float, steps: int) -> optax.GradientTransformation:
    warm = max(steps // 50, 1)
    rise, fall = optax.linear_schedule(0, rate, warm), optax.linear_schedule(rate, 0, steps)
    schedule = optax.join_schedules([rise, fall], [warm])
    return optax.contrib.muon(schedule, beta=0.9, consistent_rms=0.2, weight_decay=0.05)


def fit(contender: Contender, images: np.ndarray, seed: int, layers: Any = LAYERS) -> mb.Prior:
    kind, steps, rate, ways, shots, options, *_ = contender
    shared = {"shots": ways * shots, "queries": ways, "tasks_per_step": 1}
    method = kind(optimizer=_optimizer(rate, steps), **shared | options)
    sampler = partial(data.sample, jnp.asarray(images), ways, shots + 1)
    model = Classifier(ways, contender.linear, layers)
    return mb.fit(model, sampler, method=method, steps=steps, seed=seed)


def score(prior: mb.Prior, images: np.ndarray, shots: int, blocks: int) -> dict[str, float]:
    """Score the first episodes of one fixed sequence. A query image is classified on its own."""
    frames, cut = [], WAYS * shots
    for block in range(blocks):
        tasks = data.episodes(images, _BLOCK, WAYS, shots + QUERIES, seed=block)
        support = mb.Tasks.from_arrays(**{k: v[:, :cut] for k, v in tasks.items()})
        query = mb.Tasks.from_arrays(**{k: v[:, cut:] for k, v in tasks.items()})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mb.MetaBayesWarning)  # divergence shows in the scores
            frames.append(prior.adapt(support).predict(query).assign(label=query.columns["label"]))
    found = pd.concat(frames)
    probs = found.filter(regex=r"^p_\d").to_numpy()
    right, confidence = probs.argmax(axis=1) == found["label"].to_numpy(), probs.max(axis=1)
    by_episode = right.reshape(-1, WAYS * QUERIES).mean(axis=1)
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return {
        "accuracy": 100 * by_episode.mean(),
        "accuracy_se": 100 * by_episode.std(ddof=1) / len(by_episode) ** 0.5,
        "log_loss": -found["log_prob"].mean(),
        "calibration_error": np.abs(np.bincount(bins, right - confidence)).sum() / len(right),
    }


def run(
    contender: Contender, images: dict[str, np.ndarray], seed: int, quick: bool
) -> list[dict[str, Any]]:
    started = time.process_time()
    prior = fit(contender, images["train"], seed, ((4, 8, 4),) if quick else LAYERS)
    facts = {"steps": contender.steps, "seconds": time.process_time() - started}
    scores = []
    for shots in SHOTS[:1] if quick else SHOTS:
        priors = {k: baselines.with_test_steps(prior, k) for k in contender.test_steps}
        chosen = contender.test_steps[0] if priors else None
        if len(priors) > 1 and not quick:
            tried = {
                k: score(p, images["val"], shots, _VALIDATION_BLOCKS) for k, p in priors.items()
            }
            chosen = max(tried, key=lambda k: tried[k]["accuracy"])
        best = prior if chosen is None else priors[chosen]
        blocks = 1 if quick else _SLOW_TEST_BLOCKS if priors else _TEST_BLOCKS
        found = score(best, images["test"], shots, blocks)
        scores.append({"shots": shots, **found, "test_steps": chosen, **facts})
    return scores


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = common.parser("omniglot", __doc__)
    parser.add_argument("--data", type=Path, help="an npz file, or the folder of the official two")
    parser.add_argument("--methods", nargs="+", choices=list(CONTENDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--budget", type=float, default=1.0, help="a factor on the training steps")
    arguments = parser.parse_args(argv)
    quick = arguments.quick
    if arguments.data is None and not quick:
        parser.error("Give --data. Only --quick can do without, on generated images.")
    if not arguments.budget > 0:
        parser.error("--budget must be positive.")
    try:
        images = data.scribbles(16) if arguments.data is None else data.read(arguments.data)
    except mb.DataError as error:
        parser.error(str(error))
    out = arguments.out / "quick" if quick else arguments.out
    (out / "runs").mkdir(parents=True, exist_ok=True)
    for name in arguments.methods or (["Prototypes"] if quick else CONTENDERS):
        contender = CONTENDERS[name]
        steps = max(round(arguments.budget * (40 if quick else contender.steps)), 1)
        contender = contender._replace(steps=steps, ways=WAYS if quick else contender.ways)
        for seed in arguments.seeds:
            print(f"Running {name} with seed {seed}", flush=True)
            scores = [{"method": name} | found for found in run(contender, images, seed, quick)]
            write_atomically(
                out / "runs" / f"{name}-{steps}-{seed}.json", json.dumps(scores).encode()
            )
    runs = [row for path in sorted(out.glob("runs/*.json")) for row in json.loads(path.read_text())]
    groups = pd.DataFrame(runs).astype({"test_steps": float}).groupby(["method", "steps", "shots"])
    table = groups.mean().assign(seeds=groups.size())
    common.publish(table, "Omniglot, 5-way", out / "scores.csv", digits=4)
    return table


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
