"""The arena's splits keep test rows out of training, and a small run of it."""

import pandas as pd
import pytest

from experiments.arena import data


@pytest.mark.parametrize("table", data.ARENA[:2], ids=lambda table: table.name)
def test_no_scored_row_is_trained_on_or_given(table):
    train, test = data.split_tasks(table.load(), table, 0)
    assert not set(train[table.task]) & set(test[table.task])
    for name, given, query in data.protocols(test, table):
        assert sorted([*given.index, *query.index]) == sorted(test.index)
        if name == "forecast":
            before, after = (rows.groupby(table.task)[table.time] for rows in (given, query))
            assert (before.max() < after.min()).all()


def test_the_development_tables_are_not_the_arenas():
    assert not {t.source for t in data.ARENA} & {t.source for t in data.DEVELOPMENT}


@pytest.mark.slow
def test_the_arena_runs(tmp_path):
    from experiments.arena.__main__ import main

    main(["--quick", "--out", str(tmp_path)])
    found = pd.read_csv(tmp_path / "overall.csv")
    assert len(found) == 15
    assert found["cover"].between(0.5, 1).all()
