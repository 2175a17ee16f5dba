"""Polars, Arrow, ArviZ, notebooks and logs."""

import datetime
from unittest import mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import metabayes_jax as mb
from metabayes_jax.runtime import progress

LINE = mb.Regression("y", ["x"])


@pytest.fixture(scope="module")
def posterior(lines):
    return mb.fit(LINE, lines()).adapt(lines())


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_another_kind_of_frame_gives_the_same_numbers_and_comes_back(lines, posterior, convert):
    def answers(fitted, rows):
        yield from (fitted.predict(rows, above=1), fitted.compare(rows, by="task"))
        yield from (fitted.suggest(rows), fitted.summary(), fitted.prior.summary())

    other = convert(lines())
    for found, expected in zip(
        answers(mb.fit(LINE, other).adapt(other), other), answers(posterior, lines())
    ):
        assert type(found) is type(other)
        pd.testing.assert_frame_equal(found.to_pandas(), expected.reset_index(drop=True))


def test_polars_types_are_kept_and_a_null_is_missing(lines):
    days = [datetime.date(2024, 1, 1 + task) for task in lines().task]
    table = pl.from_pandas(lines()).with_columns(task=pl.Series(days))
    query = table[:2].with_columns(x=pl.Series([None, 1.0]))
    with pytest.warns(mb.MetaBayesWarning, match="NaN for 1 row"):
        found = mb.fit(LINE, table).adapt(table).predict(query)
    assert found.schema["task"] == pl.Date and found["mean"].is_null().to_list() == [True, False]
    with pytest.raises(mb.DataError, match="Collect it first"):
        mb.evaluate(LINE, table.lazy())


def test_arviz_gets_draws_by_task(posterior):
    slopes = posterior.to_arviz(2000).posterior["x"]
    assert dict(slopes.sizes) == {"chain": 1, "draw": 2000, "task": 16}
    expected = posterior.summary().query("site == 'x' and task == 3")
    assert float(slopes.sel(task=3).mean()) == pytest.approx(expected["mean"].item(), abs=0.02)


def test_a_notebook_shows_names_as_text(lines):
    name = "<script>alert(1)</script>"
    table = lines().rename(columns={"x": name}).assign(copy=lines().x)
    with pytest.warns(mb.MetaBayesWarning, match="redundant"):
        page = mb.fit(mb.Regression("y", [name], shared=["copy"]), table)._repr_html_()
    assert "<script" not in page and page.count("&lt;script&gt;") == 2 and "mean_lower" in page


def test_a_log_gets_plain_lines_from_long_work_only(lines, capsys):
    mb.fit(LINE, lines())
    with mock.patch.object(progress, "LOG_SECONDS", 0):
        mb.fit(LINE, lines(), progress=False)
        assert capsys.readouterr().err == ""
        mb.fit(LINE, lines())
    assert "\n\rFitting: step 1 of at most" in capsys.readouterr().err


def test_a_notebook_gets_one_line_that_is_updated_and_then_cleared(capsys):
    with (
        mock.patch.dict("sys.modules", ipykernel=mock.Mock()),
        mock.patch.object(progress, "QUIET_SECONDS", 0),
        progress.progress_bar("Fitting", 9, True) as bar,
    ):
        bar.update(4)
        bar.refresh()
    *_, last, cleared, end = (shown := capsys.readouterr().err).split("\r")
    assert last.startswith("Fitting: step 4 of at most 9, after") and "\n" not in shown
    assert cleared.isspace() and not end
