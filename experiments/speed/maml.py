"""Second-order MAML on sinusoids: a 1-40-40-1 network, 25 tasks a step, 5 + 10 rows a task.

Each library draws its own random tasks while it is timed. For the answer, all then train from
the same weights on one fixed task, and give the last step's squared error.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import metabayes_jax as mb

from .harness import Contender, Trial, Workload

TASKS, SHOTS, ROWS, RATE, OUTER_RATE, CHECKED_STEPS = 25, 5, 15, 0.01, 1e-3, 10
_FIXED_X = np.random.default_rng(1).uniform(-5, 5, ROWS).astype(np.float32)
_FIXED_Y = 2 * np.sin(_FIXED_X + 1)


def _start() -> list[np.ndarray]:
    random, start = np.random.default_rng(0), []
    for shape in pairwise((1, 40, 40, 1)):
        start += [random.normal(0, 0.1, shape), np.zeros(shape[1])]
    return [array.astype(np.float32) for array in start]


def _network(weights: Any, x: Any, relu: Callable[[Any], Any]) -> Any:
    hidden = relu(x[:, None] @ weights[0] + weights[1])
    return (relu(hidden @ weights[2] + weights[3]) @ weights[4] + weights[5])[:, 0]


def _ours(steps: int, folder: Path) -> Trial:
    import jax
    import numpyro
    import optax

    def model(x: Any, y: Any = None) -> None:
        weights = [numpyro.param(f"w{i}", array) for i, array in enumerate(_start())]
        # With this noise, the negative log-likelihood is the squared error plus log(pi) / 2.
        noisy = numpyro.distributions.Normal(_network(weights, x, jax.nn.relu), 0.5**0.5)
        numpyro.sample("y", noisy, obs=y)

    def sampler(key: Any) -> dict[str, Any]:
        u = jax.random.uniform(key, (ROWS + 2,))
        x = 10 * u[2:] - 5
        return {"x": x, "y": (0.1 + 4.9 * u[0]) * jax.numpy.sin(x + np.pi * u[1])}

    method = mb.baselines.MAML(  # type: ignore[abstract, unused-ignore]
        rate=RATE,
        shots=SHOTS,
        queries=ROWS - SHOTS,
        tasks_per_step=TASKS,
        optimizer=optax.adam(OUTER_RATE),
    )
    fit = partial(mb.fit, model, method=method, progress=False)

    def answer(_: Any) -> float:
        prior = fit(lambda key: {"x": _FIXED_X, "y": _FIXED_Y}, steps=CHECKED_STEPS)
        return -prior.info["objective"][-1] - np.log(np.pi) / 2

    return Trial(partial(fit, sampler, steps=steps), answer)


def _torch_func(module: Any, x: Any, y: Any) -> Any:
    import torch

    def error(weights: Any, x: Any, y: Any) -> Any:
        return ((_network(weights, x, torch.relu) - y) ** 2).mean()

    def adapted_error(weights: Any, x: Any, y: Any) -> Any:
        slopes = torch.func.grad(error)(weights, x[:SHOTS], y[:SHOTS])
        return error([w - RATE * s for w, s in zip(weights, slopes)], x[SHOTS:], y[SHOTS:])

    return torch.func.vmap(adapted_error, (None, 0, 0))(list(module.weights), x, y).mean()


def _higher(module: Any, x: Any, y: Any) -> Any:
    import higher
    import torch

    inner, errors = torch.optim.SGD(module.parameters(), lr=RATE), []
    for task_x, task_y in zip(x, y):
        with higher.innerloop_ctx(module, inner, copy_initial_weights=False) as (copy, descent):
            descent.step(((copy(task_x[:SHOTS]) - task_y[:SHOTS]) ** 2).mean())
            errors.append(((copy(task_x[SHOTS:]) - task_y[SHOTS:]) ** 2).mean())
    return torch.stack(errors).mean()


def _peer(meta_loss: Callable[..., Any], steps: int, folder: Path, compiled: bool = False) -> Trial:
    import torch

    torch.set_num_threads(1)
    if compiled:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        meta_loss = torch.compile(meta_loss, fullgraph=True)

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.tensor, _start()))

        def forward(self, x: Any) -> Any:
            return _network(list(self.weights), x, torch.relu)

    def sample() -> tuple[Any, Any]:
        u = torch.rand(TASKS, ROWS + 2)
        x = 10 * u[:, 2:] - 5
        return x, (0.1 + 4.9 * u[:, :1]) * torch.sin(x + np.pi * u[:, 1:2])

    def train(draw: Callable[[], Any], steps: int) -> float:
        module = Network()
        outer = torch.optim.Adam(module.parameters(), lr=OUTER_RATE, fused=True)
        for _ in range(steps):
            outer.zero_grad()
            loss = meta_loss(module, *draw())
            loss.backward()
            outer.step()
        return loss.item()

    fixed = [torch.tensor(column).repeat(TASKS, 1) for column in (_FIXED_X, _FIXED_Y)]
    return Trial(partial(train, sample, steps), lambda _: train(lambda: fixed, CHECKED_STEPS))


def workloads(shrink: int) -> list[Workload]:
    steps = max(10_000 // shrink, 200)
    compiled = partial(_peer, _torch_func, compiled=True)
    contenders = [
        Contender("metabayes, published rates", partial(_ours, steps)),
        Contender("torch.compile", partial(compiled, steps // 5), "torch", share=1 / 5),
        Contender("torch.func", partial(_peer, _torch_func, steps // 20), "torch", share=1 / 20),
        Contender("higher", partial(_peer, _higher, steps // 200), "higher", share=1 / 200),
    ]
    title = f"Second-order MAML: {steps:,} steps on one core"
    return [Workload("maml", title, contenders, above=1e-4, below=1e-4, one_core=True)]
