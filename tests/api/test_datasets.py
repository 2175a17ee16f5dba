"""A data set on disk gives the answer of the same table in memory."""

import datetime
from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import metabayes_jax as mb
from metabayes_jax.data import batches, datasets

MODEL = mb.Regression("y", ["x"])


def stored(frame, folder, files=3):
    """With every task split across the files."""
    folder.mkdir()
    for i in range(files):
        frame[i::files].to_parquet(folder / f"{i}.parquet", index=False)
    return folder


def in_batches_of(cells):
    return mock.patch.object(batches, "CELLS", cells)


def numbers(prior):
    return prior.summary().select_dtypes(float)


@pytest.fixture(scope="module")
def prior(lines):
    return mb.fit(MODEL, lines(64))


@pytest.mark.parametrize("form", ["folder", "text", "hive", "arrow", "lazy"])
def test_one_batch_is_the_fit_in_memory(form, lines, prior, tmp_path):
    rows = lines(64).assign(unused=lambda d: [[1, 2]] * len(d))
    data = stored(rows, tmp_path / "rows")
    if form == "hive":
        rows.to_parquet(data := tmp_path / "by task", partition_cols=["task"])
    data = {"text": str, "arrow": ds.dataset, "lazy": pl.scan_parquet}.get(form, lambda x: x)(data)
    found = mb.fit(MODEL, data)
    assert (found.info["tasks"], found.info["rows"]) == (64, 384)
    assert found.info["log_evidence"] == pytest.approx(prior.info["log_evidence"], abs=1e-6)


def test_batches_hold_whole_tasks_and_come_near_one_fit(lines, tmp_path):
    rows = lines(256).assign(task=lambda d: "shop " + d.task.astype(str))
    with in_batches_of(len(rows) * 3 // 4 + 1):
        found, again = (mb.fit(MODEL, stored(rows, tmp_path / str(n), n)) for n in (3, 1))
    assert (found.info["tasks"], found.info["rows"]) == (256, len(rows))
    assert "4 batches" in "".join(found.info["notes"])
    np.testing.assert_allclose(numbers(again), numbers(found), atol=1e-4)
    ours, whole = numbers(found), numbers(mb.fit(MODEL, rows))
    standard_errors = (whole.mean_upper - whole.mean_lower) / 3.29
    assert (abs(ours["mean"] - whole["mean"]) < 0.5 * standard_errors).all()
    np.testing.assert_allclose(ours["sd"][:2], whole["sd"][:2], rtol=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_batch_has_every_level_and_extreme_and_no_task_is_split(seed, tmp_path):
    random = np.random.default_rng(seed)
    n, task = 9000, ["shop", "day"]
    rows = pd.DataFrame({"shop": random.integers(60, size=n), "x": random.normal(size=n)})
    rows["day"] = pd.Timestamp("2024") + pd.to_timedelta(random.integers(9, size=n), "D")
    rows["kind"] = pd.Categorical(random.geometric(0.3, n).astype(str))
    rows["shop"] = rows["shop"].astype("Int64").mask(random.random(n) < 0.001)
    with (
        in_batches_of(5000),
        mock.patch.object(datasets, "_OPEN_FILES", 3),
        mock.patch.object(datasets, "_BLOCK_ROWS", 1000),
        datasets.opened(stored(rows, tmp_path / "rows", 7), task) as dataset,
    ):
        plan = batches.Batches.for_fit(dataset, [], None)
        whole = [table.to_pandas() for table in plan.tables(dataset)]
        shares = [[*plan.share(i, 3).tables(dataset)] for i in range(3)]
    assert len(whole) > 3 and not dataset.scratch.exists()
    assert sorted(np.concatenate([part[datasets.ROW] for part in whole])) == [*range(n)]
    assert sum(len(part[task].drop_duplicates()) for part in whole) == len(
        rows[task].drop_duplicates()
    )
    assert {*whole[0].kind} == {*rows.kind}
    assert (whole[0].x.min(), whole[0].x.max()) == (rows.x.min(), rows.x.max())
    for part, *own in zip(whole, *shares):
        assert sorted(pa.concat_tables(own)[datasets.ROW].to_pylist()) == [*part[datasets.ROW]]


@pytest.mark.parametrize(
    "same",
    [
        (pa.array([3], pa.int8()), pa.array([3.0]), pa.array([3, None]), pa.array(["3", "a"])),
        (pa.array(["2024-01-02", "x"]), pa.array([datetime.date(2024, 1, 2)])),
        (pa.array(["a"]), pa.array(["a "], pa.large_string()), pa.array(["a"]).dictionary_encode()),
        (pa.array([datetime.date(2024, 1, 2)]), pa.array([datetime.datetime(2024, 1, 2), None])),
    ],
)
def test_an_id_has_one_bucket_whatever_its_type(same):
    assert len({batches._buckets(pa.table({"id": ids}), ["id"])[0] for ids in same}) == 1


def test_predictions_keep_the_order_and_columns_of_the_query(lines, prior, tmp_path):
    rows = lines(100, seed=1).sample(frac=1, random_state=0)
    first = rows.groupby("task").cumcount() < 2
    given = rows[first].assign(task=lambda d: d.task.astype(float))
    query = rows[~first].assign(mean="mine").reset_index(drop=True)
    query.to_parquet(tmp_path / "query.parquet")
    with in_batches_of(600):
        known = stored(given, tmp_path / "given")
        out = tmp_path / "out.parquet"
        prior.write_predictions(out, tmp_path / "query.parquet", given=known, level=0.5)
    found, expected = pd.read_parquet(out), prior.adapt(given).predict(query, level=0.5)
    assert [*found][:5] == ["task", "x", "y", "mean_input", "n_rows"]
    np.testing.assert_array_equal(found[["task", "x"]], query[["task", "x"]])
    np.testing.assert_allclose(found.loc[:, "n_rows":], expected.loc[:, "n_rows":], atol=1e-3)


@pytest.mark.parametrize("form", [str, ds.dataset, pl.scan_parquet])
def test_an_index_of_pandas_is_written_only_if_it_has_a_name(form, lines, prior, tmp_path):
    rows = lines().sample(frac=1, random_state=0).set_index("task", append=True)
    rows.to_parquet(query := tmp_path / "query.parquet")
    prior.write_predictions(out := tmp_path / "out.parquet", form(query))
    assert [*pd.read_parquet(out)][:4] == ["x", "y", "task", "n_rows"]


def test_a_failed_prediction_leaves_the_old_file(lines, prior, tmp_path):
    rows, out = lines(), tmp_path / "out.parquet"
    rows.loc[7, "x"] = np.inf
    rows.to_parquet(query := tmp_path / "query.parquet")
    out.write_text("old")
    with pytest.raises(mb.DataError, match="infinite in row 7"):
        prior.write_predictions(out, query)
    with pytest.raises(mb.DataError, match="also an input"):
        prior.write_predictions(query, tmp_path / "query.parquet")
    assert out.read_text() == "old" and len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize("form", [pl.scan_parquet, lambda path: ds.dataset([ds.dataset(path)])])
def test_a_table_that_hides_its_files_is_not_overwritten(form, lines, prior, tmp_path):
    lines().to_parquet(given := tmp_path / "given.parquet")
    lines()[:3].to_parquet(query := tmp_path / "query.parquet")
    with pytest.raises(mb.DataError, match="may be reading it"):
        prior.write_predictions(given, query, given=form(given))
    pd.testing.assert_frame_equal(pd.read_parquet(given), lines())
    for level in (0.5, None):
        prior.write_predictions(out := tmp_path / "out.parquet", form(query), level=level)
    assert "lower" not in pd.read_parquet(out)


def test_a_function_reads_its_own_columns(lines, tmp_path):
    def model(dose, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * dose, 1.0), obs=y)

    options = {"columns": {"dose": "x"}, "steps": 0}
    assert mb.fit(model, stored(lines(), tmp_path / "rows"), **options).info["rows"] == 96


def test_what_cannot_be_read_or_batched_is_refused(lines, tmp_path):
    folder = stored(lines(64), tmp_path / "rows")
    (tmp_path / "rows.csv").write_text("task,x,y\n")
    for data, options, message in [
        (tmp_path / "absent", {}, "no file or folder"),
        (tmp_path / "rows.csv", {}, "cannot be read as one Parquet table"),
        (folder, {"task": "tusk"}, "no column 'tusk'.*task"),
    ]:
        with pytest.raises(mb.DataError, match=message):
            mb.fit(MODEL, data, **options)
    with pytest.raises(mb.DataError, match=r"no column 'xx'.*'x'"):
        mb.fit(mb.Regression("y", ["xx"]), folder)
    with in_batches_of(600), pytest.raises(mb.ModelError, match="cannot go on"):
        mb.fit(MODEL, folder, method=mb.baselines.MAML(steps=1, rate=0.1, shots=3))


@pytest.mark.parametrize(
    "values",
    [
        ["7", "07", None],
        ["1.1", "1.10", "2"],
        [0.5, 2.0, -1e-7],
        [True, False, True],
        ["a/b", "c=d", "é f"],
        [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        pd.date_range("2024", periods=3, freq="h"),
        pd.date_range("2024", periods=3, freq="h", tz="Europe/Paris"),
    ],
)
@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_a_column_in_the_folders_names_keeps_its_values(values, writer, tmp_path):
    rows = pd.DataFrame({"key": values, "row": range(3)})
    if writer == "pandas":
        rows.to_parquet(tmp_path / "rows", partition_cols=["key"])
    else:
        pl.from_pandas(rows).write_parquet(tmp_path / "rows", partition_by="key")
    with datasets.opened(tmp_path / "rows") as dataset:
        found = pa.concat_tables(dataset.blocks()).sort_by("row")["key"]
    assert found.to_pylist() == pa.array(rows["key"]).to_pylist()


@pytest.mark.parametrize("folders", [None, ["task"], ["level"]])
def test_digits_that_pandas_saved_as_text_or_as_a_category_stay_so(folders, lines, tmp_path):
    rows = lines(12).assign(level=lambda d: pd.Categorical(10 ** (d.task % 3)))
    rows["task"] = rows["task"].map("1.{}0".format)
    rows.to_parquet(tmp_path / "rows", partition_cols=folders)
    with datasets.opened(tmp_path / "rows") as dataset:
        found = datasets.as_frame(pa.concat_tables(dataset.blocks()))
    assert found["level"].dtype == "category"
    assert {*zip(found.task, found.level)} == {*zip(rows.task, rows.level)}


def test_files_may_differ_in_types_but_not_in_the_order_of_a_category(tmp_path):
    def read(columns, *parts):
        for i, part in enumerate(parts):
            pd.DataFrame(part).to_parquet(tmp_path / f"{i}.parquet")
        with datasets.opened(tmp_path, (), lambda names: columns) as dataset:
            return pa.concat_tables(dataset.blocks()).to_pandas()

    ids = [pd.Categorical([f"{k}{i}" for i in range(100)]) for k in "ab"]
    found = read(["id", "x"], {"id": ids[0], "x": 1, "z": 1}, {"id": ids[1], "x": 0.5, "z": "a"})
    assert found["id"].nunique() == 200 and found["x"].sum() == 150
    assert read(["id"], {"id": ids[0]}, {"id": ["c"]})["id"].nunique() == 101
    ratings = [
        pd.Categorical(x, x, ordered=True) for x in (["mid", "high"], ["low", "mid", "high"])
    ]
    with pytest.raises(mb.DataError, match="is ordered as"):
        read(["y"], *({"y": x} for x in ratings))


@pytest.mark.parametrize(
    "column",
    [
        pa.array(pd.Series(pd.period_range("2024-01", periods=40, freq="M"))),
        pa.array(pd.to_timedelta(range(40), "D")),
        pa.array(np.arange(40, dtype=np.float16)),
        pa.array([bytes([200 + i] * 16) for i in range(40)], pa.binary(16)),
        pytest.param(
            pa.array([*map(str, range(40))], pa.string_view()),
            marks=pytest.mark.skipif(pa.__version__ < "18", reason="Arrow cannot convert it"),
        ),
    ],
)
def test_any_plain_type_can_be_an_id_or_an_input(column):
    table = ds.dataset(pa.table({"id": column, "x": column}))
    with in_batches_of(40), datasets.opened(table, ["id"]) as dataset:
        assert sum(map(len, batches.Batches.for_fit(dataset, [], None).tables(dataset))) == 40


def test_a_level_comes_first_by_a_task_in_which_it_has_a_target(lines):
    rows = lines(200).assign(level=lambda d: np.where(d.task % 10, "usual", "rare"))
    rows.loc[(rows.level == "rare") & (rows.task != 70), "y"] = np.nan
    with in_batches_of(500), datasets.opened(ds.dataset(pa.table(rows)), ["task"]) as dataset:
        first = next(batches.Batches.for_fit(dataset, [], None).tables(dataset))
    assert 70 in first["task"].to_pylist() and len(first) < len(rows) / 4


def test_a_batch_without_targets_is_counted_and_a_query_needs_no_task(lines, prior, tmp_path):
    rows, out = lines(64), tmp_path / "out.parquet"
    given = stored(rows.assign(y=rows.y.where(rows.task < 1)), tmp_path / "given")
    with in_batches_of(600), pytest.warns(mb.MetaBayesWarning) as caught:
        prior.write_predictions(out, stored(rows, tmp_path / "rows"), given=given)
    assert any("No usable rows" in str(each.message) for each in caught)
    assert pd.read_parquet(out).groupby("task")["n_rows"].max().tolist() == [6] + [0] * 63
    query = rows[["x"]].assign(mean=1, mean_input=2)
    prior.write_predictions(out, stored(query, tmp_path / "query", 1))
    found = pd.read_parquet(out)
    np.testing.assert_allclose(found["upper"], prior.predict(query)["upper"])
    assert found.loc[0, ["mean_input_input", "mean_input"]].tolist() == [1, 2]
    with pytest.raises(mb.DataError, match="or in one"):
        prior.write_predictions(given / "out.parquet", given)


def test_an_index_named_task_tells_the_tasks_apart(lines, prior):
    assert len(prior.adapt(lines().set_index("task")).tasks) == 16
