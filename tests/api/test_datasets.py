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
        (pa.array([3], pa.int8()), pa.array([3.0]), pa.array([3, None])),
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
