"""What a release gave its users still holds: saved files, names, arguments and flags."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from samples import record

import metabayes_jax as mb
from metabayes_jax.storage.files import VERSION

VERSIONS = sorted(Path(record.__file__).parent.glob("v*"))
PREDICTIONS = {folder.name: record.expected(folder) for folder in VERSIONS}
INTERFACES = {v.name: json.loads((v / "interface.json").read_text()) for v in VERSIONS}
# The other members of `Method` were optional hooks, which the changelog says how to upgrade.
PROTOCOL = {"fit", "infer", "atoms", "row_cost", "steps", "precision"}
# Each of these compiles for several seconds, so they are among the long tests.
LONG = {f"curves_{name}" for name in record.CURVES} | {"crossed", "serial_counts", "ratings"}
LONG |= {"student_t", "bernoulli", "binomial", "negative_binomial", "censored_errors", "written"}
LONG |= {"curves_kinds"}
FILES = [
    pytest.param(
        folder / name, id=f"{folder.name}-{name}", marks=[pytest.mark.slow] * (name in LONG)
    )
    for folder in VERSIONS
    for name in PREDICTIONS[folder.name]
]

# The pages of commit 3e56b3a that have examples. Those of architecture.md used internal names.
TOPICS = "api baselines bayesian-baselines classification curves dynamics evaluation grid"
TOPICS += " learned-features models scale tables tutorial studies/bilevel"
TOPICS += " how-to/experiments how-to/meta-analysis how-to/next-measurement"
PAGES = ["README.md", *(f"docs/{topic}.md" for topic in TOPICS.split())]


@pytest.fixture(scope="module")
def replayed(request):
    """The cases that are selected, from a process that has fitted nothing."""
    chosen = (test for test in request.session.items if "replayed" in test.fixturenames)
    cases = [test.callspec.params["case"] for test in chosen]
    command = [sys.executable, record.__file__, "replay", *cases]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", FILES)
def test_a_saved_file_gives_its_predictions_again(replayed, case):
    single = getattr(record.CASES[case.name][1], "precision", None) == "float32"
    for kind, expected in PREDICTIONS[case.parent.name][case.name].items():
        found = pd.DataFrame(replayed[str(case)][kind])[list(expected)]
        tolerance = 1e-4 if single else 1e-6
        pd.testing.assert_frame_equal(found, pd.DataFrame(expected), rtol=tolerance, atol=tolerance)


def test_every_format_version_has_saved_files():
    assert list(PREDICTIONS) == [f"v{n}" for n in range(1, VERSION + 1)]


def test_a_method_written_for_the_first_release_fits_the_same():
    (model, method), (history, given, query) = record.CASES["own_method"], record.split()
    found = mb.fit(model, history, task="shop", method=method).adapt(given).predict(query)
    expected = PREDICTIONS["v1"]["own_method"]["posterior"]
    pd.testing.assert_frame_equal(found.reset_index(drop=True), pd.DataFrame(expected), rtol=1e-6)
    assert isinstance(method, mb.Method)


def test_every_released_method_and_family_has_a_saved_file():
    interface, cases = INTERFACES["v2"], record.CASES.values()
    released = {name.rpartition(".")[2] for name in interface if "steps" in str(interface[name])}
    methods = {name for name in released if name[0].isupper()} - {"Method"}
    assert len(methods) == 19
    assert methods <= {type(method).__name__ for _, method in cases} | {"GaussianProcess"}
    assert set().union(*PREDICTIONS.values()) == {*record.CASES}
    assert len({model.family for model, _ in cases if isinstance(model, mb.Curves)}) == 12


@pytest.mark.parametrize("version", INTERFACES)
def test_released_calls_keep_their_meaning(version):
    """Arguments keep their names, places and defaults, and any new one is optional."""
    today = record.interface()
    # The default of `split` is "random" without a time, as tests/evaluation checks. That of
    # `season` is None unless the times are dates, and the changelog has its upgrade step.
    for name, option, default in (
        ("Curves", "season", "None"),
        ("evaluate", "split", "'random'"),
        ("metabayes evaluate", "--split", "random"),
    ):
        today[name].append([option, "KEYWORD_ONLY", default])
    for name, parameters in today.items():
        # With `steps`, None means the released default. Without, held-out tasks choose.
        if (kind := getattr(mb.baselines, name.rpartition(".")[2], None)) or name == "Prototypes":
            parameters.append(["learning_rate", "KEYWORD_ONLY", "0.003"])
            inner_steps = str(getattr(kind, "_usual_steps", None))
            parameters.append(["inner_steps", "KEYWORD_ONLY", inner_steps])
    for name, released in INTERFACES[version].items():
        if name.startswith("Method.") and name.removeprefix("Method.") not in PROTOCOL:
            continue
        assert [p for p in released if p not in today[name]] == [], name
        assert [p for p in today[name] if p not in released and p[2] is None] == [], name
        old, new = ([p for p in ps if "POSITIONAL" in p[1]] for ps in (released, today[name]))
        assert new[: len(old)] == old, name


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_released_examples_run_unchanged(page, tmp_path, monkeypatch):
    command = ["git", "-C", Path(__file__).parent, "show", f"3e56b3a:{page}"]
    if (shown := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip("This checkout lacks the history.")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in re.findall(r"^```python\n(.*?)^```", shown.stdout, re.DOTALL | re.MULTILINE):
        exec(compile(example, page, "exec"), namespace)
    assert len(namespace) > 2
