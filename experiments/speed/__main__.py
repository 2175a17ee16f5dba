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

import pandas as pd

from .. import common
from . import grids, maml, mixed
from .harness import beside, measure

_FORMATS = {"ratio": "{:.1f}", "peak MB": "{:,.0f}", "answer": "{:,.4f}", "check": "{}"}


def markdown(title: str, table: pd.DataFrame) -> str:
    lines = [["", *table], ["---", *["---:"] * table.shape[1]]]
    for name, row in table.iterrows():
        cells = ("" if pd.isna(v) else _FORMATS.get(k, "{:.3f}").format(v) for k, v in row.items())
        lines.append([name, *cells])
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(argv: Sequence[str] | None = None) -> dict[str, pd.DataFrame]:
    def workloads(shrink: int) -> dict:
        return {w.name: w for group in (mixed, grids, maml) for w in group.workloads(shrink)}

    parser = common.parser("speed", __doc__)
    parser.add_argument("--only", action="append", choices=list(workloads(1)), help="repeatable")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    parser.add_argument("--beside", metavar="COMMIT", help="also time the library at this commit")
    parser.add_argument("--repeats", type=int, default=3, help="calls after the first")
    arguments = parser.parse_args(argv)
    shrink, repeats = (100, 1) if arguments.quick else (1, arguments.repeats)
    available, tables = workloads(shrink), {}
    if commit := arguments.beside:
        package = (arguments.out / "beside").resolve()
        archive = subprocess.check_output(
            ["git", "archive", "--format=zip", commit, "metabayes_jax"]
        )
        shutil.rmtree(package, ignore_errors=True)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(package)
        available = {name: beside(w, str(package), commit) for name, w in available.items()}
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
