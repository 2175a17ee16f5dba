"""Record what a release saves, predicts and exports, or replay the record with today's code.

    python tests/samples/record.py write FOLDER NAME...       with the release on the path
    python tests/samples/record.py replay FOLDER/NAME...      prints today's results as JSON
    python tests/samples/record.py correct FOLDER/NAME WHY    where the release's were wrong

A case is never written again: its files stand for those that users hold.
"""

import inspect
import json
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import typer

import metabayes_jax as mb
from metabayes_jax.cli.app import app
from metabayes_jax.extend import Adapted, Advance, Atoms, Method, run

ROWS = Path(__file__).parent / "v1" / "rows.csv"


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


def logistic_level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Logistic(0.0, 1.0)), 1.0), obs=y)


def cosines(x, y=None):
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(33), 0.3))
    numpyro.sample("y", dist.Normal(jnp.cos(x[:, None] * jnp.arange(33)) @ weights, 0.5), obs=y)


@dataclass(frozen=True, kw_only=True)
class Levels(Method):
    """A user's method, as the first release's manual said to write one. It takes EM steps."""

    def fit(self, program, training):
        state = {"params": training.params, "mean": np.linspace(-4, 6, 41)[:, None]}
        rows = training.tasks.padded(np.arange(len(training.tasks)), training.tasks.sizes.max())

        def advance(log_weights, done, left):
            infer = partial(self.infer, program, state | {"log_weights": log_weights}, key=None)
            found = jax.jit(jax.vmap(infer))(rows)
            mean = jax.nn.logsumexp(found.belief["log_weights"], axis=0)
            return Advance(jax.nn.log_softmax(mean), found.log_evidence.sum())

        result = run(advance, np.full(41, -np.log(41)), 2, training)
        return state | {"log_weights": result.carry}, result.info()

    def infer(self, program, state, rows, key):
        def log_likelihood(z):
            return program.log_likelihood(program.values(z, state["params"]), rows).sum()

        joint = state["log_weights"] + jax.vmap(log_likelihood)(state["mean"])
        return Adapted({"log_weights": jax.nn.log_softmax(joint)}, jax.nn.logsumexp(joint))

    def atoms(self, program, state, belief, key):
        values = jax.vmap(program.values, (0, None))(state["mean"], state["params"])
        return Atoms(belief["log_weights"], values)

    def row_cost(self, state):
        return super().row_cost(state) + 1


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
    "calibrated_mixture": (LINE, mb.Conjugate(components=2)),
    "written": (logistic_level, mb.Laplace(steps=0)),
    "diagonal": (cosines, mb.Variational(inner_steps=5, steps=2)),
    "own_method": (logistic_level, Levels()),
    "learned_features": (mb.Regression("y", ["x"], hidden=(4,)), mb.Conjugate(steps=50)),
    "dates_and_categories": (
        mb.Regression("y", ["day"], shared=["colour", "zoned"], noise="shared"),
        None,
    ),
    "curves": (mb.Curves("size", "x", groups="colour", season=365.25), None),
    "serial_counts": (mb.Regression("count", family="poisson", offset="exposure"), None),
    "ratings": (
        mb.Regression(
            "rating",
            shared=["x:colour"],
            family="ordinal",
            weights="weight",
            reference={"colour": "red"},
        ),
        mb.Laplace(calibrate=False),
    ),
    "censored_errors": (
        mb.Regression("y", se="weight", censored="side"),
        mb.Laplace(calibrate=False),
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

# `Curves` with each family, as its target and other options.
FAMILIES = {
    "normal": ("y", {}),
    "student_t": ("y", {}),
    "lognormal": ("size", {}),
    "gamma": ("size", {}),
    "beta": ("share", {}),
    "bernoulli": ("answer", {}),
    "binomial": ("hits", {"trials": "tries"}),
    "ordinal": ("rating", {}),
    "poisson": ("count", {"offset": "exposure"}),
    "negative_binomial": ("count", {}),
    "zero_inflated_poisson": ("sparse", {}),
    "zero_inflated_negative_binomial": ("sparse", {}),
}
CURVES = {
    **{k: mb.Curves(target, family=k, **rest) for k, (target, rest) in FAMILIES.items()},
    "seasons": mb.Curves("size", season=[7, 365.25], transform="log"),
    "weights": mb.Curves("y", weights="weight"),
    "censored_errors": mb.Curves("y", se="weight", censored="side"),
    "features": mb.Curves("size", "x", shared="colour", transform=None),
}
CASES |= {f"curves_{name}": (model, None) for name, model in CURVES.items()}
CASES["curves_kinds"] = (mb.Curves("y", "x"), mb.GaussianProcess(components=2))
CASES["crossed"] = (mb.Regression("y", "x", groups="colour"), None)

ROLES = {f"curves_{name}": {"time": "x"} for name in CURVES} | {
    "curves": {"time": "day", "attributes": "region"},
    "curves_seasons": {"time": "day"},
    "curves_features": {"attributes": "region"},
    "curves_kinds": {"time": "day", "attributes": "region"},
    "crossed": {"attributes": "region"},
    "serial_counts": {"time": "x"},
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


def split():
    """The training rows, and the first and last rows of two other tasks."""
    rows = pd.read_csv(ROWS, parse_dates=["day", "zoned"])
    rows["region"] = np.array(["north", "south"])[pd.factorize(rows["shop"])[0] % 2]
    rows["rating"] = pd.cut(rows["y"], [-9, 0.5, 1.5, 9], labels=["low", "middle", "high"])
    rows["weight"], rows["side"] = rows["tries"] / 20, np.where(rows["y"] < 0, "left", "none")
    rows["share"] = (rows["hits"] + 0.5) / (rows["tries"] + 1)
    rows["sparse"] = rows["count"] * (rows["tries"] % 4 > 0)
    new = rows[96:].groupby("shop")
    return rows[:96], new.head(3), new.tail(2)


def results(folder, name):
    model, method = CASES[name]
    own = {"model": None if isinstance(model, mb.Regression | mb.Curves) else model}
    own |= {"method": method} if isinstance(method, Levels) else {}
    found = {}
    for kind in ("prior", "posterior"):
        loaded = mb.load(folder / f"{name}-{kind}.safetensors", **own)
        found[kind] = loaded.predict(split()[2]).to_dict("list")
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


def write(folder, names):
    if not ROWS.exists():
        simulate().to_csv(ROWS, index=False)
    folder.mkdir(exist_ok=True)
    history, given, _ = split()
    for name in names:
        model, method = CASES[name]
        prior = mb.fit(model, history, task="shop", method=method, **ROLES.get(name, {}))
        prior.save(folder / f"{name}-prior.safetensors")
        prior.adapt(given).save(folder / f"{name}-posterior.safetensors")
    predictions = recorded(folder) | {name: results(folder, name) for name in names}
    for file, record in (("predictions", predictions), ("interface", interface())):
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
        (folder / f"{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def recorded(folder):
    path = folder / "predictions.json"
    return json.loads(path.read_text()) if path.exists() else {}


def expected(folder):
    """The release's predictions, or those that have replaced a wrong one."""
    paths = (folder / "corrected").glob("*.json")
    return recorded(folder) | {p.stem: json.loads(p.read_text())["results"] for p in paths}


def correct(case, why):
    (folder := case.parent / "corrected").mkdir(exist_ok=True)
    found = {"why": why, "results": results(case.parent, case.name)}
    (folder / f"{case.name}.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mb.MetaBayesWarning)
    action, *arguments = sys.argv[1:]
    if action == "write":
        write(Path(arguments[0]), arguments[1:] or CASES)
    elif action == "correct":
        correct(Path(arguments[0]), arguments[1])
    else:
        print(json.dumps({str(p): results(p.parent, p.name) for p in map(Path, arguments)}))
