"""The rows chosen, against every possible choice."""

import itertools

import numpy as np
import pytest
from scipy import stats

from metabayes_jax.kernels.acquisition import by_improvement, by_information


def information(covariance, noise, chosen):
    whole, cross = covariance + np.diag(noise), covariance[list(chosen)]
    explained = (cross * np.linalg.solve(whole[np.ix_(chosen, chosen)], cross)).sum(axis=0)
    return -np.log1p(-np.mean(explained / np.diag(whole))) / 2


@pytest.mark.parametrize("seed", range(5))
def test_the_design_is_nearly_the_most_informative(seed):
    random = np.random.default_rng(seed)
    x, noise = random.uniform(size=9), random.uniform(0.05, 0.5, 9)
    covariance = np.exp(-np.abs(x - x[:, None]) / 0.4)
    draws = np.linalg.cholesky(covariance) @ random.normal(size=(9, 20_000))
    padded = np.pad(draws, [(0, 3), (0, 0)], "edge")[None], np.pad(noise, (0, 3), "edge")[None]
    (chosen,), (gains,) = by_information(*padded, np.arange(12)[None] < 9, 3)
    best = max(information(covariance, noise, c) for c in itertools.combinations(range(9), 3))
    assert information(covariance, noise, chosen) > 0.98 * best
    assert gains.sum() == pytest.approx(information(covariance, noise, chosen), rel=0.05)


def test_expected_improvement_has_its_closed_form_and_skips_a_copy():
    mean, sd = np.array([0.0, 0.8, 0.0, -9.0]), np.array([2.0, 0.3, 2.0, 0.1])
    standard = np.random.default_rng(0).normal(size=(2, 100_000))[[0, 1, 0, 1]]
    draws, real = (mean[:, None] + sd[:, None] * standard)[None], np.ones((1, 4), bool)
    (chosen,), (gains,) = by_improvement(draws, np.ones(1), real, 4)
    assert list(chosen) == [0, 1, 2, 3]
    assert gains[0] == pytest.approx(2 * stats.norm.pdf(0.5) - stats.norm.sf(0.5), rel=0.02)
    assert list(gains[2:]) == [0, 0]
