"""`fit` and `predict` on a folder of Parquet files, which may be larger than memory."""

import os
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import pandas as pd
import pyarrow as pa

from ..api.batched_fit import fit_batches
from ..api.batched_predictions import write_answers
from ..api.prior import Prior, learned_of
from ..data.datasets import opened
from ..errors import DataError, ModelError, require_level
from . import asking, messages
from .models import Problem, read_problem, reading_of
from .options import Cluster, Dialect, Request, names
from .sheets import Batch, Wanted, spelled_as, stored_names


@contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """The coordinator listens at its own address alone, and not on every interface."""
    if (address := cluster.coordinator) is None:
        yield
        return
    numbers = cluster.processes, cluster.process
    jax.distributed.initialize(address, *numbers, coordinator_bind_address=address)
    # Gloo reports its connections on standard output, which is for the result.
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        jax.distributed.shutdown()


def fit(table: Path, request: Request, dialect: Dialect) -> Prior:
    wanted = reading_of(request._replace(task=names(request.task)))
    problems: list[Problem] = []

    def read(rows: pa.Table, prior: Prior | None) -> pd.DataFrame:
        if prior is not None:
            return asking.read_given(prior, Batch(table, rows), dialect, [])
        problems.append(read_problem(Batch(table, rows), request, dialect))
        return problems[0].data

    def first(frame: pd.DataFrame, joint: bool) -> Prior:
        return problems[0].fit(frame, joint)

    stored: dict[Hashable, str] = {}

    def select(names: list[str]) -> list[str]:
        try:
            stored.update(stored_names(names, Wanted([*wanted.types], wanted.optional, ())))
        except DataError as error:
            raise DataError(f"{table}: {error}") from None
        return [*stored.values()]

    with opened(table, (), select) as dataset:
        dataset = dataset._replace(task=[stored[name] for name in wanted.task])
        kinds = {found: wanted.types[str(name)].kind for name, found in stored.items()}
        ordinal = (request.family or "").lower() == "ordinal"
        labels = [k for k in kinds if kinds[k] in ("category", *["outcome"] * ordinal)]
        time = next((name for name in kinds if kinds[name] == "time"), None)
        return fit_batches(dataset, labels, time, read, first, True, True)


def predict(
    inputs: asking.Inputs, level: float, quantiles: list[float], above: str | None, expected: bool
) -> None:
    require_level(level)
    if (out := inputs.question.out) is None or inputs.question.as_json:
        raise ModelError("The predictions of a folder go to a file. Give --out NAME.parquet.")
    with asking.loaded(inputs) as fitted, ExitStack() as stack:
        paths = Path(str(inputs.query)), inputs.question.given

        def answer(rows: pa.Table, known: pa.Table | None) -> pd.DataFrame:
            given = None if known is None or paths[1] is None else Batch(paths[1], known)
            batch = inputs._replace(query=Batch(paths[0], rows), given=given)
            return asking.predictions(fitted, batch, level, quantiles, above, expected)[1]

        datasets = [stack.enter_context(opened(path)) for path in paths if path]
        task = [*map(str, learned_of(fitted).task_names)]
        spelled = [[spelled_as(name, each.columns) for name in task] for each in datasets]
        write_answers(out, [x._replace(task=k) for x, k in zip(datasets, spelled)], answer)
    messages.say(f"Wrote {out}.")
