"""What the studies share: their arguments, and how they print and keep a table."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A study's arguments, to which it may add its own."""
    arguments = argparse.ArgumentParser(f"python -m experiments.{name}", description=description)
    arguments.add_argument("--quick", action="store_true", help="a small run, to check the code")
    arguments.add_argument("--out", type=Path, default=Path("results", name), help="results folder")
    return arguments


def publish(table: pd.DataFrame, title: str, path: Path, digits: int = 3) -> None:
    """Print a table and write it as CSV."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path)
    text = table.to_string(float_format=lambda value: f"{value:.{digits}f}", na_rep="")
    print(f"\n{title}\n\n{text}", flush=True)


def kept(folder: Path, name: str, compute: Callable[[], Any]) -> pd.DataFrame:
    """A result is kept in the results folder, and not computed again."""
    if not (path := folder / "runs" / f"{name}.csv").exists():
        started = time.process_time()
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(compute()).to_csv(path, index=False)
        print(f"{name}: {time.process_time() - started:.0f} CPU s", flush=True)
    return pd.read_csv(path)
