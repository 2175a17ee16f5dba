import io
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.cli import run, writing
from metabayes_jax.cli.verdict import judge
from metabayes_jax.evaluation import Evaluation

LINE = ["--task", "shop", "--target", "sales", "--features", "week"]
HOSTILE = "=1+1 <script>$x_{$</script>"
OWN = """
import numpyro
import numpyro.distributions as dist

def line(x, y=None):
    a, b = numpyro.sample("ab", dist.Normal(0, 20).expand([2]).to_event(1))
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(a + b * x, noise), obs=y)

def broken(x, y=None):
    numpyro.sample("y", dist.Normal(undefined, 1), obs=y)
"""


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    task, week = np.repeat(np.arange(15), 8), np.tile(np.arange(8), 15)
    sales = random.normal(20, 3, 15)[task] + week + random.normal(size=120)
    ids = np.array(["007", "7", "NA", HOSTILE, *(f"s{i}" for i in range(11))])
    return pd.DataFrame({"shop": ids[task], "week": week, "sales": sales.round(2)})


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("prior") / "prior.safetensors"
    (prior := mb.fit(mb.Regression("sales", ["week"]), data[32:], task="shop")).save(path)
    return prior, path


@pytest.fixture
def command(data, fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    new = data[:32]
    tables = {"all": data, "history": data[32:], "given": new[new.week < 3]}
    for name, frame in (tables | {"query": new[new.week > 5].drop(columns="sales")}).items():
        frame.to_csv(f"{name}.csv", index=False)
    Path("prior").write_bytes(fitted[1].read_bytes())
    Path("own.py").write_text(OWN)

    def command(*arguments, status=0):
        assert run(arguments) == status, capsys.readouterr().err
        return capsys.readouterr()

    return command


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"shop": str}, keep_default_na=False)


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "metabayes_jax", "fit", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--decimal" in done.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "pandas"}


def test_fit_show_and_predict_agree_with_the_library(command, data, fitted):
    said = command("fit", "history.csv", *LINE, "--out", "mine", "--json")
    assert "Read 88 rows of 11 tasks" in said.err
    summary = pd.DataFrame(json.loads(said.out)["summary"])
    np.testing.assert_allclose(summary["mean"], fitted[0].summary()["mean"])
    assert json.loads(command("show", "mine", "--json").out) == json.loads(said.out)
    assert "A prior for sales from week, by shop" in command("show", "mine").out

    found = table(
        command("predict", "mine", "query.csv", "--given", "given.csv", "--level", 0.5).out
    )
    new = data[:32]
    expected = fitted[0].adapt(new[new.week < 3]).predict(new[new.week > 5], level=0.5)
    np.testing.assert_allclose(found[["mean", "lower"]], expected[["mean", "lower"]])
    assert list(found.shop.unique()) == ["007", "7", "NA", f"'{HOSTILE}"]
    assert list(found)[:3] == ["shop", "week", "n_rows"] and (found.n_rows == 3).all()


def test_cold_start_one_new_task_and_a_saved_posterior(command, data, fitted):
    Path("weeks.csv").write_text("Week\n6\n7\n")
    cold = json.loads(command("predict", "prior", "weeks.csv", "--json").out)["predictions"]
    expected = fitted[0].predict(data[6:8])["mean"]
    assert [row["mean"] for row in cold] == pytest.approx(list(expected))

    data[:3].drop(columns="shop").to_csv("one.csv", index=False)
    said = command("predict", "prior", "weeks.csv", "--given", "one.csv")
    posterior = fitted[0].adapt(data[:3])
    np.testing.assert_allclose(table(said.out)["mean"], posterior.predict(data[6:8])["mean"])
    assert "taken as one task" in said.err

    fitted[0].adapt(data[:3].assign(shop=7)).save("posterior")
    said = command("predict", "posterior", "query.csv")
    assert table(said.out).n_rows.tolist() == [0, 0, 3, 3, 0, 0, 0, 0]
    assert "no rows for 3 tasks" in said.err


def test_text_stays_text_in_every_format(command):
    for name in ("out.xlsx", "out.parquet", "out.json", "out.tsv"):
        assert not command("predict", "prior", "query.csv", "--out", name).out
    cells = openpyxl.load_workbook("out.xlsx").active["A"][1::2]
    assert [(c.value, c.data_type) for c in cells] == [
        (v, "s") for v in ("007", "7", "NA", HOSTILE)
    ]
    assert pd.read_parquet("out.parquet").shop.iloc[-1] == HOSTILE
    assert json.loads(Path("out.json").read_text())[-1]["shop"] == HOSTILE
    assert f"\n'{HOSTILE}\t" in Path("out.tsv").read_text()
    frame = pd.DataFrame({"@a": ["-1", "-a", " +b", "c=d"], "b": -1.5})
    assert writing.as_csv(frame) == "'@a,b\n-1,-1.5\n'-a,-1.5\n' +b,-1.5\nc=d,-1.5\n"


def test_own_model(command, data):
    own = ["--model", "own.py:line"]
    said = command("fit", "history.csv", *LINE, *own, "--out", "mine", "--json")
    means = {row["site"]: row["mean"] for row in json.loads(said.out)["summary"]}
    assert means["ab[1]"] == pytest.approx(np.polyfit(data.week[32:], data.sales[32:], 1)[0], 0.02)
    found = table(command("predict", "mine", "query.csv", "--given", "given.csv", *own).out)
    assert np.abs(found["mean"] - data[:32].query("week > 5").sales.to_numpy()).max() < 4
    assert "--model" in command("show", "mine", status=1).err


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_evaluate_and_its_report(command, data):
    data.rename(columns={"week": HOSTILE}).to_csv("odd.csv", index=False)
    options = ["--shots", "1", "--folds", "3", "--report", "r.html", "--out", "s.csv", "--json"]
    found = json.loads(command("evaluate", "odd.csv", *LINE[:-1], HOSTILE, *options).out)
    assert found["verdict"]["helps"] == "yes"
    assert [row["rmse"] for row in found["scores"]] == pytest.approx(
        list(pd.read_csv("s.csv").rmse)
    )
    page = Page("r.html")
    assert f"Predicting sales from {HOSTILE}, by shop" in page.text
    assert page.text.index("Learning across tasks helps") < page.text.index("Error as rows arrive")
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    assert len(sources) == 4 and all(source.startswith("data:") for source in sources)


@pytest.mark.parametrize(
    ("gain", "coverage", "error", "expected"),
    [
        (0.3, 0.91, 0.01, ("yes", "hold")),
        (-0.3, 0.75, 0.01, ("no", "narrow")),
        (0.05, 0.99, 0.01, ("unclear", "wide")),
        (0.05, 0.84, 0.08, ("unclear", "unclear")),
    ],
)
def test_the_verdict_is_against_the_best_alternative(gain, coverage, error, expected):
    methods, gains = ["MetaBayes", "no pooling", "complete pooling"], np.array([0, 2, gain])
    result = Evaluation(
        {"method": methods, "shots": 3, "tasks": 30, "rows": 900, "rmse": [1.0, 4, 2], "width": 3.0}
        | {"log_loss": 1 + gains, "log_loss_diff": gains, "log_loss_diff_se": 0.04}
        | {"coverage": coverage, "coverage_se": error}
    )
    result.scores, result.level = result[["method", "shots"]], 0.9
    verdict = judge(result)
    assert (verdict.helps, verdict.intervals) == expected
    assert "50% less" in verdict.gain and "one model for all tasks" in verdict.gain
    result.loc[2, "rmse"] = 100
    assert "75% less than the 4.00 of the best alternative, fitting each" in judge(result).gain


@pytest.mark.slow  # .ci/wheel runs the same commands
def test_demo_and_the_commands_that_it_suggests(command):
    said = command("demo", "--out", "shown")
    assert (
        "Learning across tasks helps" in said.out and "Gapminder" in Page("shown/report.html").text
    )
    fit, predict = (line.split()[1:] for line in said.out.splitlines() if "  metabayes " in line)
    command(*fit)
    found, saved = table(command(*predict).out), pd.read_csv("shown/predictions.csv")
    np.testing.assert_allclose(found["mean"], saved["mean"])
    assert saved.year.min() > pd.read_csv("shown/given.csv").year.max()
    for part in ("The shared curve", "coverage by horizon", "last value"):
        assert part in Page("shown/report.html").text
    assert saved.lifeExp.between(saved.lower, saved.upper).mean() > 0.7


@pytest.mark.slow
def test_roles_and_curves_give_what_python_does(command, data):
    rows = data[32:].assign(region=lambda f: f.shop.str[-1].astype(int) % 2, till=np.arange(88) % 3)
    rows["week"] = pd.Timestamp("2024-01-13") + pd.to_timedelta(7 * rows["week"], "D")
    written = rows.assign(week=rows["week"].dt.strftime("%d/%m/%Y")).rename(columns=str.upper)
    written.to_csv("dated.csv", sep=";", decimal=",", index=False)
    written.drop(columns="REGION").to_csv("bare.csv", index=False)
    flags = (
        "--curves --time week --attributes region --categorical Region --groups till --season 28"
    )
    command("fit", "dated.csv", *LINE[:4], *flags.split(), "--transform", "log", "--out", "new")
    found = table(command("predict", "new", "bare.csv", "--given", "dated.csv").out)
    model = mb.Curves("sales", categorical="region", groups="till", season=28, transform="log")
    prior = mb.fit(model, rows, task="shop", time="week", attributes="region")
    np.testing.assert_allclose(found["upper"], prior.adapt(rows).predict(rows)["upper"], rtol=1e-4)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "missing in row 11 (task 7)"), ("soon", "row 11 has 'soon'"), ("soon", "of task 7.")],
)
def test_a_bad_time_is_named_with_its_task(command, data, cell, message):
    data.assign(week=data.week.astype(str).where(data.index != 9, cell)).to_csv("bad.csv")
    said = command("fit", "bad.csv", *LINE[:4], "--time", "week", "--out", "new", status=1)
    assert "'week'" in said.err and message in " ".join(said.err.split())


FIT = ["fit", "history.csv", "--out", "new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*FIT, "--task", "shop", "--target", "sails"], "Did you mean 'sales'?"),
        ([*FIT, "--task", "shop"], "--target"),
        ([*FIT, *LINE, "--family", "poison"], "Did you mean 'poisson'?"),
        ([*FIT, *LINE, "--family", "poisson"], "in row 2 (task s0)"),
        ([*FIT, *LINE, "--season", "7"], "go with --curves"),
        ([*FIT, *LINE, "--curves", "--season", "7"], "name the column of times"),
        ([*FIT, *LINE, "--curves", "--time", "week", "--season", "weekly"], "Did you mean 'week'"),
        ([*FIT, *LINE, "--method", "grit"], "Did you mean 'grid'?"),
        ([*FIT, *LINE, "--shared", "Shop"], "cannot also use it"),
        ([*FIT, *LINE, "--encoding", "nope"], "not a known encoding"),
        ([*FIT, *LINE, "--sep", ";;"], "one character"),
        ([*FIT, *LINE, "--model", "own.py"], "FILE.py:NAME"),
        ([*FIT, *LINE, "--model", "own.py:lin"], "Did you mean 'line'?"),
        ([*FIT, *LINE, "--model", "own.py:broken"], "undefined"),
        ([*FIT, *LINE, "--model", "absent.py:line"], "No such file"),
        (["fit", "absent.csv", "--out", "new", *LINE], "absent.csv: No such file"),
        (["fit", "history.csv", "--out", "./history.csv", *LINE], "also an input"),
        (["fit", "history.csv", "--out", "absent/new", *LINE], "no folder absent"),
        (["fit", "history.csv", "--out", ".", *LINE], "a folder"),
        (["predict", "prior", "query.csv", "--given", "given.csv", "--out", "given.csv"], "input"),
        (["predict", "prior", "query.csv", "--given", "query.csv"], "no column 'sales'"),
        (["predict", "prior", "query.csv", "--level", "90"], "between 0 and 1"),
        (["predict", "prior", "query.csv", "--out", "new.doc"], "must end in"),
        (["predict", "query.csv", "prior"], "not a saved prior"),
        (["evaluate", "all.csv", *LINE, "--shots", "1,few"], "--shots"),
        (["evaluate", "all.csv", *LINE, "--report", "a.csv", "--out", "a.csv"], "two outputs"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(command, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    said = command(*arguments, status=1)
    assert not said.out and said.err.count("Error: ") >= 1 and message in said.err
    assert "Traceback" not in said.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_link_to_an_input_is_refused(command):
    Path("link.csv").symlink_to("query.csv")
    assert "input" in command("predict", "prior", "query.csv", "--out", "link.csv", status=1).err


def test_an_interrupted_write_keeps_the_old_file(command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("out.csv").write_text("old")
    before = set(Path().iterdir())
    monkeypatch.setattr(os, "fsync", interrupt)
    command("predict", "prior", "query.csv", "--out", "out.csv", status=130)
    assert set(Path().iterdir()) == before and Path("out.csv").read_text() == "old"


def test_chances_rankings_and_suggestions_are_the_librarys(command, data, fitted):
    new, files = data[:32], ("prior", "query.csv", "--given", "given.csv")
    posterior, query = fitted[0].adapt(new[new.week < 3]), new[new.week > 5].drop(columns="sales")
    for arguments, expected in (
        (
            "predict --above Week --quantiles 0.99 --expected",
            posterior.predict(query, above="week", quantiles=[0.99], noise=False),
        ),
        ("compare --by WEEK --best min", posterior.compare(query, by="week", best="min")),
        ("suggest --rows 2 --goal max", posterior.suggest(query, n=2, goal="max")),
    ):
        found = table(command(*arguments.split(), *files).out)
        np.testing.assert_allclose(found[expected.columns[1:]], expected.iloc[:, 1:], rtol=1e-6)
    shown = json.loads(command("show", "prior", *files[2:], "--above", 1, "--json").out)
    expected = posterior.summary(above=1)["p_above"]
    np.testing.assert_allclose([row["p_above"] for row in shown["posterior"]], expected)


def test_errors_weights_interactions_and_references_are_the_librarys(command, data):
    rows = data.assign(se=1 + data.week / 8, n=1 + data.week % 2, arm=["b", "a", "a"] * 40)
    rows.to_csv("rows.csv", index=False)
    options = "--shared week,arm,Week:ARM --se SE --weights n --reference arm=b --out p --json"
    found = json.loads(command("fit", "rows.csv", *LINE[:4], *options.split()).out)["summary"]
    terms = {"shared": ["week", "arm", "week:arm"], "reference": {"arm": "b"}}
    expected = mb.fit(
        mb.Regression("sales", se="SE", weights="n", **terms),
        rows.rename(columns={"se": "SE"}),
        task="shop",
    ).summary()
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--family ordinal", "have no order"),
        ("--family ordinal --levels low,high", "'mid' in row 3, which is not among --levels"),
        ("--levels low,mid,high", "--levels goes with --family ordinal"),
    ],
)
def test_ratings_need_their_order(command, data, options, words):
    data.assign(sales=["low", "mid", "high"] * 40).to_csv("rated.csv", index=False)
    assert words in command("fit", "rated.csv", *LINE, *options.split(), "--out", "p", status=1).err


def test_a_column_with_a_colon_keeps_its_name(command, data):
    data.assign(**{"Q1: size": data.week % 2}).to_csv("rows.csv", index=False)
    options = ["--shared", "Q1: size", "--categorical", "Q1: size", "--out", "p", "--json"]
    assert json.loads(command("fit", "rows.csv", *LINE[:4], *options).out)["inputs"] == ["Q1: size"]
