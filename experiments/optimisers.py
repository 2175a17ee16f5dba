"""Each optimiser that the library writes for itself, beside SciPy's or Optax's on one problem."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp

import metabayes_jax as mb
from experiments.common import parser, publish
from experiments.speed.mixed import simulate
from experiments.tables.data import NORMAL
from metabayes_jax.fitting.bfgs import BFGS
from metabayes_jax.fitting.matrices import definite_inverse
from metabayes_jax.fitting.mixed.fisher_scoring import FisherScoring
from metabayes_jax.kernels.newton import find_mode

Record = dict[str, Any]


def compare(problem: str, optimisers: dict[str, Callable[[], Any]]) -> Iterator[Record]:
    """Each optimiser gives the value it reached. Times are the best of three, after compiling."""
    values = {name: float(run()) for name, run in optimisers.items()}
    for name, run in optimisers.items():
        marks = [time.perf_counter()]
        for _ in range(3):
            float(run())
            marks.append(time.perf_counter())
        found = {"seconds": np.diff(marks).min(), "nats short": max(values.values()) - values[name]}
        yield {"problem": problem, "optimiser": name} | found


def with_scipy(method: str, ours: BFGS, start: np.ndarray, curvature: Any) -> float:
    """In coordinates whitened by the same Hessian that ours starts from, to the same tolerance."""
    root = np.linalg.cholesky(definite_inverse(curvature(start)))

    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = ours.objective(start + root @ u)
        return (-value, -root.T @ gradient) if np.isfinite(value) else (1e30, 0 * u)

    options = {"gtol": np.sqrt(2 * ours.tolerance / len(start))}
    options |= {"ftol": 0.0, "maxcor": 30} if method == "L-BFGS-B" else {}
    return -minimize(loss, 0 * start, jac=True, method=method, options=options).fun


def intercepted(kind: type, *arguments: Any, **options: Any) -> Any:
    """The arguments of the last call to `kind.maximise` in a fit."""
    with mock.patch.object(kind, "maximise", autospec=True, side_effect=kind.maximise) as spy:  # type: ignore[attr-defined]
        mb.fit(*arguments, check=False, **options)
    return spy.call_args.args


def small_table(name: str) -> Iterator[Record]:
    table = NORMAL[name]
    ours, start, *_ = intercepted(BFGS, table.model, table.load(), task=table.task)
    others = {
        f"SciPy {method}": partial(with_scipy, method, ours, start, ours.curvature)
        for method in ("BFGS", "L-BFGS-B")
    }
    return compare(name, {"ours": lambda: ours.maximise(start, 500).carry.value} | others)


def large_table(tasks: int, coefficients: int) -> Iterator[Record]:
    frame, method = simulate(tasks, coefficients), mb.Conjugate(calibrate=False)
    model = mb.Regression("y", list(frame)[2:], noise="shared")
    ours, *_ = intercepted(FisherScoring, model, frame, task="g", method=method)
    given = (ours.likelihood.optimiser(), ours.start, ours.subsample.curvature)
    others = {f"SciPy {k}": partial(with_scipy, k, *given) for k in ("BFGS", "L-BFGS-B")}

    def scoring() -> float:
        fresh = FisherScoring(ours.likelihood, ours.subsample, ours.start, ours.least_sd)
        return fresh.maximise(500, None).carry.value

    return compare(f"{tasks:,} tasks x {coefficients}", {"ours": scoring} | others)


def modes(tasks: int) -> Iterator[Record]:
    """Logistic tasks of 10 rows and 3 latents, all at once under `vmap`."""
    random = np.random.default_rng(0)
    x, y = 2 * random.normal(size=(tasks, 10, 3)), random.random((tasks, 10)) < 0.4

    def log_density(x: Any, y: Any, u: Any) -> Any:
        return (y * (x @ u) - jax.nn.softplus(x @ u)).sum() - u @ u / 2

    def lbfgs(density: Any, start: Any) -> Any:
        optimizer, loss = optax.lbfgs(), lambda u: -density(u)

        def step(carry: Any) -> Any:
            u, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(u, state=state)
            update, state = optimizer.update(grad, state, u, value=value, grad=grad, value_fn=loss)
            return u + update, state

        def unfinished(carry: Any) -> Any:
            steps, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
            return (steps == 0) | ((steps < 100) & (grad @ grad > 1e-11))

        return density(jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0])

    def compiled(search: Any) -> Callable[[], Any]:
        each = jax.jit(jax.vmap(lambda *task: search(partial(log_density, *task), jnp.zeros(3))))
        return lambda: each(x, y).sum()

    newton = compiled(lambda *given: find_mode(*given).value)
    return compare(f"modes of {tasks:,} tasks", {"ours": newton, "Optax L-BFGS": compiled(lbfgs)})


def grid_weights(tasks: int, points: int = 200) -> Iterator[Record]:
    """Normal means, of two kinds."""
    random = np.random.default_rng(0)
    y = random.choice([-2.0, 2.0], tasks) + 1.2 * random.normal(size=tasks)
    table = -((y[:, None] - np.linspace(-6, 6, points)) ** 2) / 2
    likelihoods, ours = np.exp(table), jax.jit(mb.kernels.grid_optimum)

    def evidence(weights: Any) -> float:
        return logsumexp(table, b=np.asarray(weights) / np.sum(weights), axis=1).sum()

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = likelihoods @ weights + 1e-300  # the penalty makes the weights sum to 1
        return weights.sum() - np.log(fitted).mean(), 1 - (1 / fitted) @ likelihoods / tasks

    def bounded() -> float:
        start, options = np.full(points, 1 / points), {"ftol": 1e-13, "gtol": 1e-3 / tasks}
        bounds = [(0, None)] * points
        return evidence(minimize(loss, start, jac=True, bounds=bounds, options=options).x)

    optimisers = {"ours": lambda: evidence(ours(table)[0]), "SciPy L-BFGS-B": bounded}
    return compare(f"grid of {points} points, {tasks:,} tasks", optimisers)


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    options = parser("optimisers", __doc__).parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    n, names = (1000, ["sleepstudy"]) if options.quick else (10_000, list(NORMAL))
    problems = [partial(small_table, name) for name in names]
    problems += [partial(large_table, 100_000, 3), partial(large_table, 10_000, 8)]
    problems += [partial(modes, n), partial(grid_weights, n)]
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        found = pd.DataFrame(record for problem in problems for record in problem())
    found["over ours"] = found["seconds"] / found.groupby("problem")["seconds"].transform("first")
    found = found.set_index(["problem", "optimiser"])
    publish(found, "Seconds to the maximum", options.out / "optimisers.csv", 4)
    return found


if __name__ == "__main__":
    main()
