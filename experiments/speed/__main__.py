"""Time each workload beside its peers, and check that they reach the same answer."""

import io
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from .. import common
from . import answers, binary, curves, decisions, grids, host, maml, mixed, parquet
from .harness import beside, measure

_FORMATS = {"ratio": "{:.1f}", "peak MB": "{:,.0f}", "answer": "{:,.4f}", "check": "{}"}


def markdown(title: str, table: pd.DataFrame) -> str:
    lines = [["", *table], ["---", *["---:"] * table.shape[1]]]
    for name, row in table.iterrows():
        cells = ("" if pd.isna(v) else _FORMATS.get(k, "{:.3g}").format(v) for k, v in row.items())
        lines.append([name, *cells])
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _extracted(commit: str, folder: Path) -> str:
    command = ["git", "archive", "--format=zip", commit, "metabayes_jax"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        sys.exit(f"This checkout's history lacks {commit}.")
    shutil.rmtree(folder, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return str(folder.resolve())


def main(argv: Sequence[str] | None = None) -> dict[str, pd.DataFrame]:
    def workloads(shrink: int) -> dict:
        groups = (answers, decisions, mixed, binary, curves, grids, maml, host, parquet)
        return {w.name: w for group in groups for w in group.workloads(shrink)}

    parser = common.parser("speed", __doc__)
    parser.add_argument("--only", action="append", choices=list(workloads(1)), help="repeatable")
    peers = sorted({c.peer for w in workloads(1).values() for c in w.contenders if c.peer})
    parser.add_argument("--without", action="append", choices=peers, default=[], help="repeatable")
    parser.add_argument("--beside", metavar="COMMIT", help="time every row at this commit too")
    parser.add_argument("--repeats", type=int, default=3, help="calls after the first")
    arguments = parser.parse_args(argv)
    shrink, repeats = (100, 1) if arguments.quick else (1, arguments.repeats)
    available, tables = workloads(shrink), {}
    if commit := arguments.beside:
        package = _extracted(commit, arguments.out / "beside")
        available = {name: beside(w, package, commit) for name, w in available.items()}
    sections = [
        f"{os.cpu_count()} CPUs ({platform.machine()}), Python {platform.python_version()}, "
        f"JAX {version('jax')}\n"
    ]
    for name in arguments.only or available:
        tables[name] = measure(available[name], repeats, arguments.without)
        sections.append(markdown(available[name].title, tables[name]))
        print(sections[-1], flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "speed.md").write_text("\n".join(sections))
    return tables


if __name__ == "__main__":
    if failed := [name for name, table in main().items() if (table["check"] == "FAILED").any()]:
        sys.exit(f"The answers differ in {', '.join(failed)}.")
