"""`Curves` and learned features against MAML and other meta-learners, on four sinusoid protocols.

Each run is kept in the results folder and not repeated, so the study can be done in parts.
The tables cover all the runs there.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import pandas as pd

from metabayes_jax.runtime.files import write_atomically

from .. import common
from ..resources import turn_off_disk_cache
from . import figures
from .contenders import CONTENDERS
from .protocols import PROTOCOLS
from .runs import Job, run


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = common.parser("sinusoid", __doc__)
    parser.add_argument("--protocols", nargs="+", choices=list(PROTOCOLS))
    parser.add_argument("--methods", nargs="+", choices=list(CONTENDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", nargs="+", type=int, help="lengths for the error-time figure")
    arguments = parser.parse_args(argv)
    quick = arguments.quick
    protocols = arguments.protocols or (["metasgd"] if quick else PROTOCOLS)
    methods = arguments.methods or (["features", "MAML"] if quick else CONTENDERS)
    out = arguments.out / "quick" if quick else arguments.out
    (out / "runs").mkdir(parents=True, exist_ok=True)
    for options in product(protocols, methods, arguments.seeds, arguments.steps or [None]):
        job = Job._make((*options, quick))
        path = out / "runs" / f"{job.name}.json"
        if quick or not path.exists():
            print(f"Running {job.name}", flush=True)
            write_atomically(path, json.dumps(run(job) if quick else _alone(job)).encode())
    runs = {path.stem: json.loads(path.read_text()) for path in sorted(out.glob("runs/*.json"))}
    scores = pd.DataFrame([score for found in runs.values() for score in found["scores"]])
    scores.to_csv(out / "scores.csv", index=False)
    for name, part in scores[scores["chosen"] & ~scores["curve"]].groupby("protocol"):
        common.publish(_table(part), PROTOCOLS[str(name)].title, out / f"{name}.csv", digits=5)
    figures.draw(runs, scores, out)
    return scores


def _alone(job: Job) -> dict[str, object]:
    """Run in a new process, so that the time includes compilation and the memory is its own."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(run, job).result()


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds. `mse_se` is over test tasks and `mse_sd` over seeds."""
    groups = scores.groupby(["method", "shots"])
    measures = ["steps", "test_steps", "mse", "mse_se", "log_loss", "coverage", "seconds"]
    table = groups[[*measures, "megabytes"]].agg(lambda values: values.to_numpy(float).mean())
    table.insert(0, "seeds", groups.size())
    table.insert(5, "mse_sd", groups["mse"].std())
    return table.reindex([name for name in CONTENDERS if name in table.index], level="method")


if __name__ == "__main__":
    turn_off_disk_cache()
    main()
