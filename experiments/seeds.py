"""The body fat study's fit under 64 seeds: one compiled call of a learner, and a loop of `fit`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from faraway.datasets import fat

import metabayes_jax as mb

from . import common
from .bodyfat import AXES, Split, flat
from .resources import seconds, turn_off_disk_cache
from .sinusoid.contenders import network
from .sinusoid.protocols import PROTOCOLS, QUERIES, SHOTS


def _twice(work: Callable[[], object]) -> list[float]:
    """CPU seconds with compilation, and without."""
    return [seconds(lambda: jax.block_until_ready(work())) for _ in range(2)]


def _compared(model: Any, data: Any, method: mb.Method, seeds: int) -> dict[str, float]:
    init, step, _ = mb.learner(model, data, method=method)

    def run(key: jax.Array) -> jax.Array:
        return jax.lax.scan(step, init(key), jax.random.split(key, method.steps or 1))[1]

    keys = jax.vmap(jax.random.key)(np.arange(seeds))
    mapped, single = jax.jit(jax.vmap(run)), jax.jit(run)
    taken = _twice(lambda: mapped(keys))
    taken += _twice(lambda: [mb.fit(model, data, method=method, seed=i) for i in range(seeds)])
    apart = np.stack([single(key) for key in keys])
    error = np.abs(mapped(keys) - apart).max() / np.abs(apart).max()
    names = "vmap, first", "vmap, again", "fit, first", "fit, again"
    return dict(zip(names, taken)) | {"relative difference": error}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    arguments = common.parser("seeds", __doc__).parse_args(argv)
    men, seeds = Split.draw(fat.load()[["abdom", "siri"]], 0).train, 2 if arguments.quick else 64
    waves = PROTOCOLS["maml"].training(0, SHOTS + QUERIES)
    mirror = mb.Grid(AXES, rule="mirror", calibrate=False, steps=100)
    maml = mb.baselines.MAML(rate=0.01, steps=500)
    with jax.enable_x64(True):
        rows = {"body fat, mirror": _compared(flat, men, mirror, seeds)}
    rows["sinusoids, MAML"] = _compared(network, waves, maml, seeds)
    table = pd.DataFrame(rows).T
    common.publish(table, f"CPU seconds for {seeds} seeds", arguments.out / "seeds.csv", digits=6)
    return table


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
