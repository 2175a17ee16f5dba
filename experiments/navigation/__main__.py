"""MAML on 2D navigation, against a policy trained on all goals without meta-learning."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from metabayes_jax.runtime.loop import Control

from .. import common
from .learning import Settings, train, update
from .world import Policy, draw_goals, roll_out

UPDATES = 3
RATES = 0.12 * 2.0 ** np.arange(-5, 5)
PUBLISHED = (-40.41, -11.68, -3.33, -3.23)


@partial(jax.jit, static_argnames="settings")
def _returns(policy: Policy, goals: Array, key: Array, rates: Array, settings: Settings) -> Array:
    """The mean return for each goal, before each of the updates that `rates` describes."""

    def adapt(task: tuple[Array, Array]) -> Array:
        goal, keys = task

        def step(policy: Policy, given: tuple[Array, Array]) -> tuple[Policy, Array]:
            key, rate = given
            paths = roll_out(policy, goal, key, settings.paths, settings.horizon)
            return update(policy, paths, rate, settings), paths.mean_return()

        return jax.lax.scan(step, policy, (keys, rates))[1]

    return jax.lax.map(adapt, (goals, jax.random.split(key, (len(goals), len(rates)))))


def tune(policy: Policy, goals: Array, key: Array, settings: Settings) -> np.ndarray:
    """The best size for each update in turn, on validation goals."""
    rates = np.zeros(UPDATES + 1)
    for i in range(UPDATES):
        trials = [np.where(np.arange(len(rates)) == i, rate, rates) for rate in RATES]
        scores = [_returns(policy, goals, key, t, settings)[:, i + 1].mean() for t in trials]
        rates[i] = RATES[np.nanargmax(scores)]
    return rates


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = common.parser("navigation", __doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", type=float, default=Settings.memory, help="1 is unbiased")
    arguments = parser.parse_args(argv)
    settings, validation, test = Settings(memory=arguments.memory), 40, 400
    if arguments.quick:
        settings = replace(settings, steps=100, hidden=(16, 16), outer_rate=1e-2)
        validation = test = 4
    train_key, *keys = jax.random.split(jax.random.key(arguments.seed), 5)
    validation_goals, test_goals = draw_goals(keys[0], validation), draw_goals(keys[1], test)

    rows: dict[str, dict[str, Any]] = {}
    columns = [f"{n} updates" for n in range(UPDATES + 1)]
    for name, rate in (("MAML", settings.rate), ("No meta-learning", 0.0)):
        started = time.process_time()
        policy = train(
            replace(settings, rate=rate), train_key, Control(progress=sys.stderr.isatty())
        )
        seconds = time.process_time() - started
        rates = tune(policy, validation_goals, keys[2], settings)
        returns = np.asarray(_returns(policy, test_goals, keys[3], rates, settings), float)
        rows[name] = dict(zip(columns, returns.mean(axis=0))) | {
            "training CPU s": seconds,
            "update sizes": ", ".join(f"{rate:.3g}" for rate in rates[:UPDATES]),
        }
        rows[f"{name}, standard error"] = dict(zip(columns, returns.std(axis=0) / np.sqrt(test)))
    rows["MAML, published"] = dict(zip(columns, PUBLISHED))
    table = pd.DataFrame.from_dict(rows, orient="index").loc[list(rows)]
    common.publish(table, f"Mean return on {test} new goals", arguments.out / "returns.csv", 2)
    return table


if __name__ == "__main__":
    main()
