"""Record what a release saves, predicts and exports, or replay the record with today's code.

    python tests/samples/record.py write FOLDER           with the release on the path
    python tests/samples/record.py replay FOLDER NAME...  prints today's results as JSON

A record is never written again: its files stand for those that users hold.
"""

import inspect
import json
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import typer

import metabayes_jax as mb
from metabayes_jax.cli.app import app
from metabayes_jax.protocol.method import Method


def decay(x, size=None):
    start = numpyro.sample("start", dist.LogNormal(1.0, 1.0))
    rate = numpyro.sample("rate", dist.Normal(0.0, 1.0))
    shape = numpyro.param("shape", 5.0, constraint=dist.constraints.positive)
    numpyro.sample("size", dist.Gamma(shape, shape / (start * jnp.exp(rate * x))), obs=size)


def two_kinds(y=None):
    kind = numpyro.sample("kind", dist.Bernoulli(0.5))
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))
    numpyro.sample("y", dist.Normal(level, 0.5 + kind), obs=y)


def clusters(x, event=None):
    features = numpyro.deterministic("features", x[:, None] * numpyro.param("mix", np.ones(2)))
    centres = numpyro.sample("centres", dist.Normal(0.0, 1.0).expand([2, 2]))
    logits = features @ centres.T - (centres**2).sum(axis=1) / 2
    numpyro.sample("event", dist.Categorical(logits=logits), obs=event)


LINE = mb.Regression("y", ["x"], noise="shared")
SMALL = {"steps": 20, "shots": 3, "queries": 3, "tasks_per_step": 4}
DESCENTS = ["MAML", "FOMAML", "Reptile", "MetaSGD", "AlphaMAML", "MAMLPlusPlus", "CAVIA"]
DESCENTS += ["BiasTransformation", "Amortised", "PLATIPUS"]
CASES = {
    "normal": (mb.Regression("y", ["x"]), None),
    "student_t": (mb.Regression("y", shared=["x"], family="student_t"), None),
    "bernoulli": (mb.Regression("answer", shared=["x"], family="bernoulli"), None),
    "binomial": (mb.Regression("hits", family="binomial", trials="tries"), None),
    "poisson": (mb.Regression("count", ["x"], family="poisson", offset="exposure"), None),
    "negative_binomial": (mb.Regression("count", family="negative_binomial"), None),
    "mixture": (LINE, mb.Conjugate(components=2, calibrate=False)),
    "learned_features": (mb.Regression("y", ["x"], hidden=(4,)), mb.Conjugate(steps=50)),
    "dates_and_categories": (
        mb.Regression("y", ["day"], shared=["colour", "zoned"], noise="shared"),
        None,
    ),
    "function": (decay, None),
    "Laplace": (LINE, mb.Laplace(calibrate=False)),
    "Variational": (LINE, mb.Variational(calibrate=False, inner_steps=30, steps=5)),
    "Grid": (LINE, mb.Grid(points=15)),
    "discrete": (two_kinds, mb.Grid({"level": np.linspace(-6, 8, 57)}, rule="mirror")),
    "Prototypes": (clusters, mb.Prototypes(**SMALL)),
    **{name: (LINE, getattr(mb.baselines, name)(**SMALL)) for name in DESCENTS},
    **{
        name: (LINE, getattr(mb.baselines, name)(width=8, **SMALL))
        for name in ("VERSA", "Recurrent", "Attentive")
    },
}


def simulate():
    random, task = np.random.default_rng(0), np.repeat(np.arange(14), 8)
    level, slope = random.normal([[1], [-0.5]], [[0.7], [0.3]], (2, 14))[:, task]
    x, exposure = random.uniform(-1, 1, (2, len(task))).round(3)
    line = level + slope * x
    chance, tries = 1 / (1 + np.exp(1 - line)), random.integers(5, 30, len(task))
    event = random.binomial(1, chance)
    days = pd.to_timedelta(random.integers(0, 400, (2, len(task))).ravel(), "D")
    day, zoned = np.split((pd.Timestamp("2024-01-01") + days).to_numpy(), 2)
    return pd.DataFrame(
        {
            "shop": [f"s{i}" for i in task],
            "x": x,
            "y": random.normal(line, 0.5).round(3),
            "size": random.gamma(8, np.exp(line) / 8).round(3),
            "event": event,
            "answer": np.where(event, "yes", "no"),
            "tries": tries,
            "hits": random.binomial(tries, chance),
            "exposure": exposure,
            "count": random.poisson(np.exp(1 + line + exposure)),
            "colour": random.choice(["red", "green", "blue"], len(task)),
            "day": day,
            "zoned": pd.DatetimeIndex(zoned, tz="UTC"),
        }
    )


def split(folder):
    """The training rows, and the first and last rows of two other tasks."""
    rows = pd.read_csv(folder / "rows.csv", parse_dates=["day", "zoned"])
    new = rows[96:].groupby("shop")
    return rows[:96], new.head(3), new.tail(2)


def results(folder, name):
    model = CASES[name][0]
    own = None if isinstance(model, mb.Regression) else model
    found = {}
    for kind in ("prior", "posterior"):
        loaded = mb.load(folder / f"{name}-{kind}.safetensors", model=own)
        found[kind] = loaded.predict(split(folder)[2]).to_dict("list")
    return found


def parameters(function):
    """Each argument's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def interface():
    """Every public name with its arguments, and every command with its flags."""
    found = {"Method": Method}
    for prefix, module in [
        ("", mb),
        *((f"{k}.", getattr(mb, k)) for k in ("baselines", "kernels", "plots")),
    ]:
        found |= {prefix + name: getattr(module, name) for name in module.__all__}
    for name in ("Prior", "Posterior", "Tasks", "Method"):
        members = (k for k in dir(found[name]) if not k.startswith("_"))
        found |= {f"{name}.{k}": getattr(found[name], k) for k in members}
    bare = (Exception, mb.Prior, mb.Posterior)  # which users do not construct
    names = {
        name: parameters(value)
        if callable(value) and not (isinstance(value, type) and issubclass(value, bare))
        else []
        for name, value in found.items()
    }
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        names[f"metabayes {name}".strip()] = [
            [
                flag,
                "KEYWORD_ONLY" if flag.startswith("-") else "POSITIONAL_ONLY",
                None if p.required else str(p.default),
            ]
            for p in command.params
            for flag in p.opts
        ]
    return names


def write(folder):
    simulate().to_csv(folder / "rows.csv", index=False)
    history, given, _ = split(folder)
    for name, (model, method) in CASES.items():
        prior = mb.fit(model, history, task="shop", method=method)
        prior.save(folder / f"{name}-prior.safetensors")
        prior.adapt(given).save(folder / f"{name}-posterior.safetensors")
    predictions = {name: results(folder, name) for name in CASES}
    for file, record in (("predictions", predictions), ("interface", interface())):
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
        (folder / f"{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mb.MetaBayesWarning)
    action, path, *chosen = sys.argv[1:]
    if action == "write":
        write(Path(path))
    else:
        print(json.dumps({name: results(Path(path), name) for name in chosen}))
