"""What a release gave its users still holds: saved files, names, arguments and flags."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from samples import record

FOLDER = Path(record.__file__).parent / "v1"
PREDICTIONS = json.loads((FOLDER / "predictions.json").read_text())
INTERFACE = json.loads((FOLDER / "interface.json").read_text())


@pytest.fixture(scope="module")
def replayed():
    """From a process that has fitted nothing."""
    command = [sys.executable, record.__file__, "replay", FOLDER, *PREDICTIONS]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_saved_file_gives_its_predictions_again(replayed, name):
    single = getattr(record.CASES[name][1], "precision", None) == "float32"
    for kind, expected in PREDICTIONS[name].items():
        found = pd.DataFrame(replayed[name][kind])[list(expected)]
        tolerance = 1e-4 if single else 1e-6
        pd.testing.assert_frame_equal(found, pd.DataFrame(expected), rtol=tolerance, atol=tolerance)


def test_every_method_and_family_has_a_saved_file():
    released = {name.rpartition(".")[2] for name in INTERFACE if "steps" in str(INTERFACE[name])}
    methods = {name for name in released if name[0].isupper()} - {"Method"}
    assert len(methods) == 18
    assert methods <= {type(method).__name__ for _, method in record.CASES.values()}
    families = {getattr(model, "family", None) for model, _ in record.CASES.values()}
    assert len(families - {None}) == 6


def test_released_calls_keep_their_meaning():
    """Arguments keep their names, places and defaults, and any new one is optional."""
    today = record.interface()
    for name, released in INTERFACE.items():
        assert [p for p in released if p not in today[name]] == [], name
        assert [p for p in today[name] if p not in released and p[2] is None] == [], name
        old, new = ([p for p in ps if "POSITIONAL" in p[1]] for ps in (released, today[name]))
        assert new[: len(old)] == old, name
