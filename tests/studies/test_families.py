"""The families study: its peer and its measures against independent answers, and a quick run."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.families import data, search
from experiments.families.__main__ import main
from experiments.families.sample_covariance import SampleCovariance


def test_the_peer_gives_the_conditional_of_a_multivariate_student_t():
    values = np.random.default_rng(0).normal(size=(30, 4)).cumsum(axis=1)
    peer, y = SampleCovariance.of(values, 0.1, 5.0), np.array([0.3, -1.0, 2.0])

    def joint(n):
        return stats.multivariate_t(peer.mean[:n], peer.scale[:n, :n], peer.df).logpdf(y[:n])

    location, scale, df = peer.conditional(np.arange(2), y[:2], np.array([2]))
    assert stats.t.logpdf(y[2], df, location, scale).item() == pytest.approx(joint(3) - joint(2))


@pytest.mark.parametrize("replace", [True, False])
def test_the_regret_of_random_search_is_the_mean_over_all_draws(replace):
    y = np.array([0.2, 0.9, 0.5, 0.5, 0.1])
    draws = [
        itertools.product(y, repeat=n) if replace else itertools.combinations(y, n)
        for n in (1, 2, 3)
    ]
    expected = [np.mean([y.max() - max(draw) for draw in each]) for each in draws]
    np.testing.assert_allclose(search.random_regrets(y, 3, replace), expected)


def test_no_test_task_or_scored_row_is_given():
    family = data.FAMILIES[3]
    train, test = data.split_tasks(family.load(None), 0, 12)
    assert (train["task"].nunique(), test["task"].nunique()) == (12, 40)
    assert not test["task"].isin(train["task"]).any()
    for _, given, query in data.protocols(test, family):
        assert given.index.intersection(query.index).empty


@pytest.mark.slow
@pytest.mark.ci
def test_curves_learn_sinusoids_as_well_as_their_sample_covariance_does(tmp_path):
    main(["--quick", "--parts", "families", "--out", str(tmp_path)])
    found = pd.read_csv(tmp_path / "quick" / "all-150.csv", index_col=0).loc["Curves"]
    assert found["gain"] > 2
    assert found["worst shortfall"] > -0.1
    assert 0.85 < found["cover"] < 0.95
