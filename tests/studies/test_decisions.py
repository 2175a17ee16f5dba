"""The study of decisions."""

import itertools

import pandas as pd
import pytest

from experiments.decisions import replay


def test_random_regret_is_the_mean_over_all_samples():
    y = pd.Series([3.0, 1.0, 4.0, 1.5, 9.0, 2.0, 6.0, 5.0])
    regrets = [y.max() - max(rows) for rows in itertools.combinations(y, 5)]
    assert replay._random_regret(y) == pytest.approx(sum(regrets) / len(regrets))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:For task 30, the rows conflict")  # twice the mean sales
def test_suggested_rows_beat_random_ones():
    found = {goal: tasks.mean() for goal, tasks in replay.study("Cigar", 1).items()}
    assert found["learn"]["suggest"] < found["learn"]["random"]
    assert found["max"]["suggest"] < found["max"]["random"] / 2
