"""The default MAML against the best of a grid of its settings, which validation tasks choose."""

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

import metabayes_jax as mb
from metabayes_jax.baselines import MAML, with_test_steps

from .. import common
from .contenders import network
from .protocols import PROTOCOLS, QUERIES, SHOTS, Protocol

FAMILIES = {
    "sinusoids": PROTOCOLS["maml"],
    "damped waves": Protocol("Damped waves", 0, frequency=0.5, damping=0.3, noise=0.1),
}
_GRID = {"steps": (8000, 64_000), "inner_steps": (1, 3, 10), "learning_rate": (1e-3, 3e-3, 1e-2)}
_TEST_STEPS = (1, 3, 10, 30, 100)
_SEEDS, _TASKS, _ROWS = {"validation": 101, "test": 102}, 4000, SHOTS + 20


def _errors(family: Protocol, prior: mb.Prior) -> dict[str, float]:
    found = {}
    for name, seed in _SEEDS.items():
        arrays = family.arrays(seed, _TASKS, _ROWS)
        given = mb.Tasks.from_arrays(x=arrays["x"][:, :SHOTS], y=arrays["y"][:, :SHOTS])
        with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
            posterior = prior.adapt(given)  # a task that diverges stays at the start
        mean = posterior.predict(mb.Tasks.from_arrays(x=arrays["x"][:, SHOTS:]), level=None)["mean"]
        found[name] = ((mean - arrays["y"][:, SHOTS:].ravel()) ** 2).mean()
    return found


def _scores(family: Protocol, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """With `steps`, at each number of test steps."""
    started = time.process_time()
    try:
        prior = mb.fit(network, family.training(0, SHOTS + QUERIES), method=MAML(**options))
    except mb.ModelError:  # it diverged
        yield options | {"validation": float("inf")}
        return
    seconds = time.process_time() - started
    for each in [with_test_steps(prior, k) for k in _TEST_STEPS] if options else [prior]:
        settings = {name: getattr(each.method, name) for name in (*_GRID, "test_steps")}
        yield settings | _errors(family, each) | {"seconds": seconds}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    arguments = common.parser("sinusoid.defaults", __doc__).parse_args(argv)
    grid = [dict(zip(_GRID, values)) for values in product(*_GRID.values())]
    rows = {}
    for name in FAMILIES:

        def scores(options: dict[str, Any], name: str = name) -> pd.DataFrame:
            label = "-".join(map(str, [name, *options.values()]))
            return common.kept(arguments.out, label, partial(_scores, FAMILIES[name], options))

        rows[name, "default"] = scores({}).iloc[0]
        tried = pd.concat(map(scores, grid[:1] if arguments.quick else grid), ignore_index=True)
        rows[name, "tuned"] = tried.loc[tried["validation"].idxmin()]
    table = pd.DataFrame(rows).T
    common.publish(table, "Mean squared error at 5 shots", arguments.out / "defaults.csv")
    return table


if __name__ == "__main__":
    main()
